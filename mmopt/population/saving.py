"""What a population adds to a checkpoint: its progress, its settings and its losses."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..engine import StepInputs
from ..optim import checkpoint
from ..optim.checkpoint import damaged
from ..optim.options import COUNT_OR_ZERO, check_flag, check_number
from ..optim.shards import is_called_by_dcp
from ..plan.storage import SLOW
from ..plan.tensors import parameters_of
from ..rules.definition import Group
from . import accumulation
from .base import COUNTERS, PROGRESS, SETTINGS_KEY, Population
from .groups import GROUP_OPTIONS, with_lr_factor
from .losses import Losses
from .settings import COMMON, RATIOS, SETTINGS, check_weights, checked, checked_limits, normalised

_LOSSES_KEY = "model_losses"
_ONE_RANK = "each rank holds other models: save them with torch.save, a file for each rank"


def _is_spread(optimizer: Population) -> bool:
    return len(optimizer._weights) > len(optimizer._models)


def make_placeholder_state(optimizer: Population) -> None:
    """For the `step()` at a rate of 0 by which DCP has an optimizer with no state create it.

    Every entry has to exist afterwards, to be loaded into, and the call must count for nothing.
    """
    if _is_spread(optimizer):
        return  # refused when saved; an error here would leave DCP's rates of 0 in the groups
    groups, state = optimizer.param_groups, optimizer.state
    request = optimizer._usual_request()._replace(update=1)
    optimizer._engine.prepare(StepInputs.of(groups, state, optimizer._structure), request)
    for param in parameters_of(groups):
        if param.grad is not None:
            state.setdefault(param, {})  # DCP wants an entry even where the rule keeps nothing
    if optimizer.gradient_accumulation_steps > 1:
        accumulation.take_gradients(optimizer.rule_of, groups, state, 1.0, 0.0)
        for reset in accumulation.window_resets(state):
            reset()
    optimizer.state_is_placeholder = True


def drop_placeholder_state(optimizer: Population) -> None:
    """Before the first update, so that it starts as it would have without the save."""
    for entries in optimizer.state.values():
        for key in entries.keys() - {accumulation.SUM, accumulation.BATCHES}:
            del entries[key]
    optimizer.state_is_placeholder = False


def prepare(optimizer: Population) -> None:
    if _is_spread(optimizer) and is_called_by_dcp():
        raise RuntimeError(
            f"torch.distributed.checkpoint would keep only one rank's, but {_ONE_RANK}"
        )
    for group in optimizer.param_groups:
        group.update({key: getattr(optimizer, key) for key in PROGRESS})


def with_population(optimizer: Population, saved: dict[str, Any]) -> dict[str, Any]:
    losses = {name: list(values) for name, values in optimizer.model_losses.items()}
    for group in saved["param_groups"]:
        group[_LOSSES_KEY] = losses.pop(group["model_name"], [])
    # A setting that was never changed is left to the constructor of the optimizer that loads.
    settings = {name: getattr(optimizer, name) for name in sorted(optimizer._reassigned)}
    settings |= {"model_weights": optimizer._weights, "clip_grad_norm": optimizer._limits}
    # Pairs, because DCP loads from a dict only the keys that the live one has.
    saved["param_groups"][0][SETTINGS_KEY] = [
        (name, tuple(value.items()) if isinstance(value, Mapping) else value)
        for name, value in settings.items()
    ]
    if _is_spread(optimizer):
        # DCP refuses two keys that are equal as strings, and its message names the one above them.
        saved["param_groups"][0][_ONE_RANK] = {0: None, "0": None}
    return saved


def migrated(saved: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had `lr_scale`, and no settings. Its 16-bit sums are widened as they are loaded."""
    added = {"state_is_placeholder": False, SETTINGS_KEY: []}
    return saved | {"param_groups": [with_lr_factor(g) | added for g in saved["param_groups"]]}


def _settings(optimizer: Population, groups: Sequence[Group]) -> dict[str, Any]:
    """The saved settings, checked, by the attribute that holds each."""
    try:
        saved = {
            name: dict(value) if isinstance(value, tuple | list) else value
            for group in groups
            for name, value in group[SETTINGS_KEY]
        }
    except (TypeError, ValueError):
        raise damaged(f"its {SETTINGS_KEY} are not (name, value) pairs") from None
    found: dict[str, Any] = {}
    live = optimizer._weights
    for name, value in saved.items():
        # A rank's checkpoint may be loaded beside other ranks than before, or none.
        if name == "model_weights":
            check_weights(name, value, value)
            kept = {model: value.get(model, weight) for model, weight in live.items()}
            scaled = normalised(kept, live)
            found["_weights"] = kept if value.keys() == live.keys() else scaled
        elif name == "clip_grad_norm":
            if isinstance(value, dict):
                value = {model: value[model] for model in value if model in live or model == COMMON}
            found["_limits"] = checked_limits(value, live)
        elif name in SETTINGS:
            found[name] = checked(name, value)
        else:
            raise damaged(f"it has the setting {name!r}, which MultiModelOptimizer lacks")
    return found


def check_groups(optimizer: Population, saved_groups: Sequence[Group]) -> None:
    for group in saved_groups:
        if lost := [key for key in (*PROGRESS, *GROUP_OPTIONS, SETTINGS_KEY) if key not in group]:
            raise damaged(f"one of its groups lacks {lost}")
        for key in COUNTERS:
            check_number(key, group[key], COUNT_OR_ZERO)
        for key in RATIOS:
            checked(key, group[key])
        check_flag("state_is_placeholder", group["state_is_placeholder"])
        losses = group.get(_LOSSES_KEY, [])
        if not isinstance(losses, list) or not all(isinstance(x, float) for x in losses):
            raise damaged(f"its {_LOSSES_KEY} are not a list of numbers")
    _settings(optimizer, saved_groups)


def loaded_entries(
    optimizer: Population, param: Tensor, group: Group, saved: Any, label: str
) -> dict[str, Any]:
    others = (accumulation.SUM, accumulation.BATCHES, *([SLOW] if optimizer._lookahead else []))
    rule = optimizer.rule_of(group)
    entries = checkpoint.loaded_entries(rule, param, group, saved, label, others)
    entries |= checkpoint.loaded_slow(param, group, saved, label)
    return {**entries, **accumulation.loaded_entries(param, saved, label)}


def restore(optimizer: Population) -> None:
    """Moves what was loaded into the groups to where it is used."""
    groups = optimizer.param_groups
    settings = _settings(optimizer, groups)
    optimizer._weights.update(settings.pop("_weights", {}))
    # Past the warnings, which would make ranks wait for each other.
    for name, value in ({key: groups[0][key] for key in PROGRESS} | settings).items():
        Population.__setattr__(optimizer, name, value)
    optimizer._request, optimizer._engine.counters.ranks_are_checked = None, False
    optimizer._losses, optimizer._last_logged = Losses(optimizer._models), optimizer.step_count
    for group in groups:
        group[SETTINGS_KEY] = []
        group.pop(_ONE_RANK, None)
        if losses := group.pop(_LOSSES_KEY, None):
            optimizer.model_losses[group["model_name"]][:] = losses
