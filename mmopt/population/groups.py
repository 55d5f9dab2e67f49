"""From models and overrides to parameter groups."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

from torch import Tensor, nn

from ..optim.options import NOT_NEGATIVE, check_number
from ..plan.tensors import Groups
from .matching import without_wrappers

GROUP_OPTIONS = {"lr_scale": 1.0, "share": True}
"""What a group has beyond its rule's options."""

Named: TypeAlias = list[tuple[str, Tensor]]
Overrides: TypeAlias = Mapping[str, Mapping[str, Any]]


def read_models(models: Any) -> dict[str, Named]:
    """Each model's floating-point parameters, a tied one once, under names without wrappers."""
    if not isinstance(models, Mapping | nn.ModuleDict):
        kind = type(models).__name__
        raise TypeError(f"models must map names to models, as in {{'a': model}}, not be a {kind}")
    if not models:
        raise ValueError("models is empty: give at least one")
    return {name: _read_model(name, model) for name, model in models.items()}


def _read_model(model_name: object, model: Any) -> Named:
    if not isinstance(model_name, str) or not model_name:
        raise TypeError(f"the keys of models must be names, not {model_name!r}")
    if isinstance(model, nn.Module | Mapping):
        model = model.named_parameters() if isinstance(model, nn.Module) else model.items()
    unique: dict[int, tuple[str, Tensor]] = {}
    for pair in model if isinstance(model, Iterable) else [model]:
        match pair:
            case (str() as name, Tensor() as param):
                if param.is_floating_point() or param.is_complex():
                    unique.setdefault(id(param), (name, param))
            case _:
                raise TypeError(
                    f"models[{model_name!r}] must be an nn.Module, or (name, parameter) pairs as "
                    f"from named_parameters(); it holds a {type(pair).__name__}"
                )
    if not unique:
        raise ValueError(f"models[{model_name!r}] has no floating-point parameters: leave it out")
    names, params = zip(*unique.values(), strict=True)
    if len(set(names)) < len(names):
        raise ValueError(f"models[{model_name!r}] gives two parameters one name: rename one")
    return list(zip(without_wrappers(names), params, strict=True))


def check_weights(argument: str, weights: Any, names: Iterable[str] | None = None) -> None:
    if not isinstance(weights, Mapping):
        raise TypeError(f"{argument} must map model names to numbers, not be {weights!r}")
    if names is not None and (unknown := weights.keys() - set(names)):
        raise ValueError(f"{argument} names {list(unknown)}, but the models are {list(names)}")
    for name, weight in weights.items():
        check_number(f"{argument}[{name!r}]", weight, NOT_NEGATIVE)


def normalised(weights: Mapping[str, float], names: list[str]) -> dict[str, float]:
    """A model that is not named has the weight 1."""
    check_weights("model_weights", weights, names)
    raw = {name: float(weights.get(name, 1)) for name in names}
    if not (total := math.fsum(raw.values())):
        raise ValueError("model_weights are all 0: give at least one model a weight")
    return {name: weight / total for name, weight in raw.items()}


def default_lr_scale(weight: float, models: int) -> float:
    return 1.0 if math.isclose(models * weight, 1) else min(1.5, 0.5 + 0.5 * models * weight)


def check_overrides(overrides: Any, known: Iterable[str]) -> None:
    if not isinstance(overrides, Mapping):
        raise TypeError(f"overrides must map globs to options, not be {overrides!r}")
    for glob, options in overrides.items():
        if not isinstance(glob, str) or not isinstance(options, Mapping):
            raise TypeError(
                f"overrides must map globs to dicts of options, not {glob!r}: {options!r}"
            )
        if unknown := options.keys() - set(known):
            raise ValueError(
                f"overrides[{glob!r}] sets {list(unknown)}; a group has {sorted(known)}"
            )


def make_groups(
    named: Mapping[str, Named], overrides: Overrides, defaults: Mapping[str, Any]
) -> tuple[Groups, set[str]]:
    """One group per model and set of options, and the globs that matched.

    Tensors that several models hold belong to none, and are named after their first holder.
    """
    holders = defaultdict(list)
    for model, pairs in named.items():
        for name, param in pairs:
            holders[id(param)].append(f"{model}.{name}")
    groups: dict[Any, dict[str, Any]] = {}
    matched = set()
    for model, pairs in named.items():
        for name, param in pairs:
            paths = holders[id(param)]
            if paths[0] != f"{model}.{name}":
                continue
            options: dict[str, Any] = {}
            for glob, changes in overrides.items():
                if any(fnmatchcase(path, glob) for path in paths):
                    matched.add(glob)
                    options |= changes
            owner = model if len(paths) == 1 else None
            usual = {"share": owner is not None, **defaults}
            special = {(k, _identity(v)) for k, v in options.items()} - {
                (k, _identity(usual[k])) for k in options if k in usual
            }
            fresh = {"params": [], "param_names": [], "model_name": owner, **options}
            group = groups.setdefault((owner, frozenset(special)), fresh)
            group["params"].append(param)
            group["param_names"].append(name if owner else paths[0])
    return list(groups.values()), matched


def _identity(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_identity, value))
    return value if isinstance(value, int | float | str | None) else ("object", id(value))
