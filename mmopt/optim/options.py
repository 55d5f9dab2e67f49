"""Checks options against the ranges, choices and conflicts that their rule declares."""

from collections.abc import Iterable, Sequence
from functools import cache
from numbers import Integral, Real
from typing import Any, Literal, get_args, get_origin

import numpy as np
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..plan.storage import MEMORY_DEFAULTS, STORAGE_DEFAULTS, state_dtype_of
from ..rules import spikes
from ..rules.definition import Group, Rule
from ..rules.muon import matrix_shape, muon
from ..rules.ranges import ANY, DECAY, FINITE, NOT_NEGATIVE, Range, UpTo
from ..rules.ranges import COUNT as COUNT
from ..rules.ranges import COUNT_OR_ZERO as COUNT_OR_ZERO
from ..rules.ranges import FRACTION as FRACTION
from ..rules.ranges import LIMIT as LIMIT
from ..rules.trace import trace

PER_OPTIMIZER = {"clip_grad_norm": None, "backend": "auto", "step_in_backward": False}
"""The keywords that every class has and no group does, with their defaults."""
_COMMON = STORAGE_DEFAULTS | MEMORY_DEFAULTS
"""The options that a group has under every rule."""
_NONE_MEANS_0 = {"ademamix": ("alpha_warmup", "beta3_warmup")}
"""By rule: options that the class being replaced turns off with None."""
_PLAIN_TYPES = {float, int, bool, str, type(None)}


def plain(value: Any) -> Any:
    """NumPy's values and other sequences as Python's own, which `weights_only=True` can load."""
    if type(value) in _PLAIN_TYPES:
        return value
    if type(value) in (tuple, list):
        return type(value)(map(plain, value))
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
        return tuple(value) if isinstance(value, list) else value
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return tuple(map(plain, value))
    return value


def with_plain_options(rule: Rule, group: Group) -> dict[str, Any]:
    """A copy of the group, in which each option that mmopt reads has its plain form."""
    result = dict(group)
    for key, value in group.items():
        if type(value) not in _PLAIN_TYPES and (key in rule.options or key in _COMMON):
            is_row = isinstance(value, Tensor) and value.ndim
            wants_tuple = isinstance(rule.options.get(key), tuple)
            result[key] = tuple(value) if is_row and wants_tuple else plain(value)
    for key in _NONE_MEANS_0.get(rule.name, ()):
        if group.get(key, 0) is None:
            result[key] = 0
    return result


def read_params(group: Group) -> dict[str, list[Any]]:
    """The group's "params" as a list of tensors, and its "param_names" if they came with names."""
    given = group["params"]
    if isinstance(given, set):
        raise TypeError("a set's order changes between runs: give the parameters as a list")
    params: list[Any] = [given] if isinstance(given, Tensor) else list(given)
    found = {"params": params}
    if params and all(isinstance(item, tuple) for item in params):
        found = {"params": [p[1] for p in params], "param_names": [p[0] for p in params]}
    for param in found["params"]:
        if not isinstance(param, Tensor):
            if isinstance(param, tuple):
                raise ValueError("all parameters should be with/without names, and some have none")
            raise TypeError(f"optimizer can only optimize Tensors, not a {type(param).__name__}")
        if not (param.is_leaf or param.retains_grad or group.get("differentiable")):
            raise ValueError("can't optimize a non-leaf Tensor")
    return found


def check_number(name: str, value: Any, bounds: Range) -> None:
    value = plain(value)
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"Tensor {name} must be 1-element, not of shape {tuple(value.shape)}")
        value = value.item()
    # The built-in types come first, since a test for an abstract one is ten times as slow.
    kinds = (int, Integral) if bounds.integer else (float, int, Real)
    if isinstance(value, bool) or not isinstance(value, kinds):
        raise TypeError(f"{name} must be {bounds.words}, not {value!r}")
    if not bounds.low <= float(value) <= bounds.high or value in bounds.excludes:
        raise ValueError(f"{name} must be {bounds.words}, not {value!r}")


