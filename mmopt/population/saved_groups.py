"""Matches a checkpoint's groups to live ones, by the names of models and parameters."""

from collections.abc import Sequence
from typing import Any

from ..optim.checkpoint import damaged
from ..rules.definition import Group


def _names(group: Group) -> list[tuple[str | None, str]]:
    names = group.get("param_names")
    if "model_name" not in group or not isinstance(names, list | tuple):
        raise damaged("its groups name no models, so it is not a MultiModelOptimizer's")
    if len(names) != len(group["params"]):
        raise damaged(
            f"a group of {group['model_name']!r} has more names than parameters, or fewer"
        )
    return [(group["model_name"], name) for name in names]


def _spelled(names: Sequence[tuple[str | None, str]]) -> str:
    shown = ", ".join(f"{model}.{name}" if model else name for model, name in names[:3])
    return shown + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def pair_by_name(
    groups: Sequence[Group], saved_groups: Sequence[Group]
) -> list[tuple[Group, Sequence[Any]]]:
    """For each live group: the saved one, and the saved key of each of its parameters."""
    saved = {
        name: (group, key)
        for group in saved_groups
        for name, key in zip(_names(group), group["params"], strict=True)
    }
    live = dict.fromkeys(name for group in groups for name in _names(group))
    if missing := [name for name in live if name not in saved]:
        raise damaged(f"it lacks {_spelled(missing)}: build the optimizer on the same models")
    if extra := [name for name in saved if name not in live]:
        raise damaged(f"it also holds {_spelled(extra)}: build the optimizer on the same models")
    pairs: list[tuple[Group, Sequence[Any]]] = []
    for group in groups:
        found = [saved[name] for name in _names(group)]
        if any(other is not found[0][0] for other, _ in found):
            raise damaged(f"it groups {_spelled(_names(group))} otherwise: use the same overrides")
        pairs.append((found[0][0] if found else group, [key for _, key in found]))
    return pairs
