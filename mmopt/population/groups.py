"""From models and overrides to parameter groups."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from ..optim.group_rules import canonical, kind_of
from ..plan.storage import STORAGE_DEFAULTS
from ..plan.tensors import Groups
from ..rules.definition import Rule
from .buckets import Name
from .models import Named

GROUP_OPTIONS = {"lr_factor": 1.0, "share": True}
"""What a group has beyond its rule's options."""
DEFAULT_FACTOR = "default_lr_factor"
"""The `lr_factor` that `model_weights` last gave a group; None if its options gave one."""

Overrides: TypeAlias = Mapping[str, Mapping[str, Any]]


class Override(NamedTuple):
    glob: str
    model: str | None
    """The one model that it is for, if the glob starts with its name."""
    options: Mapping[str, Any]

    def matches(self, model: str, name: str) -> bool:
        if self.model is None:
            return fnmatchcase(f"{model}.{name}", self.glob)
        return model == self.model and fnmatchcase(name, self.glob[len(model) + 1 :])


def with_lr_factor(options: Mapping[str, Any]) -> dict[str, Any]:
    """Takes `lr_scale` for `lr_factor`. Left in a group, timm's schedulers would apply it too."""
    if "lr_scale" in options and "lr_factor" in options:
        raise ValueError("lr_scale is another name for lr_factor: give only lr_factor")
    return {"lr_factor" if key == "lr_scale" else key: value for key, value in options.items()}


def options_of(rules: Iterable[Rule]) -> set[str]:
    """What the user may set in a group that has one of these rules."""
    return {"rule", *STORAGE_DEFAULTS, *GROUP_OPTIONS, *(key for r in rules for key in r.options)}


def read_options(label: str, options: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    options = with_lr_factor(options)
    if options.get("rule") is not None:
        options["rule"] = canonical(options["rule"])
        known = options_of([kind_of(options["rule"]).rule])
    if unknown := options.keys() - set(known):
        raise ValueError(f"{label} sets {list(unknown)}; a group has {sorted(known)}")
    return options


def read_overrides(overrides: Any, rule: Rule, models: Iterable[str]) -> list[Override]:
    if not isinstance(overrides, Mapping):
        raise TypeError(f"overrides must map globs to options, not be {overrides!r}")
    named = (each.get("rule") for each in overrides.values() if isinstance(each, Mapping))
    known = options_of([rule, *(kind_of(each).rule for each in named if each is not None)])
    names, found = set(models), []
    for glob, options in overrides.items():
        if not isinstance(glob, str) or not isinstance(options, Mapping):
            raise TypeError(
                f"overrides must map globs to dicts of options, not {glob!r}: {options!r}"
            )
        starts = (glob[:end] for end in reversed(range(len(glob))) if glob[end] == ".")
        model = next((start for start in starts if start in names), None)
        found.append(Override(glob, model, read_options(f"overrides[{glob!r}]", options, known)))
    return found


class Holding(NamedTuple):
    """A tensor, and its name in each model that holds it."""

    param: Tensor
    names: list[Name]

    @property
    def owner(self) -> str | None:
        """A tensor that several models hold belongs to none."""
        return self.names[0][0] if len(self.names) == 1 else None

    @property
    def name(self) -> str:
        """In its group. One with no owner is named after its first holder."""
        return self.names[0][1] if self.owner else ".".join(self.names[0])

    def matching(self, overrides: Sequence[Override]) -> Iterator[Override]:
        return (o for o in overrides if any(o.matches(*name) for name in self.names))

    def options(self, overrides: Sequence[Override]) -> dict[str, Any]:
        return {key: value for o in self.matching(overrides) for key, value in o.options.items()}


def holdings(named: Mapping[str, Named]) -> list[Holding]:
    found: dict[int, Holding] = {}
    for model, pairs in named.items():
        for name, param in pairs:
            found.setdefault(id(param), Holding(param, [])).names.append((model, name))
    return list(found.values())


def make_groups(
    tensors: Iterable[Holding], overrides: Sequence[Override], defaults: Mapping[str, Any]
) -> tuple[Groups, set[str]]:
    """One group per model and set of options, and the globs that matched."""
    groups: dict[Any, dict[str, Any]] = defaultdict(dict)
    matched = set()
    for tensor in tensors:
        applied = list(tensor.matching(overrides))
        matched |= {override.glob for override in applied}
        options = {"share": tensor.owner is not None} | tensor.options(applied)
        usual: dict[str, Any] = {"share": tensor.owner is not None, "rule": None}
        usual |= defaults if options.get("rule") is None else {}
        special = {(k, _identity(v)) for k, v in options.items()} - {
            (k, _identity(usual[k])) for k in options if k in usual
        }
        if not (group := groups[tensor.owner, frozenset(special)]):
            group.update(params=[], param_names=[], model_name=tensor.owner, **options)
        group["params"].append(tensor.param)
        group["param_names"].append(tensor.name)
    return list(groups.values()), matched


def follow_weights(groups: Groups, weights: Mapping[str, float]) -> None:
    """Gives each group the default `lr_factor`, unless the user has set another."""
    for group in groups:
        if group["lr_factor"] == group[DEFAULT_FACTOR]:
            share = len(weights) * weights.get(group["model_name"], 1 / len(weights))
            factor = 1.0 if math.isclose(share, 1) else min(1.5, 0.5 + 0.5 * share)
            group["lr_factor"] = group[DEFAULT_FACTOR] = factor


def comparable(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(comparable, value))
    return value.item() if isinstance(value, Tensor) else value


def _identity(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_identity, value))
    return value if isinstance(value, int | float | str | None) else ("object", id(value))
