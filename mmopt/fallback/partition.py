"""The tensors that the `torch` backend takes on one device."""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..plan.interface import Buckets, Launch, Stage
from ..plan.layout import NoGrad, Phase, Scaling, TensorRow
from ..plan.plan import Indices, Plan
from ..plan.structure import StepInputs
from ..plan.tensors import is_dense, is_plain, is_sharded
from ..plan.workspace import Workspace
from .decide import Decider
from .member import Member, piece_size, pieces
from .norm import squares_on_device, squares_on_host
from .work import TorchWork


class TorchPartition:
    """`rows_suffice` says that a sparse gradient's other rows are of no concern to this step."""

    def __init__(
        self,
        plan: Plan,
        workspace: Workspace,
        status: Tensor,
        positions: Indices,
        rows_suffice: bool,
    ) -> None:
        self.plan, self.workspace, self._positions = plan, workspace, positions
        self._rows_suffice = rows_suffice
        self.decider = Decider(plan.args, workspace, status)
        self.squares, self.totals = self.decider.squares, self.decider.totals
        self.members: dict[int, Member] = {}
        self.differentiable = False
        self._works: list[TorchWork] = []

    def begin(self, inputs: StepInputs, on_device: Sequence[tuple[int, Tensor]]) -> None:
        plan, marks = self.plan, self.plan.args.rows[:, TensorRow.GRAD]
        positions = self._positions[marks[self._positions] != NoGrad.IDLE]
        frozen = (marks == NoGrad.FROZEN).tolist()
        self.differentiable = any(
            inputs.options[at].get("differentiable") for at in positions.tolist()
        )
        self.decider.options, self.decider.decided = dict(on_device), {}
        assert inputs.grads is not None
        with torch.set_grad_enabled(self.differentiable):
            for at, number in zip(
                positions.tolist(), plan.class_of[positions].tolist(), strict=True
            ):
                param: Any = inputs.params[at]
                grad: Any = inputs.grads[at]
                if is_sharded(grad):
                    grad = grad.redistribute(param.device_mesh, param.placements)
                sparse = grad is not None and grad.is_sparse
                entries, dense = inputs.state.get(param, {}), None if sparse else grad
                member = Member(plan.classes[number], inputs.options[at], param, dense, entries)
                member.trainable = not frozen[at]
                self.members[at] = self._with_sparse(member, grad) if sparse else member

    def _with_sparse(self, member: Member, grad: Tensor) -> Member:
        home, group, param = member.home, member.group, member.owner
        storage, skips_rows = home.storage, home.rule.sparse
        simple = not (storage.master_key or storage.coded or storage.averages or param.is_complex())
        if not (self._rows_suffice and simple and skips_rows and skips_rows(group)):
            return Member(home, group, param, grad.to_dense(), member.entries)
        member.trainable = True
        member.narrow_to_rows(grad.coalesce(), [s.key for s in home.rule.slots if s.exists(group)])
        return member

    def end(self) -> None:
        """Gradients must be free to go."""
        with torch.set_grad_enabled(self.differentiable):
            for member in self.members.values():
                member.finish()
        self.members, self.decider.options, self.decider.decided = {}, {}, {}
        for work in self._works:
            work.tasks.clear()
            work.listed.clear()

    def sumsq(self, positions: Indices) -> list[Launch]:
        return [self._sumsq]

    @torch.no_grad()
    def _sumsq(self, queue: int) -> None:
        parts: dict[tuple[int, torch.dtype, torch.device], list[Tensor]] = {}
        models = self.plan.args.rows[:, TensorRow.MODEL].tolist()
        for at, member in self.members.items():
            if (grad := member.grad) is not None and (size := grad.numel()):
                cuts = size > piece_size(grad.device) and is_plain(grad) and is_dense(grad)
                whole = grad.as_strided((size,), (1,)) if cuts else grad
                found = [whole[piece] for piece in pieces(0, size, grad.device)] if cuts else [grad]
                parts.setdefault((models[at], member.dtype, grad.device), []).extend(found)
        self.squares.zero_()
        scale = self.decider.number(Scaling.GRAD_SCALE)
        squares = squares_on_host if self.workspace.on_host else squares_on_device
        for (model, dtype, _), grads in parts.items():
            self.squares[model].add_(squares(grads, dtype) / scale**2)

    def decide(self, phases: int) -> list[Launch]:
        return [partial(self._decide, phases)] if phases & ~Phase.SQUARES else []

    @torch.no_grad()
    def _decide(self, phases: int, queue: int) -> None:
        if phases & Phase.DECIDE:
            self.decider.decide(has_totals=not phases & Phase.TOTALS)
        else:
            self.decider.add_totals()

    def work(self, stage: Stage, buckets: Buckets) -> TorchWork:
        self._works.append(TorchWork(self.plan, self.decider, weakref.proxy(self), stage, buckets))
        return self._works[-1]
