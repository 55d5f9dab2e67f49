"""For a rule that has `ModelScalar`s: adds its sums over each model, and advances those scalars.

Kernels read the scalars as options, so these may change only after every tensor's update.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..codegen.torch_ops import apply
from ..plan.guard import GuardResult
from ..plan.interface import Work
from ..plan.layout import ModelRow, Number, Rates, TensorRow
from ..plan.plan import Indices, Plan
from ..plan.structure import StepInputs
from ..plan.workspace import Workspace
from ..rules.definition import Rule
from ..rules.evaluate import evaluate
from ..rules.trace import trace
from .reduce import reduce_by_model


class ModelSums:
    def __init__(self, plan: Plan, rule: Rule, space: Workspace) -> None:
        """`space` is that of the device where the policy runs."""
        self._rule, self._program, self._space = rule, trace(rule), space
        self._ranks, rows = plan.norm_group, plan.args.rows
        own = np.flatnonzero(np.array([each is rule for each in plan.rules])[plan.option_set_of])
        models, first, index = np.unique(rows[own, TensorRow.MODEL], True, True)
        self._index_of = np.full(len(rows), len(models))
        """By position: its model's index in `models`. Other rules' tensors share one more."""
        self._index_of[own] = index
        self._firsts, self._models = own[first].tolist(), space.upload(models)
        self._sums = space.scratch(len(models) * len(self._program.sums)).view(len(models), -1)

        options = len(Rates) + np.arange(len(self._program.options))
        numbers = np.add.outer(options, rows[own[first], TensorRow.OPTIONS]).ravel()
        self._words = space.upload(plan.args.offsets["numbers"] + len(Number) * numbers)
        self._options = space.scratch(len(numbers))
        self._option_at = dict(zip(numbers.tolist(), self._options.unbind(), strict=True))

    def has(self, positions: Indices) -> np.ndarray:
        """Whether each of these tensors has the rule."""
        return self._index_of[positions] < len(self._sums)

    def gather(self, works: Sequence[tuple[Workspace, Work]]) -> partial[None]:
        """A call that adds up the sums which these have measured."""
        parts = [
            (space.upload(self._index_of[work.positions]), work.sums[:, : self._sums.shape[1]])
            for space, work in works
            if self.has(work.positions).any()
        ]
        return partial(self._gather, parts)

    def _gather(self, parts: Sequence[tuple[Tensor, Tensor]]) -> None:
        self._sums.copy_(reduce_by_model(parts, len(self._sums) + 1)[:-1])
        if self._ranks is not None:
            torch.distributed.all_reduce(self._sums, group=self._ranks)
        # The torch backend measures even a model that skips, where the host cannot know that.
        self._sums.masked_fill_(self._space.models[self._models, ModelRow.ACTIVE, None] == 0, 0)

    def scatter(self, space: Workspace, work: Work) -> partial[None]:
        """A call that gives each of its tensors their model's sums."""
        rows = np.flatnonzero(self.has(work.positions))
        models = self._space.upload(self._index_of[work.positions[rows]])
        sums = work.sums[:, : self._sums.shape[1]]
        return partial(self._scatter, sums, space.upload(rows), models)

    def _scatter(self, sums: Tensor, rows: Tensor, models: Tensor) -> None:
        sums.index_copy_(0, rows, self._sums[models].to(sums.device))

    @torch.no_grad()
    def advance(self, inputs: StepInputs, found: GuardResult) -> None:
        """Takes the options from where the kernels did, so that a CUDA graph follows them too."""
        torch.index_select(self._space.args.view(torch.float64), 0, self._words, out=self._options)
        if given := {at: t.reshape(()) for at, t in found.on_device if at in self._option_at}:
            torch._foreach_copy_([self._option_at[at] for at in given], list(given.values()))
        leaves = {"option": self._options.view(-1, len(self._sums)), "sum": self._sums.T}
        values = evaluate(
            self._program.scalars,
            lambda node: leaves[node.op][int(node.value)],
            partial(apply, self._sums),
        )
        held = [inputs.options[at][s.key] for s in self._rule.scalars for at in self._firsts]
        torch._foreach_copy_(held, torch.cat(values).unbind())
