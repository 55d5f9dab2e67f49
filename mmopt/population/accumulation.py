"""Gradients summed over a window of steps, in the optimizer's state."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from ..optim.checkpoint import damaged
from ..plan.problems import grad_problem, label_of
from ..plan.state import EntryChecker
from ..plan.tensors import Groups, State, local, parameters_of, placement
from ..rules.definition import Group, Rule

SUM, BATCHES = "grad_sum", "grad_count"


def sums(params: Sequence[Tensor], state: State) -> list[Tensor | None]:
    """None for a tensor that has had no gradient in this window."""
    found = (state.get(param, {}) for param in params)
    return [entries[SUM] if entries.get(BATCHES) else None for entries in found]


def _wide(*dtypes: torch.dtype) -> torch.dtype:
    """A 16-bit sum would stop growing after a few hundred batches."""
    return reduce(torch.promote_types, dtypes, torch.float32)


def take_gradients(
    rule_of: Callable[[Group], Rule],
    groups: Groups,
    state: State,
    grad_scale: Tensor | float,
    found_inf: Tensor | float,
) -> None:
    """Adds each `.grad` to its sum, unscaled, and sets it to None. An overflow adds nothing.

    Reading a GradScaler's tensors waits for the GPU, as the scaler would if it unscaled.
    """
    params: list[Any] = parameters_of(groups)
    if found_inf:
        for param in params:
            param.grad = None
        return
    unscale = 1 / float(grad_scale)
    taken = {}
    for position, param in enumerate(params):
        if (grad := param.grad) is None:
            continue
        if grad.is_sparse or grad.shape != param.shape:
            owner = next(g for g in groups if any(p is param for p in g["params"]))
            if problem := grad_problem(rule_of(owner), param, grad):
                raise RuntimeError(f"the gradient of {label_of(groups, position)} {problem}")
            grad = grad.to_dense()
        if placement(grad) != placement(param):
            grad = grad.redistribute(param.device_mesh, param.placements)
        total, dtype = state.get(param, {}).get(SUM), _wide(param.dtype, grad.dtype)
        with torch.inference_mode(False):  # or it could never be added to outside that mode
            if total is None:
                total = torch.zeros_like(param, dtype=dtype)
            elif (total.shape, total.dtype, total.device) != (grad.shape, dtype, grad.device):
                checker = EntryChecker(param, label_of(groups, position), loading=False)
                total = checker.tensor(SUM, total, dtype)
        taken[param] = total, grad

    if not taken:
        return
    totals, grads = ([local(t) for t in column] for column in zip(*taken.values(), strict=True))
    stale = [t for p, t in zip(taken, totals, strict=True) if not state.get(p, {}).get(BATCHES)]
    with torch.no_grad():
        if stale:
            torch._foreach_zero_(stale)
        torch._foreach_add_(totals, grads, alpha=unscale)
    for param, (total, _) in taken.items():
        entries = state.setdefault(param, {})
        entries[SUM], entries[BATCHES] = total, entries.get(BATCHES, 0) + 1
        param.grad = None


def window_resets(state: State) -> list[Any]:
    """The calls that start a new window."""
    counting = (each for each in state.values() if isinstance(each, dict) and BATCHES in each)
    return [partial(each.__setitem__, BATCHES, 0) for each in counting]


def loaded_entries(param: Tensor, saved: Group, label: str) -> Mapping[str, Any]:
    if SUM not in saved and BATCHES not in saved:
        return {}
    batches = saved.get(BATCHES)
    if not isinstance(batches, int) or batches < 0:
        raise damaged(f"state {BATCHES!r} of {label} is {batches!r}, which is not a count")
    total = saved.get(SUM)
    dtype = _wide(param.dtype, param.grad_dtype or getattr(total, "dtype", param.dtype))
    return {SUM: EntryChecker(param, label, True).tensor(SUM, total, dtype), BATCHES: batches}
