"""Saving and loading. torch's own loader would cast state, alias it, and check nothing."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import torch_private
from ..plan import codes
from ..plan.state import StateBuilder
from ..plan.storage import (
    AVERAGE,
    AVERAGE_WEIGHT,
    COUNT,
    MASTER_KEYS,
    MASTERS,
    MEMORY_DEFAULTS,
    SLOW,
    SPIKE_KEYS,
    ranges_key,
)
from ..plan.tensors import is_sharded, local
from ..rules.adam import adamw
from ..rules.aggmo import AggMoRule
from ..rules.definition import Group, Rule, Slot
from ..rules.prodigy import from_prodigyopt, prodigy
from ..rules.stages import pull_back
from . import accelerate, group_rules, options
from .coded_tensor import CodedTensor

FORMAT_KEY, RULE_KEY = "mmopt_format", "mmopt_rule"
"""Kept in every group, because torch's tools drop what is stored anywhere else."""
CLIP_KEY, SKIPPED_KEY = "mmopt_clip_grad_norm", "mmopt_skipped_steps"
HOLDERS_KEY = "mmopt_weight_holders"
"""How many of a group's tensors have weights in their state."""
FORMAT = 3
"""It differs from 2 only in that 8-bit state may have wider ranges, so 2 needs no migration."""

IDLE_KEYS = (*MASTER_KEYS, AVERAGE, AVERAGE_WEIGHT)
"""What a tensor may have before its first gradient."""
_SAME_STATE = {"adamw": "adam"}
_POPULATION_KEYS = (SLOW, "grad_sum")
"""Carrying these along unused would drop slow weights or gradients in silence."""
_BITSANDBYTES_KEYS = {"__bnb_optimizer_quant_state__", "state1"}
_LARGEST_LOST = 2**-12.5
"""The largest number whose square is 0 in float16."""


def stamp(rule: Rule) -> dict[str, Any]:
    return {FORMAT_KEY: FORMAT, RULE_KEY: rule.name}


def damaged(problem: str) -> ValueError:
    return ValueError(f"cannot load this checkpoint: {problem}")


