"""Refuses to accumulate gradients that DDP has not averaged, and then never would."""

import weakref
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..plan.tensors import Groups, parameters_of
from .holders import live_instances


class NoSyncGuard:
    def __init__(self) -> None:
        self._wrappers: list[weakref.ref[DistributedDataParallel]] | None = None
        self._timings: dict[int, list[int]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return NoSyncGuard, ()

    def check(self, groups: Groups) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            return
        wrappers: list[Any] = [reference() for reference in self._wrappers or ()]
        if self._wrappers is None or None in wrappers:
            # DDP may wrap a model, a part of one, or a module that holds them all.
            found = live_instances(DistributedDataParallel)
            wrappers = [w for w in found if hasattr(w, "reducer") and w.process_group.size() > 1]
            self._wrappers = list(map(weakref.ref, wrappers))
        for wrapper in wrappers:
            if self._skipped_averaging(wrapper):
                ours = {id(param) for param in parameters_of(groups) if param.grad is not None}
                if not ours.isdisjoint(map(id, wrapper.parameters())):
                    raise RuntimeError(
                        "these gradients were made under no_sync(), and step() would take them out "
                        "of .grad before DDP averages them. Drop no_sync(), or leave out "
                        "gradient_accumulation_steps and call step() only after the last batch."
                    )

    def _skipped_averaging(self, wrapper: Any) -> bool:
        # The flag is also cleared by a forward pass under no_grad. The reducer's timings tell the
        # two apart: every backward pass that it averages renews them.
        timings = wrapper.reducer.get_backward_stats()
        is_renewed = any(timings) and timings != self._timings.get(id(wrapper))
        self._timings[id(wrapper)] = timings
        return not wrapper.require_forward_param_sync and not is_renewed
