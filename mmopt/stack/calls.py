"""The arguments and results of a call, which may be nested in containers."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)


class Unbatchable(Exception):
    """The members have to run in a loop. The message says why, and what would let them batch."""


def parts_of(tree: Any) -> dict[Any, Any] | None:
    """What a tuple, list, dict or dataclass holds. Anything else is a leaf."""
    if isinstance(tree, (tuple, list)):
        return dict(enumerate(tree))
    if isinstance(tree, (dict, UserDict)):
        return dict(tree.items())
    if dataclasses.is_dataclass(type(tree)):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None


def leaves(tree: Any) -> list[Any]:
    parts = parts_of(tree)
    return [tree] if parts is None else [leaf for part in parts.values() for leaf in leaves(part)]


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A container in which nothing changes is kept, so that a member can still append to it."""
    if (parts := parts_of(tree)) is None:
        return function(tree, *others)
    rest = [parts_of(other) or {} for other in others]
    if any(other.keys() != parts.keys() for other in rest):
        return function(tree, *others)
    new = {key: map_leaves(function, parts[key], *[other[key] for other in rest]) for key in parts}
    if all(new[key] is parts[key] for key in parts):
        return tree
    kind: Any = type(tree)
    if isinstance(tree, (tuple, list)):
        return kind(*new.values()) if hasattr(tree, "_fields") else kind(new.values())
    if isinstance(tree, dict) and dataclasses.is_dataclass(kind):  # the outputs of transformers
        return type(tree)(**new)
    twin = copy.copy(tree)
    assign: Any = kind.__setitem__ if isinstance(tree, (dict, UserDict)) else object.__setattr__
    for key, value in new.items():
        assign(twin, key, value)
    return twin


def merged(results: Sequence[Any]) -> Any:
    """The results of a loop as one. Objects, and plain values that differ, become lists."""

    def merge(*found: Any) -> Any:
        if all(isinstance(leaf, Tensor) for leaf in found):
            return torch.stack(found)
        if all(isinstance(leaf, PLAIN) and leaf == found[0] for leaf in found):
            return found[0]
        return list(found)

    return map_leaves(merge, *results)


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    has_rows: bool
    """Whether each tensor has a row for each member."""

    def check_rows(self, size: int) -> None:
        for leaf in leaves((self.args, self.kwargs)):
            if isinstance(leaf, Tensor):
                if leaf.shape[:1] != (size,):
                    raise ValueError(
                        f"each() needs a row for each of {size} members in every tensor, but got "
                        f"the shape {tuple(leaf.shape)}. Expand a tensor that all are to get."
                    )
            elif not callable(leaf) and Tensor in map(type, leaves(getattr(leaf, "__dict__", 0))):
                raise TypeError(
                    f"each() cannot take rows of the tensors in a {type(leaf).__name__}: pass "
                    "them in a tuple, list, dict or dataclass"
                )

    def row(self, index: int) -> tuple["Call", dict[int, Tensor]]:
        """One member's call, and for the id of each tensor in it, the one that it is a row of."""
        if not self.has_rows:
            return self, {}
        # A tensor that is passed twice stays one tensor, which attention layers look for.
        wholes = {id(t): t for t in leaves((self.args, self.kwargs)) if isinstance(t, Tensor)}
        rows = {key: whole[index] for key, whole in wholes.items()}
        args, kwargs = map_leaves(lambda leaf: rows.get(id(leaf), leaf), (self.args, self.kwargs))
        return Call(args, kwargs, False), {id(rows[key]): wholes[key] for key in wholes}

    def kind(self) -> tuple[Any, ...]:
        """What makes one call of a kind loop nearly always makes the others loop too.

        Grad mode is left out: a pass that is recomputed has to draw the same dropout masks.
        """

        def describe(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return leaf.layout, leaf.dtype, leaf.dim()
            return leaf if isinstance(leaf, (bool, str)) else type(leaf)

        found = dict.fromkeys(map(describe, leaves((self.args, self.kwargs))))
        return self.has_rows, len(self.args), *self.kwargs, *found
