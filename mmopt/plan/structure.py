"""What an optimizer tells a new plan: how its tensors belong together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..rules.definition import Rule
from ..rules.trace import Option

ONE = Option(None, missing=1.0)


class Remote(NamedTuple):
    """What every rank knows of a bucket that spans ranks, even one with no member in it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[int, ...]
    """Of the axes, as its elements travel."""
    whole: bool
    """Whether some member's rule needs all of its gradient at once."""


class Peers(NamedTuple):
    positions: list[int]
    remote: Remote | None = None


class Stacked(NamedTuple):
    """Tensors to guard in place of the groups' parameters, which they cover once each.

    One that lists several positions has those parameters along its first axis, and so have its
    gradient and every entry of its state. They must be alike in rule and storage options.
    """

    tensors: list[Tensor]
    positions: list[list[int]]


@dataclass(frozen=True)
class Structure:
    """By default the tensors are one model, and none has a peer."""

    rules: Sequence[Rule]
    """Of each group."""
    models: Sequence[str] = ("",)
    """The names of the sets of tensors that are clipped together."""
    model_of_group: Sequence[int] | None = None
    peers: Sequence[Peers] = ()
    seeds: Sequence[int] | None = None
    process_group: Any = None
    lr_factor: Option = ONE
    slow_alpha: Option = ONE
