"""Runs the policy, calling the device only for what the host does not know."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..codegen.numbers import evaluate
from ..plan.args import StepArgs
from ..plan.layout import Header, ModelArgs, ModelRow, Scaling, Status
from ..plan.workspace import Workspace
from ..rules.language import Node
from ..rules.policy import traced_policy

_REMEMBERED = ("update", "norm", "skipped", "faults", "consecutive_skips", "active")


class Decider:
    """A value is a number if it is the same for all models, else a tensor with one for each."""

    def __init__(self, args: StepArgs, workspace: Workspace, status: Tensor) -> None:
        self._args, self._space, self._status = args, workspace, status
        self._policy, self._count = traced_policy(), len(workspace.models)
        self.squares = workspace.scratch(self._count).zero_()
        self.totals = workspace.scratch(len(self._policy.terms)).zero_()
        self.decided: dict[str, Any] = {}
        self.options: Mapping[int, Tensor] = {}
        """Those that are tensors, by the index of their Number."""
        self.is_alone = self.is_held = False
        """Whether no other partition reads the table; whether the host has set its HELD."""

    def number(self, index: int) -> Any:
        option = self.options.get(index)
        if option is None or (self._space.on_host and not option.requires_grad):
            return self._args.values[index].item()
        return option.reshape(()).to(self._space.device).double()

    def _column(self, values: Tensor) -> Any:
        return values.item() if self._space.on_host and self._count == 1 else values

    def _input(self, node: Node) -> Any:
        name, args = node.op.upper(), self._args
        if name in Header.__members__:
            return args.header[Header[name]]
        if name in Scaling.__members__:
            return self.number(Scaling[name])
        if name in ModelArgs.__members__:
            known = args.models[:, ModelArgs[name]]
            if self._count == 1 or (known == known[0]).all():
                return known[0]
            first = args.offsets["model_args"] + ModelArgs[name]
            return self._space.args.view(torch.float64)[first :: len(ModelArgs)][: self._count]
        if name == "HELD" and not self.is_held:
            return 0
        return self._column(
            self.squares if name == "SQUARES" else self._space.models[:, ModelRow[name]]
        )

    def _total(self, index: int) -> Any:
        (term,) = evaluate([self._policy.terms[index]], self._input)
        return term.expand(self._count).sum() if isinstance(term, Tensor) else term * self._count

    def add_totals(self) -> None:
        for index in range(len(self.totals)):
            self.totals[index].fill_(self._total(index))

    def decide(self, has_totals: bool) -> None:
        read: dict[str, Any] = {}

        def leaf(node: Node) -> Any:
            if node.op == "sum":
                return (
                    self._column(self.totals[int(node.value)])
                    if has_totals
                    else self._total(int(node.value))
                )
            return read.setdefault(node.op, self._input(node))

        outputs = self._policy.outputs
        self.decided = dict(zip(outputs, evaluate(list(outputs.values()), leaf), strict=True))
        models, header = self._space.models, self._args.header
        for name, value in self.decided.items():
            kept = not self.is_alone or (
                name in _REMEMBERED and (name != "update" or header[Header.GIVEN_UPDATE])
            )
            if kept and value is not read.get(name):
                column = models[:, ModelRow[name.upper()]]
                column.copy_(value.detach()) if isinstance(value, Tensor) else column.fill_(value)
        if (header[Header.CLIPS] and header[Header.SKIPS]) or header[Header.CHECKSUM]:
            faults, common = models[:, ModelRow.FAULTS], models[0]
            news = [faults.amax(), common[ModelRow.CONSECUTIVE_SKIPS], common[ModelRow.OUT_OF_STEP]]
            assert len(news) == len(Status)
            self._status.copy_(torch.cat([torch.stack(news), faults]), non_blocking=True)

    def read_table(self) -> None:
        """Takes up what another partition decided."""
        models = self._space.models
        self.decided = {name: models[:, ModelRow[name.upper()]] for name in self._policy.outputs}

    def of_model(self, model: int, on_host: bool) -> dict[str, Any]:
        found = {
            k: v.expand(self._count)[model] if isinstance(v, Tensor) else v
            for k, v in self.decided.items()
        }
        return {name: float(value) for name, value in found.items()} if on_host else found
