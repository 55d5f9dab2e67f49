"""From models, their own options and overrides to parameter groups."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn

from ..optim.group_rules import canonical, kind_of
from ..optim.muon import muon_groups
from ..optim.options import plain
from ..optim.registry import resolve_rule
from ..plan.storage import MEMORY_DEFAULTS, STORAGE_DEFAULTS
from ..plan.tensors import Groups
from ..rules.definition import Rule
from .members import named_parameters
from .ranks import gather
from .settings import COMMON, check_names

GROUP_OPTIONS = ("lr_factor", "share")
"""What a group has beyond its rule's options."""
DEFAULT_FACTOR = "default_lr_factor"
"""The `lr_factor` that `model_weights` last gave a group; None if its options gave one."""

Options: TypeAlias = Mapping[str, Any]
Name: TypeAlias = tuple[str, str]
"""A model's name and a parameter's."""


class Override(NamedTuple):
    glob: str
    model: str | None
    """The one model that it is for, if the glob starts with its name."""
    options: Options

    def _matches(self, model: str, name: str) -> bool:
        if self.model is None:
            return fnmatchcase(f"{model}.{name}", self.glob)
        return model == self.model and fnmatchcase(name, self.glob[len(model) + 1 :])

    def applies_to(self, names: Sequence[Name]) -> bool:
        """To a tensor that several models hold, only if it does not single any of them out."""
        if len(names) == 1:
            return self._matches(*names[0])
        own_names = {name for _, name in names}
        return any(all(self._matches(model, name) for model, _ in names) for name in own_names)

    @property
    def covers_whole_models(self) -> bool:
        return self.glob in ("*", "*.*", f"{self.model}.*")


class Grouper:
    """Knows the options of every tensor of every model, present or still to come.

    From weakest to strongest, they are the rule's defaults, the constructor's options for all
    models or for each, `overrides`, and the options that `add_model` was given.
    """

    def __init__(self, rule: Any, options: Options, overrides: Any, names: Sequence[str]) -> None:
        listed = {key for key, value in options.items() if _has_several(value, names)}
        usual = resolve_rule(rule, {k: v for k, v in options.items() if k not in listed})[1]
        self._by_model: dict[str, dict[str, Any]] = {}
        for_all = dict(options)
        for key in listed & {*usual, *MEMORY_DEFAULTS}:
            if isinstance(options[key], Mapping) or not isinstance(usual.get(key), tuple | list):
                for name, value in by_model(key, for_all.pop(key), names).items():
                    self._by_model.setdefault(name, {})[key] = value
        self.kind, self.defaults, self.lookahead = resolve_rule(rule, for_all)
        self.given = frozenset(for_all)

        if not isinstance(overrides, Mapping):
            raise TypeError(f"overrides must map globs to options, not be {overrides!r}")
        named = (each.get("rule") for each in overrides.values() if isinstance(each, Mapping))
        rules = [self.kind.rule, *(kind_of(each).rule for each in named if each is not None)]
        known, models = option_names(rules), set(names)
        self._overrides = [_override(*pair, models, known) for pair in overrides.items()]
        self.added: dict[str, Options] = {}
        """By model: the options given to `add_model`. They matter only while it is a member."""
        self._has_matched = dict.fromkeys(overrides, False)

    def check_globs(self, process_group: Any) -> None:
        """Raises for an override that has matched no tensor on any rank."""
        ranks = gather(self._has_matched, process_group)
        for glob in (glob for theirs in ranks for glob in theirs):
            if not any(theirs.get(glob) for theirs in ranks):
                raise ValueError(
                    f"overrides: {glob!r} matches no 'model.parameter' name. Case matters, and a "
                    "tensor that several models hold takes only globs that fit them all, as "
                    "'*.trunk.*' does"
                )

    def groups(self, models: Mapping[str, Any], only: Collection[int] | None = None) -> Groups:
        """One for each model and set of options. A tensor that several hold belongs to none.

        `only`, if given, has the ids of the tensors to take.
        """
        holders: dict[Tensor, list[Name]] = {}
        for model_name, model in models.items():
            for name, param in named_parameters(model_name, model):
                if only is None or id(param) in only:
                    holders.setdefault(param, []).append((model_name, name))
        sorted_for_muon = cache(lambda name: _muon_options(models[name]))

        groups: dict[Any, dict[str, Any]] = {}
        for param, names in holders.items():
            first_holder, name = names[0]
            owner = first_holder if len(names) == 1 else None
            applied = [override for override in self._overrides if override.applies_to(names)]
            self._has_matched.update((override.glob, True) for override in applied)
            options: dict[str, Any] = {"share": owner is not None}
            if owner in self.added:
                applied.append(Override("*", None, self.added[owner]))
            else:
                options |= self._by_model.get(owner or COMMON, {})
            for override in applied:
                options.update(override.options)
            if self._is_muon_for_whole_model(options, applied):
                for key, value in sorted_for_muon(first_holder).get(param, {}).items():
                    if key == "rule" or (key not in options and key not in self.given):
                        options[key] = value
            group = groups.setdefault(
                (owner, self._unusual(options, owner)),
                {"params": [], "param_names": [], "model_name": owner, **options},
            )
            group["params"].append(param)
            group["param_names"].append(name if owner else f"{first_holder}.{name}")
        return list(groups.values())

    def _is_muon_for_whole_model(self, options: Options, applied: Sequence[Override]) -> bool:
        kind = self.kind if options.get("rule") is None else kind_of(options["rule"])
        if kind.rule.name != "muon":
            return False
        naming = [override for override in applied if "rule" in override.options]
        return not naming or naming[-1].covers_whole_models

    def _unusual(self, options: Options, owner: str | None) -> frozenset[Any]:
        """The options that set a group apart. One that only repeats a default does not."""
        usual = {"share": owner is not None, "rule": None}
        if options.get("rule") is None:
            usual |= self.defaults
        return frozenset(
            (key, _hashable(value))
            for key, value in options.items()
            if key not in usual or _hashable(value) != _hashable(usual[key])
        )


