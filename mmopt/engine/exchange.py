"""Sharing and sync between ranks: pool into a bounded buffer, all-reduce, blend from the buffer.

The buckets that span ranks lie end to end in one stream, in an order common to all. The stream is
cut into waves. One wave is under way while the kernels work on the one before.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..plan.interface import Wave
from ..plan.layout import TILE
from ..plan.structure import Remote

WAVE_SIZES = {"cpu": 1 << 20, "cuda": 1 << 23}
"""Elements per message."""
_ALIGNMENT = 4
"""Elements: 16 bytes."""


def wave_size(device: torch.device) -> int:
    return WAVE_SIZES.get(device.type, WAVE_SIZES["cuda"])


class _Cut(NamedTuple):
    begin: int
    end: int
    buckets: range
    dtype: torch.dtype


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Exchange:
    def __init__(self, remotes: Sequence[Remote], device: torch.device, group: Any) -> None:
        self._device, self._group = device, group
        self.offsets = [0] * len(remotes)
        self.numbers = [0] * len(remotes)
        """Each bucket's place in the stream, and among those in it."""
        self._cuts: list[_Cut] = []
        self.buffers: dict[tuple[int, torch.dtype], Tensor] = {}
        limit, end, count = _rounded_up(wave_size(device), TILE), 0, 0
        order = sorted(range(len(remotes)), key=lambda index: remotes[index].dtype.itemsize)
        for dtype, indices in groupby(order, key=lambda index: remotes[index].dtype):
            begin, first = end, count
            for index in indices:
                self.offsets[index], self.numbers[index] = start, _ = end, count
                end += _rounded_up(max(1, math.prod(remotes[index].shape)), _ALIGNMENT)
                count += 1
                while end - begin >= limit:
                    cut = min(end, start + _rounded_up(begin + limit - start, TILE))
                    cut = end if remotes[index].whole else cut
                    self._cuts.append(_Cut(begin, cut, range(first, count), dtype))
                    begin, first = cut, count - (cut < end)
            if end > begin:
                self._cuts.append(_Cut(begin, end, range(first, count), dtype))

    def _waves(self, planes: int) -> Iterator[tuple[Wave, Tensor]]:
        for turn, (begin, end, buckets, dtype) in enumerate(self._cuts):
            if (key := (turn % 2, dtype)) not in self.buffers:
                alike = (cut for cut in self._cuts[turn % 2 :: 2] if cut.dtype == dtype)
                size = max(2 * (cut.end - cut.begin + len(cut.buckets)) for cut in alike)
                self.buffers[key] = torch.empty(size, dtype=dtype, device=self._device)
            message = self.buffers[key][: planes * (end - begin) + 2 * len(buckets)]
            sums, totals = message.tensor_split([planes * (end - begin)])
            yield (
                Wave(begin, end, buckets.start, sums.view(planes, -1), totals.view(-1, 2)),
                message,
            )

    def run(
        self,
        weights: bool,
        host: Callable[[Callable[[], object]], None],
        pool: Callable[[Wave], None],
        blend: Callable[[Wave], None],
    ) -> None:
        """Calls `pool` and `blend` for each wave, and `host` with what has to run between them."""
        under_way: list[Any] = []

        def send(message: Tensor) -> None:
            under_way.append(
                torch.distributed.all_reduce(message, group=self._group, async_op=True)
            )

        def receive(wave: Wave | None) -> None:
            if wave is not None:
                host(lambda: under_way.pop(0).wait())  # under NCCL this orders the stream, no more
                blend(wave)

        before = None
        for wave, message in self._waves(2 if weights else 1):
            host(message.zero_)  # this rank may have no member in a bucket
            pool(wave)
            host(partial(send, message))
            receive(before)
            before = wave
        receive(before)