class Checkpointed(Optimizer):
    """Runs torch's hooks around mmopt's own way to step, to save and to load."""

    _per_optimizer: tuple[str, ...]
    """The settings that hold for the whole optimizer, which wrappers have to pass on to it."""

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """A GradScaler leaves its scale behind if a step or a hook raises, and would multiply its
        next one by it."""
        hooked = Optimizer.profile_hook_step(func)

        @wraps(hooked)
        def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            try:
                return hooked(self, *args, **kwargs)
            except BaseException:
                vars(self).pop("grad_scale", None), vars(self).pop("found_inf", None)
                raise

        return step

    def _packed(self) -> dict[str, Any]:
        """The checkpoint before any hook sees it. mmopt's subclasses add to it here."""
        raise NotImplementedError

    def _load(self, saved: dict[str, Any]) -> None:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        """torch keeps only three attributes. This drops just hooks and a scheduler's wrapper."""
        return {
            key: value
            for key, value in vars(self).items()
            if key != "step" and not key.startswith("_optimizer_")
        }

    @torch_private.outside_dynamo
    def state_dict(self) -> dict[str, Any]:
        accelerate.forward_settings(self._per_optimizer)  # Its `prepare` calls this.
        before, after = torch_private.checkpoint_hooks(self, "state_dict")
        for hook in before:
            hook(self)
        return self._through_hooks(after, self._packed())

    @torch_private.outside_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies in a checkpoint of this class, or of the one it replaces, or raises unchanged.

        State and options that are tensors are overwritten in place, so CUDA graphs follow a load.
        The 8- and 16-bit options stay as they are, and state is converted to suit them.
        """
        before, after = torch_private.checkpoint_hooks(self, "load_state_dict")
        saved = state_dict.copy() if isinstance(state_dict, dict) else state_dict
        saved = self._through_hooks(before, saved)
        # State that is made in inference mode could never be updated outside it.
        with torch.inference_mode(False):
            self._load(saved)
        for hook in after:
            hook(self)

    def _through_hooks(self, hooks: Iterable[Callable[..., Any]], saved: Any) -> Any:
        for hook in hooks:
            if (replaced := hook(self, saved)) is not None:
                saved = replaced
        return saved


def check_layout(saved: Any, state_key: str = "state") -> None:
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


def check_rule(group: Group, rule: Rule) -> None:
    if RULE_KEY not in group:
        return
    name = str(group[RULE_KEY])
    if _SAME_STATE.get(name, name) != _SAME_STATE.get(rule.name, rule.name):
        raise damaged(f"it was saved by the rule {name}, and this optimizer runs {rule.name}")
    if lost := {*rule.saved_options, *(s.key for s in rule.model_scalars)} - group.keys():
        raise damaged(f"one of its groups lacks {sorted(lost)}")


def check_writer(saved: Group, state_keys: set[str], rule: Rule, live: Group) -> None:
    """Another library's checkpoint names no rule, and two rules may keep state under the same keys.

    So this refuses a group whose options are more like another class's than like this one's.
    """
    rules = {kind.rule.name: kind.rule for kind in group_rules.BUILT_IN.values()}
    if RULE_KEY in saved or rule.name not in rules:
        return
    family = _SAME_STATE.get(rule.name, rule.name)
    own = [each for name, each in rules.items() if _SAME_STATE.get(name, name) == family]
    # A key that the user has put in the live group says nothing of the writer.
    keys = saved.keys() - set(live).difference(*(each.options for each in own))

    def likeness(other: Rule) -> tuple[int, bool]:
        always_kept = {slot.key for slot in other.state if slot.when is None}
        is_whole = other.saved_options <= keys and {*always_kept, COUNT} == state_keys
        return len(keys & other.saved_options), is_whole

    if likeness(best := max(rules.values(), key=likeness)) > max(map(likeness, own)):
        raise damaged(f"it has the options of {best.name}, and this optimizer runs {rule.name}")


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
    if isinstance(value, Tensor):
        return value.detach().to(device or value.device, copy=True)
    if type(value) in (tuple, list):
        return type(value)(copied(item, device) for item in value)
    if type(value) is dict:
        return {key: copied(item, device) for key, item in value.items()}
    return copy.deepcopy(value)


def saved_group(live: Group, rule: Rule) -> dict[str, Any]:
    """A copy of its options, with no parameters yet."""
    group = plain({**live, "params": []}) | stamp(rule)
    group |= copied({key: group[key] for key in rule.options if key in group})
    group |= {scalar.key: float(group[scalar.key]) for scalar in rule.model_scalars}
    if isinstance(dtype := group.get("state_dtype"), torch.dtype):
        group["state_dtype"] = str(dtype).removeprefix("torch.")  # No collective sends a dtype.
    if isinstance(named := group.get("rule"), type):
        group["rule"] = named.__name__  # `weights_only=True` loads no class.
    return group


def staged_group(live: Group, saved: Group, rule: Rule, kept: Iterable[str]) -> dict[str, Any]:
    """A copy of the saved options, but for the keys that are `kept` as they are.

    A group's rule and memory options are never loaded, nor does Adam's checkpoint turn AdamW into
    Adam. A checkpoint may start the moving average or set its decay, and never stops it.
    """
    kept = {"params", "rule", *kept}
    if rule is adamw and saved.get(RULE_KEY) != adamw.name:
        kept.add("decoupled_weight_decay")
    if saved.get("ema_decay") is not None:
        kept.discard("ema_decay")
    own = {key: value for key, value in live.items() if key in kept}
    left_out = {*own, "rule", *MEMORY_DEFAULTS}
    return copied({key: value for key, value in saved.items() if key not in left_out}) | own


def _declared(rule: Rule, param: Tensor, group: Group) -> list[Slot]:
    return [*rule.slots_for(tuple(param.shape), group), *rule.scalars]


def _known_keys(rule: Rule, param: Tensor, group: Group) -> set[str]:
    keys = [slot.key for slot in _declared(rule, param, group)]
    return {COUNT, *IDLE_KEYS, *SPIKE_KEYS, *keys, *map(ranges_key, keys)}


def _not_kept(rule: Rule, label: str, keys: list[Any]) -> ValueError:
    return damaged(f"the state of {label} has {keys}, which {rule.name} does not keep")


def check_readable(
    rule: Rule, param: Tensor, group: Group, saved: Group, label: str, saved_options: set[str]
) -> None:
    if not _BITSANDBYTES_KEYS.isdisjoint(saved):
        raise damaged(
            "bitsandbytes wrote it, and mmopt cannot read that state: load only the model's "
            "weights, and start the optimizer afresh"
        )
    # Under another class's options, unknown state is that class's and no wrapper's.
    if saved and not saved_options >= rule.saved_options:
        known = _known_keys(rule, param, group) | {SLOW}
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
    """torch.distributed.checkpoint leaves out the state of tensors that are frozen as it loads.

    Its checkpoints list parameters by name, where an optimizer's own list them by number.
    """
    groups = [g for g in saved["param_groups"] if any(isinstance(k, str) for k in g["params"])]
    if (lost := sum(group.get(HOLDERS_KEY, 0) for group in groups) - found) > 0:
        raise damaged(
            f"torch.distributed.checkpoint left out the averaged weights of {lost} tensors that "
            "once trained and are frozen now: load with those trainable, and freeze them afterwards"
        )


def loaded_entries(
    rule: Rule, param: Tensor, group: Group, saved: Group, label: str
) -> dict[str, Any]:
    """A parameter's state, checked and copied.

    Entries that the rule does not know belong to a wrapper or a subclass, and are carried through.
    """
    if not saved:  # The parameter may be lazy, and have no shape yet.
        return {}
    if isinstance(rule, AggMoRule):
        saved = rule.from_saved(saved, group)
    elif rule is prodigy:
        saved = from_prodigyopt(saved, group)
    known = _known_keys(rule, param, group)
    saved = {k: v.stored() if isinstance(v, CodedTensor) else v for k, v in saved.items()}
    extras = {key: value for key, value in saved.items() if key not in known}
    if "model_name" in group and (unused := [key for key in _POPULATION_KEYS if key in extras]):
        raise _not_kept(rule, label, unused)
    entries = {key: value for key, value in saved.items() if key in known and value is not None}
    builder = StateBuilder(rule, param, group, entries, label, loading=True)
    if entries:
        builder.started |= any(key not in IDLE_KEYS for key in entries)
        builder.build() if builder.started else builder.build_idle()
        _check_float16(rule, param, group, entries, label)
    # Entries of options that are turned off were not built, and still belong to the caller.
    unbuilt = {key: value for key, value in builder.entries.items() if value is entries.get(key)}
    return builder.entries | copied(unbuilt) | copied(extras, param.device)


def loaded_slow(param: Tensor, group: Group, saved: Group, label: str) -> dict[str, Any]:
    """Lookahead's entry."""
    if SLOW not in saved:
        return {}
    builder = StateBuilder(pull_back, param, group, {SLOW: saved[SLOW]}, label, loading=True)
    builder.build_slow()
    return builder.entries


