"""Saving and loading. torch's own loader would cast state, alias it, and check nothing."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map

from ..plan import codes
from ..plan.state import StateBuilder
from ..plan.storage import AVERAGE, AVERAGE_WEIGHT, COUNT, MASTER_KEYS, MASTERS, SLOW, ranges_key
from ..plan.tensors import is_sharded, local
from ..rules.definition import Group, Rule
from ..rules.stages import pull_back
from . import options

FORMAT_KEY, RULE_KEY = "mmopt_format", "mmopt_rule"
"""Kept in every group, because torch's tools drop what is stored anywhere else."""
CLIP_KEY, SKIPPED_KEY = "mmopt_clip_grad_norm", "mmopt_skipped_steps"
HOLDERS_KEY = "mmopt_weight_holders"
"""Under torch.distributed.checkpoint: how many of a group's tensors have weights in their state."""
FORMAT = 2

_IDLE_KEYS = (*MASTER_KEYS, AVERAGE, AVERAGE_WEIGHT)
"""What a tensor may have before its first gradient."""
_SAME_STATE = {"adamw": "adam"}
_POPULATION_KEYS = ("slow_param", "grad_sum")
"""Carrying these along unused would drop slow weights or gradients in silence."""
_LARGEST_LOST = 2**-12.5
"""The largest number whose square is 0 in float16."""


def stamp(rule: Rule) -> dict[str, Any]:
    return {FORMAT_KEY: FORMAT, RULE_KEY: rule.name}


def damaged(problem: str) -> ValueError:
    return ValueError(f"cannot load this checkpoint: {problem}")


def through_hooks(hooks: Mapping[int, Callable[..., Any]], optimizer: Optimizer, saved: Any) -> Any:
    """Runs torch's hooks that may replace a checkpoint."""
    for hook in hooks.values():
        if (replaced := hook(optimizer, saved)) is not None:
            saved = replaced
    return saved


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
    # A key that is no parameter's number belongs to a wrapper.
    if strays := [key for key in saved[state_key] if key not in listed and isinstance(key, int)]:
        raise damaged(f"it has state for {strays[:5]}, which no group lists")
    for key, entries in saved[state_key].items():
        if key in listed and not isinstance(entries, Mapping):
            raise damaged(f"the state of parameter {key} is a {type(entries).__name__}, not a dict")


def is_format_1(saved: Mapping[str, Any]) -> bool:
    return any(group.get(FORMAT_KEY) == 1 for group in saved["param_groups"])


def check_rule(group: Group, rule: Rule) -> None:
    if RULE_KEY not in group:
        return
    name = str(group[RULE_KEY])
    if _SAME_STATE.get(name, name) != _SAME_STATE.get(rule.name, rule.name):
        raise damaged(f"it was saved by the rule {name}, and this optimizer runs {rule.name}")
    if lost := rule.saved_options - group.keys():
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


def plain(value: Any) -> Any:
    """Without the types of NumPy and of configuration libraries, which `weights_only` refuses."""
    if type(value) in (tuple, list):
        return type(value)(map(plain, value))
    if type(value) is dict:
        return {key: plain(item) for key, item in value.items()}
    return value if isinstance(value, tuple | deque) else options.plain(value)


def copied(value: Any, device: torch.device | None = None) -> Any:
    """A deep copy, but for the keys of dicts, which may be parameters."""

    def copy_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().to(device or leaf.device, copy=True)
        return copy.deepcopy(leaf)

    return tree_map(copy_leaf, value)


def staged_group(live: Group, saved: Group, kept: Iterable[str]) -> dict[str, Any]:
    """A copy of the saved options, but for the keys that are `kept` as they are.

    A checkpoint may start the moving average or set its decay, and never stops it.
    """
    own = {key: live[key] for key in ("params", *kept) if key in live}
    if saved.get("ema_decay") is not None:
        own.pop("ema_decay", None)
    return {**copied({key: value for key, value in saved.items() if key not in own}), **own}


def _is_number(value: Any) -> bool:
    is_number = value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real)
    return is_number and bool(value == value)


def with_usual_numbers(rule: Rule, group: Group, usual: Group) -> dict[str, Any]:
    """The group with `usual` values for its well-formed numbers, so that checks skip their range.

    A scheduler may leave an option outside the range that a constructor takes, as OneCycleLR does
    with the rate after its last step. Steps accept that, so loading has to.
    """

    def is_well_formed(value: Any, default: Any) -> bool:
        if isinstance(default, tuple | list):
            fits = isinstance(value, tuple | list) and len(value) == len(default)
            return fits and all(map(is_well_formed, value, default))
        return not isinstance(default, str) and (_is_number(value) or value is default is None)

    replaced = (key for key, default in rule.options.items() if is_well_formed(group[key], default))
    return {**group, **{key: usual[key] for key in replaced}}


def _known_keys(rule: Rule, param: Tensor, group: Group) -> set[str]:
    declared = (*rule.slots_for(tuple(param.shape), group), *rule.scalars)
    keys = [slot.key for slot in declared]
    return {COUNT, *_IDLE_KEYS, *keys, *map(ranges_key, keys)}


def _not_kept(rule: Rule, label: str, keys: list[Any]) -> ValueError:
    return damaged(f"the state of {label} has {keys}, which {rule.name} does not keep")


def check_no_extras(rule: Rule, param: Tensor, group: Group, saved: Group, label: str) -> None:
    known = _known_keys(rule, param, group)
    if extras := [key for key in saved if key not in known]:
        raise _not_kept(rule, label, extras)


def check_average(saved_group: Group, saved: Group, label: str) -> None:
    """torch.distributed.checkpoint reads only the entries that the live optimizer has."""
    if saved and saved_group.get("ema_decay") is not None and AVERAGE not in saved:
        raise damaged(
            f"it was saved with ema_decay, and the average of {label} is missing: "
            "pass ema_decay to the optimizer that loads it"
        )


