"""What a step asks of every backend."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from ..rules.definition import Rule
from .layout import ModelRow, Rates, TensorRow
from .plan import Indices
from .workspace import Workspace

Launch: TypeAlias = Callable[[int], object]
"""Takes the queue of its device."""


class Stage(NamedTuple):
    """One pass over the elements: a rule, and what is bound to it."""

    rule: Rule | None
    """None for each tensor's own."""
    roles: int
    gate: int = ModelRow.ACTIVE
    state_column: int = len(TensorRow)
    option_offset: int = len(Rates)
    salt: int = 0
    """Sets its rounding noise apart from that of the step's other stages."""


class Buckets(NamedTuple):
    """Buckets of one size that go through a stage together."""

    positions: Indices
    """A row for each bucket."""
    stream: Indices | None = None
    """If they are pooled between ranks: each one's offset in the stream, and its number."""
    buffers: Sequence[Tensor] | None = None
    """For each member: the tensor that one stage fills for the next."""


class Wave(NamedTuple):
    """The part of the stream that one all-reduce carries."""

    begin: int
    end: int
    first_bucket: int
    sums: Tensor
    """A row of sums, and for weights a row of the importance that went into each."""
    totals: Tensor
    """For each bucket: its members' total weight, and their number."""


class Work(Protocol):
    """A stage over some buckets. Each method returns launches, and runs nothing."""

    positions: Indices
    sums: Tensor
    """The rule's, in a row for each of `positions`."""

    def within(self, wave: Wave) -> "Work":
        """The elements in that wave. A bucket's counts advance in just one of its waves."""

    def measure(self) -> list[Launch]:
        """Takes the rule's sums."""

    def pool(self, weights: bool) -> list[Launch]:
        """Writes this rank's part of a wave."""

    def update(self) -> list[Launch]:
        """Counts, scales, shares, applies the rule, syncs and averages."""


class Partition(Protocol):
    """The tensors that one backend takes on one device, with one sharding."""

    workspace: Workspace
    squares: Tensor
    """For each model. Complete after `decide` has run `Phase.SQUARES`."""
    totals: Tensor
    """The policy's sums over models."""

    def sumsq(self, positions: Indices) -> list[Launch]: ...

    def decide(self, phases: int) -> list[Launch]: ...

    def work(self, stage: Stage, buckets: Buckets) -> Work: ...


def control_device(device: torch.device) -> Any:
    """Where the policy and coefficients are worked out. Not every accelerator has float64."""
    return device if device.type == "cuda" else torch.device("cpu")
