"""The operands of batched operators, and the two general ways to apply an operator to them."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from ..plan.workspace import is_capturing
from .calls import merged


class Rows:
    """The members' tensors, along the first axis."""

    def __init__(self, rows: Tensor) -> None:
        self.all = rows


class Numbers:
    """A Python number for each member."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.all = tuple(values)

    def tensor(self, rank: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Broadcasts against the members' tensors, of this rank and type with the members' axis."""
        if dtype in (torch.float16, torch.bfloat16):  # kernels hold a number in float32
            dtype = torch.float32
        if torch.compiler.is_compiling():
            return padded(torch.tensor(self.all, dtype=dtype, device=device), rank)
        found = _on_device(self.all, dtype, device)
        if is_capturing():
            _IN_CUDA_GRAPHS.add(found)
        return padded(found, rank)


_IN_CUDA_GRAPHS: set[Tensor] = set()
"""These have to outlast the cache below, since a captured graph points at them."""


@lru_cache(1024)
def _on_device(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


Operand: TypeAlias = Tensor | Rows


def rows_of(size: int, operand: Operand) -> Tensor:
    return operand.all if isinstance(operand, Rows) else operand.expand(size, *operand.shape)


def padded(rows: Tensor, rank: int) -> Tensor:
    """With axes of size 1 after the members', so that it broadcasts as a member's tensor does."""
    missing = rank - rows.dim()
    return rows[(slice(None), *[None] * missing)] if missing > 0 else rows


def _substituted(tree: Any, pick: Callable[[Any], Any]) -> Any:
    if isinstance(tree, (Rows, Numbers)):
        return pick(tree)
    if isinstance(tree, (tuple, list)):
        parts = [_substituted(part, pick) for part in tree]
        return parts if isinstance(tree, list) else tuple(parts)
    if isinstance(tree, dict):
        return {key: _substituted(part, pick) for key, part in tree.items()}
    return tree


def _of_one(
    function: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[list[Any], Callable[..., Any]]:
    """The operands that differ between members, and the call as a function of one member's."""
    differing: list[Any] = []
    _substituted((args, kwargs), differing.append)

    def call(*values: Any) -> Any:
        rest = list(values)
        own_args, own_kwargs = _substituted((args, kwargs), lambda _: rest.pop(0))
        return function(*own_args, **own_kwargs)

    return differing, call


def mapped(function: Callable[..., Any], size: int, /, *args: Any, **kwargs: Any) -> Any:
    differing, call = _of_one(function, args, kwargs)
    # An operator that only draws has no operand from which vmap could learn the size.
    tensors = [rows.all for rows in differing] or [torch.empty(size)]
    return torch.vmap(call, randomness="different")(*tensors)


def row_by_row(function: Callable[..., Any], size: int, /, *args: Any, **kwargs: Any) -> Any:
    differing, call = _of_one(function, args, kwargs)
    columns = [each.all.unbind() if isinstance(each, Rows) else each.all for each in differing]
    results = [call(*[column[row] for column in columns]) for row in range(size)]
    return Numbers(results) if isinstance(results[0], (int, float)) else merged(results)


def dropout(size: int, input: Operand, p: Any, training: bool, inplace: bool = False) -> Tensor:
    """The rate may differ between members."""
    rows = rows_of(size, input)
    if not isinstance(p, Numbers):
        return functional.dropout(rows, p, training)
    if not training:
        return rows
    form = rows.dim(), rows.dtype, rows.device
    rates, gains = p.tensor(*form), Numbers([1 / (1 - rate) if rate < 1 else 0 for rate in p.all])
    is_kept = torch.rand_like(rows, dtype=rates.dtype) >= rates
    return (rows * (is_kept * gains.tensor(*form))).to(rows.dtype)
