"""Gradients summed over a window of steps, in the optimizer's state."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..optim.checkpoint import damaged
from ..plan.state import EntryChecker
from ..plan.survey import grad_problem, label_of
from ..plan.tensors import Groups, State, parameters_of
from ..rules.definition import Group, Rule

SUM, BATCHES = "grad_sum", "grad_count"


def sums(params: Sequence[Tensor], state: State) -> list[Tensor | None]:
    """None for a tensor that has had no gradient in this window."""
    found = (state.get(param, {}) for param in params)
    return [entries[SUM] if entries.get(BATCHES) else None for entries in found]


def _conformed(param: Tensor, value: Any, label: str, loading: bool) -> Tensor:
    dtype = param.grad_dtype or getattr(value, "dtype", param.dtype)  # None allows any
    return EntryChecker(param, label, loading).tensor(SUM, value, dtype)


def take_gradients(
    rule: Rule, groups: Groups, state: State, grad_scale: Tensor | float, found_inf: Tensor | float
) -> None:
    """Adds each `.grad` to its sum, unscaled, and sets it to None. An overflow adds nothing.

    Reading a GradScaler's tensors waits for the GPU, as the scaler would if it unscaled.
    """
    if found_inf:
        for param in parameters_of(groups):
            param.grad = None
        return
    unscale = 1 / float(grad_scale)
    taken = []
    for position, param in enumerate(parameters_of(groups)):
        if (grad := param.grad) is None:
            continue
        if grad.is_sparse or grad.shape != param.shape:
            if problem := grad_problem(rule, param, grad):
                raise RuntimeError(f"the gradient of {label_of(groups, position)} {problem}")
            grad = grad.to_dense()
        total = state.get(param, {}).get(SUM)
        if total is None:
            total = torch.zeros_like(param, dtype=grad.dtype)
        elif (total.shape, total.dtype, total.device) != (grad.shape, grad.dtype, grad.device):
            total = _conformed(param, total, label_of(groups, position), loading=False)
        taken.append((param, total, grad))

    starting, continuing = ([], []), ([], [])  # type: ignore[var-annotated]
    for param, total, grad in taken:
        entries = state.setdefault(param, {})
        batches = entries.get(BATCHES, 0)
        totals, grads = continuing if batches else starting
        totals.append(total)
        grads.append(grad)
        entries[SUM], entries[BATCHES] = total, batches + 1
        param.grad = None
    with torch.no_grad():
        if starting[0]:
            torch._foreach_copy_(*starting)
            if unscale != 1:
                torch._foreach_mul_(starting[0], unscale)
        if continuing[0]:
            torch._foreach_add_(*continuing, alpha=unscale)


def start_window(state: State) -> None:
    for entries in state.values():
        if BATCHES in entries:
            entries[BATCHES] = 0


def loaded_entries(param: Tensor, saved: Group, label: str) -> Mapping[str, Any]:
    if SUM not in saved and BATCHES not in saved:
        return {}
    batches = saved.get(BATCHES)
    if not isinstance(batches, int) or batches < 0:
        raise damaged(f"state {BATCHES!r} of {label} is {batches!r}, which is not a count")
    return {SUM: _conformed(param, saved.get(SUM), label, loading=True), BATCHES: batches}