def check_holders(saved: Mapping[str, Any], found: int) -> None:
    """torch.distributed.checkpoint leaves out the state of tensors that are frozen as it loads."""
    if (lost := sum(group.get(HOLDERS_KEY, 0) for group in saved["param_groups"]) - found) > 0:
        raise damaged(
            f"torch.distributed.checkpoint left out the averaged weights of {lost} tensors that "
            "once trained and are frozen now: load with those trainable, and freeze them afterwards"
        )


def loaded_entries(
    rule: Rule, param: Tensor, group: Group, saved: Any, label: str, others: Iterable[str] = ()
) -> dict[str, Any]:
    """A parameter's state, checked and copied. The keys in `others` are left to the caller.

    Entries that the rule does not know belong to a wrapper or a subclass, and are carried through.
    """
    if saved and rule.from_saved:
        saved = rule.from_saved(dict(saved), group)
    saved, known = (
        {k: v for k, v in saved.items() if k not in others},
        _known_keys(rule, param, group),
    )
    extras = {key: value for key, value in saved.items() if key not in known}
    if "model_name" in group and (unused := [key for key in _POPULATION_KEYS if key in extras]):
        raise _not_kept(rule, label, unused)
    entries = {key: value for key, value in saved.items() if key in known and value is not None}
    builder = StateBuilder(rule, param, group, entries, label, loading=True)
    if entries:
        builder.started |= any(key not in _IDLE_KEYS for key in entries)
        builder.build() if builder.started else builder.build_idle()
        _check_float16(rule, param, group, entries, label)
    built = {key: _unshared(value, entries.get(key)) for key, value in builder.entries.items()}
    return built | copied(extras, param.device)


def loaded_slow(param: Tensor, group: Group, saved: Group, label: str) -> dict[str, Any]:
    """Lookahead's entry."""
    if SLOW not in saved:
        return {}
    builder = StateBuilder(pull_back, param, group, {SLOW: saved[SLOW]}, label, loading=True)
    builder.build_slow()
    return builder.entries


def _check_float16(rule: Rule, param: Tensor, group: Group, entries: Group, label: str) -> None:
    """Other optimizers cast state to the parameter's dtype, and squares do not fit in float16."""
    slots = (*rule.slots_for(tuple(param.shape), group), *rule.scalars)
    found = ((slot, local(entries.get(slot.key))) for slot in slots if slot.start != "param")
    halves = {slot: value for slot, value in found if getattr(value, "dtype", None) == torch.half}
    averages = [value for slot, value in halves.items() if not slot.positive]
    harmless = 10 * float(group["eps"]) if _is_number(group.get("eps")) else 0
    for slot, value in halves.items():
        lost = value.isinf()
        if slot.positive:
            # Where a square became 0, eps is all that divides the average or the next gradient.
            large = [other.abs() > harmless for other in averages if other.shape == value.shape]
            for mask in large or [torch.full_like(lost, harmless < _LARGEST_LOST)]:
                lost |= (value == 0) & mask
        if lost.any():
            raise damaged(
                f"state {slot.key!r} of {label} was cast to float16, where some of it became 0 or "
                "infinite, so the next steps would be far off. Load a checkpoint that has not been "
                "through another library's optimizer, or start with fresh state"
            )


def _unshared(value: Any, source: Any) -> Any:
    """Entries of options that are turned off were not built, and still belong to the caller."""
    if isinstance(value, dict) and isinstance(source, dict):
        return {key: _unshared(item, source.get(key)) for key, item in value.items()}
    return copied(value) if value is source else value


def completed(
    rule: Rule, param: Tensor, group: Group, entries: dict[str, Any], label: str
) -> dict[str, Any]:
    """With the entries of any option turned on since the last step, which loading will look for."""
    declared = (*rule.slots_for(tuple(param.shape), group), *rule.scalars)
    optional = [slot.key for slot in declared if slot.when and slot.exists(group)]
    optional += [AVERAGE] * (group.get("ema_decay") is not None)
    if all(entries.get(key) is not None for key in optional):
        return entries
    builder = StateBuilder(rule, param, group, entries, label)
    return builder.build() if builder.started else builder.build_idle()


def with_saved_codes(entries: dict[str, Any], rule: Rule, reshards: bool) -> dict[str, Any]:
    """Each 8-bit slot as a dict under its own key. A class that does not know the format fails on
    that, where it would take bare codes for values, and a missing key for a fresh start.

    Blocks follow one tensor's memory. Where the reader's may differ, the values are saved instead.
    """
    coded = [slot for slot in rule.slots if ranges_key(slot.key) in entries]
    saved = dict(entries) if coded else entries
    for slot in coded:
        stored, ranges = saved[slot.key], saved.pop(ranges_key(slot.key))
        if reshards or is_sharded(stored) or not stored.is_contiguous():
            saved[slot.key] = codes.decoded(stored, ranges, slot.positive)
        else:
            saved[slot.key] = {codes.CODES: stored, codes.RANGES: ranges}
    return saved


def with_gatherable_master(entries: dict[str, Any]) -> dict[str, Any]:
    """Neither gloo nor NCCL sends int16."""
    key, _ = MASTERS[torch.bfloat16]
    return entries | {key: entries[key].int()} if key in entries else entries


def with_plain_numbers(entries: Mapping[str, Any], rule: Rule) -> dict[str, Any]:
    """State as torch_optimizer keeps it, with Python numbers where kernels need tensors."""
    floats = {scalar.key for scalar in rule.scalars if scalar.plain}
    return {
        key: int(value) if key == COUNT else float(value) if key in floats else value
        for key, value in entries.items()
    }
