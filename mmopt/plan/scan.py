"""Checks the plan against the live optimizer, and reads this step's options and gradients.

csrc/scan/scanner.cpp does the same ten times faster. This version serves installs that had no
compiler, and states the contract.
"""

import ctypes
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ..rules.definition import Group
from ..rules.trace import Option
from .block import Deferred
from .layout import GradRow, NoGrad, Watch
from .tensors import (
    FORMATS,
    Groups,
    State,
    is_plain,
    is_sharded,
    local,
    placement,
    same_layout,
    sharded_type,
)

Findings: TypeAlias = tuple[list[Tensor], list[int], Deferred, int]
"""The tensors that kernels will write; the positions whose gradient they cannot read as it lies;
options left on a device; and a bit for each `Format` among the gradients."""


def read_option(group: Group, option: Option) -> float | Tensor:
    if option.key is None:
        assert option.missing is not None
        return option.missing
    if option.key not in group:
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


def digest_value(value: object) -> int:
    """Stands on the tape for anything that has no plain memory to describe."""
    if isinstance(value, Tensor):
        is_switch = value.ndim == 0 and value.is_cpu and is_plain(value)
        return hash(
            (type(value), value.shape, value.dtype, value.device, is_switch and bool(value))
        )
    if isinstance(value, tuple | list):
        return hash(tuple(item for item in value if isinstance(item, Real)))
    return hash(value if isinstance(value, torch.dtype) else type(value))


@dataclass(frozen=True)
class Terms:
    """What a scanner is told once."""

    options: Sequence[Option]
    """Read from each group into consecutive doubles at `options_address`."""
    switches: Sequence[str]
    """Group keys that the plan depends on."""
    watch: bytes
    """The `Watch` bits of each position."""
    options_address: int
    grads_address: int
    writes_grad: bool
    tensor_type: type = Tensor
    parameter_type: type = torch.nn.Parameter
    sharded_type: type | None = field(default_factory=sharded_type)
    read_option = staticmethod(read_option)
    digest_value = staticmethod(digest_value)


def _describe(value: Any) -> object:
    tensor = local(value)
    if not is_plain(tensor):
        return digest_value(value)
    return tensor.data_ptr(), tensor.dtype, tensor.device, tensor.shape, tensor.stride()


def _describe_entries(entries: dict[Any, Any]) -> list[object]:
    return [
        (key, _describe_entries(value) if isinstance(value, dict) else _describe(value))
        for key, value in entries.items()
    ]


def _describe_switch(value: object) -> object:
    if isinstance(value, int | float):
        return bool(value)
    return value if isinstance(value, str) else digest_value(value)


def _format_if_alike(grad: Tensor, param: Tensor) -> int | None:
    if placement(grad) != placement(param):
        return None
    grad, param = local(grad), local(param)
    alike = is_plain(grad) and (grad.shape, grad.device) == (param.shape, param.device)
    readable = alike and same_layout(grad, param) and (grad.data_ptr() or not grad.numel())
    return FORMATS.get(grad.dtype) if readable else None


class Scanner:
    def __init__(self, terms: Terms, groups: Groups, state: State) -> None:
        self._terms = terms
        self._tape = list(self._walk(groups, state))
        options = ctypes.c_double * (len(groups) * len(terms.options))
        self._options = options.from_address(terms.options_address)
        rows = ctypes.c_int64 * len(GradRow) * len(terms.watch)
        self._grads: Any = rows.from_address(terms.grads_address)

    def _walk(self, groups: Groups, state: State) -> Iterator[object]:
        for param, entries in state.items():
            yield id(param), _describe_entries(entries) if isinstance(entries, dict) else None
        for group in groups:
            yield [_describe_switch(group.get(key)) for key in self._terms.switches]
            yield [(id(param), _describe(param)) for param in group["params"]]

    def scan(
        self, groups: Groups, state: State, grads: list[Tensor | None] | None, syncing: bool
    ) -> Findings | None:
        """None if the plan is out of date. `grads`, by position, stand in for `.grad`."""
        if list(self._walk(groups, state)) != self._tape:
            return None
        terms = self._terms
        written: list[Tensor] = []
        irregular: list[int] = []
        deferred: Deferred = []
        formats, position, column = 0, -1, 0
        for group in groups:
            first = column
            for option in terms.options:
                if isinstance(value := read_option(group, option), Tensor):
                    deferred.append((column, value))
                    value = 1.0  # until the tensor is copied over it; a rate that may not be 0
                self._options[column] = value
                column += 1
            moves = self._options[first] * self._options[first + 1] != 0
            for param in group["params"]:
                position += 1
                if not (watch := terms.watch[position]):
                    continue
                grad = param.grad if grads is None else grads[position]
                if grad is None:
                    trainable = param.requires_grad
                    if trainable and watch & Watch.LEFT_OUT:
                        return None
                    self._grads[position][:] = 0, NoGrad.TRAINABLE if trainable else NoGrad.FROZEN
                    if not (trainable and syncing and watch & Watch.COUPLED):
                        continue
                elif watch & Watch.NO_STATE:
                    return None
                elif (kind := _format_if_alike(grad, param)) is None:
                    irregular.append(position)
                    continue
                else:
                    self._grads[position][:] = local(grad).data_ptr(), kind
                    formats |= 1 << kind
                if moves:
                    target = grad if terms.writes_grad and grad is not None else param
                    written += [target, local(target)] if is_sharded(target) else [target]
        return written, irregular, deferred, formats
