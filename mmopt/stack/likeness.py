"""Whether one member's code, run on all members' tensors, does what each member would."""

import enum
import functools
import types
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import type_before_parametrizations

from .columns import StackedParameter
from .watch import BOOKKEEPING, CALL_HOOKS, PLAIN, Parts

_VALUES = (*PLAIN, enum.Enum, np.generic, range, slice, torch.dtype, torch.device, frozenset)
_MUTABLE = (list, set, dict, deque, types.CellType)
_DEEPEST = 16


class Member:
    """A module, with its submodules and tensors under every name that they have."""

    def __init__(self, name: str, module: nn.Module) -> None:
        self.name, self.module = name, module
        self.modules = dict(module.named_modules(remove_duplicate=False))
        self.tensors: dict[str, Tensor] = {}
        self.places: dict[str, tuple[dict[str, Any], str]] = {}
        for path, owner in self.modules.items():
            for registry in (owner._parameters, owner._buffers):
                for key, tensor in registry.items():
                    if tensor is not None:
                        self.tensors[_joined(path, key)] = tensor
                        self.places[_joined(path, key)] = registry, key
        self.paths = {id(found): path for path, found in (self.modules | self.tensors).items()}
        self.parts = Parts().add_modules(self.modules.values())
        """Grows as the member is compared."""


def _joined(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def unlike_tensors(first: Member, other: Member) -> str | None:
    """The first difference in the names, shapes, types or devices of two members' tensors."""
    for path in first.tensors | other.tensors:
        ours, theirs = (_described(member.tensors.get(path)) for member in (first, other))
        if ours != theirs and "lazy" not in (ours, theirs):
            said = [
                kind if isinstance(kind, str) else "a {} of shape {}, {} on {}".format(*kind)
                for kind in (ours, theirs)
            ]
            return f"{path!r} is {said[0]} in {first.name!r} and {said[1]} in {other.name!r}"
    return None


def _described(tensor: Tensor | None) -> str | tuple[Any, ...]:
    if tensor is None or is_lazy(tensor):
        return "missing" if tensor is None else "lazy"
    kind = "parameter" if isinstance(tensor, nn.Parameter) else "buffer"
    return kind, tuple(tensor.shape), tensor.dtype, tensor.device


def unlike_behaviour(first: Member, other: Member) -> str | None:
    """The first reason why `first`, given the tensors of `other`, might not do what it does."""
    pair = f"{first.name!r} and {other.name!r}"
    if list(first.modules) != list(other.modules):
        path = min(first.modules.keys() ^ other.modules.keys(), default="")
        return f"{pair} differ in their submodules" + f": one lacks {path!r}" * bool(path)
    comparison = _Comparison(first, other)
    for path, ours in first.modules.items():
        theirs = other.modules[path]
        for member, module in ((first, ours), (other, theirs)):
            if any(vars(module)[key] for key in CALL_HOOKS):
                return f"{_joined(member.name, path).rstrip('.')!r} has a hook"
            if isinstance(module, nn.RNNBase):
                return f"torch cannot batch {type(module).__name__}"
            if _is_compiled(module):
                return f"{_joined(member.name, path).rstrip('.')!r} is compiled"
        if type(ours) is not type(theirs) and (
            type_before_parametrizations(ours) is not type_before_parametrizations(theirs)
        ):
            return f"{pair} differ in " + (f"the class of {path!r}" if path else "class")
        if ours.training != theirs.training:
            return f"{pair} differ in mode: one is training, and the other evaluating"
        for key in sorted((vars(ours).keys() | vars(theirs).keys()) - BOOKKEEPING):
            if not comparison.same(vars(ours).get(key, ...), vars(theirs).get(key, ...)):
                return f"{pair} differ in the attribute {_joined(path, key)!r}"
    for path, tensor in first.tensors.items():
        if first.paths[id(tensor)] != other.paths[id(other.tensors[path])]:
            return f"{pair} differ in what {path!r} is tied to"
    return None


def _is_compiled(module: nn.Module) -> bool:
    return (
        isinstance(module, torch.jit.ScriptModule)
        or "_orig_mod" in module._modules
        or module._compiled_call_impl is not None
    )


class _Comparison:
    """Compares attributes, and notes in the members' `parts` whatever could change later."""

    def __init__(self, first: Member, other: Member) -> None:
        self._first, self._other = first, other
        self._seen: dict[tuple[int, int], Any] = {}

    def same(self, ours: Any, theirs: Any, depth: int = 0) -> bool:
        if isinstance(ours, _VALUES):
            return ours is theirs or (type(ours) is type(theirs) and bool(ours == theirs))
        places = self._first.paths.get(id(ours)), self._other.paths.get(id(theirs))
        if places != (None, None):
            # A tensor is replaced only where it is registered, so this would stay the first's.
            return places[0] == places[1] and (ours is theirs or isinstance(ours, nn.Module))
        if type(ours) is not type(theirs) or depth > _DEEPEST:
            return ours is theirs
        if (id(ours), id(theirs)) in self._seen:
            return True
        self._seen[id(ours), id(theirs)] = ours, theirs
        for member, value in ((self._first, ours), (self._other, theirs)):
            if isinstance(value, Tensor):
                member.parts.constants[id(value)] = value
            elif isinstance(value, _MUTABLE):
                member.parts.containers[id(value)] = value
        if isinstance(ours, Tensor):
            return ours is theirs or _equal_constants(ours, theirs)
        mine = _contents(ours, self._first.parts, ours is theirs)
        yours = _contents(theirs, self._other.parts, ours is theirs)
        if mine is None or yours is None:
            return ours is theirs
        return len(mine) == len(yours) and all(
            self.same(a, b, depth + 1) for a, b in zip(mine, yours, strict=True)
        )


def _equal_constants(ours: Tensor, theirs: Tensor) -> bool:
    return (
        _is_ordinary(ours)
        and _is_ordinary(theirs)
        and not (ours.requires_grad or theirs.requires_grad)
        and _described(ours) == _described(theirs)
        and torch.equal(ours, theirs)
    )


def _contents(value: Any, parts: Parts, is_shared: bool) -> list[Any] | None:
    """All that makes up a value, or None for one that is to be compared by identity."""
    match value:
        case list() | tuple() | deque():
            return list(value)
        case dict():
            return [part for pair in value.items() for part in pair]
        case set():
            return [frozenset(value)]
        case types.MethodType():
            return [value.__func__, value.__self__]
        case types.FunctionType():
            return [
                *(id(value.__code__), id(value.__globals__)),
                *(value.__closure__, value.__defaults__, value.__kwdefaults__),
            ]
        case types.CellType():
            try:
                return [value.cell_contents]
            except ValueError:  # not yet assigned
                return []
        case functools.partial():
            return [value.func, value.args, value.keywords]
    # Only a class written wholly in Python, without slots, keeps all its state in `__dict__`.
    if is_shared or not hasattr(value, "__dict__") or hasattr(value, "__slots__"):
        return None
    kind: Any = type(value)
    if kind is not types.SimpleNamespace and kind.__new__ is not object.__new__:
        return None
    parts.containers[id(vars(value))] = vars(value)
    return [part for pair in sorted(vars(value).items()) for part in pair]


def _is_ordinary(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter, StackedParameter)
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)
    )


