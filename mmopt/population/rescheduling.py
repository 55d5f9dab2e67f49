"""Keeps schedulers right when groups come and go: they hold their numbers by group position."""

import re
import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from ..plan.tensors import Groups
from .scheduler import MultiModelScheduler

# The lists with an entry per group, in torch's schedulers, timm's, and those named like them.
_RATE_LISTS = re.compile(r"(lrs?|base_values|warmup_steps)$")
_OTHER_LISTS = re.compile(r"(lambdas|momentums)$")
# What schedulers and Lookahead keep in the groups.
_RATE_KEYS = ("max_lr", "min_lr")
_OTHER_KEYS = ("max_momentum", "base_momentum", "swa_lr", "counter", "lookahead_steps")


def scheduler_types() -> list[type]:
    timm = sys.modules.get("timm.scheduler.scheduler")
    return [LRScheduler, *([timm.Scheduler] if timm else [])]


def join_schedule(
    group: dict[str, Any], others: Groups, schedulers: Sequence[Any], default_lr: Any
) -> tuple[int, float]:
    """Puts a new group where the schedule stands, as if it had been there from the start.

    Returns the position of the group whose schedule it follows, and the ratio of their rates.
    """
    own, starts = group["lr"], [float(other.get("initial_lr", 0)) for other in others]
    usable = [i for i, start in enumerate(starts) if start]
    position = min(usable, key=lambda i: own is None or starts[i] != float(own), default=0)
    leader, start = others[position], starts[position]
    group.update({key: leader[key] for key in _OTHER_KEYS if key in leader})
    if "max_momentum" in leader or any(hasattr(s, "max_momentums") for s in schedulers):
        if "betas" in leader and "betas" in group:
            group["betas"] = (leader["betas"][0], *group["betas"][1:])
        if "momentum" in leader:
            group["momentum"] = leader["momentum"]
    if "initial_lr" not in leader or own is None:
        return position, 1.0

    # OneCycleLR and CyclicLR ignore the optimizer's rate, so they ignore it here too. A rate of
    # the group's own is its peak.
    peaks = [s.max_lrs[position] for s in schedulers if hasattr(s, "max_lrs")]
    by_model = [s for s in schedulers if isinstance(s, MultiModelScheduler)]
    if peak := leader.get("max_lr", peaks[0] if peaks else None):
        scale = 1.0 if own is default_lr else float(own) / float(peak)
        initial, rate = start * scale, float(leader["lr"]) * scale
    else:
        # A cosine falls toward one floor from every start.
        floor = max((getattr(s, "eta_min", 0) for s in schedulers if _has_begun(s)), default=0)
        done = (float(leader["lr"]) - floor) / (start - floor) if start != floor else 1.0
        done = by_model[0]._shape() if by_model else done  # without the leader's own factors
        scale = float(own) / start if start else 1.0
        initial, rate = float(own), floor + (float(own) - floor) * done
    group.update({key: leader[key] * scale for key in _RATE_KEYS if key in leader})
    group["initial_lr"], group["lr"] = _like(own, initial), _like(own, rate)
    return position, scale


def _has_begun(scheduler: Any) -> bool:
    return getattr(scheduler, "last_epoch", 0) > 0


def _like(rate: Tensor | float, value: float) -> Tensor | float:
    return rate.new_full(rate.shape, value) if isinstance(rate, Tensor) else value


def follow_groups(
    scheduler: Any, count: int, sources: Sequence[tuple[int, float]], models: Sequence[str]
) -> None:
    """There were `count` groups. `sources` has, for each present one, what `join_schedule` does."""
    for name, values in list(vars(scheduler).items()):
        if not isinstance(values, list | tuple) or len(values) != count:
            continue
        if _RATE_LISTS.search(name) and name != "min_lrs":
            setattr(scheduler, name, [values[i] if k == 1 else values[i] * k for i, k in sources])
        elif _RATE_LISTS.search(name) or _OTHER_LISTS.search(name):
            setattr(scheduler, name, [values[i] for i, _ in sources])
    if isinstance(scheduler, MultiModelScheduler):
        scheduler._keep_for(models)
    if hasattr(scheduler, "_last_lr"):
        rates = (group["lr"] for group in scheduler.optimizer.param_groups)
        scheduler._last_lr = [rate.clone() if isinstance(rate, Tensor) else rate for rate in rates]
