"""Optimizers by name."""

from typing import Any

from torch.optim import Optimizer

from . import classes
from .group_rules import BUILT_IN, LOOKAHEAD, built_in, kind_of
from .lookahead import Lookahead
from .options import COUNT, FRACTION, PER_OPTIMIZER, check_number
from .single import RuleOptimizer


def available() -> list[str]:
    """The names that `create` and `MultiModelOptimizer(rule=...)` accept."""
    return sorted([*BUILT_IN, LOOKAHEAD])


def get(name: str) -> Any:
    """The optimizer class of that name, in any letter case."""
    if not isinstance(name, str):
        raise TypeError(f"an optimizer's name must be a string, not {name!r}")
    return Lookahead if name.lower() == LOOKAHEAD else built_in(name)


def _take_lookahead(options: dict[str, Any]) -> tuple[type[RuleOptimizer], tuple[int, float]]:
    """Takes Lookahead's own out of `options`: the class that it wraps, and `k` and `alpha`."""
    check_number("k", k := options.pop("k", 5), COUNT)
    check_number("alpha", alpha := options.pop("alpha", 0.5), FRACTION)
    return kind_of(options.pop("base", "adamw")), (k, alpha)


def create(name: str, params: Any, **options: Any) -> Optimizer:
    """Builds an optimizer by name. "lookahead" wraps the one named by `base`, or "adamw"."""
    if (kind := get(name)) is not Lookahead:
        return kind(params, **options)
    base, settings = _take_lookahead(options)
    optimizer = base(params, **options)
    return Lookahead(optimizer, *settings, backend=optimizer.backend)


def resolve_rule(
    rule: str | type[RuleOptimizer], options: dict[str, Any]
) -> tuple[type[RuleOptimizer], dict[str, Any], tuple[int, float] | None]:
    """For MultiModelOptimizer: the class, its groups' defaults, and Lookahead's settings."""
    options = dict(options)
    is_lookahead = (get(rule) if isinstance(rule, str) else rule) is Lookahead
    kind, lookahead = _take_lookahead(options) if is_lookahead else (kind_of(rule), None)
    if kind in (classes.AdamW, classes.AdamW8bit):
        options.setdefault("weight_decay", 0)
    defaults = kind.bind(None, **options)
    if defaults["step_in_backward"]:
        raise ValueError("step_in_backward is for one model: give each an optimizer of its own")
    for key in ("params", *PER_OPTIMIZER):
        del defaults[key]
    return kind, defaults, lookahead
