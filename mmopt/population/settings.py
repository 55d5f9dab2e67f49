"""The settings that a population has beyond its rule's options."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn, TypeAlias, TypeVar

from ..engine import Action, Schedule, StepConfig
from ..optim.checkpoint import damaged
from ..optim.options import (
    COUNT,
    COUNT_OR_ZERO,
    FRACTION,
    LIMIT,
    NOT_NEGATIVE,
    check_choice,
    check_flag,
    check_number,
)

T = TypeVar("T")
Limits: TypeAlias = float | Mapping[str, float | None] | None

COMMON = "(common)"
"""The name of the tensors that belong to no one model, which are clipped as one more."""
RATIOS = ("sharing_ratio", "sync_ratio")
_COUNTS = {
    "grad_sync_frequency": COUNT,
    "sync_frequency": COUNT,
    "gradient_accumulation_steps": COUNT,
    "warmup_steps": COUNT_OR_ZERO,
}
SCALARS = (*RATIOS, *_COUNTS, "reduction", "use_cosine_schedule")
"""The settings that have one value for all models."""
_COSINE_UPDATES = 10000


class Settings:
    """Every value is checked as it is assigned, and is of a type that any checkpoint can hold."""

    sharing_ratio: float
    grad_sync_frequency: int
    reduction: str
    sync_ratio: float
    sync_frequency: int | None
    gradient_accumulation_steps: int
    warmup_steps: int
    use_cosine_schedule: bool
    clip_grad_norm: Limits
    paused: frozenset[str] = frozenset()

    def __init__(self, local: Sequence[str], names: Sequence[str], values: Mapping[str, Any]):
        """`local` are this rank's models, and `names` those of all ranks."""
        self.local = list(local)
        self.model_weights = dict.fromkeys(names, 1 / len(names))
        self._reassigned: set[str] = set()
        vars(self).update({name: self.checked(name, value) for name, value in values.items()})

    def checked(self, name: str, value: Any) -> Any:
        if name == "model_weights":
            return _normalised(value, self.model_weights)
        if name == "clip_grad_norm":
            return _checked_limits(value, self.model_weights)
        if name == "paused":
            return frozenset(value).intersection(self.model_weights)
        if name == "reduction":
            check_choice(name, value, ("mean", "sum"))
            return str(value)
        if name == "use_cosine_schedule":
            check_flag(name, value)
            return bool(value)
        if name == "sync_frequency" and value is None:
            return None
        check_number(name, value, _COUNTS.get(name, FRACTION))
        return int(value) if name in _COUNTS else float(value)

    def update(self, values: Mapping[str, Any]) -> None:
        """Takes values that have been checked."""
        vars(self).update(values)
        vars(self).pop("config", None)
        self._reassigned |= values.keys() & SCALARS

    def assign(self, name: str, value: Any) -> None:
        self.update({name: self.checked(name, value)})

    @cached_property
    def config(self) -> StepConfig:
        """What every update asks of the engine, until a setting changes."""
        schedule = Schedule(
            sharing_ratio=self.sharing_ratio,
            share_every=self.grad_sync_frequency,
            share_sum=self.reduction == "sum",
            sync_ratio=self.sync_ratio,
            sync_every=self.sync_frequency or 0,
            warmup=self.warmup_steps,
            cosine_length=(
                _COSINE_UPDATES * self.gradient_accumulation_steps * self.use_cosine_schedule
            ),
        )
        names = [*self.local, COMMON]
        return StepConfig(
            Action.UPDATE,
            limits=[self._limit_of(name) for name in names],
            weights=[self.model_weights.get(name, 0.0) for name in names],
            schedule=schedule,
            paused=[name in self.paused for name in names] if self.paused else (),
        )

    def _limit_of(self, name: str) -> float | None:
        limits = self.clip_grad_norm
        return limits.get(name) if isinstance(limits, Mapping) else limits

    def without_model(self, name: str) -> dict[str, Any]:
        """The values that change when a model leaves."""
        local, limits = [other for other in self.local if other != name], self.clip_grad_norm
        if not local:
            raise ValueError(f"{name!r} is the last model: add another before removing it")
        if isinstance(limits, Mapping):
            limits = {other: limit for other, limit in limits.items() if other != name}
        weights = _normalised({other: self.model_weights[other] for other in local}, local)
        values = {"local": local, "model_weights": weights, "clip_grad_norm": limits}
        return values | {"paused": self.paused - {name}}

    def with_model(self, name: str, limit: Any) -> dict[str, Any]:
        """The values that change when a model joins. `limit` is its `clip_grad_norm`."""
        local, limits = [*self.local, name], self.clip_grad_norm
        if limit != limits:
            each = {other: self._limit_of(other) for other in (*self.local, COMMON)} | {name: limit}
            limits = _checked_limits({k: v for k, v in each.items() if v is not None}, local)
        # The mean weight leaves every other model's default lr_factor as it is.
        weights = _normalised(self.model_weights | {name: 1 / len(self.local)}, local)
        return {"local": local, "model_weights": weights, "clip_grad_norm": limits}

    def saved(self) -> list[tuple[str, Any]]:
        """Pairs, because torch.distributed.checkpoint loads only the keys that a live dict has.

        A scalar that was never reassigned is left to the constructor of the optimizer that loads.
        The ratios have keys of their own in the groups.
        """
        names = [*sorted(self._reassigned - {*RATIOS}), "model_weights", "clip_grad_norm"]
        values = {name: getattr(self, name) for name in names}
        if self.paused:
            values["paused"] = dict.fromkeys(sorted(self.paused), True)
        return [(k, tuple(v.items()) if isinstance(v, Mapping) else v) for k, v in values.items()]

    def parsed(self, pairs: Any) -> dict[str, Any]:
        """Checks what `saved` gave. It may be loaded beside other ranks than before, or none."""
        try:
            saved = {name: dict(v) if isinstance(v, tuple | list) else v for name, v in pairs}
        except (TypeError, ValueError):
            raise damaged("its population_settings are not (name, value) pairs") from None
        if unknown := saved.keys() - {*SCALARS, "model_weights", "clip_grad_norm", "paused"}:
            raise damaged(f"it has the settings {list(unknown)}, which MultiModelOptimizer lacks")
        live = self.model_weights
        if isinstance(limits := saved.get("clip_grad_norm"), dict):
            saved["clip_grad_norm"] = {k: v for k, v in limits.items() if k in live or k == COMMON}
        weights = saved.get("model_weights", {})
        weights = checked_weights("model_weights", weights, weights)
        saved["model_weights"] = {name: weights.get(name, live[name]) for name in live}
        values = {name: self.checked(name, v) for name, v in ({"paused": ()} | saved).items()}
        if weights.keys() == live.keys():  # Normalising them again could change their last bits.
            values["model_weights"] = saved["model_weights"]
        return values


