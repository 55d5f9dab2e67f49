"""Keeps a paused model from making a GradScaler skip the others."""

import weakref
from typing import Any

from torch import Tensor

from ..plan.tensors import Groups, local


def _zero_overflows(param: Tensor) -> None:
    grad: Any = local(param.grad)
    if grad is not None:
        (grad._values() if grad.is_sparse else grad).nan_to_num_(0, 0, 0)


def _remove(hooks: list[Any]) -> None:
    while hooks:
        hooks.pop().remove()


class OverflowFilter:
    """A GradScaler looks at every gradient in the groups before the optimizer is called.

    So hooks clear what is not finite in paused models' gradients, as the backward pass makes them.
    They cost time, and are used only once a step has met a GradScaler.
    """

    def __init__(self) -> None:
        self.paused: frozenset[str] | None = None
        """The models that have the hooks; None until a GradScaler is met."""
        self._hooks: list[Any] = []
        weakref.finalize(self, _remove, self._hooks)

    def __reduce__(self) -> tuple[Any, ...]:
        return OverflowFilter, ()

    def cover(self, groups: Groups, paused: frozenset[str]) -> None:
        _remove(self._hooks)
        self.paused = paused
        self._hooks += [
            param.register_post_accumulate_grad_hook(_zero_overflows)
            for group in groups
            if group["model_name"] in paused
            for param in group["params"]
            if param.requires_grad and param.is_leaf
        ]
