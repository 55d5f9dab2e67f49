"""The settings that a population has beyond its rule's options, and the checks on them."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NoReturn, TypeAlias, TypeVar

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
"""In `grad_norms` and `clip_grad_norm`, the name of the tensors that belong to no one model."""
RATIOS = ("sharing_ratio", "sync_ratio")
_COUNTS = {
    "grad_sync_frequency": COUNT,
    "sync_frequency": COUNT,
    "gradient_accumulation_steps": COUNT,
    "warmup_steps": COUNT_OR_ZERO,
}
SETTINGS = (*RATIOS, *_COUNTS, "reduction", "use_cosine_schedule")
"""The attributes that `checked` knows."""


def checked(name: str, value: Any) -> Any:
    """The setting as a plain Python value, which any checkpoint can hold."""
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


def _check_names(argument: str, values: Any, names: Collection[str]) -> None:
    if not isinstance(values, Mapping):
        raise TypeError(f"{argument} must map model names to numbers, not be {values!r}")
    if unknown := values.keys() - set(names):
        raise ValueError(f"{argument} names {list(unknown)}, but the models are {list(names)}")


def check_weights(argument: str, weights: Any, names: Collection[str]) -> None:
    _check_names(argument, weights, names)
    for name, weight in weights.items():
        check_number(f"{argument}[{name!r}]", weight, NOT_NEGATIVE)


def normalised(weights: Mapping[str, float], names: Collection[str]) -> dict[str, float]:
    """A model that is not named has the weight 1."""
    check_weights("model_weights", weights, names)
    raw = {name: float(weights.get(name, 1)) for name in names}
    if not (total := math.fsum(raw.values())):
        raise ValueError("model_weights are all 0: give at least one model a weight")
    return {name: weight / total for name, weight in raw.items()}


def checked_limit(limit: Any, label: str = "clip_grad_norm") -> float | None:
    if limit is None:
        return None
    check_number(label, limit, LIMIT)
    return float(limit)


def checked_limits(limits: Any, names: Collection[str]) -> Limits:
    if not isinstance(limits, Mapping):
        return checked_limit(limits)
    _check_names("clip_grad_norm", {k: v for k, v in limits.items() if k != COMMON}, names)
    return {name: checked_limit(v, f"clip_grad_norm[{name!r}]") for name, v in limits.items()}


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