def check_names(argument: str, values: Any, names: Collection[str]) -> None:
    if not isinstance(values, Mapping):
        raise TypeError(f"{argument} must map model names to numbers, not be {values!r}")
    if unknown := values.keys() - set(names):
        raise ValueError(f"{argument} names {list(unknown)}, but the models are {list(names)}")


def checked_weights(argument: str, weights: Any, names: Collection[str]) -> dict[str, float]:
    check_names(argument, weights, names)
    for name, weight in weights.items():
        check_number(f"{argument}[{name!r}]", weight, NOT_NEGATIVE)
    return {name: float(weight) for name, weight in weights.items()}


def _normalised(weights: Mapping[str, float], names: Collection[str]) -> dict[str, float]:
    """A model that is not named has the weight 1."""
    raw = dict.fromkeys(names, 1.0) | checked_weights("model_weights", weights, names)
    if not (total := math.fsum(raw.values())):
        raise ValueError("model_weights are all 0: give at least one model a weight")
    return {name: weight / total for name, weight in raw.items()}


def _checked_limits(limits: Any, names: Collection[str]) -> Limits:
    def checked(label: str, limit: Any) -> float | None:
        if limit is not None:
            check_number(label, limit, LIMIT)
        return None if limit is None else float(limit)

    if not isinstance(limits, Mapping):
        return checked("clip_grad_norm", limits)
    check_names("clip_grad_norm", {k: v for k, v in limits.items() if k != COMMON}, names)
    return {name: checked(f"clip_grad_norm[{name!r}]", limit) for name, limit in limits.items()}


class ReadOnly(dict[str, T]):
    """A copy that refuses edits, which would have no effect, and says what to do instead."""

    def __init__(self, values: Mapping[str, T], advice: str) -> None:
        super().__init__(values)
        self._advice = advice

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"this dict is a read-only copy: {self._advice}")

    __setitem__ = __delitem__ = clear = pop = popitem = setdefault = update = _refuse

    def __ior__(self, other: Any) -> Any:  # type: ignore[override, misc]
        """So that `optimizer.model_weights |= changes` is an assignment."""
        return {**self, **other}

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
