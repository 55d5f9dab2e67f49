"""Optimizers by name."""

from typing import Any

from torch.optim import Optimizer

from . import classes
from .group_rules import BUILT_IN, unknown_name
from .lookahead import Lookahead
from .options import COUNT, FRACTION, PER_OPTIMIZER, check_number
from .single import RuleOptimizer

_LOOKAHEAD = "lookahead"


def available() -> list[str]:
    """The names that `create` and `MultiModelOptimizer(rule=...)` accept."""
    return sorted([*BUILT_IN, _LOOKAHEAD])


def get(name: str) -> Any:
    """The optimizer class of that name, in any letter case."""
    if not isinstance(name, str):
        raise TypeError(f"an optimizer's name must be a string, not {name!r}")
    if name.lower() not in available():
        raise unknown_name(name, available())
    return BUILT_IN.get(name.lower(), Lookahead)


def _check_runs_anywhere(kind: type[RuleOptimizer], host: str) -> None:
    if kind.needs_own_methods:
        raise ValueError(
            f"{kind.__name__} needs its own {kind.needs_own_methods}, which {host} lacks: "
            f"use one {kind.__name__} for each model, or another rule"
        )


def _unwrap(
    kind: str | type[RuleOptimizer], options: dict[str, Any]
) -> tuple[type[RuleOptimizer], dict[str, Any], tuple[int, float] | None]:
    """The class that updates, its options, and `k` and `alpha` if Lookahead wraps it."""
    found = kind if isinstance(kind, type) else get(kind)
    options, lookahead = dict(options), None
    if found is Lookahead:
        lookahead = options.pop("k", 5), options.pop("alpha", 0.5)
        check_number("k", lookahead[0], COUNT)
        check_number("alpha", lookahead[1], FRACTION)
        base = options.pop("base", "adamw")
        found = base if isinstance(base, type) else get(base)
    if not issubclass(found, RuleOptimizer):
        raise TypeError(f"{found.__name__} is not a rule: give a name, or a RuleOptimizer subclass")
    if lookahead:
        _check_runs_anywhere(found, "Lookahead")
    return found, options, lookahead


def create(name: str, params: Any, **options: Any) -> Optimizer:
    """Builds an optimizer by name. "lookahead" wraps the one named by `base`, or "adamw"."""
    kind, options, lookahead = _unwrap(name, options)
    optimizer = kind(params, **options)
    return Lookahead(optimizer, *lookahead, backend=optimizer.backend) if lookahead else optimizer


def resolve_rule(
    rule: str | type[RuleOptimizer], options: dict[str, Any]
) -> tuple[type[RuleOptimizer], dict[str, Any], tuple[int, float] | None]:
    """For MultiModelOptimizer: the class, its groups' defaults, and Lookahead's settings."""
    kind, options, lookahead = _unwrap(rule, options)
    _check_runs_anywhere(kind, "MultiModelOptimizer")
    if kind in (classes.AdamW, classes.AdamW8bit):
        options.setdefault("weight_decay", 0)
    defaults = kind.bind(None, **options)
    if defaults["step_in_backward"]:
        raise ValueError("step_in_backward is for one model: give each an optimizer of its own")
    for key in ("params", *PER_OPTIMIZER):
        del defaults[key]
    return kind, defaults, lookahead
