"""Reads a tensor's options as numbers, and checks each against its range."""

import math
from collections.abc import Sequence
from functools import cache
from numbers import Real
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..rules import spikes
from ..rules.definition import Group, Rule
from ..rules.ranges import ANY, DECAY, FINITE, FRACTION, Range
from ..rules.trace import Option, trace
from .storage import MEMORY_DEFAULTS, STORAGE_DEFAULTS
from .structure import ONE

_SWITCHES = (
    *STORAGE_DEFAULTS,
    *MEMORY_DEFAULTS,
    *("rule", "decoupled_weight_decay", "differentiable", "share", "model_name"),
    *(
        "clip_grad_norm",
        "backend",
        "step_in_backward",
    ),  # A group must not have these, which `structure()` checks.
)


class NumberSpec(NamedTuple):
    option: Option
    bounds: Range


class OptionReader(NamedTuple):
    numbers: tuple[NumberSpec, ...]
    """The columns of `Rates`, and then the options of the rule."""
    switches: tuple[str, ...]
    """The options that bear on the plan itself."""


@cache
def option_reader(rule: Rule, form: Rule, lr_factor: Option, slow_alpha: Option) -> OptionReader:
    """`form` is the rule as the kernels have it."""
    lr = ONE if rule.rateless else Option("lr", missing=None if rule.options.get("lr") else 1.0)
    # A scheduler may take a rate just below 0, as OneCycleLR does after its last step.
    rates = [(lr, FINITE), (lr_factor, FINITE), (Option("ema_decay", missing=0.0), DECAY)]
    numbers = [NumberSpec(*pair) for pair in (*rates, (slow_alpha, FRACTION))]
    numbers.append(NumberSpec(Option("clip_spikes", missing=0.0), spikes.LIMITS))
    for option in _untraced_options(rule) if rule.whole else trace(form).options:
        bounds = None if option.choice or not option.key else rule.annotation(option.key, Range)
        numbers.append(NumberSpec(option, bounds or ANY))
    return OptionReader(tuple(numbers), (*rule.switches, *sorted(rule.choices), *_SWITCHES))


def _untraced_options(rule: Rule) -> list[Option]:
    """Torch code reads its own options, so these are read only to be checked."""
    found = []
    for key, default in rule.options.items():
        if key != "lr" and rule.annotation(key, Range) is not None:
            items = range(len(default)) if isinstance(default, tuple) else [-1]
            found += [Option(key, item, missing=0.0) for item in items]
    return found


def read_number(options: Group, spec: NumberSpec) -> float | Tensor:
    """A tensor is returned as it is if the host cannot read it without waiting, or must not."""
    (key, item, choice, missing), bounds = spec
    if key is None or key not in options:
        if missing is not None:
            return missing
        raise ValueError(f"a parameter group has lost its option {key!r}: put it back")
    if isinstance(value := options[key], np.ndarray | np.generic):
        value = value.tolist()
    if choice is not None:
        return float(value == choice)
    if item >= 0 and isinstance(value, Sequence):
        if item >= len(value) and missing is None:
            raise ValueError(f"{key} must have more numbers than {value!r}")
        value = value[item] if item < len(value) else None
    elif item >= 0 and (value is not None or missing is None):
        raise TypeError(f"{key} must be a tuple of numbers, not {value!r}")
    if value is None and missing is not None:
        return missing
    if isinstance(value, Tensor) and value.numel() == 1:
        if value.requires_grad or not value.is_cpu:
            return value
    elif not isinstance(value, Real):
        raise TypeError(f"{key} must be a number, not {value!r}")
    if math.isnan(number := float(value)):
        raise ValueError(f"{key} is NaN in a parameter group: set it to a number")
    in_range = bounds.low <= number <= bounds.high and number not in bounds.excludes
    if not in_range or (bounds.integer and not number.is_integer()):
        raise ValueError(f"{key} must be {bounds.words}, and a parameter group has {value!r}")
    return number


def switch_value(value: object) -> int:
    """All that matters of a switch: its truth, its string, its length, or its being None."""
    if value is None or isinstance(value, str | torch.dtype):
        return hash(value)
    if isinstance(value, Sequence) or (isinstance(value, np.ndarray) and value.ndim):
        return 2 + len(value)
    if isinstance(value, Tensor) and not (value.is_cpu and value.numel() == 1):
        return 1  # Reading it would wait for the GPU.
    return int(bool(value)) if isinstance(value, Tensor | Real | np.generic) else id(value)
