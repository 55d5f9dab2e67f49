"""What an optimizer hands to the engine: flat lists of tensors, and how they belong together.

An index into these lists is a *position*.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import repeat
from operator import iadd, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..rules.definition import Group, Rule
from ..rules.trace import Option
from .problems import label_of
from .tensors import Groups, State, parameters_of

ONE = Option(None, missing=1.0)

Grads = list[Tensor | None]


class Remote(NamedTuple):
    """What every rank knows of a bucket that spans ranks, even one with no member in it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[int, ...]
    """The order of its axes as its elements are sent."""
    whole: bool
    """Whether some member's rule needs all of its gradient at once."""


class Peers(NamedTuple):
    positions: list[int]
    remote: Remote | None = None


@dataclass(frozen=True)
class Structure:
    """By default the tensors are one model, and none has a peer. A plan keeps no function of it."""

    rule_of: Callable[[Group], Rule]
    models: Sequence[str] = ("",)
    """The names of the sets of tensors that are clipped together."""
    model_of: Callable[[Group], str] = lambda options: ""
    peers: Sequence[Peers] = ()
    seeds: Sequence[int] | None = None
    """Each tensor's seed for its rounding noise. By default that is its position."""
    process_group: Any = None
    """The ranks that hold the other models of a population."""
    lr_factor: Option = ONE
    slow_alpha: Option = ONE
    norm_group: Any = None
    """The ranks that hold the other tensors of these models, over which norms are added up."""


class StepInputs(NamedTuple):
    params: list[Tensor]
    options: list[Group]
    """Each parameter's options. Neighbours that have the same dict share a row of numbers."""
    state: State
    structure: Callable[[], Structure]
    """The engine calls this only to make a new plan."""
    label: Callable[[int], str]
    """Names the tensor at a position in an error."""
    grads: Grads | None = None
    """These stand in for each parameter's `.grad`."""
    grad_rows: list[int] | None = None
    """Where this is not -1, the gradient is that row of the tensor in `grads`."""

    @staticmethod
    def of(
        groups: Groups, state: State, structure: Callable[[], Structure], grads: Grads | None = None
    ) -> "StepInputs":
        """Flattens an optimizer's parameter groups."""
        params, sizes = parameters_of(groups), map(len, map(itemgetter("params"), groups))
        options: list[Group] = reduce(iadd, map(repeat, groups, sizes), [])
        return StepInputs(params, options, state, structure, partial(label_of, groups), grads)

    def unstacked(self) -> "StepInputs":
        """The same inputs, with a gradient of its own for each parameter."""
        if self.grads is None or self.grad_rows is None:
            return self
        pairs = list(zip(self.grads, self.grad_rows, strict=True))
        stacked = {id(grad): grad for grad, row in pairs if grad is not None and row >= 0}
        rows = {key: grad.unbind() for key, grad in stacked.items()}
        grads = [grad if grad is None or row < 0 else rows[id(grad)][row] for grad, row in pairs]
        return self._replace(grads=grads, grad_rows=None)
