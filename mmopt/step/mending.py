"""The slow way, for the tensors that the guard could not vouch for: check, convert or create."""

from collections.abc import Sequence
from typing import Any, NamedTuple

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
from ..rules.definition import Group, Rule


class Unstackable(Exception):
    """A stacked tensor or its state is not as the kernels need it. Step its members one by one."""


class Source(NamedTuple):
    number: int
    param: Any
    grad: Any
    rule: Rule
    group: Group
    label: str


class Mending:
    """Its checks change nothing, and raise on bad input. `commit` then stores the new state."""

    def __init__(
        self,
        plan: Plan,
        groups: Groups,
        state: State,
        guarded: Sequence[Tensor],
        grads: Sequence[Tensor | None] | None,
        wants: int,
    ) -> None:
        self._plan, self._groups, self._state = plan, groups, state
        self._guarded, self._grads, self._wants = guarded, grads, wants
        self._entries: dict[int, dict[str, Any]] = {}
        self.copies: dict[int, tuple[Tensor, Tensor]] = {}
        """The gradients that kernels cannot read as they lie, each with its copy."""
        self.unfused: list[int] = []
        self.untouched: list[int] = []
        """Sources that have no gradient and cannot be used, which the step leaves alone."""

    def _source(self, number: int) -> Source:
        plan, param = self._plan, self._guarded[number]
        position = plan.first_position[number].item()
        index = plan.group_of[position].item()
        label = label_in(self._groups[index], index, position - plan.first_of_group[index])
        grad = param.grad if self._grads is None else self._grads[number]
        return Source(number, param, grad, plan.structure.rules[index], self._groups[index], label)

    def _builder(self, source: Source) -> StateBuilder:
        entries = self._state.get(source.param, {})
        return StateBuilder(source.rule, source.param, source.group, entries, source.label)

    def _refuse(self, source: Source, error: Exception) -> None:
        """Raises unless the step can do without it."""
        visits = self._plan.sources[source.number, SourceRow.VISITS]
        if source.grad is not None or visits & self._wants & Wants.SYNC:
            raise error
        self.untouched.append(source.number)

    def check_homeless(self, numbers: Sequence[int]) -> None:
        for source in map(self._source, numbers):
            if problem := param_problem(source.rule, source.param):
                self._refuse(source, problem[0](f"{source.label} {problem[1]}"))

    def start(self, numbers: Sequence[int]) -> None:
        """Makes state for sources that are sound but for having none."""
        plan, alike = self._plan, dict[tuple[int, int], list[int]]()
        groups, kinds = (
            plan.group_of[plan.first_position[numbers]],
            plan.sources[numbers, SourceRow.KIND],
        )
        for number, group, kind in zip(numbers, groups.tolist(), kinds.tolist(), strict=True):
            alike.setdefault((group, kind), []).append(number)
        for first, *rest in alike.values():
            builder = self._build(self._source(first))
            if maker := builder.maker():
                self._entries.update({number: maker(self._guarded[number]) for number in rest})
            else:
                for number in rest:
                    self._build(self._source(number))

    def check(self, numbers: Sequence[int]) -> None:
        grads_only = self._wants == Wants.WRITES_GRAD
        for source in map(self._source, numbers):
            if not grads_only and is_freed(source.param):
                problem = f"{source.label} has had its storage freed: restore it before a step"
                self._refuse(source, RuntimeError(problem))
                continue
            self._check_grad(source)
            if self._plan.sources[source.number, SourceRow.SLICES]:  # its maker checked its state
                self._plan.sources[source.number, SourceRow.STATE_PRINT] = 0
            elif _is_emptied(source) and not self._state.get(source.param):
                self.untouched.append(source.number)  # state made now would not fit it later
            elif not grads_only:
                try:
                    self._build(source)
                except ValueError as error:
                    if source.param.numel():
                        raise
                    self._refuse(source, error)  # it was offloaded by emptying it

    def _check_grad(self, source: Source) -> None:
        number, param, grad, rule, _, label = source
        if grad is not None and (problem := grad_problem(rule, param, grad)):
            raise RuntimeError(f"the gradient of {label} {problem}")
        if not self._plan.is_fused(number):
            return
        if local(param).is_neg() or (grad is not None and grad.is_sparse):
            self.unfused.append(number)
        elif grad is not None and not _is_readable(param, grad):
            placed = (
                grad.redistribute(param.device_mesh, param.placements)
                if is_sharded(param)
                else grad
            )
            dtype = grad.dtype if grad.dtype in FORMATS else torch.float32
            self.copies[number] = grad, laid_out_like(param, placed.detach(), dtype, copy=True)

    def _build(self, source: Source) -> StateBuilder:
        builder, has_grad = self._builder(source), source.grad is not None
        if has_grad and self._wants & Wants.RULE:
            builder.build()
        else:
            builder.build_idle()
        if self._wants & Wants.SLOW and (has_grad or source.param.requires_grad):
            builder.build_slow()
        self._entries[source.number] = builder.entries
        return builder

    def changes_state(self) -> bool:
        pairs = ((self._state.get(self._guarded[n], {}), new) for n, new in self._entries.items())
        return any(
            old.keys() != new.keys() or any(old[k] is not new[k] for k in old) for old, new in pairs
        )

    def commit(self) -> None:
        for number, entries in self._entries.items():
            param = self._guarded[number]
            live = (
                self._state.setdefault(param, entries)
                if entries
                else self._state.get(param, entries)
            )
            if live is not entries:
                for key in live.keys() - entries.keys():
                    del live[key]
                live.update(entries)
        if self._wants & Wants.RULE:
            self._plan.sources[list(self._entries), SourceRow.STATE_PRINT] = 0


def _is_emptied(source: Source) -> bool:
    return source.grad is None and not source.param.numel()


def _is_readable(param: Any, grad: Any) -> bool:
    if is_sharded(param) and grad.placements != param.placements:
        return False
    theirs = local(grad)
    if not is_plain(theirs) or theirs.dtype not in FORMATS or theirs._is_zerotensor():
        return False
    return is_usable(theirs) and same_layout(theirs, local(param))
