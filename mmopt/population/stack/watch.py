"""Notices edits to modules. It runs before every pass, so it leaves all loops to built-ins."""

import copy
import gc
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
REGISTRIES = ("_parameters", "_buffers", "_modules")
BOOKKEEPING = frozenset({*vars(nn.Module()), "_is_torch_compile", "_compile_kwargs"}) - {"training"}
"""The attributes that torch gives every module."""
PLAIN = (type(None), bool, int, float, complex, str, bytes)

_version = attrgetter("_version")


@dataclass
class Parts:
    """What the behaviour of some modules depends on, by id."""

    namespaces: dict[int, dict[str, Any]] = field(default_factory=dict)
    """The `__dict__` of modules, and of objects that they hold."""
    containers: dict[int, Any] = field(default_factory=dict)
    hooks: dict[int, dict[int, Any]] = field(default_factory=dict)
    constants: dict[int, Tensor] = field(default_factory=dict)
    """Tensors that are neither parameters nor buffers."""

    def add_modules(self, modules: Iterable[nn.Module]) -> "Parts":
        for namespace in map(vars, modules):
            self.namespaces[id(namespace)] = namespace
            for key in REGISTRIES:
                self.containers[id(namespace[key])] = namespace[key]
            for key in CALL_HOOKS:
                self.hooks[id(namespace[key])] = namespace[key]
        return self

    def update(self, other: "Parts") -> None:
        for kind, found in vars(other).items():
            getattr(self, kind).update(found)


class _Same:
    """Equal to one object only. A tensor's own `==` compares elements."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return other is self.value


def _comparable(namespace: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value if key in BOOKKEEPING or type(value) in (*PLAIN, tuple) else _Same(value)
        for key, value in namespace.items()
    }


class Watch:
    def __init__(self, parts: Parts) -> None:
        self._namespaces = list(parts.namespaces.values())
        self._attributes = list(map(_comparable, self._namespaces))
        self._hooks = [hooks for hooks in parts.hooks.values() if not hooks]
        self._containers = (*parts.containers.values(), *filter(None, parts.hooks.values()))
        self._contents = gc.get_referents(*self._containers)
        self._constants = [found for found in parts.constants.values() if not found.is_inference()]
        self._versions = list(map(_version, self._constants))
        self._hooks_ever = RemovableHandle.next_id

    def is_unchanged(self) -> bool:
        if self._hooks_ever != RemovableHandle.next_id:  # a hook was added somewhere
            if any(self._hooks):
                return False
            self._hooks_ever = RemovableHandle.next_id
        contents = gc.get_referents(*self._containers)
        try:
            return (
                len(contents) == len(self._contents)
                and all(map(is_, contents, self._contents))
                and self._attributes == self._namespaces
                and self._versions == list(map(_version, self._constants))
            )
        except (RuntimeError, ValueError):  # an array has taken the place of a number
            return False


class Snapshot(Watch):
    """A watch that can put back what its dicts, lists and sets held."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        watched: tuple[Any, ...] = (*self._namespaces, *self._containers, *self._hooks)
        self._copies = [(found, copy.copy(found)) for found in watched if hasattr(found, "clear")]

    def restore(self) -> None:
        for container, contents in self._copies:
            container.clear()
            (container.update if hasattr(container, "update") else container.extend)(contents)
