"""Muon's matrices, in slabs that fit one buffer. Those of one shape lie together, as a batch.

For each slab, one pass writes momenta into the buffer, batched products orthogonalise them where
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
from ..plan.structure import StepInputs
from ..plan.tensors import is_dense, local, memory_order, unflat
from ..rules.matrix.orthogonal import orthogonalise_, product_dtype, scratch_bytes
from ..rules.muon import SHAPE_THE_WORK, Iteration, matrix_shape, muon
from ..rules.trace import trace
from .partitions import Batch
from .whole_matrices import InPlace, Shards

SLAB_SIZES = {"cpu": 1 << 20, "cuda": 1 << 25}
"""Elements. A slab is larger only for one tensor, or one with its peers. The products take up to
three times as much again as scratch memory."""
_ALIGNMENT = 64


def _limit(device: torch.device) -> int:
    return SLAB_SIZES.get(device.type, SLAB_SIZES["cuda"])


class _Shape(NamedTuple):
    """What the tensors of one batch have in common."""

    device: torch.device
    local_shape: tuple[int, ...]
    matrix: tuple[int, int]
    iteration: Iteration
    shards: Shards | None
    """None if this rank has whole matrices."""

    def _most_at_once(self) -> int:
        return max(1, _limit(self.device) // max(1, math.prod(self.matrix)))

    def scratch_bytes(self, tensors: int) -> int:
        whole = math.prod(self.shards.shape if self.shards else self.local_shape)
        count = min(self._most_at_once(), tensors * whole // max(1, math.prod(self.matrix)))
        dtype = product_dtype(self.device, min(self.matrix))
        return scratch_bytes(count, *self.matrix, self.iteration, dtype)

    def orthogonalise(self, scratch: Tensor, tensors: Tensor) -> None:
        if tensors.numel():
            dtype = product_dtype(tensors.device, min(self.matrix))
            if scratch.device != tensors.device:  # FSDP2 has offloaded these shards.
                size = scratch_bytes(self._most_at_once(), *self.matrix, self.iteration, dtype)
                scratch = tensors.new_empty(size, dtype=torch.uint8)
            for matrices in tensors.view(-1, *self.matrix).split(self._most_at_once()):
                orthogonalise_(matrices, self.iteration, dtype, scratch)


class _Matrix(NamedTuple):
    batch: _Shape
    cost: int
    """Its share of a slab, which is equal on all ranks."""
    order: tuple[int, ...]
    """Of its axes in memory."""
    lies_as_batched: bool


class Slab(NamedTuple):
    buckets: list[Bucket]
    buffers: dict[int, Tensor]
    """By position, each laid out like its parameter."""
    memory: list[Tensor]
    orthogonalise: Callable[[], None]

    def with_buffers(self, batch: Batch) -> Batch:
        buffers: Any = list(map(self.buffers.get, batch.buckets.positions.ravel().tolist()))
        return Batch(batch.place, batch.buckets._replace(buffers=buffers))


def matrix_positions(plan: Plan) -> list[int]:
    classes = [number for number, each in enumerate(plan.classes) if each.rule is muon]
    return np.flatnonzero(np.isin(plan.class_of, classes)).tolist() if classes else []


class Matrices:
    def __init__(self, plan: Plan, inputs: StepInputs, positions: list[int]) -> None:
        self._plan = plan
        self._memory: dict[tuple[torch.device, torch.dtype], Tensor] = plan.cache.setdefault(
            Matrices, {}
        )
        """The float32 buffer and the products' scratch bytes, which all kinds of step share.
        They are made before a step writes, so it cannot run out of memory halfway."""
        self._next_owner = 0
        self._matrices = {at: self._describe(inputs, at) for at in positions}
        options = enumerate(trace(muon).options, len(Rates))
        firsts = np.unique(plan.args.rows[positions, TensorRow.OPTIONS])
        numbers = np.add.outer(firsts, [at for at, each in options if each.key in SHAPE_THE_WORK])
        values, built_for = plan.args.values, plan.args.values[numbers].tobytes()
        self.is_stale = lambda: values[numbers].tobytes() != built_for

    def __contains__(self, position: int) -> bool:
        return position in self._matrices

    def split(self, buckets: Sequence[Bucket]) -> tuple[list[Bucket], list[Bucket]]:
        """The buckets that have none of these matrices, and those that have one."""
        found: tuple[list[Bucket], list[Bucket]] = [], []
        for bucket in buckets:
            found[any(at in self for at in bucket.positions)].append(bucket)
        return found

    def _describe(self, inputs: StepInputs, position: int) -> _Matrix:
        param, group = inputs.params[position], inputs.options[position]
        mine = local(param)
        matrix = matrix_shape(tuple(param.shape), group, inputs.label(position))
        flattens = param.ndim == 2 or group["extra_axes"] == "flatten"
        shards, cost = Shards.of(param), param.numel()
        if shards:
            # Each rank should find work in every slab.
            cost = -(-min(cost, _limit(mine.device)) // shards.owners)
            if not flattens and shards.axis is not None and shards.axis < param.ndim - 2:
                shards = None
        order = memory_order(mine) if is_dense(mine) else tuple(range(mine.ndim))
        # The order of the columns does not bear on the result, so channels_last needs no copy.
        as_batched = mine.is_contiguous() or (flattens and order[0] == 0 and not shards)
        iteration = Iteration.of(group, *matrix)
        batch = _Shape(mine.device, tuple(mine.shape), matrix, iteration, shards)
        return _Matrix(batch, cost, order, as_batched)

    def _cut(self, buckets: Sequence[Bucket]) -> Iterator[list[Bucket]]:
        """Every rank has to cut alike, so nothing here looks at a shard or a backend."""
        alike: dict[_Shape, list[tuple[Bucket, int]]] = defaultdict(list)
        for bucket in buckets:
            members = [self._matrices[at] for at in bucket.positions if at in self]
            alike[members[0].batch].append((bucket, sum(member.cost for member in members)))
        slab: list[Bucket] = []
        size = 0
        for batch, pairs in alike.items():
            limit = _limit(batch.device)
            most = max(1, limit // max(1, *(cost for _, cost in pairs)))
            for start in range(0, len(pairs), most):
                added = sum(cost for _, cost in pairs[start : start + most])
                if slab and size + added > limit:
                    yield slab
                    slab, size = [], 0
                slab += [bucket for bucket, _ in pairs[start : start + most]]
                size += added
        if slab:
            yield slab

    def slabs(self, buckets: Sequence[Bucket]) -> list[Slab]:
        layouts, needed = [], defaultdict[tuple[torch.device, torch.dtype], int](int)
        for slab in self._cut(buckets):
            batches: dict[_Shape, list[int]] = defaultdict(list)
            for at in (at for bucket in slab for at in bucket.positions if at in self):
                batches[self._matrices[at].batch].append(at)
            ends, placed = defaultdict[torch.device, int](int), []
            for batch, positions in batches.items():
                start = ends[batch.device] + -ends[batch.device] % _ALIGNMENT
                end = ends[batch.device] = start + len(positions) * math.prod(batch.local_shape)
                sizes = {torch.float32: end, torch.uint8: batch.scratch_bytes(len(positions))}
                for dtype, size in sizes.items():
                    needed[batch.device, dtype] = max(needed[batch.device, dtype], size)
                placed.append((batch, positions, slice(start, end)))
            layouts.append((slab, placed))
        for (device, dtype), size in needed.items():
            if (device, dtype) not in self._memory or len(self._memory[device, dtype]) < size:
                self._memory[device, dtype] = torch.zeros(size, dtype=dtype, device=device)
        return [self._slab(*layout) for layout in layouts]

    def _slab(self, buckets: list[Bucket], placed: list[tuple[_Shape, list[int], slice]]) -> Slab:
        buffers, memory, calls = {}, [], []
        for batch, positions, where in placed:
            memory += [self._memory[batch.device, dtype] for dtype in (torch.uint8, torch.float32)]
            work = partial(batch.orthogonalise, memory[-2])
            tensors, apart = memory[-1][where].view(len(positions), *batch.local_shape), []
            for at, place in zip(positions, tensors.unbind(), strict=True):
                matrix, buffer = self._matrices[at], place
                if matrix.order != tuple(range(place.ndim)):
                    flat = place.view(-1)
                    memory.append(flat if matrix.lies_as_batched else torch.zeros_like(flat))
                    buffer = unflat(memory[-1], place.shape, matrix.order)
                    if not matrix.lies_as_batched:
                        apart.append((buffer, place))
                buffers[at] = buffer
            call = partial(_where_needed, work, tensors, self._plan.args.rows, np.array(positions))
            if batch.shards:
                call = partial(batch.shards.apply, work, tensors, self._next_owner)
                self._next_owner += len(positions)
            calls.append((call, apart))
        return Slab(buckets, buffers, memory, partial(_run, calls))


def _where_needed(work: InPlace, tensors: Tensor, rows: Indices, positions: Indices) -> None:
    """What a tensor without a gradient has in the buffer is never applied. Those at the ends of a
    batch are left out, which takes no copy."""
    (needed,) = (rows[positions, TensorRow.GRAD] >= 0).nonzero()
    if len(needed):
        work(tensors[needed[0] : needed[-1] + 1])


def _run(calls: Sequence[tuple[Callable[[], None], Sequence[tuple[Tensor, Tensor]]]]) -> None:
    for call, apart in calls:
        for buffer, place in apart:
            place.copy_(buffer)
        call()
        for buffer, place in apart:
            buffer.copy_(place)
