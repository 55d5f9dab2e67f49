"""Muon's matrices, in slabs that fit one buffer. Those of one shape lie together, as a batch.

For each slab, one pass writes momenta into the buffer, batched products orthogonalise them, and
another pass applies them. That reads them where the last product leaves them, in its dtype, unless
they have to be copied back: to be dealt out to shards, transposed or scaled down.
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
from ..rules.matrix.orthogonal import holds_result, orthogonalise_, product_dtype, scratch_bytes
from ..rules.muon import SHAPE_THE_WORK, Iteration, matrix_shape, muon
from ..rules.trace import trace
from .partitions import Batch
from .whole_matrices import Shards

SLAB_SIZES = {"cpu": 1 << 20, "cuda": 1 << 25}
"""Elements. A slab is larger only for one tensor, or one with its peers. The products take up to
three times as much again as scratch memory."""
_ALIGNMENT = 9 * 256
"""Bytes. It is no power of two, so that a product's input and output do not contend for the same
sets of the cache. On Zen 5 that makes the last product a fifth faster."""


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

    @property
    def dtype(self) -> torch.dtype:
        """Of the products."""
        return product_dtype(self.device, min(self.matrix))

    def _most_at_once(self) -> int:
        return max(1, _limit(self.device) // max(1, math.prod(self.matrix)))

    def sizes(self, tensors: int, lie_as_batched: bool) -> tuple[int, int, int]:
        """The bytes of that many tensors' momenta, of their results, and of scratch memory."""
        whole = math.prod(self.shards.shape if self.shards else self.local_shape)
        elements = tensors * math.prod(self.local_shape)
        count, most = tensors * whole // max(1, math.prod(self.matrix)), self._most_at_once()
        has_out = lie_as_batched and not self.shards and count <= most
        has_out = has_out and holds_result(self.dtype, self.iteration)
        scratch = scratch_bytes(min(count, most), *self.matrix, self.iteration, self.dtype, has_out)
        return 4 * elements, has_out * self.dtype.itemsize * elements, scratch

    def orthogonalise(self, scratch: Tensor, tensors: Tensor, out: Tensor | None = None) -> None:
        if out is not None:
            matrices, out = (each.view(-1, *self.matrix) for each in (tensors, out))
            orthogonalise_(matrices, self.iteration, out.dtype, scratch, out)
        elif tensors.numel():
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


class _Placed(NamedTuple):
    """A batch, and its bytes in the memory that all slabs share."""

    batch: _Shape
    positions: list[int]
    momenta: slice
    results: slice
    """Empty if they overwrite the momenta."""


class Slab(NamedTuple):
    buckets: list[Bucket]
    momenta: dict[int, Tensor]
    results: dict[int, Tensor]
    """Both are by position, and each tensor is laid out like its parameter."""
    memory: list[Tensor]
    orthogonalise: Callable[[], None]


def with_buffers(buffers: dict[int, Tensor], batch: Batch) -> Batch:
    listed: Any = list(map(buffers.get, batch.buckets.positions.ravel().tolist()))
    return Batch(batch.place, batch.buckets._replace(buffers=listed))


def matrix_positions(plan: Plan) -> list[int]:
    classes = [number for number, each in enumerate(plan.classes) if each.rule is muon]
    return np.flatnonzero(np.isin(plan.class_of, classes)).tolist() if classes else []


