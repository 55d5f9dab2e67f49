"""The tensors that the `torch` backend takes on one device."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ..plan.interface import Buckets, Launch, Stage
from ..plan.layout import NoGrad, Phase, Scaling, TensorRow
from ..plan.plan import Indices, Plan
from ..plan.structure import StepInputs
from ..plan.tensors import converted, is_plain_type, is_sharded, widest_dtype
from ..plan.workspace import Workspace
from ..torch_private import without_subclass_overrides
from .decide import Policy
from .member import Member, OptionSet
from .norm import cheapest_parts, stable_sum
from .work import TorchWork

_IDLE, _FROZEN = int(NoGrad.IDLE), int(NoGrad.FROZEN)


class TorchPartition:
    """It holds the step's tensors only between `begin` and `end`."""

    rows_suffice = False
    """Whether the rows that a sparse gradient lacks are of no concern to this kind of step."""

    def __init__(
        self, plan: Plan, workspace: Workspace, status: Tensor, positions: Indices
    ) -> None:
        self._plan, self.workspace, self.policy = plan, workspace, Policy(plan, workspace, status)
        self.squares, self.totals = self.policy.squares, self.policy.totals
        classes = (plan.classes[number] for number in plan.class_of[positions].tolist())
        option_sets = plan.option_set_of[positions].tolist()
        self._places = list(zip(positions.tolist(), classes, option_sets, strict=True))
        self._members: dict[int, Member] = {}

    def begin(self, inputs: StepInputs, tensor_options: Sequence[tuple[int, Tensor]]) -> None:
        assert inputs.grads is not None
        self.policy.begin(tensor_options)
        rows, sets = self._plan.args.rows, dict[int, OptionSet]()
        marks = rows[:, TensorRow.GRAD].tolist()
        # A Stack's parameters run Python at each access, which a plain alias of them does not.
        aliased = set(filter(is_plain_type, set(map(type, inputs.params)))) - {Tensor, Parameter}
        with without_subclass_overrides():
            params = [
                param.detach() if type(param) in aliased else param for param in inputs.params
            ]
        for at, kind, number in self._places:
            if marks[at] == _IDLE:
                continue
            if number not in sets:
                model = rows.item(at, TensorRow.MODEL)
                read = partial(self.policy.settings, number, model)
                sets[number] = OptionSet(inputs.options[at], model, read)
            param, grad, trainable = inputs.params[at], inputs.grads[at], marks[at] != _FROZEN
            entries = inputs.state.get(param, {})
            tensors = {**entries, "param": params[at], "grad": grad}
            self._members[at] = Member(at, kind, sets[number], trainable, param, entries, tensors)
            if (
                kind.storage.dtype.is_complex
                or is_sharded(param)
                or (grad is not None and grad.is_sparse)
            ):
                with torch.set_grad_enabled(bool(inputs.options[at].get("differentiable"))):
                    self._members[at].unwrap(self.rows_suffice)

    def end(self) -> None:
        for member in self._members.values():
            if member.rows:
                with torch.set_grad_enabled(bool(member.option_set.options.get("differentiable"))):
                    member.store_rows()
        self._members.clear()
        self.policy.numbers.clear()

    def sumsq(self, positions: Indices) -> list[Launch]:
        return [self._sumsq]

    @torch.no_grad()
    def _sumsq(self, queue: int) -> None:
        by_device: Any = defaultdict(lambda: defaultdict(list))
        for member in self._members.values():
            if (grad := member.tensors["grad"]) is not None:
                by_device[member.launch_class.device][member.option_set.model].append(grad)
        totals, scale = self.squares.zero_().unbind(), self.policy.numbers[Scaling.GRAD_SCALE]
        for device, by_model in by_device.items():
            parts = list(map(cheapest_parts, by_model.values()))
            norms = torch.stack(torch._foreach_norm(list(chain(*parts)), 2, widest_dtype(device)))
            squares = (converted(norms, self.squares.device, torch.float64) / scale).square_()
            sums = list(map(stable_sum, squares.split(list(map(len, parts)))))
            torch._foreach_add_([totals[model] for model in by_model], sums)

    def decide(self, phases: int) -> list[Launch]:
        if phases & Phase.DECIDE:
            return [lambda queue: self.policy.decide(has_totals=not phases & Phase.TOTALS)]
        return [lambda queue: self.policy.add_totals()] if phases & Phase.TOTALS else []

    def work(self, stage: Stage, buckets: Buckets) -> TorchWork:
        return TorchWork(self._plan, self.workspace, self._members, stage, buckets)
