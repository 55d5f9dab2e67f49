"""Backward passes that name a stack's members: `autograd.grad` and `backward(inputs=...)`.

The graph of a batched pass leads to the stacked tensors, since an edge to each member would double
the time of a small step. torch would find no way to a member, and `backward` would not say so.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

_BACKWARD, _GRAD = torch.autograd.backward.__code__, torch.autograd.grad.__code__
_OVERRIDES, _NO_OVERRIDE = vars(torch.overrides), torch._C._disabled_torch_function_impl


class AutogradOverride:
    """A `__torch_function__` that only those two functions see.

    One that every operator saw would slow the members, and turn off torch's own fast paths.
    """

    def __get__(self, tensor: object, kind: object = None) -> Callable[..., Any]:
        caller: Any = sys._getframe(1)
        while caller.f_globals is _OVERRIDES:
            caller = caller.f_back
        code = caller.f_code
        return _backward if code is _BACKWARD else _grad if code is _GRAD else _NO_OVERRIDE


def _column_of(tensor: Any) -> Any:
    """None unless a graph can lead to it."""
    is_member = isinstance(vars(type(tensor)).get("__torch_function__"), AutogradOverride)
    column = vars(tensor).get("column") if is_member else None
    return column if column and column.stacked.requires_grad else None


def _columns_of(inputs: Sequence[Any]) -> list[Any]:
    return list(filter(None, dict.fromkeys(map(_column_of, inputs))))


def _backward(backward: Callable[..., None], _: Any, args: Any, kwargs: dict[str, Any]) -> None:
    with ExitStack() as scope:
        if (inputs := kwargs["inputs"]) is not None:
            if isinstance(inputs, Iterator):  # torch 2.11 passes on one that it has used up
                inputs = sys._getframe(2).f_locals["inputs_tuple"]
            inputs = (inputs,) if isinstance(inputs, Tensor) else tuple(inputs)
            columns, named = _columns_of(inputs), set(map(id, inputs))
            for column in columns:
                scope.enter_context(column.giving_only_to(named))
            kwargs = kwargs | {"inputs": (*inputs, *(column.stacked for column in columns))}
        with torch._C.DisableTorchFunctionSubclass():
            backward(*args, **kwargs)


def _grad(grad: Callable[..., Any], _: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    outputs, inputs = args
    columns, lenient = _columns_of(inputs), {"allow_unused": True, "materialize_grads": False}
    with torch._C.DisableTorchFunctionSubclass():
        found = grad(outputs, (*inputs, *(c.stacked for c in columns)), **kwargs | lenient)
    rows: dict[int, Tensor] = {}
    for column, whole in zip(columns, found[len(inputs) :], strict=True):
        if whole is not None:
            parts = whole.unbind(int(kwargs["is_grads_batched"]))
            rows.update(zip(map(id, column.members), parts, strict=True))

    def total(index: int) -> Tensor | None:
        if parts := [p for p in (found[index], rows.get(id(inputs[index]))) if p is not None]:
            return sum(parts[1:], parts[0])
        if kwargs["materialize_grads"]:
            return torch.zeros_like(inputs[index], requires_grad=kwargs["create_graph"])
        if not kwargs["allow_unused"]:
            raise RuntimeError(
                f"input {index} was not used in the graph: set allow_unused=True if that is meant"
            )
        return None

    return tuple(map(total, range(len(inputs))))
