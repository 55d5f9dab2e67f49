"""Forms of the most used rules with their rare options compiled out, and a kernel per variant."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from . import adam
from .definition import Group, Operands, Rule
from .parts import MOMENTS, PEAK

_RARE = ("amsgrad", "cautious_decay")


def _tuned(rule: Rule) -> Rule:
    off = {key: False for key in _RARE if key in rule.options}

    def formula(x: Operands, **options: Any) -> None:
        full = Operands(**vars(x), **{PEAK.key: 0.0})
        rule.formula(full, **off, **options)
        for key in ("param", *(slot.key for slot in MOMENTS)):
            setattr(x, key, getattr(full, key))

    signature = inspect.signature(rule.formula)
    kept = [option for option in signature.parameters.values() if option.name not in off]
    formula.__signature__ = signature.replace(parameters=kept)  # type: ignore[attr-defined]
    formula.__name__ = f"{rule.name}_tuned"
    return replace(rule, formula=formula, state=MOMENTS)


TUNED = {rule: _tuned(rule) for rule in (adam.adam, adam.adamw)}


def fastest_forms(rules: Sequence[Rule], groups: Sequence[Group]) -> dict[Rule, Rule]:
    """One form for all the groups of a rule, so that peers can share a kernel."""
    pairs = list(zip(rules, groups, strict=True))
    general = {rule for rule, group in pairs if rule not in TUNED or any(map(group.get, _RARE))}
    return {rule: rule if rule in general else TUNED[rule] for rule in rules}
