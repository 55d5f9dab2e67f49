"""Completes each partition's partial sums with those of other partitions and of other shards."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..plan.tensors import Sharding


def _added(parts: Sequence[Tensor]) -> Tensor:
    return sum((part.to(parts[0].device) for part in parts[1:]), parts[0])


def reduce_squares(
    parts: Mapping[Sharding | None, Sequence[Tensor]], out: Tensor, group: Any
) -> None:
    totals = []
    for sharding, alike in parts.items():
        totals.append(_added(alike))
        if sharding:
            sharding.all_reduce(totals[-1])
    out.copy_(_added(totals))
    if group is not None:
        torch.distributed.all_reduce(out, group=group)


def reduce_sums(sharding: Sharding, parts: Sequence[tuple[Tensor, Tensor]], positions: int) -> None:
    """Each part is some positions and their sums. Rows travel by position, since a shard may be
    fused on one rank and not on another."""
    rows = parts[0][1].new_zeros(positions, max(sums.shape[1] for _, sums in parts))
    for index, sums in parts:
        rows[:, : sums.shape[1]].index_copy_(0, index, sums)
    sharding.all_reduce(rows)
    for index, sums in parts:
        sums.copy_(rows[index, : sums.shape[1]])


def reduce_by_model(parts: Sequence[tuple[Tensor, Tensor]], models: int) -> Tensor:
    """Each part is some tensors' models and their sums. The order of additions is fixed."""
    totals = [
        sums.new_zeros(models, sums.shape[1]).index_put_((index,), sums, True)
        for index, sums in parts
    ]
    return _added(totals) if totals else torch.zeros(models, 1)
