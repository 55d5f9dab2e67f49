"""Notices edits to modules."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .stamps import Addresses, Contents

CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
REGISTRIES = ("_parameters", "_buffers", "_modules")
BOOKKEEPING = frozenset({*vars(nn.Module()), "_is_torch_compile", "_compile_kwargs"}) - {"training"}
"""The attributes that torch gives every module."""
PLAIN = (type(None), bool, int, float, complex, str, bytes)

_version = attrgetter("_version")


@dataclass
class Parts:
    """What the behaviour of some modules depends on, by id."""

    containers: dict[int, Any] = field(default_factory=dict)
    """The `__dict__` of modules and of objects that they hold, and their dicts and lists."""
    hooks: dict[int, dict[int, Any]] = field(default_factory=dict)
    constants: dict[int, Tensor] = field(default_factory=dict)
    """Tensors that are neither parameters nor buffers."""

    def add_modules(self, modules: Iterable[nn.Module]) -> "Parts":
        for namespace in map(vars, modules):
            self.containers[id(namespace)] = namespace
            for key in REGISTRIES:
                self.containers[id(namespace[key])] = namespace[key]
            for key in CALL_HOOKS:
                self.hooks[id(namespace[key])] = namespace[key]
        return self

    def update(self, *others: "Parts") -> "Parts":
        for other in others:
            for kind, found in vars(other).items():
                getattr(self, kind).update(found)
        return self


class Watch:
    def __init__(self, parts: Parts) -> None:
        # Polling all the empty dicts of hooks would take longer than the rest.
        self._no_hooks = [hooks for hooks in parts.hooks.values() if not hooks]
        self._hooks_ever = RemovableHandle.next_id
        self._contents = Contents([*parts.containers.values(), *filter(None, parts.hooks.values())])
        self._constants = [found for found in parts.constants.values() if not found.is_inference()]
        self._addresses, self._versions = Addresses(self._constants), self._read_versions()

    def _read_versions(self) -> list[int]:
        return list(map(_version, self._constants))

    def is_unchanged(self) -> bool:
        if self._hooks_ever != RemovableHandle.next_id:  # a hook was added somewhere
            if any(self._no_hooks):
                return False
            self._hooks_ever = RemovableHandle.next_id
        return self._contents.is_unchanged() and (
            not self._constants
            or (self._addresses.is_unchanged() and self._versions == self._read_versions())
        )


class Snapshot(Watch):
    """A watch that can put back what its dicts, lists and sets held."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        watched: tuple[Any, ...] = (*self._contents.containers, *self._no_hooks)
        self._copies = [(found, copy.copy(found)) for found in watched if hasattr(found, "clear")]

    def restore(self) -> None:
        for container, contents in self._copies:
            container.clear()
            (container.update if hasattr(container, "update") else container.extend)(contents)
        self._contents = Contents(self._contents.containers)  # a set may be in another order
