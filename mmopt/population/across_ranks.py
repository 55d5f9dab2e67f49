"""Sums pools over the ranks, for reports and for merging. A step has its own exchange."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..engine.exchange import wave_size
from ..fallback.pool import Pool

Item = TypeVar("Item")


def across_ranks(
    items: Iterable[Item], pool_of: Callable[[Item], Pool], group: Any
) -> Iterator[tuple[Item, Pool]]:
    """Sums each item's pool over the ranks, which must all bring the same items.

    Pools travel in flat waves. One wave is under way while the caller works on the one before.
    """
    under_way: Iterator[tuple[Item, Pool]] = iter(())
    wave: list[tuple[Item, Pool]] = []
    elements = 0
    for item in items:
        wave.append((item, pool := pool_of(item)))
        elements += pool.total.numel()
        if elements >= wave_size(pool.total.device):
            arriving, under_way = under_way, _send(wave, group)
            wave, elements = [], 0
            yield from arriving
    last = _send(wave, group) if wave else ()
    yield from under_way
    yield from last


def _send(wave: Sequence[tuple[Item, Pool]], group: Any) -> Iterator[tuple[Item, Pool]]:
    items = [item for item, _ in wave]
    shapes = [part.shape for _, pool in wave for part in pool]
    flat = torch.cat([part.flatten() for _, pool in wave for part in pool])
    work = torch.distributed.all_reduce(flat, group=group, async_op=True)

    def receive() -> Iterator[tuple[Item, Pool]]:
        work.wait()  # under NCCL this orders the stream, and the host goes on
        parts = map(Tensor.view, flat.split([shape.numel() for shape in shapes]), shapes)
        for item in items:
            yield item, Pool(next(parts), next(parts), next(parts))

    return receive()
