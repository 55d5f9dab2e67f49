"""Arranges the groups of a population that has changed as a new optimizer would have them.

Then their names and order fit one that is made on the present members, and its scheduler too.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..plan.tensors import Groups
from ..rules.definition import Group
from .groups import DEFAULT_FACTOR, Holding, Override, comparable, follow_weights


def regrouped(
    groups: Groups,
    tensors: Sequence[Holding],
    weights: Mapping[str, float],
    overrides: Sequence[Override],
    options: Collection[str],
) -> list[tuple[int, dict[str, Any]]]:
    """The groups to keep, each with the position of the old one whose options it has.

    A trunk becomes common when a second model holds it, and its last holder's own again.
    """
    held = {id(tensor.param): tensor for tensor in tensors}
    by_owner: dict[str | None, list[tuple[int, dict[str, Any]]]] = defaultdict(list)
    extras, moving = [], []
    for position, group in enumerate(groups):
        if (owner := group["model_name"]) is None and _is_extra(group, position):
            extras.append((position, group))
            continue
        pairs = list(zip(group["param_names"], group["params"], strict=True))
        group["params"], group["param_names"] = [], []
        for name, param in pairs:
            if (tensor := held.get(id(param))) and tensor.owner != owner:
                moving.append((position, group, tensor))
            elif tensor or owner in weights:
                _append(group, tensor.name if tensor else name, param)
        by_owner[owner].append((position, group))

    for position, old, tensor in moving:
        new = _for_owner(old, tensor, weights, overrides)
        alike = (g for _, g in by_owner[tensor.owner] if _key(g, options) == _key(new, options))
        if (home := next(alike, None)) is None:
            by_owner[tensor.owner].append((position, home := new))
        _append(home, tensor.name, tensor.param)

    order = {key: index for index, key in enumerate(held)}
    kept = [pair for pairs in by_owner.values() for pair in pairs if pair[1]["params"]]
    kept.sort(key=lambda pair: min(order.get(id(p), len(order)) for p in pair[1]["params"]))
    for number, (_, group) in enumerate(extras, len(kept)):
        names = group["param_names"]
        group["param_names"] = [re.sub(r"^group\d+", f"group{number}", name) for name in names]
    return kept + extras


def _is_extra(group: Group, position: int) -> bool:
    """Whether it came from `add_param_group`."""
    return all(name.startswith(f"group{position}.") for name in group["param_names"])


def _append(group: dict[str, Any], name: str, param: Tensor) -> None:
    group["param_names"].append(name)
    group["params"].append(param)


def _for_owner(
    old: Group, tensor: Holding, weights: Mapping[str, float], overrides: Sequence[Override]
) -> dict[str, Any]:
    """An empty group with the old options, but for the defaults that depend on the owner."""
    # A scheduler fills a tensor rate in place.
    group = {k: v.clone() if isinstance(v, Tensor) else v for k, v in old.items()}
    group.update(params=[], param_names=[], model_name=tensor.owner)
    group["share"] = tensor.options(overrides).get("share", tensor.owner is not None)
    follow_weights([group], weights)
    return group


def _key(group: Group, options: Collection[str]) -> dict[str, Any]:
    """Equal for groups that can be one. A scheduler's `initial_lr` says more than today's rate."""
    key = {name: comparable(group.get(name)) for name in options}
    key["lr"] = comparable(group.get("initial_lr", group["lr"]))
    if group["lr_factor"] == group[DEFAULT_FACTOR]:
        key["lr_factor"] = None
    return key
