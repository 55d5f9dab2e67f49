"""Notices edits to the members, so that they need not be compared at every call."""

import types
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from torch import Tensor, nn

from .calls import PLAIN
from .columns import Column, is_dense
from .stamps import contents, stamp_addresses, stamp_contents

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
TABLES = ("_parameters", "_buffers", "_modules", *HOOKS)
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}


class Opaque:
    """A stack's own records, which change with every call and have no bearing on a member."""


_LEAVES = (*PLAIN, type, types.ModuleType, types.BuiltinFunctionType, Column, Opaque)


def attributes(module: nn.Module) -> dict[str, Any]:
    """Without those that torch gives every module."""
    return {key: value for key, value in vars(module).items() if key not in _BOOKKEEPING}


def _own_attributes(members: Sequence[nn.Module]) -> Iterator[Any]:
    """An object that all hold in one place is left out: the first member's guards cover it."""
    found = [
        {
            (path, key): value
            for path, module in member.named_modules(remove_duplicate=False)
            for key, value in attributes(module).items()
        }
        for member in members
    ]
    common = {key for key, value in found[0].items() if all(o.get(key) is value for o in found)}
    return (value for own in found for key, value in own.items() if key not in common)


class Watch:
    """Holds until a member, or an object that it has to itself, is edited."""

    def __init__(self, registry: dict[str, Any], columns: Sequence[Column]) -> None:
        members = list(registry.values())
        self._modules = list(dict.fromkeys(module for m in members for module in m.modules()))
        namespaces = list(map(vars, self._modules))
        tables = [namespace[key] for namespace in namespaces for key in TABLES]
        # With no compiler, to see that a dict is still empty takes far less time than to stamp it.
        self._empty = [table for table in tables if not table]
        filled = [table for table in tables if table]
        self.tensors: dict[int, Tensor] = {}
        reached = self._reach([*chain(*map(contents, filled)), *_own_attributes(members)])
        containers = [registry, *namespaces, *filled, *reached]
        in_columns = {id(member) for column in columns for member in column.members}
        others = [t for key, t in self.tensors.items() if key not in in_columns and is_dense(t)]
        self._containers, self._others, self._columns = tuple(containers), tuple(others), columns
        self._held = list(map(contents, containers))
        """Kept alive, or a new object could take the address of one that it has replaced."""
        self._first_stamp = self._stamp()

    def _stamp(self) -> tuple[object, ...]:
        classes = list(map(type, self._modules))
        return stamp_contents(self._containers), stamp_addresses(self._others), classes

    def _reach(self, pending: list[Any]) -> Iterator[Any]:
        """The containers that these objects lead to. Notes the tensors on the way."""
        seen = set(map(id, self._modules))
        while pending:
            found = pending.pop()
            if isinstance(found, _LEAVES) or id(found) in seen:
                continue
            seen.add(id(found))
            if isinstance(found, Tensor):
                self.tensors[id(found)] = found
            elif isinstance(found, types.FunctionType):
                pending += (found.__closure__, found.__defaults__, found.__kwdefaults__)
            else:
                yield found
                pending += contents(found)
            if isinstance(namespace := getattr(found, "__dict__", None), dict):
                pending.append(namespace)

    def holds(self) -> bool:
        is_unchanged = self._stamp() == self._first_stamp and not any(self._empty)
        return is_unchanged and all(map(Column.is_intact, self._columns))
