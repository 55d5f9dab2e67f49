"""A parameter group that names a rule of its own."""

import difflib
from collections.abc import Collection, Iterable
from typing import Any, TypeAlias

from ..plan.storage import MEMORY_DEFAULTS, STORAGE_DEFAULTS
from ..rules.definition import Group, Rule
from .options import PER_OPTIMIZER

_CHANGE_THE_GOAL = ("maximize", "differentiable")
"""Options that a group's rule cannot do without, once the optimizer has been given them."""

Kind: TypeAlias = Any
"""A subclass of `RuleOptimizer`, which is built on this file."""
BUILT_IN: dict[str, Kind] = {}
"""mmopt's own classes, by their names in lower case. classes.py fills it."""
LOOKAHEAD = "lookahead"


def built_in(name: str) -> Kind:
    if name.lower() not in BUILT_IN:
        near = difflib.get_close_matches(name.lower(), [*BUILT_IN, LOOKAHEAD], cutoff=0.4)
        hint = f"the nearest are {', '.join(near)}" if near else "see mmopt.available()"
        raise ValueError(f"there is no optimizer named {name!r}; {hint}")
    return BUILT_IN[name.lower()]


def kind_of(named: Any) -> Kind:
    """The class whose rule a group, a population or Lookahead is to run."""
    if str(named).lower() == LOOKAHEAD:
        raise ValueError("Lookahead wraps a whole optimizer and is not a rule: name another here")
    kind = built_in(named) if isinstance(named, str) else named
    if not isinstance(kind, type) or not isinstance(getattr(kind, "rule", None), Rule):
        raise TypeError(
            "a rule must be a name from mmopt.available() or a RuleOptimizer subclass, "
            f"not {named!r}"
        )
    if methods := getattr(kind, "needs_own_methods", ""):
        raise ValueError(
            f"{kind.__name__} needs its own {methods}, so it cannot be a rule in another "
            "optimizer: make it each model's optimizer, and name any other groups' rules"
        )
    return kind


def canonical(named: Any) -> Any:
    """The name of one of mmopt's classes; any other class as it is."""
    kind = kind_of(named)
    return next((name for name, known in BUILT_IN.items() if known is kind), kind)


def filled(group: Group, host: Kind, defaults: Group, given: Collection[str]) -> dict[str, Any]:
    """The group with all its options. `given` are the `defaults` that the user chose."""
    if group.get("rule") is None:
        return {**defaults, **group}
    kind, named = kind_of(group["rule"]), {"rule": canonical(group["rule"])}
    if kind is host:
        return {**defaults, **group, **named}
    takes = kind.signature.parameters.keys() - {"params", *PER_OPTIMIZER}
    for key in _CHANGE_THE_GOAL:
        if key not in takes and group.get(key, defaults.get(key)):
            raise ValueError(
                f"{kind.__name__} has no option {key}: give that group {key}=False, or another rule"
            )
    usual = host.signature.parameters
    # A class such as AdamW8bit, or a wrapper such as Lookahead, may have changed a default.
    changed = (key for key, default in STORAGE_DEFAULTS.items() if defaults[key] != default)
    chosen = {key: defaults[key] for key in (*given, *changed, *MEMORY_DEFAULTS) if key in defaults}
    bound = kind.bind(None, **{k: v for k, v in {**chosen, **group}.items() if k in takes})
    own = {key: value for key, value in bound.items() if key not in ("params", *PER_OPTIMIZER)}
    # A scheduler that cycles momentum reads `betas` from every group.
    others = {k: v for k, v in defaults.items() if k not in usual or k == "betas"}
    return {**others, **own, **{k: v for k, v in group.items() if k not in takes}, **named}


def follow_cycled_momentum(groups: Iterable[dict[str, Any]], defaults: Group) -> None:
    """OneCycleLR and CyclicLR write to `betas` in all groups or to `momentum` in all, whichever
    the optimizer has. This passes the value on to a rule that has the other."""
    for group in groups:
        if group.get("rule") is None or "max_momentum" not in group:
            continue
        options = kind_of(group["rule"]).rule.options
        if "betas" in defaults:
            if "momentum" in options and "betas" not in options:
                group["momentum"] = group["betas"][0]
        elif "betas" in options and "momentum" not in options and "momentum" in group:
            group["betas"] = (group["momentum"], *group["betas"][1:])
