"""The per-tensor stage, as csrc/core/prepare.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..codegen.numbers import evaluate
from ..codegen.traits import traits_of
from ..plan.interface import Stage
from ..plan.layout import ModelRow, Noise, Rates, Role
from ..plan.storage import AVERAGE_WEIGHT, COUNT
from ..plan.tensors import flat
from ..rules.definition import Rule
from ..rules.language import Node
from ..rules.trace import trace
from .decide import Decider
from .member import Flag, Member, Piece, put
from .rounding import draws, noise_key

_READS_COUNT = Role.COUNTS | Role.FROM_BUFFER
"""A stage that follows another needs it for its noise."""


def _flag(value: Any) -> Flag:
    return value != 0 if isinstance(value, Tensor) else bool(value)


def _both(a: Flag, b: Flag) -> Flag:
    return (
        a & b
        if isinstance(a, Tensor) and isinstance(b, Tensor)
        else b
        if a is True
        else a
        if b is True
        else False
    )


class Task:
    """One member in one stage. A value is a 0-d tensor where the host does not know it."""

    steps: Flag = False
    count: Any = 1.0
    coefs: Sequence[Any] = ()
    average_rate: Any = None
    key: Tensor | None = None
    buffer: Tensor | None = None

    def __init__(self, member: Member, position: int, rule: Rule, group: "GroupFacts") -> None:
        self.member, self.position, self.rule, self.facts = member, position, rule, group
        self.present, self.writable = group.present, member.trainable and group.writable
        self.gives = member.grad is not None and group.gives
        traits = traits_of(rule)
        if traits.does_anything and (
            member.grad is not None if traits.reads_grad else member.trainable
        ):
            self.steps = group.gate

    def load_grad(self, piece: Piece) -> Tensor:
        member = self.member
        buffered = self.facts.stage.roles & Role.FROM_BUFFER
        source = self.buffer if buffered else member.grad
        assert source is not None
        grad = member.widened(member.of(source, piece))
        for factor in () if buffered else self.facts.factors:
            grad = grad * (factor.to(grad.device) if isinstance(factor, Tensor) else factor)
        return grad

    def noise(self, piece: Piece, count: int, offset: int = 0) -> Sequence[Tensor | None]:
        if self.key is None:
            return [None] * count
        return draws(self.member.elements(piece), self.key + offset, count)


class GroupFacts:
    """What the members of one group have in common in one stage."""

    def __init__(
        self, stage: Stage, decider: Decider, decided: dict[str, Any], first: int, on_host: bool
    ) -> None:
        self.stage, self.decided, self.on_host = stage, decided, on_host
        self._decider, self._first = decider, first
        self.rate = self.number(Rates.LR_FACTOR) * decided["rate"]
        self.lr = self.number(Rates.LR) * self.rate
        self.present, self.gives = _flag(decided["active"]), _flag(decided["gives"])
        gate = ModelRow(stage.gate).name.lower()
        self.gate = self.present if gate == "active" else _flag(decided[gate])
        self.writable = _both(self.present, bool(stage.roles & Role.ANY_RATE) or _flag(self.lr))
        # In two halves where one float32 could underflow.
        scale = decided["scale"]
        if isinstance(scale, Tensor):
            half = torch.where(scale < 2**-100, 2.0**-100, 1.0)
            self.factors: list[Any] = [half, scale / half] if decider.options else [scale]
        else:
            self.factors = (
                [2.0**-100, scale * 2.0**100] if scale < 2**-100 else [scale] * (scale != 1)
            )

    def number(self, offset: int) -> Any:
        value = self._decider.number(self._first + offset)
        return float(value) if self.on_host else value

    def _gather(self, tasks: Sequence[Task], key: str | None) -> Any:
        if key is None or tasks[0].member.entries.get(key) is None:
            return 0.0
        found = [task.member.entries[key] for task in tasks]
        return (
            found[0].item()
            if self.on_host
            else torch.stack([t.reshape(()) for t in found]).double().detach()
        )

    def _scatter(self, tasks: Sequence[Task], key: str, new: Any, old: Any, when: Any) -> None:
        stored = [task.member.entries[key] for task in tasks]
        if self.on_host:
            put(stored[0], new, when) if when is not True else stored[0].fill_(new)
            return
        with torch.no_grad():
            new = (
                new.detach().expand_as(old)
                if isinstance(new, Tensor)
                else torch.full_like(old, new)
            )
            new = new if when is True else torch.where(when, new, old)
            torch._foreach_copy_([t.view(()) for t in stored], new.to(stored[0].dtype).unbind())

    def prepare(self, tasks: Sequence[Task], sums: Any, commit: bool, memo: dict[Any, Any]) -> None:
        """For tasks that step and are stored alike: one on the host, any number on a device."""
        first = tasks[0]
        rule, member = first.rule, first.member
        program = trace(rule)
        counts = self.stage.roles & _READS_COUNT and member.home.storage.counts
        keys = [COUNT if counts else None]
        if not rule.whole:
            keys += [
                s.key if rule.counts is not None and s.exists(member.group) else None
                for s in rule.scalars
            ]
        old = [self._gather(tasks, key) for key in keys]
        count = old[0] + 1

        def leaf(node: Node) -> Any:
            index = int(node.value)
            if node.op == "option":
                return self.number(self.stage.option_offset + index)
            if node.op in ("scalar", "sum"):
                return old[1 + index] if node.op == "scalar" else sums[index]
            return {"lr": self.lr, "step": count, "norm": self.decided["clipped_norm"]}[node.op]

        repeats = self.on_host and not (program.scalars or program.sums)
        if not repeats or (results := memo.get((self, count))) is None:
            results = evaluate(program.coefs + program.scalars, leaf)
        if repeats:
            memo[self, count] = results
        coefs, scalars = results[: len(program.coefs)], results[len(program.coefs) :]
        for key, before, after in zip(keys, old, [count, *scalars], strict=True):
            if commit and key and not self.stage.roles & Role.FROM_BUFFER:
                self._scatter(tasks, key, after, before, self.gate)
        if self.on_host:
            first.count, first.coefs = count, coefs
            return
        columns = [_each(count, len(tasks)), *(_each(c, len(tasks), member.dtype) for c in coefs)]
        for task, row in zip(tasks, zip(*columns, strict=True), strict=True):
            task.count, *task.coefs = row

    def prepare_average(self, tasks: Sequence[Task], commit: bool) -> None:
        old = self._gather(tasks, AVERAGE_WEIGHT)
        weight = 1 + self.number(Rates.EMA_DECAY) * old
        if commit:
            self._scatter(tasks, AVERAGE_WEIGHT, weight, old, self.present)
        for task, rate in zip(tasks, _each(1 / weight, len(tasks)), strict=True):
            task.average_rate = rate

    def prepare_noise(self, task: Task, seed: int, salt: float) -> None:
        member = task.member
        counter = int(Noise.SALTED) + salt + self.decided["update"]
        if (
            task.steps is not False
            and self.stage.roles & _READS_COUNT
            and member.home.storage.counts
        ):
            counter = task.count
        counter = (
            counter.to(member.param.device).long() if isinstance(counter, Tensor) else int(counter)
        )
        # Not `member.flat`, whose copy would be written back over a store to the whole tensor.
        grad = None if member.grad is None else flat(member.grad.detach(), member.axes())
        key = noise_key(counter, seed, flat(member.param.detach(), member.axes()), grad)
        task.key = key + self.stage.salt * int(Noise.STRIDE)


def _each(value: Any, count: int, dtype: torch.dtype = torch.float64) -> Sequence[Any]:
    return value.to(dtype).expand(count).unbind() if isinstance(value, Tensor) else [value] * count
