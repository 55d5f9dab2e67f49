"""Reads a group's options as numbers."""

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from ..rules.definition import Group
from ..rules.trace import Option


def read_option(group: Group, option: Option) -> float | Tensor:
    if option.key is None or option.key not in group:
        if option.missing is not None:
            return option.missing
        raise ValueError(f"a parameter group has lost its option {option.key!r}: put it back")
    if isinstance(value := group[option.key], np.ndarray | np.generic):
        value = value.tolist()
    if option.choice is not None:
        return float(value == option.choice)
    if value is None and option.missing is not None:
        return option.missing
    if option.item >= 0 and isinstance(value, Sequence):
        if option.item >= len(value):
            if option.missing is None:
                raise ValueError(f"{option.key} must have more numbers than {value!r}")
            return option.missing
        value = value[option.item]
    elif option.item >= 0:
        raise TypeError(f"{option.key} must be a tuple of numbers, not {value!r}")
    if isinstance(value, Tensor) and value.numel() == 1:
        if value.requires_grad or not value.is_cpu:
            return value
    elif not isinstance(value, Real):
        raise TypeError(f"{option.key} must be a number, not {value!r}")
    if math.isnan(number := float(value)):
        raise ValueError(f"{option.key} is NaN in a parameter group: set it to a number")
    return number


def switch_print(value: object) -> int:
    """All that may matter of an option that decides which state entries exist."""
    if value is None or isinstance(value, str | torch.dtype):
        return hash(value)
    if isinstance(value, Sequence) or (isinstance(value, np.ndarray) and value.ndim):
        return 2 + len(value)
    if isinstance(value, Tensor) and not (value.is_cpu and value.numel() == 1):
        return 1  # reading it would wait for the GPU
    return int(bool(value)) if isinstance(value, Tensor | Real | np.generic) else id(value)
