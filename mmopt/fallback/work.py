"""A stage as a loop over buckets: share, apply the rule, sync and average, piece by piece."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..codegen.traits import traits_of
from ..plan.interface import Buckets, Launch, Stage, Wave
from ..plan.layout import Header, Role, Status
from ..plan.plan import Plan
from ..plan.tensors import flat, memory_order, unflat
from ..plan.workspace import Workspace
from ..rules import spikes
from . import operators
from .bundle import Bundle, Piece, pieces, put
from .jobs import Job, jobs_of
from .member import Member
from .pool import Pool
from .task import BUFFER, Task


class _InWave(NamedTuple):
    """The elements of a bucket, from `begin` to `end` in `order`, that one wave carries."""

    job: Job
    order: tuple[int, ...]
    begin: int
    end: int
    sums: Tensor
    totals: Tensor


class TorchWork:
    def __init__(
        self,
        plan: Plan,
        space: Workspace,
        members: dict[int, Member],
        stage: Stage,
        buckets: Buckets,
    ) -> None:
        """`members` is filled at each step."""
        self._plan, self._space, self._all_members, self._stage = plan, space, members, stage
        self._buckets: list[list[int]] = buckets.positions.tolist()
        self.positions = buckets.positions.ravel()
        listed = self.positions.tolist()
        self._buffers = dict(zip(listed, buckets.buffers or (), strict=False))
        rules = (stage.rule or plan.classes[at].rule for at in set(plan.class_of[listed].tolist()))
        sums = max(traits_of(rule).sums for rule in rules)
        self.sums = space.scratch(len(listed) * sums).view(len(listed), sums).zero_()
        self._sums_of = dict(zip(listed, self.sums.unbind(), strict=True)) if sums else {}
        self._stream: list[list[int]] = [] if buckets.stream is None else buckets.stream.tolist()
        self._remote_of = {
            at: b.remote or 0 for b in plan.buckets if self._stream for at in b.positions
        }
        self._wave: Any = None
        self._arriving: dict[tuple[int, bool], Tensor] = {}
        """The targets of the buckets that waves have cut, until their last part is there."""

    def within(self, wave: Wave) -> "TorchWork":
        part = copy(self)
        part._wave = wave
        return part

    def measure(self) -> list[Launch]:
        return [self._zero_sums, partial(self._run, False)] if self._sums_of else []

    def update(self) -> list[Launch]:
        launches: list[Launch] = [partial(self._run, True)]
        return [*launches, self._flag_skips] if self._stage.roles & Role.FINDS_SPIKES else launches

    def _flag_skips(self, queue: int) -> None:
        """It flags every step from the first skip on, so that no later copy hides one."""
        members = filter(None, map(self._all_members.get, self.positions.tolist()))
        if counts := [m.entries[spikes.SKIPS] for m in members if spikes.SKIPS in m.entries]:
            flag = self._space.status[Status.SKIPPED_TENSOR]
            flag.copy_(torch.stack(counts).amax(), non_blocking=True)

    def pool(self, weights: bool) -> list[Launch]:
        return [partial(self._send, weights)]

    def _update(self, job: Job, tasks: list[Task]) -> None:
        for task in tasks:
            task.prepare(self._sums_of, commit=True)
        for piece in job.pieces():
            target = self._target(job, tasks, piece, weights=False)
            for task in tasks:
                task.step(piece, target)
            target = self._target(job, tasks, piece, weights=True)
            for task in tasks:
                task.sync(piece, target)
                task.average(piece)
        for bundle in job.bundles:
            bundle.finish()

    def _measure(self, job: Job, tasks: list[Task]) -> None:
        measuring = [task for task in tasks if task.traits.sums and task.steps is not False]
        for task in measuring:
            task.prepare(self._sums_of, commit=False)
        for piece in job.pieces() if measuring else ():
            target = self._target(job, tasks, piece, weights=False)
            for task in measuring:
                task.measure(piece, target, self._sums_of)

    def _target(self, job: Job, tasks: list[Task], piece: Piece, weights: bool) -> Tensor | None:
        """What this piece's weights or gradients are blended toward, if that is due."""
        first = job.bundles[0]
        if not (tasks[0].syncs if weights else tasks[0].shares):
            return None
        if job.received is not None:
            return job.received if piece is None else first.flat(job.received)[piece]
        if len(tasks) == first.peers == 1:
            return None
        return _pooled(tasks, piece, weights).target(self._divides(weights))

    def _divides(self, weights: bool) -> bool:
        return weights or not self._plan.args.header[Header.SHARE_SUM]

    @torch.no_grad()
    def _run(self, updates: bool, queue: int) -> None:
        run = self._update if updates else self._measure
        for job in (
            self._local_jobs(updates) if self._wave is None else self._received_jobs(updates)
        ):
            records = updates and any(bundle.differentiable for bundle in job.bundles)
            with torch.enable_grad() if records else nullcontext():
                run(job, self._tasks(job))

    def _tasks(self, job: Job) -> list[Task]:
        return [Task(self._plan, self._space, self._stage, bundle) for bundle in job.bundles]

    def _members(self, positions: Sequence[int]) -> list[Member]:
        """Those that take part in this step."""
        members = [member for member in map(self._all_members.get, positions) if member]
        for member in members if self._buffers else ():
            member.tensors[BUFFER] = self._buffers[member.position]
        return [each for each in members if each.option_set.settings.flags.active is not False]

    def _local_jobs(self, updates: bool) -> Iterator[Job]:
        if len(self._buckets[0]) > 1:
            return jobs_of([members for members in map(self._members, self._buckets) if members])
        singles = self._members(self.positions.tolist())
        if updates and self._stage.rule is None:
            singles = operators.step_lists(singles)
        return jobs_of([[member] for member in singles])

    def _zero_sums(self, queue: int) -> None:
        """Of the buckets that begin in this wave, or of all."""
        by_bucket, wave = self.sums.view(len(self._buckets), -1), self._wave
        ends = (
            [bisect_left(self._stream, [at]) for at in (wave.begin, wave.end)] if wave else [None]
        )
        by_bucket[slice(*ends)].zero_()

    def _in_wave(self) -> Iterator[_InWave]:
        wave: Wave = self._wave
        for positions, (offset, number) in zip(self._buckets, self._stream, strict=True):
            remote = self._plan.remotes[self._remote_of[positions[0]]]
            size, start = math.prod(remote.shape), offset - wave.begin
            if (
                -max(1, size) < start
                and offset < wave.end
                and (members := self._members(positions))
            ):
                job = Job([Bundle([member]) for member in members])
                begin, end = max(0, -start), min(size, wave.end - offset)
                sums = wave.sums[:, start + begin : start + end]
                totals = wave.totals[number - wave.first_bucket]
                yield _InWave(job, remote.order, begin, end, sums, totals)

    @torch.no_grad()
    def _send(self, weights: bool, queue: int) -> None:
        for job, order, begin, end, sums, totals in self._in_wave():
            param, tasks = job.bundles[0].param, self._tasks(job)
            is_cut = job.can_cut() and memory_order(param) == order
            for piece in pieces(begin, end, param.device) if is_cut else [None]:
                pool, elements = _pooled(tasks, piece, weights), piece or slice(begin, end)
                rows = sums[:, elements.start - begin : elements.stop - begin]
                for row, values in zip(rows, (pool.total, pool.weight), strict=False):
                    is_whole = piece is None and isinstance(values, Tensor) and values.ndim
                    put(row, flat(values, order)[elements] if is_whole else values, True)
                put(totals[0], 0.0 if weights else pool.weight, True)
                put(totals[1], pool.members, True)

    def _received_jobs(self, updates: bool) -> Iterator[Job]:
        """A bucket that waves cut is worked on once, when its last part has arrived."""
        for job, order, begin, end, sums, totals in self._in_wave():
            weights, first = len(sums) > 1, job.bundles[0]
            pool = Pool(sums[0], sums[1] if weights else totals[0], totals[1])
            target: Any = pool.target(self._divides(weights))
            if end - begin < (size := first.param.numel()):
                key = first.first.position, updates
                whole = self._arriving.pop(key) if begin else target.new_empty(size)
                whole[begin:end], target = target, whole
                if end < size:
                    self._arriving[key] = whole
                    continue
            yield job._replace(received=unflat(target, first.param.shape, order))


def _pooled(tasks: Sequence[Task], piece: Piece, weights: bool) -> Pool:
    first = tasks[0].bundle
    like = first.view("param", piece)
    dtype = max((task.bundle.dtype for task in tasks), key=lambda each: each.itemsize)
    pool = Pool(torch.zeros_like(like[0] if first.peers > 1 else like, dtype=dtype))
    for task in tasks:
        if (counts := task.flags.active if weights else task.gives) is not False:
            values = task.bundle.load_param(piece) if weights else task.load_grad(piece)
            pool.add(values, task.numbers.weight, counts, task.bundle.peers, screens=weights)
    return pool
