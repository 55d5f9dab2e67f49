"""Muon's matrices, in waves that fit one buffer. Those of one shape lie together, as a batch.

For each wave, one pass writes momenta into the buffer, batched products orthogonalise them where
they lie, and another pass applies them.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..plan.layout import Rates, TensorRow
from ..plan.plan import Bucket, Indices, Plan
from ..plan.problems import label_of
from ..plan.tensors import Groups, is_dense, local, memory_order, parameters_of, unflat
from ..rules.matrix.orthogonal import orthogonalise_, product_dtype, scratch_bytes
from ..rules.muon import SHAPE_THE_WORK, Iteration, matrix_shape, muon
from ..rules.trace import trace
from .partitions import Share
from .whole_matrices import Shards

WAVE_SIZES = {"cpu": 1 << 20, "cuda": 1 << 25}
"""Elements. A wave is larger only for one tensor, or one with its peers. The products take up to
three times as much again while they run."""
_ALIGNMENT = 64


def _limit(device: torch.device) -> int:
    return WAVE_SIZES.get(device.type, WAVE_SIZES["cuda"])


class _Batch(NamedTuple):
    """What the tensors of one batch have in common."""

    device: torch.device
    local_shape: tuple[int, ...]
    matrix: tuple[int, int]
    iteration: Iteration
    shards: Shards | None
    """None if this rank has whole matrices."""

    def orthogonalise(self, tensors: Tensor) -> None:
        if tensors.numel():
            dtype = product_dtype(tensors.device, min(self.matrix))
            most = max(1, _limit(tensors.device) // math.prod(self.matrix))
            for matrices in tensors.view(-1, *self.matrix).split(most):
                size = scratch_bytes(len(matrices), *self.matrix, self.iteration, dtype)
                scratch = matrices.new_empty(size, dtype=torch.uint8)
                orthogonalise_(matrices, self.iteration, dtype, scratch)


class _Matrix(NamedTuple):
    batch: _Batch
    cost: int
    """Its share of a wave, which is equal on all ranks."""
    order: tuple[int, ...]
    """Of its axes in memory."""
    lies_as_batched: bool


class MatrixWave(NamedTuple):
    buckets: list[Bucket]
    buffers: dict[int, Tensor]
    """By position, each laid out like its parameter."""
    memory: list[Tensor]
    orthogonalise: Callable[[], None]

    def with_buffers(self, share: Share) -> Share:
        buffers: Any = list(map(self.buffers.get, share.buckets.positions.ravel().tolist()))
        return Share(share.place, share.buckets._replace(buffers=buffers))


def matrix_positions(plan: Plan) -> list[int]:
    homes = [number for number, home in enumerate(plan.homes) if home.rule.applied_by]
    return np.flatnonzero(np.isin(plan.home_of, homes)).tolist() if homes else []


class Matrices:
    def __init__(self, plan: Plan, groups: Groups, positions: list[int]) -> None:
        self._plan, params = plan, parameters_of(groups)
        self._memory: dict[torch.device, Tensor] = plan.programs.setdefault(Matrices, {})
        """Shared by all waves of all programs."""
        self._next_owner = 0
        self._matrices = {at: self._describe(groups, at, params[at]) for at in positions}
        options = enumerate(trace(muon).options, len(Rates))
        firsts = np.unique(plan.args.rows[positions, TensorRow.OPTIONS])
        numbers = np.add.outer(firsts, [at for at, each in options if each.key in SHAPE_THE_WORK])
        values, built_for = plan.args.values, plan.args.values[numbers].tobytes()
        self.is_stale = lambda: values[numbers].tobytes() != built_for

    def __contains__(self, position: int) -> bool:
        return position in self._matrices

    def _describe(self, groups: Groups, position: int, param: Tensor) -> _Matrix:
        group, mine = groups[self._plan.group_of[position]], local(param)
        matrix = matrix_shape(tuple(param.shape), group, label_of(groups, position))
        flattens = param.ndim == 2 or group["extra_axes"] == "flatten"
        shards, cost = Shards.of(param), param.numel()
        if shards:
            # Each rank should find work in every wave.
            cost = -(-min(cost, _limit(mine.device)) // shards.owners)
            if not flattens and shards.axis is not None and shards.axis < param.ndim - 2:
                shards = None
        order = memory_order(mine) if is_dense(mine) else tuple(range(mine.ndim))
        # The order of the columns does not bear on the result, so channels_last needs no copy.
        as_batched = mine.is_contiguous() or (flattens and order[0] == 0 and not shards)
        iteration = Iteration.of(group, *matrix)
        batch = _Batch(mine.device, tuple(mine.shape), matrix, iteration, shards)
        return _Matrix(batch, cost, order, as_batched)

    def _cut(self, buckets: Sequence[Bucket]) -> Iterator[list[Bucket]]:
        """Every rank has to cut alike, so nothing here looks at a shard or a backend."""
        alike: dict[_Batch, list[tuple[Bucket, int]]] = defaultdict(list)
        for bucket in buckets:
            members = [self._matrices[at] for at in bucket.positions if at in self]
            alike[members[0].batch].append((bucket, sum(member.cost for member in members)))
        wave: list[Bucket] = []
        size = 0
        for batch, pairs in alike.items():
            limit = _limit(batch.device)
            most = max(1, limit // max(1, *(cost for _, cost in pairs)))
            for start in range(0, len(pairs), most):
                added = sum(cost for _, cost in pairs[start : start + most])
                if wave and size + added > limit:
                    yield wave
                    wave, size = [], 0
                wave += [bucket for bucket, _ in pairs[start : start + most]]
                size += added
        yield from [wave] * bool(wave)

    def waves(self, buckets: Sequence[Bucket]) -> list[MatrixWave]:
        layouts, needed = [], defaultdict[torch.device, int](int)
        for wave in self._cut(buckets):
            batches: dict[_Batch, list[int]] = defaultdict(list)
            for at in (at for bucket in wave for at in bucket.positions if at in self):
                batches[self._matrices[at].batch].append(at)
            ends, placed = defaultdict[torch.device, int](int), []
            for batch, positions in batches.items():
                start = ends[batch.device] + -ends[batch.device] % _ALIGNMENT
                end = ends[batch.device] = start + len(positions) * math.prod(batch.local_shape)
                needed[batch.device] = max(needed[batch.device], end)
                placed.append((batch, positions, slice(start, end)))
            layouts.append((wave, placed))
        for device, size in needed.items():
            if device not in self._memory or len(self._memory[device]) < size:
                self._memory[device] = torch.zeros(size, dtype=torch.float32, device=device)
        return [self._wave(*layout) for layout in layouts]

    def _wave(
        self, buckets: list[Bucket], placed: list[tuple[_Batch, list[int], slice]]
    ) -> MatrixWave:
        buffers, memory, calls = {}, [], []
        for batch, positions, where in placed:
            memory.append(self._memory[batch.device])
            tensors, apart = memory[-1][where].view(len(positions), *batch.local_shape), []
            for at, place in zip(positions, tensors.unbind(), strict=True):
                matrix, buffer = self._matrices[at], place
                if matrix.order != tuple(range(place.ndim)):
                    flat = place.view(-1)
                    memory.append(flat if matrix.lies_as_batched else torch.zeros_like(flat))
                    buffer = unflat(memory[-1], place.shape, matrix.order)
                    apart += [(buffer, place)] * (not matrix.lies_as_batched)
                buffers[at] = buffer
            call = partial(_where_needed, batch, tensors, self._plan.args.rows, np.array(positions))
            if batch.shards:
                call = partial(batch.shards.apply, batch.orthogonalise, tensors, self._next_owner)
                self._next_owner += len(positions)
            calls.append((call, apart))
        return MatrixWave(buckets, buffers, memory, partial(_run, calls))


def _where_needed(batch: _Batch, tensors: Tensor, rows: Indices, positions: Indices) -> None:
    """What a tensor without a gradient has in the buffer is never applied. Those at the ends of a
    batch are left out, which takes no copy."""
    (needed,) = (rows[positions, TensorRow.GRAD] >= 0).nonzero()
    if len(needed):
        batch.orthogonalise(tensors[needed[0] : needed[-1] + 1])


def _run(calls: Sequence[tuple[Callable[[], None], Sequence[tuple[Tensor, Tensor]]]]) -> None:
    with torch._C._DisableAutocast():
        for call, apart in calls:
            for buffer, place in apart:
                place.copy_(buffer)
            call()
            for buffer, place in apart:
                buffer.copy_(place)
