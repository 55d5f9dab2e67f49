"""Keeps the plan true: asks the guard, and mends whatever it has found."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ..backend import native
from ..backend.choice import assign
from ..backend.workspace import is_capturing
from ..plan.guard import Findings
from ..plan.layout import NoGrad, Seen, TensorRow, Wants
from ..plan.plan import Plan
from ..plan.storage import AVERAGE, AVERAGE_WEIGHT
from ..plan.structure import Stacked, Structure
from ..plan.tensors import Groups, State, local, parameters_of
from ..rules.definition import Rule
from .interrupts import Uninterrupted
from .mending import Mending, Unstackable

Grads = list[Tensor | None]

_MOST_ROUNDS = 16
"""A new plan takes three: to place, to make state, and to find all well."""
_OTHER_TENSOR = int(Seen.OTHER_TENSOR)


class Subject(NamedTuple):
    """What a step works on."""

    groups: Groups
    state: State
    structure: Callable[[], Structure]
    """Called only for a new plan."""
    grads: Grads | None = None
    """For each guarded tensor, in place of `.grad`."""
    stacked: Stacked | None = None
    """`state` is then by these tensors. Another list of positions makes a new plan."""


Read: TypeAlias = tuple[Plan, Findings, Grads | None, list[tuple[Tensor, Tensor]]]
"""The last two are the gradients to use, and those of them that are copies, each after its own."""


def _refuse_capture() -> None:
    if is_capturing():
        raise RuntimeError(
            "this step has to create state or tables, which a CUDA graph cannot hold: "
            "run one step on the same parameters before capturing"
        )


def _drop_idle_averages(groups: Groups, state: State) -> None:
    """Where `ema_decay` is None again. No step visits a frozen tensor, to drop its own."""
    if any(AVERAGE in entries for entries in state.values() if type(entries) is dict):
        for param in parameters_of([group for group in groups if group.get("ema_decay") is None]):
            for key in (AVERAGE, AVERAGE_WEIGHT):
                state.get(param, {}).pop(key, None)


class Planner:
    def __init__(self, backend: str) -> None:
        self.backend = backend
        self.plan: Plan | None = None

    def read(self, subject: Subject, wants: int) -> Read:
        """Leaves every row that the step needs up to date, or raises with no state changed."""
        groups, state, _, grads, stacked = subject
        plan, found = self.plan, None
        if plan is not None and plan.stacked_positions is (stacked and stacked.positions):
            found = plan.guard.read(groups, state, stacked and stacked.tensors, grads, wants)
        if plan and found:
            _, _, unplaced, stateless, doubtful, overlapping, _, seen = found
            if not (unplaced or stateless or doubtful or overlapping or seen & _OTHER_TENSOR):
                return plan, found, grads, []
        # State that is made in inference mode could never be updated outside it.
        with Uninterrupted(), torch.inference_mode(False):
            return self._mend(subject, wants, found and Findings(*found))

    def _mend(self, subject: Subject, wants: int, found: Findings | None) -> Read:
        groups, state, _, grads, stacked = subject
        params, plan, old_plan = parameters_of(groups), self.plan, self.plan
        guarded = stacked.tensors if stacked else params
        settled: set[int] = set()
        untouched: list[int] = []
        copies: dict[int, tuple[Tensor, Tensor]] = {}
        for _ in range(_MOST_ROUNDS):
            if not (found and plan) or plan.is_outgrown(found, params):
                plan, settled, untouched = self._new_plan(subject, params), set(), []
            elif (
                unplaced := [s for s in found.unplaced if s not in settled]
            ) or plan.awaits_remotes:
                mending = Mending(plan, groups, state, guarded, grads, wants)
                mending.check_homeless(self._place(plan, unplaced, groups, params))
                untouched += mending.untouched
            elif (doubtful := [s for s in found.doubtful if s not in settled]) or found.stateless:
                mending = Mending(plan, groups, state, guarded, grads, wants)
                mending.check(doubtful)
                mending.start(found.stateless)
                if is_capturing() and mending.changes_state():
                    _refuse_capture()
                mending.commit()
                if copies := copies | mending.copies:
                    given = subject.grads or [tensor.grad for tensor in guarded]
                    grads = [copies[s][1] if s in copies else grad for s, grad in enumerate(given)]
                untouched += mending.untouched
                # The guard never vouches for a subclass or a sparse gradient, and need not.
                settled.update(source for source in doubtful if not plan.is_fused(source))
                plan.unplace(mending.unfused)
            elif found.overlapping:  # blocks would race; torch takes them in turn
                plan.unplace(found.overlapping)
            else:
                if untouched:
                    plan.args.rows[np.isin(plan.source_of, untouched), TensorRow.GRAD] = NoGrad.IDLE
                if plan is not old_plan and wants & Wants.RULE:
                    _drop_idle_averages(groups, state)
                return plan, found, grads, list(copies.values())
            settled.update(untouched)
            read = plan.guard.read(groups, state, stacked and stacked.tensors, grads, wants)
            found = read and Findings(*read)
        if stacked:
            raise Unstackable
        raise RuntimeError("the optimizer's tensors keep changing during step(), in another thread")

    def _new_plan(self, subject: Subject, params: list[Tensor]) -> Plan:
        _refuse_capture()
        structure, guard_type = subject.structure(), native.guard_type()
        self.plan = plan = Plan(subject.groups, params, structure, subject.stacked, guard_type)
        if any(group.get("ema_decay") is not None for group in subject.groups):
            # An average that has begun goes on, though its tensor was frozen since.
            guarded = enumerate(subject.stacked.tensors if subject.stacked else params)
            frozen = ((source, tensor) for source, tensor in guarded if not tensor.requires_grad)
            if begun := [s for s, tensor in frozen if AVERAGE in subject.state.get(tensor, ())]:
                self._place(plan, begun, subject.groups, params)
        return plan

    def _place(
        self, plan: Plan, sources: list[int], groups: Groups, params: list[Tensor]
    ) -> list[int]:
        _refuse_capture()
        named = self.backend not in ("auto", "torch")
        types = {local(param).device.type for param in params} if named else set()

        @cache
        def backend_for(rule: Rule, device: torch.device) -> str:
            return assign(self.backend, rule, device, types)

        homeless = plan.place(sources, groups, params, backend_for)
        if plan.stacked_positions and "torch" in plan.backends():
            self.plan = None
            raise Unstackable
        return homeless
