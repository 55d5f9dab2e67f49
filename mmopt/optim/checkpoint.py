"""Saving and loading. torch's own loader would cast state, alias it, and check nothing."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..plan.state import COUNT, MASTER_KEYS, StateBuilder, Storage
from ..rules.definition import Group, Rule

FORMAT_KEY, RULE_KEY = "mmopt_format", "mmopt_rule"
"""Kept in every group, because torch's tools drop what is stored anywhere else."""
FORMAT = 2

_SAME_STATE = {"adamw": "adam"}


def stamp(rule: Rule) -> dict[str, Any]:
    return {FORMAT_KEY: FORMAT, RULE_KEY: rule.name}


def damaged(problem: str) -> ValueError:
    return ValueError(f"cannot load this checkpoint: {problem}")


def check_outline(saved: Any, state_key: str = "state") -> None:
    """Checks all that can be checked without looking at a parameter."""
    if not isinstance(saved, Mapping):
        raise damaged(f"it is a {type(saved).__name__}; pass what state_dict() returned")
    groups = saved.get("param_groups")
    if not isinstance(groups, list | tuple) or not isinstance(saved.get(state_key), Mapping):
        raise damaged(f"it needs {state_key!r} and 'param_groups', and has {list(saved)[:5]}")
    for group in groups:
        if not isinstance(group, Mapping) or not isinstance(group.get("params"), list | tuple):
            raise damaged("one of its 'param_groups' has no list of 'params'")
        version = group.get(FORMAT_KEY, FORMAT)
        if not isinstance(version, int) or version < 1:
            raise damaged(f"its {FORMAT_KEY} is {version!r}, which is not a version")
        if version > FORMAT:
            raise damaged(
                f"it has format {version}, newer than this mmopt's {FORMAT}: upgrade mmopt"
            )
    listed = {key for group in groups for key in group["params"]}
    if strays := [key for key in saved[state_key] if key not in listed]:
        raise damaged(f"it has state for {strays[:5]}, which no group lists")


def is_format_1(saved: Mapping[str, Any]) -> bool:
    return any(group.get(FORMAT_KEY) == 1 for group in saved["param_groups"])


def check_rule(group: Group, rule: Rule) -> None:
    if RULE_KEY not in group:
        return
    name = str(group[RULE_KEY])
    if _SAME_STATE.get(name, name) != _SAME_STATE.get(rule.name, rule.name):
        raise damaged(f"it was saved by the rule {name}, and this optimizer runs {rule.name}")
    if lost := rule.options.keys() - group.keys():
        raise damaged(f"one of its groups lacks {sorted(lost)}")


def pair_by_position(
    groups: Sequence[Group], saved_groups: Sequence[Group]
) -> list[tuple[Group, Sequence[Any]]]:
    """For each live group: the saved one, and the saved key of each of its parameters."""
    sizes, saved_sizes = ([len(g["params"]) for g in gs] for gs in (groups, saved_groups))
    if sizes != saved_sizes:
        raise damaged(
            f"its parameter groups have sizes {saved_sizes}, and this optimizer's {sizes}: "
            "build the optimizer with the same groups"
        )
    return [(saved, saved["params"]) for saved in saved_groups]


def merged_group(live: Group, saved: Group, kept: Iterable[str]) -> dict[str, Any]:
    """The saved options over the live ones, but for the keys that are `kept` as they are."""
    own = {key: live[key] for key in ("params", *kept) if key in live}
    return {**live, **copy.deepcopy({k: v for k, v in saved.items() if k not in own}), **own}


def loaded_entries(
    rule: Rule, param: Tensor, group: Group, saved: Any, label: str, others: Iterable[str] = ()
) -> dict[str, Any]:
    """A parameter's state, checked and copied. The keys in `others` are left to the caller."""
    if not isinstance(saved, Mapping):
        raise damaged(f"the state of {label} is a {type(saved).__name__}, not a dict")
    if saved and rule.from_saved:
        saved = rule.from_saved(dict(saved), group)
    declared = (*rule.slots_for(tuple(param.shape), group), *rule.scalars)
    known = {COUNT, *MASTER_KEYS, *others, *(slot.key for slot in declared)}
    if unknown := [key for key in saved if key not in known]:
        raise damaged(f"the state of {label} has {unknown}, which {rule.name} does not keep")
    entries = {k: v for k, v in saved.items() if v is not None and k not in others}
    builder = StateBuilder(rule, param, group, entries, label, loading=True)
    if entries:
        builder.started |= any(key not in MASTER_KEYS for key in entries)
        builder.build(Storage.of(rule, param.dtype, group))
    return {key: _unshared(value, entries.get(key)) for key, value in builder.entries.items()}


def _unshared(value: Any, source: Any) -> Any:
    """Entries of options that are turned off were not built, and still belong to the caller."""
    if isinstance(value, dict) and isinstance(source, dict):
        return {key: _unshared(item, source.get(key)) for key, item in value.items()}
    return copy.deepcopy(value) if value is source else value


def completed(
    rule: Rule, param: Tensor, group: Group, entries: dict[str, Any], label: str
) -> dict[str, Any]:
    """With the entries of any option turned on since the last step, which loading will look for."""
    declared = (*rule.slots_for(tuple(param.shape), group), *rule.scalars)
    if all(entries.get(s.key) is not None for s in declared if s.when and s.exists(group)):
        return entries
    builder = StateBuilder(rule, param, group, entries, label)
    return builder.build(Storage.of(rule, param.dtype, group)) if builder.started else entries


def with_plain_numbers(entries: Mapping[str, Any], rule: Rule) -> dict[str, Any]:
    """State as torch_optimizer keeps it, with Python numbers where kernels need tensors."""
    floats = {scalar.key for scalar in rule.scalars if scalar.plain}
    return {
        key: int(value) if key == COUNT else float(value) if key in floats else value
        for key, value in entries.items()
    }