def is_common(tensors: list[Tensor]) -> bool:
    """Whether these are one tensor, or frozen aliases of one."""
    first = tensors[0]
    return all(
        tensor is first
        or (
            _is_ordinary(tensor)
            and _is_ordinary(first)
            and tensor.is_set_to(first)
            and not (tensor.requires_grad or first.requires_grad)
        )
        for tensor in tensors[1:]
    ) and (len(tensors) > 1 or not _is_ordinary(first))


def unstackable(columns: Mapping[str, list[Tensor]], common: list[Tensor]) -> str | None:
    """Why these tensors cannot be moved into stacks, if so."""
    for path, tensors in columns.items():
        for tensor in tensors:
            if not _is_ordinary(tensor) or tensor.is_inference() or not tensor.is_leaf:
                return f"{path!r} is not a plain dense tensor"
            if tensor.is_cpu and tensor.is_shared():
                return f"{path!r} is in shared memory"
            if tensor.requires_grad and not isinstance(tensor, nn.Parameter):
                return f"the buffer {path!r} requires a gradient"
            if tensor.requires_grad and tensor.grad_dtype != tensor.dtype:
                return f"{path!r} has a grad_dtype of its own"
    named = [(path, tensor) for path, tensors in columns.items() for tensor in tensors]
    named += [("", tensor) for tensor in common if _is_ordinary(tensor)]
    for (_, end, path), (start, _, later) in pairwise(sorted(_extents(named))):
        if start < end and (path or later):
            return f"{path or later!r} shares memory with some tensors, but not across all members"
    return None


def _extents(named: list[tuple[str, Tensor]]) -> Iterator[tuple[int, int, str]]:
    for path, tensor in named:
        if tensor.numel():
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            elements = 1 + sum((size - 1) * stride for size, stride in steps)
            yield tensor.data_ptr(), tensor.data_ptr() + elements * tensor.itemsize, path
