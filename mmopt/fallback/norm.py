"""Sums of squares that neither lose digits nor overflow."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .member import piece_size

Item = TypeVar("Item")


def stable_sum(values: Tensor) -> Tensor:
    """With bits that do not depend on the thread count: torch splits a long sum, but not a row.

    sum() adds pairwise, where the CPU's norm functions lose digits on long tensors.
    """
    row = 4096
    if values.numel() <= 4 * row or not values.is_cpu:
        return values.sum()
    rows, rest = values.flatten().tensor_split([values.numel() // row * row])
    return stable_sum(rows.view(-1, row).sum(1)) + rest.sum()


def batches(items: Iterable[Item], sizes: Iterable[int], limit: int) -> Iterator[list[Item]]:
    """Runs of items that reach `limit` elements with their last."""
    batch: list[Item] = []
    elements = 0
    for item, size in zip(items, sizes, strict=True):
        batch.append(item)
        if (elements := elements + size) >= limit:
            yield batch
            batch, elements = [], 0
    yield from [batch] * bool(batch)


def squares_on_host(grads: Sequence[Tensor], dtype: torch.dtype) -> float:
    """Taken again in float64 if float32 has overflowed, or come near to underflowing."""
    for wide in (dtype, torch.float64):
        parts = [stable_sum(grad.to(wide).square()) for grad in grads]
        total = stable_sum(torch.stack(parts).cpu().double()).item()
        if 2**-80 < total < torch.inf or grads[0].device.type == "mps":
            break
    return total


def squares_on_device(grads: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Of gradients brought near 1 by a power of two, in a few calls for many tensors."""
    total: Any = 0
    for batch in batches(grads, map(Tensor.numel, grads), 8 * piece_size(grads[0].device)):
        batch = [grad.to(dtype) for grad in batch]
        peak = torch.stack(torch._foreach_norm(batch, torch.inf)).amax()
        factor = peak.log2().round_().nan_to_num_(0, 0, 0).clamp_(-120, 120).neg_().exp2_()
        wide = torch.float64 if peak.is_cpu else None  # only a GPU's norm adds pairwise
        norms = torch.stack(torch._foreach_norm(torch._foreach_mul(batch, factor), 2, wide))
        total = total + (norms.double() / factor).square_().sum()
    return total
