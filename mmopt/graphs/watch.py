"""What a function's Python code reads. A graph is valid only while none of it changes."""

import dis
import inspect
import random
import sys
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from ..optim.base import FusedOptimizer
from ..stack.calls import PLAIN
from ..stack.columns import is_dense
from ..stack.naming import plainly
from ..stack.stamps import stamp_addresses, stamp_contents
from ..stack.watch import TABLES
from ..torch_private import count_gradient_hooks

_LIBRARIES = sys.stdlib_module_names | {"torch", "mmopt"}
_Names = frozenset[str]


def is_same(new: Any, old: Any) -> bool:
    return new is old or (type(new) is type(old) and isinstance(new, PLAIN) and new == old)


@cache
def _names_in(code: CodeType) -> tuple[_Names, _Names]:
    """Its attributes, with "()" after those that it calls, and its global variables."""
    attributes, variables = set[str](), set[str]()
    for op in dis.get_instructions(code):
        if isinstance(op.argval, CodeType):
            nested = _names_in(op.argval)
            attributes, variables = attributes | nested[0], variables | nested[1]
        elif op.opname.endswith("_GLOBAL"):
            variables.add(op.argval)
        elif op.opname.endswith(("_ATTR", "_METHOD")):
            is_called = op.opname == "LOAD_METHOD" or "NULL" in op.argrepr.replace(op.argval, "")
            attributes.add(op.argval + "()" * is_called)
    return frozenset(attributes), frozenset(variables)


def _named_in(namespace: Mapping[str, Any], names: _Names) -> set[str]:
    """So `optimizer.step()` does not name a trainer's counter `step`."""
    called = {name[:-2] for name in names if name.endswith("()")} & namespace.keys()
    methods = {n for n in called if callable(namespace[n]) or type(namespace[n]) is classmethod}
    return methods.union(namespace.keys() & names)


def _is_library(variables: Mapping[str, Any]) -> bool:
    """Whether the module with these global variables is one."""
    package = (variables.get("__name__") or "").partition(".")[0]
    return package in _LIBRARIES or "-packages" in (variables.get("__file__") or "")


def _shown(owner: Any, name: str) -> str:
    return repr(getattr(owner, name, None))


