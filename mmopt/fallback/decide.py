"""Runs the policy, and gives each set of options the numbers that follow from its decisions."""

from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..codegen.torch_ops import apply
from ..plan.layout import PRESCALE, Header, ModelArgs, ModelRow, Rates, Scaling
from ..plan.plan import Plan
from ..plan.workspace import Workspace
from ..rules.evaluate import evaluate
from ..rules.language import Node
from ..rules.policy import policy, traced_policy
from ..rules.trace import trace
from .member import Flags, Number, Numbers, Settings

_DECIDED = [column.name.lower() for column in ModelRow]
_COLUMNS = {
    column.name.lower(): column
    for table in (ModelRow, ModelArgs, Scaling, Header)
    for column in table
}


@cache
def _on_one_rank() -> dict[str, Node]:
    """The policy with its totals left in the graph, so that only the needed ones are computed."""
    return policy(SimpleNamespace(**{name: Node(name) for name in traced_policy().inputs}))


class Policy:
    """Whatever the host knows stays a Python number, and costs no call on the device."""

    def __init__(self, plan: Plan, space: Workspace, status: Tensor) -> None:
        self._plan, self._args, self._space, self._status = plan, plan.args, space, status
        self._columns, self._count = space.models.unbind(1), len(space.models)
        self.squares = space.scratch(self._count).zero_()
        self.totals = space.scratch(len(traced_policy().terms)).zero_()
        self.numbers: list[Number] = []
        self._known: dict[int, float] = {}

    @torch.enable_grad()
    def begin(self, tensor_options: Sequence[tuple[int, Tensor]]) -> None:
        self.numbers, self._known = self._args.values.tolist(), {}
        for index, option in tensor_options:
            if option.requires_grad or not self._space.on_host:
                self.numbers[index] = option.reshape(()).to(self._space.device).double()

    def _input(self, node: Node) -> Any:
        """A number if it is the same for all models; else a tensor with a value for each."""
        args, column = self._args, _COLUMNS.get(node.op)
        if isinstance(column, Header):
            return args.header[column].item()
        if isinstance(column, Scaling):
            return self.numbers[column]
        if isinstance(column, ModelArgs):
            if len(values := set(args.models[:, column].tolist())) == 1:
                return values.pop()
            first = args.offsets["model_args"] + column
            return self._space.args.view(torch.float64)[first :: len(ModelArgs)][: self._count]
        if column is None:
            found = self.totals[int(node.value)] if node.op == "sum" else self.squares
        else:
            found = self._columns[column]
        return found.item() if self._space.on_host and found.numel() == 1 else found

    def _apply(self, op: str, *args: Any) -> Any:
        if op != "total":
            return apply(self.squares, op, *args)
        (term,) = args
        return term.expand(self._count).sum() if isinstance(term, Tensor) else term * self._count

    @torch.no_grad()
    def add_totals(self) -> None:
        terms = evaluate(traced_policy().terms, self._input, self._apply)
        for total, term in zip(self.totals.unbind(), terms, strict=True):
            total.fill_(self._apply("total", term))

    @torch.no_grad()
    def decide(self, has_totals: bool) -> None:
        outputs = traced_policy().outputs if has_totals else _on_one_rank()
        values = evaluate(outputs.values(), self._input, self._apply)
        for name, value in zip(outputs, values, strict=True):
            column = self._columns[index := _COLUMNS[name]]
            if not isinstance(value, Tensor) and self._space.on_host:
                column.fill_(value)
            elif not isinstance(value, Tensor):
                self._known[index] = float(value)
            elif value is not column:
                column.copy_(value)
        known = [self._columns[index] for index in self._known]
        if known:  # For one model, this is two launches in place of a fill for each column.
            torch._foreach_zero_(known)
            torch._foreach_add_(known, list(self._known.values()))
        header, models = self._args.header, self._space.models
        if (header[Header.CLIPS] and header[Header.SKIPS]) or header[Header.CHECKSUM]:
            faults = self._columns[ModelRow.FAULTS]
            common = models[0, ModelRow.CONSECUTIVE_SKIPS], models[0, ModelRow.OUT_OF_STEP]
            flags = torch.stack([faults.amax(), *common])
            self._status[: len(flags)].copy_(flags, non_blocking=True)
            self._status[-len(faults) :].copy_(faults, non_blocking=True)

    @torch.enable_grad()
    def settings(self, option_set: int, model: int) -> Settings:
        rule, first = self._plan.rules[option_set], self._plan.first_number[option_set]
        given = self.numbers[first : first + len(Rates) + len(trace(rule).options)]
        given = list(map(float, given)) if rule.waits else given
        row, on_host = self._space.models[model], self._space.on_host or rule.waits
        values = row.tolist() if on_host else (self._known.get(i, v) for i, v in enumerate(row))
        decided = dict(zip(_DECIDED, values, strict=True))
        rate, scale = given[Rates.LR_FACTOR] * decided["rate"], decided["scale"]
        lr = decided["moves"] = given[Rates.LR] * rate
        prescale: Number = 1.0
        if not isinstance(scale, Tensor):
            prescale = PRESCALE if scale < PRESCALE else 1.0
        elif isinstance(self.numbers[Scaling.GRAD_SCALE], Tensor):
            prescale = torch.where(scale < PRESCALE, PRESCALE, 1.0)
        weight = self._args.models.item(model, ModelArgs.WEIGHT)
        others = decided["share"], decided["sync"], decided["update"]
        numbers = Numbers(lr, rate, prescale, scale / prescale, weight, *others)
        flags = Flags(*(decided[name] != 0 for name in Flags._fields))
        return Settings(flags, numbers, given, on_host)