def _check_float16(rule: Rule, param: Tensor, group: Group, entries: Group, label: str) -> None:
    """Other optimizers cast state to the parameter's dtype, and squares do not fit in float16."""
    slots = (slot for slot in _declared(rule, param, group) if slot.start != "param")
    found = ((slot, local(entries.get(slot.key))) for slot in slots)
    halves = {slot: value for slot, value in found if getattr(value, "dtype", None) == torch.half}
    averages = [value for slot, value in halves.items() if not slot.positive]
    eps = group.get("eps")
    harmless = 0 if eps is None or isinstance(eps, Sequence) else 10 * float(eps)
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


def completed(
    rule: Rule, param: Tensor, group: Group, entries: dict[str, Any], label: str
) -> dict[str, Any]:
    """With the entries of any option turned on since the last step, which loading will look for."""
    optional = [s.key for s in _declared(rule, param, group) if s.when and s.exists(group)]
    if group.get("ema_decay") is not None:
        optional.append(AVERAGE)
    if all(entries.get(key) is not None for key in optional):
        return entries
    builder = StateBuilder(rule, param, group, entries, label)
    return builder.build() if builder.started else builder.build_idle()


def saved_entries(rule: Rule, group: Group, entries: dict[str, Any]) -> dict[str, Any]:
    """Changes `entries` to hold only tensors that any reader can use, gather and reshard."""
    for slot in rule.slots:
        if (ranges := entries.pop(ranges_key(slot.key), None)) is not None:
            parts = entries[slot.key], ranges, slot.positive
            # Blocks follow one tensor's memory, so codes serve only a reader with the same.
            is_portable = not is_sharded(parts[0]) and parts[0].is_contiguous()
            entries[slot.key] = CodedTensor(parts) if is_portable else codes.decoded(*parts)
    low_bits, _ = MASTERS[torch.bfloat16]
    if is_sharded(entries.get(low_bits)):
        entries[low_bits] = entries[low_bits].int()  # Neither gloo nor NCCL sends int16.
    return rule.to_saved(entries, group) if isinstance(rule, AggMoRule) else entries
