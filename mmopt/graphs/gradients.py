"""A replay runs no Python, so this moves each `.grad` into the graph and out of it."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from ..optim.base import FusedOptimizer
from ..plan.structure import Grads
from ..plan.tensors import parameters_of
from ..torch_private import base_of, version_of


def _row(grad: Any, row: int) -> Tensor:
    return grad if row < 0 else grad[row]


class Gradients:
    """Made just before a capture. As in `StepInputs`, a gradient may be a row of a stacked one."""

    def __init__(self, optimizers: Sequence[FusedOptimizer], tensors: Iterable[Tensor]) -> None:
        self._stacked = [
            (stack, parameters_of(optimizer.param_groups))
            for optimizer in optimizers
            if (stack := getattr(getattr(optimizer, "_members", None), "stack", None)) is not None
        ]
        in_stacks = [param for _, params in self._stacked for param in params]
        taken = set(map(id, in_stacks))
        self._plain = [t for t in tensors if t.requires_grad and t.is_leaf and id(t) not in taken]
        self._params: list[Any] = self._plain + in_stacks
        self._before = self.read()
        self._versions = [grad is not None and version_of(grad) for grad in self._before[0]]

    def read(self) -> tuple[Grads, list[int]]:
        grads, rows = [param.grad for param in self._plain], [-1] * len(self._plain)
        for stack, params in self._stacked:
            found = stack.step_gradients(params)
            grads, rows = grads + found[0], rows + found[1]
        return grads, rows

    def _distinct(self, positions: Iterable[int], rows: list[int]) -> list[int]:
        """One position stands for all the rows of a stacked gradient."""
        found = {at if rows[at] < 0 else self._params[at]._column: at for at in positions}
        return list(found.values())

    def _write(self, positions: Iterable[int], grads: Grads, rows: list[int]) -> None:
        for at in positions:
            if rows[at] < 0:
                self._params[at].grad = grads[at]
            else:
                (column := self._params[at]._column).clear_gradients()
                column.stacked.grad = grads[at]

    def end_capture(self, stepped: Grads) -> None:
        """Finds out what the graph reads and writes. Nothing has run, so `.grad` is put back."""
        (before, rows), self._after = self._before, self.read()
        bases = {id(base_of(grad)) for grad in stepped if grad is not None}
        self._absent = [at for at, grad in enumerate(before) if grad is None]
        self._inputs = {
            at: (grad, rows[at])
            for at, grad in enumerate(before)
            if grad is not None
            and (version_of(grad) != self._versions[at] or id(base_of(grad)) in bases)
        }
        """The earlier gradients that the graph adds to, clears in place, or steps on."""
        pairs = enumerate(zip(before, self._after[0], strict=True))
        self._outputs = [at for at, (old, new) in pairs if new is not old or at in self._inputs]
        self._write(self._distinct(self._outputs, rows), before, rows)
        self._outputs = self._distinct(self._outputs, self._after[1])
        del self._before

    def load(self) -> bool:
        """False if the graph was captured with other gradients set to None."""
        if not (self._absent or self._inputs):
            return True
        grads, rows = self.read()
        if any(grads[at] is not None for at in self._absent):
            return False
        if any(grads[at] is None for at in self._inputs):
            return False
        for at, (static, row) in self._inputs.items():
            if grads[at] is not static:
                _row(static, row).copy_(_row(grads[at], rows[at]))
        return True

    def store(self) -> None:
        self._write(self._outputs, *self._after)
