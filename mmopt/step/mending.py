"""The slow way, for the tensors that the guard could not vouch for: check, convert or create."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..plan.layout import SourceRow, Wants
from ..plan.plan import Plan
from ..plan.problems import grad_problem, is_freed, label_in, param_problem
from ..plan.state import StateBuilder, laid_out_like
from ..plan.tensors import (
    FORMATS,
    Groups,
    State,
    is_plain,
    is_sharded,
    is_usable,
    local,
    same_layout,
)


class Unstackable(Exception):
    """A stacked tensor or its state is not as the kernels need it. Step its members one by one."""


class Mending:
    """Making one changes nothing and raises on bad input. `commit` then stores the new state."""

    def __init__(
        self, plan: Plan, groups: Groups, state: State, guarded: Sequence[Tensor], wants: int
    ) -> None:
        self._plan, self._groups, self._state, self._guarded = plan, groups, state, guarded
        self._wants = wants
        self.entries: dict[int, dict[str, Any]] = {}
        self.copies: dict[int, Tensor] = {}
        """Of the gradients that kernels cannot read as they lie."""
        self.unfused: list[int] = []
        self.untouched: list[int] = []
        """Sources that have no gradient and cannot be used, which the step leaves alone."""

    def _label(self, position: int) -> str:
        number = int(self._plan.group_of[position])
        first = int(self._plan.group_of.searchsorted(number))
        return label_in(self._groups[number], number, position - first)

    def check_homeless(self, source: int, grad: Tensor | None) -> None:
        position = int(self._plan.first_position[source])
        rule = self._plan.rules[self._plan.group_of[position]]
        if problem := param_problem(rule, self._guarded[source]):
            self._refuse(source, grad, problem[0](f"{self._label(position)} {problem[1]}"))

    def _refuse(self, source: int, grad: Tensor | None, error: Exception) -> None:
        if (
            grad is not None
            or self._plan.sources[source, SourceRow.VISITS] & self._wants & Wants.SYNC
        ):
            raise error
        self.untouched.append(source)

    def check(self, source: int, grad: Tensor | None) -> None:
        plan, param = self._plan, self._guarded[source]
        position = int(plan.first_position[source])
        number, label = plan.group_of[position], self._label(position)
        rule, fused = (
            plan.structure.rules[number],
            plan.homes[plan.home_of[position]].backend != "torch",
        )
        stacked = plan.sources[source, SourceRow.SLICES]
        if self._wants != Wants.WRITES_GRAD and is_freed(param):
            freed = RuntimeError(f"{label} has had its storage freed: restore it before a step")
            return self._refuse(source, grad, freed)
        if grad is not None and (problem := grad_problem(rule, param, grad)):
            raise RuntimeError(f"the gradient of {label} {problem}")
        if fused and (local(param).is_neg() or (grad is not None and grad.is_sparse)):
            self.unfused.append(source)
        elif fused and grad is not None and not _is_readable(param, grad):
            if is_sharded(param):
                grad = grad.redistribute(param.device_mesh, param.placements)  # type: ignore[attr-defined]
            dtype = grad.dtype if grad.dtype in FORMATS else torch.float32
            self.copies[source] = laid_out_like(param, grad.detach(), dtype, copy=True)
        if stacked:
            plan.sources[source, SourceRow.STATE_PRINT] = 0  # its maker has checked its members'
        elif self._wants & ~Wants.WRITES_GRAD:
            builder = StateBuilder(
                rule, param, self._groups[number], self._state.get(param, {}), label
            )
            try:
                builder.build() if grad is not None and self._wants & Wants.RULE else builder.build_idle()
                if self._wants & Wants.SLOW and (grad is not None or param.requires_grad):
                    builder.build_slow()
            except ValueError as error:
                if grad is None and not param.numel():  # offloaded by emptying it
                    return self._refuse(source, grad, error)
                raise
            self.entries[source] = builder.entries
        return None

    def changes_state(self) -> bool:
        pairs = ((self._state.get(self._guarded[s], {}), new) for s, new in self.entries.items())
        return any(
            old.keys() != new.keys() or any(old[k] is not new[k] for k in old) for old, new in pairs
        )

    def commit(self) -> None:
        for source, entries in self.entries.items():
            param = self._guarded[source]
            if (live := self._state.get(param)) is not None:
                for key in live.keys() - entries.keys():
                    del live[key]
                live.update(entries)
            elif entries:
                self._state[param] = entries
        if self._wants & Wants.RULE:
            self._plan.sources[list(self.entries), SourceRow.STATE_PRINT] = 0


def _is_readable(param: Any, grad: Any) -> bool:
    if is_sharded(param) and grad.placements != param.placements:
        return False
    theirs = local(grad)
    if not is_plain(theirs) or theirs.dtype not in FORMATS or theirs._is_zerotensor():
        return False
    return is_usable(theirs) and same_layout(theirs, local(param))
