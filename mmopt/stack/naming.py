"""Backward passes that name a stack's members: `autograd.grad` and `backward(inputs=...)`.

The graph of a batched pass leads to the stacked tensors, since an edge to each member would double
the time of a small step. torch would find no way to a member, and `backward` would not say so.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from .. import torch_private

_NO_OVERRIDE = torch_private.disabled_torch_function()


class _Thread(threading.local):
    is_plain = False


_thread = _Thread()


def plainly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function, in which members have no `__torch_function__`."""
    was_plain, _thread.is_plain = _thread.is_plain, True
    try:
        return function(*args, **kwargs)
    finally:
        _thread.is_plain = was_plain


class AutogradOverride:
    """The `__torch_function__` of members, which `plainly` turns off."""

    def __get__(self, tensor: object, kind: object = None) -> Any:
        return _NO_OVERRIDE if _thread.is_plain else self if tensor is None else _dispatch

    def __eq__(self, other: object) -> bool:
        """It changes no operator, so Dynamo and the optimizers may treat a member as plain."""
        return other is self or other is _NO_OVERRIDE

    __hash__ = object.__hash__


def _dispatch(function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if function is torch.autograd.backward:
        function = _backward
    elif function is torch.autograd.grad:
        function = _grad
    return plainly(function, *args, **kwargs or {})


def _columns_of(inputs: Sequence[Any]) -> list[Any]:
    columns = dict.fromkeys(getattr(tensor, "_column", None) for tensor in inputs)
    return [column for column in columns if column and column.stacked.requires_grad]


def _backward(*args: Any, inputs: Any = None, **kwargs: Any) -> None:
    if isinstance(inputs, Iterator):  # torch 2.11 passes on one that it has used up
        raise TypeError("give backward() a Stack's parameters as a list: inputs=list(...)")
    with ExitStack() as scope:
        if inputs is not None:
            inputs = (inputs,) if isinstance(inputs, Tensor) else tuple(inputs)
            columns, named = _columns_of(inputs), set(map(id, inputs))
            for column in columns:
                scope.enter_context(column.giving_only_to(named))
            inputs = (*inputs, *(column.stacked for column in columns))
        torch.autograd.backward(*args, inputs=inputs, **kwargs)  # type: ignore[misc]


def _grad(outputs: Any, inputs: Sequence[Any], **kwargs: Any) -> tuple[Any, ...]:
    lenient: Any = kwargs | {"allow_unused": True, "materialize_grads": False}
    columns = _columns_of(inputs)
    found = torch.autograd.grad(outputs, (*inputs, *(c.stacked for c in columns)), **lenient)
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