def check_flag(name: str, value: Any) -> None:
    if isinstance(value, str | Tensor) or value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}")


@cache
def _flags(rule: Rule) -> list[str]:
    """Each option's default tells its kind."""
    return [name for name, default in (rule.options | _COMMON).items() if isinstance(default, bool)]


@cache
def _numbers(rule: Rule) -> list[tuple[str, Any, Range, UpTo | None]]:
    """Each option that is a number or a tuple of them, with its default, range and most items."""
    found: list[tuple[str, Any, Range, UpTo | None]] = []
    for name, default in rule.options.items():
        if not (isinstance(default, bool) or name in rule.choices):
            bounds = rule.annotation(name, Range) or (NOT_NEGATIVE if name == "lr" else ANY)
            found.append((name, default, bounds, rule.annotation(name, UpTo)))
    return [*found, ("ema_decay", None, DECAY, None)]


def check_switches(rule: Rule, group: Group) -> None:
    """Checks the options that are no numbers."""
    if lost := rule.saved_options.difference(group):
        raise ValueError(f"a parameter group has lost its options {sorted(lost)}: put them back")
    for name in _flags(rule):
        if type(value := group.get(name, False)) is not bool:
            check_flag(name, plain(value))
    for option in rule.parameters if rule.choices else ():
        name = option.name
        if get_origin(option.annotation) is Literal:
            check_choice(name, group[name], get_args(option.annotation))
        elif name in rule.choices and not isinstance(group[name], str):
            raise TypeError(f"{name} must be a string, not {group[name]!r}")
    state_dtype_of(rule, group)
    if group.get("clip_spikes") is not None:
        check_number("clip_spikes", group["clip_spikes"], spikes.LIMITS)
        if rule.whole or trace(rule).needs_norm:
            raise ValueError(f"{rule.name} cannot take clip_spikes: use clip_grad_norm")
    if group.get("offload_state") and rule.whole:
        raise ValueError(f"offload_state needs a fused rule, and {rule.name} is not one")


def _check_numbers(name: str, value: Any, default: Any, bounds: Range, most: UpTo | None) -> None:
    if isinstance(default, tuple | list):
        lengths = range(1, most.items + 1) if most else [len(default)]
        if not isinstance(value, tuple | list) or len(value) not in lengths:
            wanted = f"1 to {most.items}" if most else len(default)
            raise ValueError(f"{name} must be a tuple of {wanted} numbers, not {value!r}")
        for index, item in enumerate(value):
            if item is not None or most or default[index] is not None:
                check_number(f"{name}[{index}]", item, bounds)
    elif value is not None or default is not None:
        check_number(name, value, bounds)


def check_group(rule: Rule, group: Group, ranges: bool = True) -> None:
    """Checks a group whose options have their plain forms.

    Without `ranges` any number passes. A run may leave an option outside the range that a
    constructor takes, as OneCycleLR does with the rate after its last step, and must still resume.
    """
    check_switches(rule, group)
    for name, default, bounds, most in _numbers(rule):
        _check_numbers(name, group.get(name), default, bounds if ranges else ANY, most)
    for scalar in rule.model_scalars:
        if scalar.key in group:
            check_number(scalar.key, group[scalar.key], FINITE)


def check_shapes(rule: Rule, group: Group) -> None:
    """As torch's Muon, refuses at once what is no matrix."""
    for index, param in enumerate(group["params"] if rule is muon else ()):
        if not is_lazy(param):
            names = group.get("param_names")
            matrix_shape(tuple(param.shape), group, repr(names[index]) if names else "a parameter")


def check_settings(optimizer: Any, group: Group, names: Iterable[str]) -> None:
    """A group may repeat a setting of its optimizer, as ZeroRedundancyOptimizer's do."""
    for name in names:
        is_set = name in group and name not in optimizer.rule_of(group).options
        if is_set and group[name] != getattr(optimizer, name):
            raise ValueError(
                f"{name} holds for a whole optimizer, so a parameter group cannot set it: "
                "pass it to the constructor"
            )
