"""What a stack asks about all its members at every step. csrc/guard/stamps.h answers faster.

A stamp is equal to an earlier one if nothing has changed. It is made of addresses, so whoever keeps
one has to keep what it was taken of.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from types import CellType, MemberDescriptorType
from typing import Any

from torch import Tensor

from ..engine import native


def _compiled(function: Callable[[Any], object]) -> Callable[[Any], object]:
    return getattr(native.load("cpu")[0], function.__name__, function)


def contents(container: Any) -> list[Any]:
    """What a dict, a list or the like holds, or else what an object holds in its slots."""
    if isinstance(container, dict):
        return [*dict.keys(container), *dict.values(container)]
    if isinstance(container, (list, tuple, set, frozenset, deque)):
        return list(container)
    slots = [slot for kind in type(container).__mro__ for slot in vars(kind).values()]
    found = []
    for slot in slots:
        if isinstance(slot, MemberDescriptorType) or slot is vars(CellType)["cell_contents"]:
            with suppress(AttributeError, ValueError):  # it is empty
                found.append(slot.__get__(container))
    return found


@_compiled
def stamp_contents(containers: tuple[Any, ...]) -> object:
    return [list(map(id, contents(container))) for container in containers]


@_compiled
def stamp_addresses(tensors: tuple[Tensor, ...]) -> object:
    return list(map(Tensor.data_ptr, tensors))
