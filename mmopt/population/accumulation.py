"""Gradients summed over a window of steps, in the optimizer's state."""

from collections.abc import Collection, Mapping
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import torch_private
from ..optim.checkpoint import damaged
from ..plan.state import EntryChecker
from ..plan.structure import Grads, StepInputs
from ..plan.tensors import is_sharded, local, placement
from ..rules.definition import Group

KEYS = SUM, BATCHES = "grad_sum", "grad_count"


def _wide(*dtypes: torch.dtype) -> torch.dtype:
    """A 16-bit sum would stop growing after a few hundred batches."""
    return reduce(torch.promote_types, dtypes, torch.float32)


class Window:
    """One call's view of the sums. Those of paused models stay as they are."""

    def __init__(self, inputs: StepInputs, paused: Collection[str]) -> None:
        self._inputs, self._state = inputs, inputs.state
        pairs = enumerate(zip(inputs.params, inputs.options, strict=True))
        self._active = {at: param for at, (param, g) in pairs if g["model_name"] not in paused}

    def sums(self) -> Grads:
        """None for a tensor that has had no gradient in this window."""
        found = (self._state.get(param, {}) for param in self._inputs.params)
        return [entries[SUM] if entries.get(BATCHES) else None for entries in found]

    def reset(self) -> None:
        """Starts a new window."""
        for param in self._active.values():
            if BATCHES in (entries := self._state.get(param, {})):
                entries[BATCHES] = 0

    def overflowing_models(self) -> list[str]:
        """Those that have a gradient that is not finite, provided that some other has none."""
        finite: dict[str, bool] = {}
        for position, param in self._active.items():
            name = self._inputs.options[position]["model_name"]
            if name and param.grad is not None and finite.get(name, True):
                finite[name] = bool(param.grad.to_dense().isfinite().all())
        return [name for name in finite if not finite[name]] if any(finite.values()) else []

    def drop_gradients(self) -> None:
        for param in self._inputs.params:
            param.grad = None

    @torch.no_grad()
    def take_gradients(self, unscale: float) -> None:
        """Adds each `.grad` to its sum and sets it to None. The engine has checked them."""
        taken = [
            (param, *self._sum_and_gradient(position, param))
            for position, param in self._active.items()
            if param.grad is not None
        ]
        if stale := [local(t) for p, t, _ in taken if not self._state.get(p, {}).get(BATCHES)]:
            torch._foreach_zero_(stale)
        if taken:
            totals, grads = [local(t) for _, t, _ in taken], [local(g) for _, _, g in taken]
            torch._foreach_add_(totals, grads, alpha=unscale)
        for param, total, _ in taken:
            entries = self._state.setdefault(param, {})
            entries[SUM], entries[BATCHES] = total, entries.get(BATCHES, 0) + 1
        self.drop_gradients()

    def _sum_and_gradient(self, position: int, param: Any) -> tuple[Tensor, Tensor]:
        grad = param.grad.to_dense() if param.grad.is_sparse else param.grad
        if placement(grad) != placement(param):
            grad = grad.redistribute(param.device_mesh, param.placements)
        total, dtype = self._state.get(param, {}).get(SUM), _wide(param.dtype, grad.dtype)
        wanted = grad.shape, dtype, grad.device
        if total is None or (total.shape, total.dtype, total.device) != wanted:
            checker = EntryChecker(param, self._inputs.label(position), loading=False)
            with torch.inference_mode(False):  # Otherwise it could not be added to outside that.
                total = torch.zeros_like(param, dtype=dtype) if total is None else total
                total = checker.tensor(SUM, total, dtype)
        return total, grad


def loaded_entries(param: Tensor, saved: Group, label: str) -> dict[str, Any]:
    if SUM not in saved and BATCHES not in saved:
        return {}
    total, batches = saved.get(SUM), saved.get(BATCHES)
    if not isinstance(batches, int) or batches < 0:
        raise damaged(f"state {BATCHES!r} of {label} is {batches!r}, which is not a count")
    dtype = _wide(param.dtype, param.grad_dtype or getattr(total, "dtype", param.dtype))
    return {SUM: EntryChecker(param, label, True).tensor(SUM, total, dtype), BATCHES: batches}


class NoSyncCheck:
    """Refuses to take gradients out of `.grad` before DDP has averaged them."""

    def __init__(self) -> None:
        self._timings: dict[int, list[int]] = {}

    def __call__(self, models: Mapping[str, Any], params: list[Tensor], group: Any) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            return
        if dist.get_world_size() == (1 if group is None else dist.get_world_size(group)):
            return  # No other rank can hold a replica.
        unseen = {
            param
            for param in params
            if param.grad is not None
            and not (is_sharded(param) or torch_private.is_fsdp1_shard(param))
        }
        modules = nn.ModuleList(model for model in models.values() if isinstance(model, nn.Module))
        for wrapper in modules.modules():
            if isinstance(wrapper, DistributedDataParallel):
                held = unseen.intersection(wrapper.parameters())
                unseen -= held
                if self._skipped_averaging(wrapper) and held:
                    raise RuntimeError(
                        "these gradients were made under no_sync(), and step() would take them out "
                        "of .grad before DDP averages them. Drop no_sync(), or leave out "
                        "gradient_accumulation_steps and call step() only after the last batch."
                    )
        if unseen:
            raise RuntimeError(
                "among several ranks, gradient_accumulation_steps has to see each model's DDP "
                "wrapper, to know of no_sync(). Pass the wrappers as the models, or leave the "
                "option out and call step() only after the last batch."
            )

    def _skipped_averaging(self, wrapper: Any) -> bool:
        # A forward pass under no_grad clears the flag too. The reducer's timings tell the two
        # apart, since every backward pass that it averages renews them.
        timings = wrapper.reducer.get_backward_stats()
        is_renewed = any(timings) and timings != self._timings.get(id(wrapper))
        self._timings[id(wrapper)] = timings
        return not wrapper.require_forward_param_sync and not is_renewed
