"""Checks the tensors that the guard could not vouch for, and converts or creates their state."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..plan.layout import Need, Unplaced
from ..plan.plan import Plan
from ..plan.problems import grad_problem, is_freed, param_problem
from ..plan.state import StateBuilder, laid_out_like, zero_state
from ..plan.storage import AVERAGE, AVERAGE_WEIGHT
from ..plan.structure import StepInputs
from ..plan.tensors import FORMATS, is_addressable, is_sharded, local, same_layout
from .signals import call_at_once


class SlowPath:
    """Nothing changes before `commit`, so bad input raises with the optimizer as it was."""

    def __init__(self, plan: Plan, inputs: StepInputs, needs: int) -> None:
        self._plan, self._inputs, self._needs = plan, inputs, needs
        self._new_state: dict[int, dict[str, Any]] = {}
        self.grad_copies: dict[int, Tensor] = {}
        """Copies of the gradients that kernels cannot read as they lie."""
        self.unfused: list[int] = []
        """The positions that no kernel can take."""
        self.left_alone: list[int] = []
        """The positions that cannot be used, and that the step can do without."""

    def _grad(self, at: int) -> Any:
        return self._inputs.grads[at] if self._inputs.grads and self._needs & Need.GRAD else None

    def _is_trainable(self, at: int) -> bool:
        param, grads = self._inputs.params[at], self._inputs.grads
        return param.requires_grad or (grads[at] if grads else param.grad) is not None

    def check(self, suspects: Sequence[int]) -> list[int]:
        """Raises if the step cannot run. Returns the positions whose state is to be looked at."""
        plan, inputs, sound = self._plan, self._inputs, []
        reads_weights = self._needs & Need.MASTER
        for at in suspects:
            param, grad = inputs.params[at], self._grad(at)
            rule = plan.declared_rules[plan.option_set_of[at]]
            if plan.kind_of[at] == Unplaced.UNUSABLE and (problem := param_problem(rule, param)):
                raise problem[0](f"{inputs.label(at)} {problem[1]}")
            if reads_weights and is_freed(param):
                message = f"{inputs.label(at)} has had its storage freed: restore it before a step"
                self._leave_alone(at, RuntimeError(message))
                continue
            if grad is not None and (fault := grad_problem(rule, param, grad)):
                raise RuntimeError(f"the gradient of {inputs.label(at)} {fault}")
            if plan.classes[plan.class_of[at]].backend != "torch":
                self._prepare_for_kernels(at, param, grad)
            if grad is None and not param.numel() and not inputs.state.get(param):
                self.left_alone.append(at)  # It has no values now, and may get some later.
            elif reads_weights and (self._is_trainable(at) or inputs.state.get(param)):
                sound.append(at)
        return sound

    def _leave_alone(self, at: int, error: Exception) -> None:
        is_synced = self._needs & Need.SYNC and any(at in b.positions for b in self._plan.buckets)
        if self._grad(at) is not None or is_synced:
            raise error
        self.left_alone.append(at)

    def _prepare_for_kernels(self, at: int, param: Any, grad: Any) -> None:
        if local(param).is_neg() or (grad is not None and grad.is_sparse):
            self.unfused.append(at)
        elif grad is not None and not _is_readable(param, grad):
            if is_sharded(param):
                grad = grad.redistribute(param.device_mesh, param.placements)
            dtype = grad.dtype if grad.dtype in FORMATS else torch.float32
            self.grad_copies[at] = laid_out_like(param, grad.detach(), dtype, copy=True)

    def make_state(self, checked: Sequence[int], stateless: list[int]) -> None:
        plan, inputs, one_by_one = self._plan, self._inputs, list[int]()
        for at in checked:
            steps = self._needs & Need.RULE and self._grad(at) is not None
            is_new = steps and not inputs.state.get(inputs.params[at])
            (stateless if is_new else one_by_one).append(at)
        alike: dict[tuple[int, int], list[int]] = defaultdict(list)
        for at in stateless:
            alike[id(inputs.options[at]), plan.kind_of[at]].append(at)
        for positions in alike.values():
            found, options = plan.classes[plan.class_of[positions[0]]], inputs.options[positions[0]]
            params = [inputs.params[at] for at in positions]
            states = zero_state(found.rule, found.storage, options, params)
            if states is None or self._needs & Need.SLOW:
                one_by_one += positions
            else:
                self._new_state.update(zip(positions, states, strict=True))
        for at in one_by_one:
            try:
                self._new_state[at] = self._built(at)
            except ValueError as error:
                if inputs.params[at].numel():
                    raise
                self._leave_alone(at, error)  # It was offloaded by emptying it.

    def _built(self, at: int) -> dict[str, Any]:
        plan, inputs, has_grad = self._plan, self._inputs, self._grad(at) is not None
        param, rule = inputs.params[at], plan.declared_rules[plan.option_set_of[at]]
        entries = inputs.state.get(param, {})
        builder = StateBuilder(rule, param, inputs.options[at], entries, inputs.label(at))
        if has_grad and self._needs & Need.RULE:
            builder.build()
        else:
            builder.build_idle()
        if self._needs & Need.SLOW and self._is_trainable(at):
            builder.build_slow()
        return builder.entries

    def changes_state(self) -> bool:
        for at, new in self._new_state.items():
            old = self._inputs.state.get(self._inputs.params[at], {})
            if old.keys() != new.keys() or any(old[key] is not new[key] for key in old):
                return True
        return False

    def commit(self) -> None:
        """A dict that is there already is refilled, since a wrapper may hold it."""
        params, state = self._inputs.params, self._inputs.state
        for at, entries in sorted(self._new_state.items()):
            live = state.setdefault(params[at], entries) if entries else state.get(params[at])
            if live is not None and live is not entries:
                call_at_once([live.clear, partial(live.update, entries)])


def drop_idle_averages(inputs: StepInputs) -> None:
    """Frees the averages whose `ema_decay` is None again. No step visits a frozen tensor's."""
    if any(AVERAGE in entries for entries in inputs.state.values() if type(entries) is dict):
        for param, options in zip(inputs.params, inputs.options, strict=True):
            if options.get("ema_decay") is None and (entries := inputs.state.get(param)):
                call_at_once([partial(entries.pop, key, None) for key in (AVERAGE, AVERAGE_WEIGHT)])


def _is_readable(param: Any, grad: Any) -> bool:
    if is_sharded(param) and grad.placements != param.placements:
        return False
    theirs = local(grad)
    return is_addressable(theirs) and theirs.dtype in FORMATS and same_layout(theirs, local(param))
