"""The walk over buckets and pieces, as csrc/core/tile.h."""

from collections.abc import Callable, Iterator
from copy import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..codegen.traits import traits_of
from ..plan.interface import Buckets, Launch, Stage, Wave
from ..plan.layout import Header, ModelArgs, Noise, Role, TensorRow
from ..plan.plan import Plan
from ..plan.storage import AVERAGE
from ..plan.tensors import is_dense, is_plain, memory_order
from . import operators
from .apply import run_average, run_traced, run_whole
from .decide import Decider
from .member import Member, Piece, piece_size, pieces
from .norm import stable_sum
from .pool import Pool, blend
from .prepare import GroupFacts, Task


class Job(NamedTuple):
    """One piece across the members of one bucket."""

    bucket: int
    tasks: list[Task]
    piece: Piece


class TorchWork:
    def __init__(
        self, plan: Plan, decider: Decider, partition: Any, stage: Stage, buckets: Buckets
    ) -> None:
        self._plan, self._decider, self._partition, self._stage = plan, decider, partition, stage
        self._buckets: list[list[int]] = buckets.positions.tolist()
        self._stream = None if buckets.stream is None else buckets.stream.tolist()
        self.positions = buckets.positions.ravel()
        self._index = {at: index for index, at in enumerate(self.positions.tolist())}
        self._buffers = buckets.buffers
        rules = {stage.rule or plan.classes[home].rule for home in plan.class_of[self.positions]}
        self._waits = any(rule.waits for rule in rules)
        sums = max(traits_of(rule).sums for rule in rules)
        self.sums = (
            partition.workspace.scratch(len(self.positions) * sums)
            .view(-1 if sums else len(self.positions), sums)
            .zero_()
        )
        self.tasks: dict[int, Task] = {}
        self.listed: dict[tuple[GroupFacts, torch.device], list[Member]] = {}
        """Members that torch's own operators take."""
        self._wave: Wave | None = None

    def within(self, wave: Wave) -> "TorchWork":
        part = copy(self)
        part._wave = wave
        return part

    def _launch(self, method: Callable[..., None], *arguments: Any) -> list[Launch]:
        def launch(queue: int) -> None:
            with torch.set_grad_enabled(self._partition.differentiable):
                method(*arguments)

        return [launch]

    def measure(self) -> list[Launch]:
        return self._launch(self._prepare, False) + self._launch(self._measure)

    def pool(self, weights: bool) -> list[Launch]:
        return self._launch(self._prepare, False) + self._launch(self._pool_out, weights)

    def update(self) -> list[Launch]:
        return self._launch(self._prepare, True) + self._launch(self._update)

    def _beginning_here(self) -> Iterator[tuple[int, Member]]:
        for number, positions in enumerate(self._buckets):
            offset, remote = self._stream[number] if self._stream else (0, None)
            if self._wave is None or self._wave.begin <= offset < self._wave.end:
                for at in positions:
                    if (member := self._partition.members.get(at)) is not None:
                        if remote is not None:
                            member.order = self._plan.remotes[remote].order
                        yield at, member

    def _prepare(self, commit: bool) -> None:
        plan, stage, decider = self._plan, self._stage, self._decider
        differentiable, rows = self._partition.differentiable, plan.args.rows
        on_host = self._waits or (self._partition.workspace.on_host and not differentiable)
        if not decider.decided:
            decider.read_table()
        alone = stage.rule is None and self._stream is None and len(self._buckets[0]) == 1
        may_list = alone and commit and not differentiable and self._buffers is None
        known: dict[int, tuple[GroupFacts, bool]] = {}
        alike: dict[Any, list[Task]] = {}
        groups, made = plan.option_set_of.tolist(), []
        for at, member in self._beginning_here():
            number, rule = groups[at], stage.rule or member.home.rule
            if number not in known:
                decided = decider.of_model(rows[at, TensorRow.MODEL], on_host)
                facts = GroupFacts(stage, decider, decided, plan.first_number[number], on_host)
                known[number] = facts, may_list and operators.takes_group(rule, member.group, facts)
            facts, lists = known[number]
            if lists and operators.takes_member(member, facts):
                self.listed.setdefault((facts, member.param.device), []).append(member)
            elif facts.present is not False:
                made.append(task := Task(member, at, rule, facts))
                task.buffer = self._buffers and self._buffers[self._index[at]]  # type: ignore[assignment]
                self.tasks[at] = task
                averages = stage.roles & Role.AVERAGES and member.home.storage.averages
                key = facts, task.steps is not False, bool(averages and AVERAGE in member.entries)
                alike.setdefault((*key, at if on_host else member.home), []).append(task)
        memo: dict[Any, Any] = {}
        for (facts, steps, averages, _), tasks in alike.items():
            if steps:
                sums: Any = ()
                if self.sums.numel():
                    found = [self.sums[self._index[task.position]] for task in tasks]
                    sums = found[0].tolist() if on_host else torch.stack(found, 1)
                facts.prepare(tasks, sums, commit, memo)
            if averages:
                facts.prepare_average(tasks, commit)
        for task in made:
            if commit and task.member.home.storage.noise and task.member.param.numel():
                seed = int(rows[task.position, TensorRow.SEED])
                task.facts.prepare_noise(task, seed, plan.args.header[Header.SALT].item())

    def _pieces(self, number: int, tasks: list[Task]) -> list[Piece]:
        first = tasks[0].member.param
        size = first.numel()
        whole = self._buffers is not None or any(task.rule.whole for task in tasks)
        if self._wave is not None and self._stream is not None:
            offset = self._stream[number][0]
            begin, end = max(0, self._wave.begin - offset), min(size, self._wave.end - offset)
            return [None] * (begin < end) if whole else [*pieces(begin, end, first.device)]
        if whole or size <= piece_size(first.device) or self._partition.differentiable:
            return [None]
        params = [task.member.param for task in tasks]
        flat = all(
            is_plain(p) and is_dense(p) and memory_order(p) == memory_order(first) for p in params
        )
        return [*pieces(0, size, first.device)] if flat else [None]

    def _jobs(self) -> Iterator[Job]:
        for number, positions in enumerate(self._buckets if self.tasks else ()):
            if tasks := [self.tasks[at] for at in positions if at in self.tasks]:
                yield from (Job(number, tasks, piece) for piece in self._pieces(number, tasks))

    def _in_wave(self, job: Job) -> tuple[list[Tensor], Tensor]:
        """Where this piece lies in each row of the wave's sums, and its bucket's totals."""
        assert self._wave is not None and self._stream is not None
        wave, (offset, number), member = self._wave, self._stream[job.bucket], job.tasks[0].member
        elements, start = member.elements(job.piece), offset - wave.begin
        rows = wave.sums[:, start + elements.start : start + elements.stop]
        return [member.shaped(row, job.piece) for row in rows], wave.totals[
            number - wave.first_bucket
        ]

    def _gathered(self, job: Job, weights: bool) -> Pool:
        models, rows = self._plan.args.models, self._plan.args.rows
        terms = (
            (
                task.member.load_param(job.piece) if weights else task.load_grad(job.piece),
                models[rows[task.position, TensorRow.MODEL], ModelArgs.WEIGHT].item(),
                counts,
            )
            for task in job.tasks
            if (counts := task.present if weights else task.gives) is not False
        )
        first = job.tasks[0].member
        wide = any(task.member.dtype == torch.float64 for task in job.tasks)
        zeros = torch.zeros_like(
            first.of(first.param, job.piece), dtype=torch.float64 if wide else torch.float32
        )
        return Pool.of(terms, zeros, screens=weights)

    def _pool_out(self, weights: bool) -> None:
        for job in self._jobs():
            (sums, *importance), totals = self._in_wave(job)
            pool = self._gathered(job, weights)
            sums.copy_(pool.total), (importance or totals)[0].copy_(pool.weight)
            totals[1].copy_(pool.members)

    def _target(self, job: Job, role: Role) -> Tensor | None:
        """What this piece is blended toward, if that is due."""
        if self._wave is None and len(job.tasks) == 1:
            return None
        weights = role == Role.SYNCS
        due = job.tasks[0].facts.decided["sync" if weights else "share_due"]
        if not self._stage.roles & role or not (isinstance(due, Tensor) or due):
            return None
        if self._wave is not None:
            (sums, *importance), totals = self._in_wave(job)
            pool = Pool(sums, (importance or totals)[0], totals[1])
        else:
            pool = self._gathered(job, weights)
        return pool.target(weights or not self._plan.args.header[Header.SHARE_SUM])

    def _gradients(self, job: Job) -> Iterator[tuple[Task, Any]]:
        """The scaled and shared gradient of each member that steps."""
        target = self._target(job, Role.SHARES)
        for task in job.tasks:
            if task.steps is not False:
                grad = task.load_grad(job.piece) if traits_of(task.rule).reads_grad else None
                ratio = task.facts.decided["share"]
                shares = target is not None and (isinstance(ratio, Tensor) or ratio)
                yield task, blend(grad, target, ratio) if shares else grad  # type: ignore[arg-type]

    @torch.no_grad()
    def _measure(self) -> None:
        measured = set()
        for job in self._jobs():
            for task, grad in self._gradients(job):
                if (
                    terms := run_traced(task, job.piece, grad, True)
                    if traits_of(task.rule).sums
                    else ()
                ):
                    sums = [stable_sum(torch.as_tensor(t).to(grad).expand_as(grad)) for t in terms]
                    row = self.sums[self._index[task.position], : len(terms)]
                    if task.position not in measured:
                        measured.add(task.position)
                        row.zero_()
                    row += torch.stack(sums).to(row.device)

    def _update(self) -> None:
        for (facts, _), members in self.listed.items():
            operators.step_lists(members, facts)
        for job in self._jobs():
            for task, grad in self._gradients(job):
                if task.rule.whole:
                    run_whole(task, grad)
                else:
                    run_traced(task, job.piece, grad, False)
            target = self._target(job, Role.SYNCS)
            for task in job.tasks:
                if target is not None and task.writable is not False:
                    value = blend(
                        task.member.load_param(job.piece), target, task.facts.decided["sync"]
                    )
                    noise = task.noise(job.piece, 1, Noise.SYNC)[0]
                    task.member.store_param(job.piece, value, noise, task.writable)
                if task.average_rate is not None:
                    run_average(task, job.piece)
