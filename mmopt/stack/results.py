"""From what members return to one result, with a row for each."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from .operators import Unbatchable
from .watch import PLAIN


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _map_leaves(function: Callable[..., Any], *results: Any) -> Any:
    """`tree_map` that also looks into dataclasses."""

    def visit(*leaves: Any) -> Any:
        if not _is_record(leaves[0]):
            return function(*leaves)
        record = copy.copy(leaves[0])
        for field in dataclasses.fields(record):
            values = (getattr(leaf, field.name) for leaf in leaves)
            object.__setattr__(record, field.name, _map_leaves(function, *values))
        return record

    return (
        function(*results) if isinstance(results[0], Tensor) else pytree.tree_map(visit, *results)
    )


def unbatched(result: Any, rows: Callable[[Tensor], Tensor]) -> Any:
    """The result of a batched pass. `rows` brings one tensor out of it."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return rows(leaf)
        if not isinstance(leaf, PLAIN):
            raise Unbatchable(f"the result holds a {type(leaf).__name__}, which has no rows")
        return leaf

    return _map_leaves(convert, result)


def merged(results: Sequence[Any]) -> Any:
    """The results of a loop. Objects, and plain values that differ, become lists."""

    def merge(*leaves: Any) -> Any:
        if all(isinstance(leaf, Tensor) for leaf in leaves):
            return torch.stack(leaves)
        if all(isinstance(leaf, PLAIN) and leaf == leaves[0] for leaf in leaves):
            return leaves[0]
        return list(leaves)

    return _map_leaves(merge, *results)
