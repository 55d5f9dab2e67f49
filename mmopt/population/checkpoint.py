"""What a population adds to a checkpoint: its progress, its settings and its losses.

All of it lies in the groups, because torch's tools drop what is stored anywhere else.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ..optim.checkpoint import damaged
from ..optim.options import COUNT_OR_ZERO, check_flag, check_number
from ..plan.tensors import Groups
from ..rules.definition import Group
from .groups import GROUP_OPTIONS
from .settings import RATIOS, Settings
from .updates import COUNTERS, Updater

_PROGRESS = (*COUNTERS, "state_is_placeholder")
_SETTINGS = "population_settings"
"""(name, value) pairs in the first group, and empty in the rest."""
_LOSSES = "model_losses"
_ONE_RANK = "each rank holds other models: save them with torch.save, a file for each rank"


def stamp(groups: Groups, settings: Settings, updater: Updater) -> None:
    """Live groups have these keys too, since a flattened checkpoint is read back by theirs."""
    values = {key: getattr(updater, key) for key in _PROGRESS}
    values |= {key: getattr(settings, key) for key in RATIOS}
    for group in groups:
        group.update(values | {_SETTINGS: []})


def complete(saved: Groups, settings: Settings, losses: Mapping[str, list[float]]) -> None:
    unsaved = dict(losses)
    for group in saved:
        group[_LOSSES] = list(unsaved.pop(group["model_name"], []))
    saved[0][_SETTINGS] = settings.saved()
    if len(settings.model_weights) > len(settings.local):
        # torch.distributed.checkpoint would keep one rank's models. It refuses two keys that are
        # equal as strings, and its message names the key above them.
        saved[0][_ONE_RANK] = {0: None, "0": None}


def from_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    """It had no settings, and called `lr_factor` `lr_scale`, which timm's schedulers also apply."""
    groups = [
        {"lr_factor" if key == "lr_scale" else key: value for key, value in group.items()}
        | {"state_is_placeholder": False, _SETTINGS: []}
        for group in saved["param_groups"]
    ]
    return saved | {"param_groups": groups}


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


def checked_settings(saved: Sequence[Group], settings: Settings) -> dict[str, Any]:
    """The saved settings. Raises if anything that the population has added is damaged."""
    for group in saved:
        needed = (*_PROGRESS, *RATIOS, *GROUP_OPTIONS, _SETTINGS)
        if lost := [key for key in needed if key not in group]:
            raise damaged(f"one of its groups lacks {lost}")
        for key in COUNTERS:
            check_number(key, group[key], COUNT_OR_ZERO)
        for key in RATIOS:
            settings.checked(key, group[key])
        check_flag("state_is_placeholder", group["state_is_placeholder"])
        losses = group.get(_LOSSES, [])
        if not isinstance(losses, list) or not all(isinstance(loss, float) for loss in losses):
            raise damaged(f"its {_LOSSES} are not a list of numbers")
    ratios = {key: float(saved[0][key]) for key in RATIOS}
    return settings.parsed(pair for group in saved for pair in group[_SETTINGS]) | ratios


def restore(groups: Groups, settings: Settings, updater: Updater) -> dict[str, list[float]]:
    """Moves what was loaded into the groups to where it is used, and returns the losses."""
    settings.update(checked_settings(groups, settings))
    for key in _PROGRESS:
        setattr(updater, key, groups[0][key])
    losses: dict[str, list[float]] = {}
    for group in groups:
        group[_SETTINGS] = []
        group.pop(_ONE_RANK, None)
        losses.setdefault(group["model_name"], []).extend(group.pop(_LOSSES, []))
    return losses