class Matrices:
    def __init__(self, plan: Plan, inputs: StepInputs, positions: list[int]) -> None:
        self._plan = plan
        self._memory: dict[tuple[torch.device, str], Tensor] = plan.buffers
        """The bytes of the "buffer" and of the products' "scratch", which all kinds of step share.
        They are made before a step writes, so it cannot run out of memory halfway."""
        self._next_owner = 0
        self._matrices = {at: self._describe(inputs, at) for at in positions}
        options = enumerate(trace(muon).options, len(Rates))
        firsts = np.unique(plan.args.rows[positions, TensorRow.OPTIONS])
        numbers = np.add.outer(firsts, [at for at, each in options if each.key in SHAPE_THE_WORK])
        values, batches = plan.args.values, {each.batch for each in self._matrices.values()}

        def inputs_of_layout() -> tuple[Any, ...]:
            return values[numbers].tobytes(), [batch.dtype for batch in batches]

        built_for = inputs_of_layout()
        self.is_stale = lambda: inputs_of_layout() != built_for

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
        layouts, needed = [], defaultdict[tuple[torch.device, str], int](int)
        for slab in self._cut(buckets):
            batches: dict[_Shape, list[int]] = defaultdict(list)
            for at in (at for bucket in slab for at in bucket.positions if at in self):
                batches[self._matrices[at].batch].append(at)
            ends, placed = defaultdict[torch.device, int](int), []
            for batch, positions in batches.items():
                as_batched = all(self._matrices[at].lies_as_batched for at in positions)
                *sizes, scratch = batch.sizes(len(positions), as_batched)
                parts = []
                for size in sizes:
                    start = ends[batch.device] + -ends[batch.device] % _ALIGNMENT
                    ends[batch.device] = start + size
                    parts.append(slice(start, start + size))
                for use, size in {"buffer": ends[batch.device], "scratch": scratch}.items():
                    needed[batch.device, use] = max(needed[batch.device, use], size)
                placed.append(_Placed(batch, positions, *parts))
            layouts.append((slab, placed))
        for key, size in needed.items():
            if key not in self._memory or len(self._memory[key]) < size:
                self._memory[key] = torch.zeros(size, dtype=torch.uint8, device=key[0])
        return [self._slab(*layout) for layout in layouts]

    def _slab(self, buckets: list[Bucket], placed: list[_Placed]) -> Slab:
        momenta: dict[int, Tensor] = {}
        results: dict[int, Tensor] = {}
        memory, calls = [], []
        for batch, positions, *parts in placed:
            scratch, buffer = (self._memory[batch.device, use] for use in ("scratch", "buffer"))
            memory += [scratch, buffer]
            shape, apart = (len(positions), *batch.local_shape), []
            stacks = [buffer[parts[0]].view(torch.float32).view(shape)]
            if len(out := buffer[parts[1]]):
                stacks.append(out.view(batch.dtype).view(shape))
            for found, stack in zip((momenta, results), stacks, strict=False):
                for at, place in zip(positions, stack.unbind(), strict=True):
                    matrix, found[at] = self._matrices[at], place
                    if matrix.order != tuple(range(place.ndim)):
                        flat = place.view(-1)
                        memory.append(flat if matrix.lies_as_batched else torch.zeros_like(flat))
                        found[at] = unflat(memory[-1], place.shape, matrix.order)
                        if not matrix.lies_as_batched:
                            apart.append((found[at], place))
            work = partial(batch.orthogonalise, scratch)
            call = partial(_where_needed, work, stacks, self._plan.args.rows, np.array(positions))
            if batch.shards:
                call = partial(batch.shards.apply, work, stacks[0], self._next_owner)
                self._next_owner += len(positions)
            calls.append((call, apart))
        return Slab(buckets, momenta, momenta | results, memory, partial(_run, calls))


def _where_needed(
    work: Callable[..., None], stacks: list[Tensor], rows: Indices, positions: Indices
) -> None:
    """What a tensor without a gradient has in the buffer is never applied. Those at the ends of a
    batch are left out, which takes no copy."""
    (needed,) = (rows[positions, TensorRow.GRAD] >= 0).nonzero()
    if len(needed):
        work(*(stack[needed[0] : needed[-1] + 1] for stack in stacks))


def _run(calls: Sequence[tuple[Callable[[], None], Sequence[tuple[Tensor, Tensor]]]]) -> None:
    for call, apart in calls:
        for buffer, place in apart:
            place.copy_(buffer)
        call()
        for buffer, place in apart:
            buffer.copy_(place)
