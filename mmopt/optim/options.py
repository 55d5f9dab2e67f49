"""Checks options against the ranges, choices and conflicts that their rule declares."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Literal, get_args, get_origin

import numpy as np
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..plan.storage import STORAGE_DEFAULTS, state_dtype_of
from ..rules.definition import Group, Rule
from ..rules.muon import matrix_shape
from ..rules.ranges import (
    ANY,
    DECAY,
    NOT_NEGATIVE,
    Range,
    UpTo,
)
from ..rules.ranges import COUNT as COUNT
from ..rules.ranges import COUNT_OR_ZERO as COUNT_OR_ZERO
from ..rules.ranges import FRACTION as FRACTION
from ..rules.ranges import LIMIT as LIMIT

PER_OPTIMIZER = {"clip_grad_norm": None, "backend": "auto"}
"""The keywords that every class has and no group does, with their defaults."""


def plain(value: Any) -> Any:
    """NumPy's values and other sequences as Python's own, which `weights_only=True` can load."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
        return tuple(value) if isinstance(value, list) else value
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return (list if type(value) is list else tuple)(map(plain, value))
    return value


def plain_options(rule: Rule, group: Group) -> dict[str, Any]:
    """Those of the group's keys that mmopt reads, each in its plain form."""
    options = {key: plain(group[key]) for key in (*rule.options, *STORAGE_DEFAULTS) if key in group}
    for key, value in options.items():
        if isinstance(value, Tensor) and value.ndim and isinstance(rule.options.get(key), tuple):
            options[key] = tuple(value)
    return options


def check_number(name: str, value: Any, bounds: Range) -> None:
    value = plain(value)
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"Tensor {name} must be 1-element, not of shape {tuple(value.shape)}")
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Integral if bounds.integer else Real):
        raise TypeError(f"{name} must be {bounds.words}, not {value!r}")
    if not bounds.low <= float(value) <= bounds.high or value in bounds.excludes:
        raise ValueError(f"{name} must be {bounds.words}, not {value!r}")


def check_flag(name: str, value: Any) -> None:
    if isinstance(value, str | Tensor) or value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}")


def _check_option(name: str, value: Any, default: Any, bounds: Range, most: UpTo | None) -> None:
    """The default tells the option's kind."""
    if isinstance(default, bool):
        check_flag(name, value)
    elif isinstance(default, str):
        if not isinstance(value, str):
            raise TypeError(f"{name} must be a string, not {value!r}")
    elif isinstance(default, tuple | list):
        lengths = range(1, most.items + 1) if most else [len(default)]
        if not isinstance(value, tuple | list) or len(value) not in lengths:
            wanted = f"1 to {most.items}" if most else len(default)
            raise ValueError(f"{name} must be a tuple of {wanted} numbers, not {value!r}")
        for index, item in enumerate(value):
            if item is not None or most or default[index] is not None:
                check_number(f"{name}[{index}]", item, bounds)
    elif value is not None or default is not None:
        check_number(name, value, bounds)


def check_group(rule: Rule, group: Group, more: Mapping[str, Any] = {}) -> None:
    """`more` maps further options to their defaults: flags, or numbers that are not negative."""
    group = {**group, **plain_options(rule, group)}
    for option in rule.parameters:
        name = option.name
        if get_origin(option.annotation) is Literal:
            check_choice(name, group[name], get_args(option.annotation))
        else:
            bounds = rule.annotation(name, Range) or (NOT_NEGATIVE if name == "lr" else ANY)
            _check_option(name, group[name], option.default, bounds, rule.annotation(name, UpTo))
    for name, default in {**STORAGE_DEFAULTS, **more}.items():
        if name == "state_dtype":
            state_dtype_of(rule, group)
        elif name == "ema_decay":
            _check_option(name, group[name], default, DECAY, None)
        else:
            _check_option(name, group[name], default, NOT_NEGATIVE, None)


def check_shapes(rule: Rule, group: Group) -> None:
    """As torch's Muon, refuses at once what is no matrix."""
    for index, param in enumerate(group["params"] if rule.applied_by else ()):
        if not is_lazy(param):
            names = group.get("param_names")
            matrix_shape(tuple(param.shape), group, repr(names[index]) if names else "a parameter")


def check_new_group(rule: Rule, group: Group, settings: Mapping[str, Any]) -> None:
    """What only a new group is refused, since a run may come to it and must then still resume.

    `settings` are the optimizer's own. A group may repeat one, as ZeroRedundancyOptimizer's do.
    """
    for message, conflicts in rule.refuses.items():
        if conflicts({**group, **plain_options(rule, group)}):
            raise ValueError(message)
    for name, value in settings.items():
        if name not in rule.options and group.get(name, value) != value:
            raise ValueError(
                f"{name} holds for a whole optimizer, so a parameter group cannot set it: "
                "pass it to the constructor"
            )