def _has_several(value: Any, names: Sequence[str]) -> bool:
    if isinstance(value, Tensor):
        return value.shape == (len(names),) and len(names) > 1
    return isinstance(value, Mapping) or isinstance(plain(value), tuple | list)


def by_model(option: str, values: Any, names: Sequence[str]) -> Any:
    """Turns a list with a value for each model into a dict by name. A single value stays."""
    if not _has_several(values, names):
        return values
    if isinstance(values, Mapping):
        check_names(option, {k: v for k, v in values.items() if k != COMMON}, names)
        return values
    values = values.tolist() if isinstance(values, Tensor) else plain(values)
    if len(values) != len(names):
        raise ValueError(
            f"{option} must be one value, or have one for each of the {len(names)} models, "
            f"not {len(values)}"
        )
    return dict(zip(names, values, strict=True))


def _muon_options(model: Any) -> dict[Tensor, Options]:
    """What `muon_groups` gives each tensor. Hidden matrices keep the rule that was named."""
    found: dict[Tensor, Options] = {}
    for group in muon_groups(model) if isinstance(model, nn.Module) else ():
        params = group.pop("params")
        if group["rule"] == "muon":
            del group["rule"]
        found |= dict.fromkeys(params, group)
    return found


def option_names(rules: Iterable[Rule]) -> set[str]:
    """What the user may set in a group that has one of these rules."""
    return {
        "rule",
        *STORAGE_DEFAULTS,
        *MEMORY_DEFAULTS,
        *GROUP_OPTIONS,
        *(key for r in rules for key in r.options),
    }


def checked_options(label: str, options: Options, known: Collection[str]) -> Options:
    if options.get("rule") is not None:
        options = {**options, "rule": canonical(options["rule"])}
        known = option_names([kind_of(options["rule"]).rule])
    if unknown := options.keys() - set(known):
        raise ValueError(f"{label} sets {list(unknown)}; a group has {sorted(known)}")
    return dict(options)


def _override(glob: Any, options: Any, models: Collection[str], known: Collection[str]) -> Override:
    if not isinstance(glob, str) or not isinstance(options, Mapping):
        raise TypeError(f"overrides must map globs to dicts of options, not {glob!r}: {options!r}")
    prefixes = (glob[:end] for end in reversed(range(len(glob))) if glob[end] == ".")
    model = next((prefix for prefix in prefixes if prefix in models), None)
    return Override(glob, model, checked_options(f"overrides[{glob!r}]", options, known))


def _hashable(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_hashable, value))
    return value if isinstance(value, int | float | str | None) else ("object", id(value))


def follow_weights(groups: Groups, weights: Mapping[str, float]) -> None:
    """Gives each group the default `lr_factor`, unless the user has set another."""
    for group in groups:
        if group["lr_factor"] == group[DEFAULT_FACTOR]:
            share = len(weights) * weights.get(group["model_name"], 1 / len(weights))
            factor = 1.0 if math.isclose(share, 1) else min(1.5, 0.5 + 0.5 * share)
            group["lr_factor"] = group[DEFAULT_FACTOR] = factor
