"""Keeps schedulers right when groups come and go, since they hold numbers by group position."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..plan.tensors import Groups
from ..torch_private import LAST_RATES, chained_schedulers
from .scheduler import MultiModelScheduler

# The lists with an entry for each group, in torch's schedulers and timm's.
_RATE_LISTS = ("base_lrs", "max_lrs", "base_values")
_OTHER_LISTS = ("min_lrs", "lr_lambdas", "base_momentums", "max_momentums")
# What schedulers and Lookahead keep in the groups.
_RATE_KEYS = ("max_lr", "min_lr")
_OTHER_KEYS = (
    "max_momentum",
    "base_momentum",
    "swa_lr",
    "counter",
    "lookahead_steps",
    "mmopt_lookahead_k",
)


class Source(NamedTuple):
    """The old group whose schedule a group follows, and the ratio of their rates."""

    position: int
    scale: float = 1.0


class Registered(weakref.WeakSet[Any]):
    """An optimizer's MultiModelSchedulers. One that is copied along with it stays registered."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Registered, (list(self),)


class Schedules:
    """The schedulers of one optimizer, over one change of its groups."""

    def __init__(self, groups: Groups, given: Any, registered: Iterable[Any]) -> None:
        """Raises if a scheduler is missing, or cannot follow."""
        self._before = list(groups)
        found = list(registered)
        if given is None and not found and any("initial_lr" in group for group in groups):
            raise RuntimeError(
                "a learning-rate scheduler has used this optimizer, and it holds rates by group "
                "position: pass schedulers=[scheduler], or schedulers=[] if it is no longer in use"
            )
        if given is not None:
            found += given if isinstance(given, Iterable) else [given]
        self._schedulers = list({id(s): s for each in found for s in _parts(each)}.values())
        for scheduler in self._schedulers:
            if getattr(getattr(scheduler, "optimizer", None), "param_groups", None) is not groups:
                raise ValueError(f"{scheduler!r:.60} is not a scheduler of this optimizer")
            _refuse_unknown_lists(scheduler, len(groups))

    def _join(self, group: dict[str, Any], default_lr: Any) -> Source:
        """Puts a new group where the schedule stands, as if it had been there from the start."""
        own, starts = group["lr"], [float(other.get("initial_lr", 0)) for other in self._before]
        usable = [position for position, start in enumerate(starts) if start]
        position = min(usable, key=lambda i: own is None or starts[i] != float(own), default=0)
        leader, start = self._before[position], starts[position]
        group.update({key: leader[key] for key in _OTHER_KEYS if key in leader})
        if "max_momentum" in leader or self._having("max_momentums"):
            if "betas" in leader and "betas" in group:
                group["betas"] = (leader["betas"][0], *group["betas"][1:])
            if "momentum" in leader:
                group["momentum"] = leader["momentum"]
        if "initial_lr" not in leader or own is None:
            return Source(position)

        peaks = [scheduler.max_lrs[position] for scheduler in self._having("max_lrs")]
        if peak := leader.get("max_lr", peaks[0] if peaks else None):
            # OneCycleLR and CyclicLR ignore the optimizer's rate. A group's own is its peak.
            scale = 1.0 if own is default_lr else float(own) / float(peak)
            initial, rate = start * scale, float(leader["lr"]) * scale
        else:
            scale = float(own) / start if start else 1.0
            initial, rate = float(own), self._rate_now(float(own), start, float(leader["lr"]))
        group.update({key: leader[key] * scale for key in _RATE_KEYS if key in leader})
        for key, value in (("initial_lr", initial), ("lr", rate)):
            group[key] = own.new_full(own.shape, value) if isinstance(own, Tensor) else value
        return Source(position, scale)

    def _having(self, attribute: str) -> list[Any]:
        return [scheduler for scheduler in self._schedulers if hasattr(scheduler, attribute)]

    def _rate_now(self, start: float, leader_start: float, leader_rate: float) -> float:
        for scheduler in self._schedulers:
            if isinstance(scheduler, MultiModelScheduler):
                return start * scheduler.shape()  # The leader's rate has its model's factors too.
        # A cosine falls toward one floor from every start.
        floor = max((s.eta_min for s in self._having("eta_min") if s.last_epoch > 0), default=0)
        left = (leader_rate - floor) / (leader_start - floor) if leader_start != floor else 1.0
        return floor + (start - floor) * left

    def follow(self, groups: Groups, models: Sequence[str], default_lr: Any) -> None:
        """Schedules the groups that are new, and rewrites each scheduler's lists for them all."""
        kept = {id(group): Source(position) for position, group in enumerate(self._before)}
        sources = [kept.get(id(group)) or self._join(group, default_lr) for group in groups]
        for name in (*_RATE_LISTS, *_OTHER_LISTS):
            for scheduler in self._having(name):
                old, scales = getattr(scheduler, name), name in _RATE_LISTS
                new = [old[i] * scale if scales else old[i] for i, scale in sources]
                setattr(scheduler, name, new)
        for scheduler in self._having("warmup_lr_init"):  # timm's
            # A warm-up ends at a multiple of the group's rate, which is not always 1.
            start, old = (
                scheduler.warmup_lr_init / (scheduler.warmup_t or 1),
                scheduler.warmup_steps,
            )
            scheduler.warmup_steps = [old[i] * scale + start * (scale - 1) for i, scale in sources]
        for scheduler in self._having(LAST_RATES):
            rates = (group["lr"] for group in groups)
            setattr(
                scheduler, LAST_RATES, [r.clone() if isinstance(r, Tensor) else r for r in rates]
            )
        for scheduler in self._schedulers:
            if isinstance(scheduler, MultiModelScheduler):
                scheduler.keep_models(models)


def _parts(scheduler: Any) -> Iterator[Any]:
    """The scheduler, without Accelerate's wrapper, and those that it chains."""
    yield (scheduler := getattr(scheduler, "scheduler", scheduler))
    for inner in chained_schedulers(scheduler):
        yield from _parts(inner)


def _refuse_unknown_lists(scheduler: Any, count: int) -> None:
    if type(scheduler).__module__.partition(".")[0] in ("torch", "timm", "mmopt"):
        return
    for name, value in vars(scheduler).items():
        is_known = name in (*_RATE_LISTS, *_OTHER_LISTS, LAST_RATES)
        if isinstance(value, list | tuple) and len(value) == count and not is_known:
            raise TypeError(
                f"{type(scheduler).__name__}.{name} may have an entry for each group, and mmopt "
                "cannot know a new group's: leave it out of `schedulers`, and update or rebuild it"
            )
