"""What a stack asks about all its members at every step. csrc/guard/stamps.h answers faster.

A stamp is equal to an earlier one if nothing has changed. It is made of addresses, so whoever keeps
one has to keep what it was taken of.
"""

import gc
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..engine import native

F = TypeVar("F", bound=Callable[..., Any])


def _compiled(function: F) -> F:
    return getattr(native.load("cpu")[0], function.__name__, function)


def contents(containers: Iterable[Any]) -> list[Any]:
    found: list[Any] = []
    for container in containers:
        found.append(container)
        found += container.values() if type(container) is dict else gc.get_referents(container)
    return found


@_compiled
def stamp_contents(containers: tuple[Any, ...]) -> object:
    return list(map(id, contents(containers)))


@_compiled
def stamp_addresses(tensors: tuple[Tensor, ...]) -> object:
    return [torch._C._has_storage(tensor) and tensor.data_ptr() for tensor in tensors]


@_compiled
def stamp_writes(containers: tuple[Any, ...]) -> object:
    """Quicker than `stamp_contents`, but it may differ though they are the same."""
    return object()


class Contents:
    """Which objects some dicts, lists, sets or cells hold."""

    def __init__(self, containers: Iterable[Any]) -> None:
        self.containers = tuple(containers)
        self._held, self._stamp = contents(self.containers), stamp_contents(self.containers)
        self._writes: object = None

    def is_unchanged(self) -> bool:
        if (writes := stamp_writes(self.containers)) != self._writes:
            if self._stamp != stamp_contents(self.containers):
                return False
            self._writes = writes
        return True


class Addresses:
    """Where some tensors lie."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.tensors = tuple(tensors)
        self._stamp = stamp_addresses(self.tensors)

    def is_unchanged(self) -> bool:
        return self._stamp == stamp_addresses(self.tensors)
