"""Steps a stack's tensors in place of its members', so that a step runs no Python for each member.

`param_groups` and `state` stay those of a loop, and stay the truth: the members' state entries
become rows of stacked tensors, and after any edit to either they are checked again.
"""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ..backend.workspace import is_capturing
from ..plan.plan import Plan
from ..plan.structure import Stacked, Structure
from ..plan.tensors import Groups, State, parameters_of
from ..step.mending import Unstackable
from ..step.program import Commit
from ..step.request import Request
from ..step.stepper import Grads, Stepper, Subject
from .columns import Column
from .stamps import Contents, stamp_contents

_params_of = itemgetter("params")


class _Cover:
    """The groups' parameters: whole columns, and the rest one by one."""

    def __init__(self, groups: Groups, offered: list[Column]) -> None:
        self._offered, self.params = offered, parameters_of(groups)
        self._stamp = stamp_contents(tuple(map(_params_of, groups)))
        self._held = list(map(_params_of, groups))
        left = {id(param): position for position, param in enumerate(self.params)}
        self.columns = [
            column
            for column in offered
            if len(column.members) > 1 and left.keys() >= set(map(id, column.members))
            if len(left) == len(self.params)  # or a tensor is listed twice
        ]
        positions = [[left.pop(id(member)) for member in c.members] for c in self.columns]
        self.others = [self.params[position] for position in left.values()]
        self.aliases = [member.detach() for column in self.columns for member in column.members]
        """They share the members' version counters, and torch takes them faster than a subclass."""
        self.stacked = Stacked(
            [*(column.stacked for column in self.columns), *self.others],
            [*positions, *([position] for position in left.values())],
        )

    def is_current(self, groups: Groups, offered: list[Column]) -> bool:
        is_same = self._stamp == stamp_contents(tuple(map(_params_of, groups)))
        return is_same and offered == self._offered

    def gradients(self) -> Grads | None:
        """One for each stacked tensor, or None if some column cannot be stepped as one."""
        grads = []
        for column in self.columns:
            if not (column.is_still_intact() and column.trains_alike()):
                return None
            if not column.has_own_gradients():
                grads.append(column.stacked.grad)
            elif (joined := column.joined_gradients()) is None:
                return None
            else:
                grads.append(joined)
        return grads + [param.grad for param in self.others]

    def by_position(self, grads: Grads) -> Grads:
        found: Grads = [None] * len(self.params)
        for positions, grad in zip(self.stacked.positions, grads, strict=True):
            rows = [grad] * len(positions) if grad is None or len(positions) == 1 else grad.unbind()
            for position, row in zip(positions, rows, strict=True):
                found[position] = row
        return found


class _StackedState:
    def __init__(self, cover: _Cover, state: State, plan: Plan, columns: list[Column]) -> None:
        """`plan` has checked the members one by one. `columns` is brought up to date in place."""
        if "torch" in plan.backends():
            raise Unstackable
        tensors = []
        for column, positions in zip(cover.columns, cover.stacked.positions, strict=False):
            first, *others = entries = [_tensors_in(state, member) for member in column.members]
            if len(set(plan.home_of[positions].tolist())) > 1:
                raise Unstackable
            if any(_outline(other) != _outline(first) for other in others):
                raise Unstackable
            tensors.append({key: [found[key] for found in entries] for key in first})

        by_first = {id(column.members[0]): column for column in columns}
        columns.clear()  # so that each is freed as soon as it is replaced
        self.columns = columns
        self.by_tensor = {param: state[param] for param in cover.others if param in state}
        for column, by_key in zip(cover.columns, tensors, strict=True):
            stacked = self.by_tensor[column.stacked] = {}
            for key, rows in by_key.items():
                kept = by_first.pop(id(rows[0]), None)
                self.columns.append(kept if kept and kept.holds(rows) else Column(rows))
                stacked[key] = self.columns[-1].stacked
        self.size, self._is_intact = len(self.by_tensor), True
        self._state, self._entries = state, Contents([state, *state.values()])

    def is_current(self, state: State) -> bool:
        return self._is_intact and state is self._state and self._entries.is_unchanged()

    def check_addresses(self) -> None:
        self._is_intact &= all(map(Column.is_intact, self.columns))


def _tensors_in(state: State, param: Tensor) -> dict[str, Tensor]:
    return {key: value for key, value in state.get(param, {}).items() if type(value) is Tensor}


def _outline(entries: dict[str, Tensor]) -> dict[str, Any]:
    return {key: (t.shape, t.dtype, t.device, t.layout) for key, t in entries.items()}


def _no_new_plan() -> Structure:
    """Whatever calls for a new plan may also have set one member's options apart."""
    raise Unstackable


class StackedSteps:
    def __init__(self) -> None:
        self._cover: _Cover | None = None
        self._state: _StackedState | None = None
        self._state_columns: list[Column] = []
        """They last while they hold, since a CUDA graph may have their addresses."""
        self._refused: Plan | None = None
        """The plan for members that cannot be stepped as one. They stay so while it lasts."""

    def __reduce__(self) -> tuple[Any, ...]:
        return StackedSteps, ()

    def _cover_of(self, groups: Groups, columns: list[Column]) -> _Cover:
        if self._cover is None or not self._cover.is_current(groups, columns):
            self._cover, self._state, self._refused = _Cover(groups, columns), None, None
        return self._cover

    def check_state(self) -> None:
        """Looks for state tensors that have moved, which takes too long for every step."""
        if self._state:
            self._state.check_addresses()

    def clear_gradients(self, groups: Groups, columns: list[Column]) -> None:
        cover = self._cover_of(groups, columns)
        for column in cover.columns:
            column.clear_gradients()
        for param in cover.others:
            param.grad = None

    def run(
        self,
        stepper: Stepper,
        subject: Subject,
        request: Request,
        commit: Commit,
        columns: list[Column],
    ) -> bool:
        """Returns False, having stepped nothing, if the members have to be stepped one by one."""
        cover = self._cover_of(subject.groups, columns)
        if not cover.columns or (self._refused and self._refused is stepper.plan):
            return False
        if (grads := cover.gradients()) is None:
            return False

        def run_stacked(state: _StackedState, structure: Callable[[], Structure]) -> None:
            stacked = Subject(subject.groups, state.by_tensor, structure, grads, cover.stacked)
            stepper.run(stacked, request, commit)
            torch._C._increment_version(cover.aliases)  # as the stepper has the stacked tensors'
            if len(state.by_tensor) != state.size:  # one of the others has had its first gradient
                made = {p: state.by_tensor[p] for p in cover.others if p in state.by_tensor}
                subject.state.update(made)

        if self._state and self._state.is_current(subject.state):
            try:
                run_stacked(self._state, _no_new_plan)
            except Unstackable:
                pass
            else:
                return True
        if is_capturing():
            return False
        one_by_one = subject._replace(grads=cover.by_position(grads))
        stepper.prepare(one_by_one, request)
        assert stepper.plan is not None
        self._state = None
        try:
            self._state = _StackedState(cover, subject.state, stepper.plan, self._state_columns)
            run_stacked(self._state, subject.structure)
        except Unstackable:
            stepper.prepare(one_by_one, request)
            self._state, self._state_columns, self._refused = None, [], stepper.plan
            return False
        return True