class Watch:
    """Follows the variables and attributes that the code names, and no others."""

    def __init__(self, function: Callable[..., Any], others: Iterable[tuple[str, Any]]) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.scalers: list[torch.amp.GradScaler] = []
        self._values: list[tuple[str, Callable[[], Any], Any]] = []
        self._dicts: dict[int, tuple[str, dict[Any, Any], dict[Any, Any]]] = {}
        """By id: a label, a dict that belongs to a module, and a copy of it."""
        self._seen: dict[tuple[int, _Names], Any] = {}
        self._followed: set[FunctionType] = set()
        self._function = inspect.unwrap(getattr(function, "__func__", function))
        code = getattr(self._function, "__code__", None)
        for label, value in (("the function", function), *others):
            plainly(self._visit, label, value, _names_in(code)[0] if code else frozenset())
        self._live_dicts = tuple(live for _, live, _ in self._dicts.values())
        self._dense = plainly(tuple, filter(is_dense, self.tensors.values()))
        self._contents = stamp_contents(self._live_dicts)
        self._addresses = plainly(stamp_addresses, self._dense)
        # A Stack's column knows when a member is frozen or hooked, and answers faster.
        columns = {getattr(tensor, "_column", None) for tensor in self.tensors.values()}
        self._columns = [each for each in columns if each and not each.needs_members]
        members = {id(member) for column in self._columns for member in column.members}
        self._asked = [tensor for key, tensor in self.tensors.items() if key not in members]
        self._asked += [column.stacked for column in self._columns]
        self._trains = self._who_trains()

    def _who_trains(self) -> list[int]:
        """0 for a frozen tensor. Otherwise it counts the hooks on the gradient too."""
        found = (t.requires_grad and 1 + count_gradient_hooks(t) for t in self._asked)
        return [column.needs_members for column in self._columns] + plainly(list, found)

    def change(self) -> str | None:
        """Names something that has changed."""
        for label, read, value in self._values:
            if not is_same(read(), value):
                return label
        if stamp_contents(self._live_dicts) != self._contents:
            for label, live, old in self._dicts.values():
                for key in live.keys() | old.keys():
                    if not is_same(live.get(key), old.get(key)):
                        return f"{label}.{key}" if isinstance(key, str) else f"a hook of {label}"
        if plainly(stamp_addresses, self._dense) != self._addresses:
            return "the memory of a tensor"
        if self._who_trains() != self._trains:
            return "a tensor's requires_grad or hooks"
        return None

    def _note(self, label: str, read: Callable[[], Any]) -> Any:
        self._values.append((label, read, value := read()))
        return value

    def _visit(self, label: str, value: Any, names: _Names) -> None:
        if isinstance(value, PLAIN) or (id(value), names) in self._seen:
            return
        self._seen[id(value), names] = value
        if isinstance(value, Tensor):
            self.tensors[id(value)] = value
            if value.is_cpu and value.ndim == 0:  # A GPU's operators take it as a plain number.
                self._note(label, lambda: repr(value.item()))
        elif isinstance(value, FunctionType | MethodType | staticmethod | classmethod):
            self._visit_function(label, value)
        elif isinstance(value, partial):
            self._visit(label, (value.func, value.args, value.keywords), names)
        elif isinstance(value, list | tuple | deque | dict | UserDict):
            self._visit_items(label, value, names)
        elif isinstance(value, set):
            self._note(label, lambda: hash(frozenset(value)))
        elif isinstance(value, np.random.Generator):
            self._note(label, lambda: repr(value.bit_generator.state))
        elif isinstance(value, random.Random):
            self._note(label, lambda: hash(value.getstate()))
        elif isinstance(value, nn.Module):
            self._visit_module(label, value, names)
        else:
            self._visit_object(label, value, names)

    def _follow(self, label: str, read: Callable[[], Any], names: _Names) -> None:
        self._visit(label, self._note(label, read), names)

    def _visit_object(self, label: str, value: Any, names: _Names) -> None:
        namespace = getattr(value, "__dict__", {})
        if "__path__" in namespace and _is_library(namespace):  # Its names lead all over it.
            return
        if isinstance(value, torch.amp.GradScaler):
            self.scalers.append(value)
        if isinstance(value, FusedOptimizer):  # These are properties, whose code is not followed.
            for name in names & {*value._per_optimizer, "paused"}:
                self._note(f"{label}.{name}", partial(_shown, value, name))
        own = {"last_epoch"} if isinstance(value, LRScheduler) else {"__wrapped__"}
        # A configuration may be a mapping whose entries are read as attributes.
        for found in (namespace, value) if isinstance(value, Mapping) else (namespace,):
            for name in _named_in(found, names | own):
                self._follow(f"{label}.{name}", partial(found.get, name), names)
        self._visit_class(label, value, names | {"__call__"})

    def _visit_function(self, label: str, value: Any) -> None:
        function, owner = getattr(value, "__func__", value), getattr(value, "__self__", None)
        function = inspect.unwrap(function)
        if not isinstance(function, FunctionType):
            return self._visit(label, function, frozenset())
        if function is not self._function and _is_library(function.__globals__):
            return self._visit(label, owner, frozenset())
        code, namespace = function.__code__, function.__globals__
        names, variables = _names_in(code)
        self._visit(label if isinstance(owner, nn.Module) else "self", owner, names)
        if function in self._followed:
            return None
        self._followed.add(function)
        for name in variables & namespace.keys():
            self._follow(name, partial(namespace.get, name), names)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                if name != "__class__":
                    self._follow(name, partial(getattr, cell, "cell_contents"), names)
        return self._visit("a default", (function.__defaults__, function.__kwdefaults__), names)

    def _visit_class(self, label: str, owner: Any, names: _Names) -> None:
        for kind in type(owner).__mro__:
            for name in _named_in(vars(kind), names):
                found = vars(kind)[name]
                found = found.fget if isinstance(found, property) else found
                found = found.__func__ if isinstance(found, staticmethod | classmethod) else found
                if isinstance(found, FunctionType):
                    self._visit_function(label, MethodType(found, owner))
                elif isinstance(found, MemberDescriptorType) or not hasattr(type(found), "__get__"):
                    # It is a slot, or a default that the object may yet set.
                    self._follow(f"{label}.{name}", partial(getattr, owner, name, None), names)

    def _visit_items(self, label: str, items: Any, names: _Names) -> None:
        is_dict = isinstance(items, Mapping)
        if "append()" in names and not is_dict and all(isinstance(item, PLAIN) for item in items):
            return  # It is a log of numbers, which has no bearing on the step.
        is_mutable = not isinstance(items, tuple)
        if is_mutable:  # The length is compared first, so no index below can be out of range.
            self._note(label, partial(len, items))
        for key, item in list(items.items() if is_dict else enumerate(items)):
            where = f"{label}[{key!r}]" if isinstance(key, PLAIN) else label
            if is_mutable:
                self._note(where, partial(items.get if is_dict else items.__getitem__, key))
            self._visit(where, item, names)

    def _visit_module(self, label: str, module: nn.Module, names: _Names) -> None:
        namespace = vars(module)
        if id(namespace) not in self._dicts:
            registries = [namespace[key] for key in TABLES]
            for found in (namespace, *registries):
                self._dicts[id(found)] = label, found, dict(found)
            for name, item in (pair for found in registries for pair in found.items()):
                self._visit(f"{label}.{name}", item, frozenset())
        for name in _named_in(namespace | namespace["_modules"], names):
            self._visit(f"{label}.{name}", getattr(module, name), names)
        self._visit_class(label, module, names | {"forward"})
