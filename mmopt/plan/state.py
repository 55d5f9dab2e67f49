"""Brings a parameter's live or loaded state into the form that its `Storage` asks for."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ..rules.definition import Group, Rule, Scalar, Slot
from ..rules.stages import pull_back
from ..rules.trace import trace
from . import codes, offload
from .layout import BLOCK
from .storage import (
    AVERAGE,
    AVERAGE_WEIGHT,
    COUNT,
    MASTER_KEYS,
    MASTERS,
    SPIKE_KEYS,
    Storage,
    ranges_key,
)
from .tensors import (
    converted,
    has_memory,
    is_dense,
    is_plain,
    local,
    placement,
    same_layout,
    widest_dtype,
    working_dtype,
)


def join_master(visible: Tensor, master: Tensor) -> Tensor:
    """The float32 weight. Where the parameter was edited from outside, the edit wins."""
    wide = visible.float()
    if visible.dtype == torch.float16:
        return torch.where(
            master.half().view(torch.int16) == visible.view(torch.int16), master, wide
        )
    ordinary = wide.isfinite() & (wide != 0)
    return (wide.view(torch.int32) + master * ordinary).view(torch.float32)


def exact_weight(param: Tensor, entries: Mapping[str, Any], dtype: torch.dtype) -> Tensor:
    """A copy of the parameter, or of its master if it has one."""
    value = laid_out_like(param, param.detach(), dtype, copy=True)
    for master in (entries[key] for key in MASTER_KEYS if key in entries):
        local(value).copy_(join_master(local(param).detach(), local(master)))
    return value


def laid_out_like(param: Tensor, value: Tensor, dtype: torch.dtype, copy: bool = False) -> Tensor:
    """`value` in the parameter's layout and device: itself, if it already is."""
    mine, theirs = local(param), local(value)
    if not copy and value.dtype == dtype and theirs.device == mine.device:
        if not is_plain(mine) and not value.is_sparse:
            return value
        usable = is_plain(theirs) and is_dense(theirs) and has_memory(theirs)
        if usable and (same_layout(mine, theirs) or not is_dense(mine)):
            return value
    if dtype == torch.float64 and is_plain(value):
        value = converted(value, mine.device, dtype)
    return torch.empty_like(param, dtype=dtype).copy_(
        value.to_dense() if value.is_sparse else value
    )


def zero_state(
    rule: Rule, storage: Storage, group: Group, params: Sequence[Tensor]
) -> list[dict[str, Any]] | None:
    """Fresh state for parameters that are stored alike, if it is all 0.

    `StateBuilder` gives the same, and takes five times as long.
    """
    declared = [slot for slot in rule.state if slot.exists(group)]
    is_plain_state = not (rule.whole or storage.coded or storage.master_key or storage.averages)
    if not is_plain_state or storage.offloads or any(slot.start != 0 for slot in declared):
        return None
    device, dtype = params[0].device, storage.state_dtype
    wide = widest_dtype(device)
    slots = [slot.key for slot in declared if not isinstance(slot, Scalar)]
    numbers = {COUNT: wide if storage.wide_count else torch.float32} if storage.counts else {}
    numbers |= {slot.key: wide for slot in declared if isinstance(slot, Scalar)}
    numbers |= dict.fromkeys(SPIKE_KEYS if storage.clips_spikes else (), wide)
    # The keyword alone adds a quarter to the time of the call.
    zeros = torch.zeros_like if dtype == storage.dtype else partial(torch.zeros_like, dtype=dtype)
    columns: dict[str, Iterable[Tensor]] = {key: map(zeros, params) for key in slots}
    for key, number_dtype in numbers.items():
        zero = torch.zeros((), dtype=number_dtype, device=device)
        columns[key] = torch._foreach_abs([zero] * len(params))  # One call makes all the copies.
    states: list[dict[str, Any]] = [{} for _ in params]
    for key, column in columns.items():
        for state, tensor in zip(states, column, strict=True):
            state[key] = tensor
    return states


class EntryChecker:
    """Checks the state entries of one parameter. `loading` also copies each."""

    def __init__(self, param: Tensor, label: str, loading: bool) -> None:
        self._param, self._label, self._loading = param, label, loading

    def tensor(
        self, key: Any, value: Any, dtype: torch.dtype, shape: Any = None, only_read: bool = False
    ) -> Tensor:
        """A checked entry, in `dtype`; of the parameter's shape and layout unless given `shape`."""
        param = self._param
        is_real = dtype.is_floating_point
        if not isinstance(value, Tensor) or (
            value.is_floating_point() != is_real or value.is_complex() != dtype.is_complex
        ):
            found = value.dtype if isinstance(value, Tensor) else type(value).__name__
            raise self._error(key, f"is {found}, where a {dtype} tensor is needed")
        wanted = tuple(param.shape if shape is None else shape)
        if value.shape != wanted:
            raise self._error(key, f"has shape {tuple(value.shape)}, where {wanted} is needed")
        if is_plain(local(value)) and not has_memory(local(value)):
            raise self._error(key, "has had its storage freed")
        if self._loading:
            value = value.detach()
        if shape is not None:
            return value.to(param.device, dtype, copy=self._loading)
        if placement(value) != placement(param):
            raise self._error(key, "is not sharded as the parameter is")
        return laid_out_like(param, value, dtype, self._loading and not only_read)

    def _error(self, key: Any, problem: str) -> ValueError:
        remedy = (
            "The checkpoint is damaged, or comes from another optimizer or model."
            if self._loading
            else "Restore it, or delete this parameter's state to start it afresh."
        )
        return ValueError(f"state {key!r} of {self._label} {problem}. {remedy}")


class StateBuilder(EntryChecker):
    """Works out a parameter's entries without changing the ones it is given.

    Live state keeps its tensors where it can, and gains the entries of an option that was turned
    on. `loading` copies every tensor, and takes a missing entry for damage.
    """

    def __init__(
        self,
        rule: Rule,
        param: Tensor,
        group: Group,
        entries: Mapping[str, Any],
        label: str,
        loading: bool = False,
    ) -> None:
        super().__init__(param, label, loading)
        self._rule, self._group = rule, group
        self._storage = Storage.of(rule, param, group)
        self._slots = [s for s in rule.slots_for(tuple(param.shape), group) if s.exists(group)]
        self.entries = dict(entries)
        self.started = any(entries.get(slot.key) is not None for slot in self._slots) or (
            rule.counts is not None and COUNT in entries
        )

    def build(self) -> dict[str, Any]:
        """All that a tensor with a gradient needs."""
        rule, group, storage = self._rule, self._group, self._storage
        wide = widest_dtype(self._param.device)
        self.build_idle()
        for slot in self._slots:
            self._build_slot(slot)
            self._place(slot.key, ranges_key(slot.key))
        if storage.counts:
            if COUNT not in self.entries and self.started and rule.counts is True:
                raise self._missing(COUNT)
            self._build_scalar(
                COUNT, float(self.started), wide if storage.wide_count else torch.float32
            )
        for index, scalar in enumerate(rule.scalars):
            if scalar.exists(group):
                carried = rule.whole is not None or trace(rule).reads_scalar(index)
                if scalar.key not in self.entries and carried and self._is_required(scalar):
                    raise self._missing(scalar.key)
                self._build_scalar(scalar.key, self._start(scalar), wide)
        for key in SPIKE_KEYS:
            if storage.clips_spikes:
                self._build_scalar(key, 0, wide)
            else:
                self.entries.pop(key, None)
        return self.entries

    def build_idle(self) -> dict[str, Any]:
        """The entries that follow a weight whether or not it has a gradient."""
        self._build_master()
        if self._storage.averages:
            self._build_average()
        else:
            self.entries.pop(AVERAGE, None), self.entries.pop(AVERAGE_WEIGHT, None)
        self._place(AVERAGE, *MASTER_KEYS)
        return self.entries

    def _place(self, *keys: str) -> None:
        """Moves each entry as soon as it is made, so offloaded state is never whole on the GPU."""
        for key in keys if self._param.is_cuda else ():
            if type(value := self.entries.get(key)) is Tensor:
                self.entries[key] = offload.placed(value, self._storage.offloads)

    def build_slow(self) -> None:
        self._build_slot(pull_back.slots[0], required=False)
        self._place(pull_back.slots[0].key)

    def _build_average(self) -> None:
        param, dtype, kept = self._param, self._storage.average_dtype, self.entries.get(AVERAGE)
        if kept is None:  # from zero, the first step makes it exactly the weight
            self.entries |= {AVERAGE: torch.zeros_like(param, dtype=dtype), AVERAGE_WEIGHT: 0}
        elif AVERAGE_WEIGHT not in self.entries:
            raise self._missing(AVERAGE_WEIGHT)
        else:
            self.entries[AVERAGE] = self.tensor(AVERAGE, kept, dtype)
        self._build_scalar(AVERAGE_WEIGHT, 0, widest_dtype(param.device))

    def _build_master(self) -> None:
        storage = self._storage
        kept = self.entries.get(storage.master_key or "")
        for key in MASTER_KEYS:
            if key != storage.master_key:
                self.entries.pop(key, None)
        if storage.master_key is None:
            return
        key, dtype = MASTERS[self._param.dtype]
        # torch's own optimizers cast what they load to the parameter's dtype, and never update it.
        if kept is None or getattr(kept, "dtype", None) == self._param.dtype:
            fresh = torch.zeros_like(self._param, dtype=dtype)
            self.entries[key] = (
                fresh.copy_(self._param.detach()) if dtype.is_floating_point else fresh
            )
        else:
            self.entries[key] = self.tensor(key, kept, dtype)

    def _build_slot(self, slot: Slot, required: bool = True) -> None:
        param, key, coded = self._param, slot.key, slot.key in self._storage.coded
        dtype = self._storage.state_dtype if slot.shape is None else working_dtype(param.dtype)
        value, ranges = self._take_slot(key)
        if ranges is not None:
            if coded and same_layout(local(value), local(param)):
                self.entries[key] = self.tensor(key, value, torch.uint8)
                self.entries[ranges_key(key)] = ranges.to(local(param).device, copy=self._loading)
                return
            value = codes.decoded(value, ranges, slot.positive)
        if coded and isinstance(value, Tensor) and value.is_floating_point():
            value = self.tensor(key, value.detach(), value.dtype, only_read=True)
        elif value is not None:
            value = self.tensor(key, value, dtype, slot.shape)
        elif slot.deferred:
            return
        elif required and self._is_required(slot):
            raise self._missing(key)
        elif slot.start == "param":
            value = exact_weight(param, self.entries, dtype)
        elif coded:
            value = self._start(slot)
        elif slot.shape is None:
            start = self._start(slot) * (1 + 1j if dtype.is_complex else 1)
            value = torch.full_like(param, start, dtype=dtype)
        else:
            value = torch.full(slot.shape, self._start(slot), dtype=dtype, device=param.device)
        if coded:
            value, self.entries[ranges_key(key)] = codes.encoded(value, param, slot.positive)
        self.entries[key] = value

    def _take_slot(self, key: str) -> tuple[Any, Tensor | None]:
        """Its values, if any, and None; or its codes and ranges, from their live or saved form."""
        value: Any = self.entries.get(key)
        ranges = self.entries.pop(ranges_key(key), None)
        if isinstance(ranges, Mapping):  # what DCP makes of a live key that it did not save
            ranges = None
        if isinstance(value, Mapping) and codes.CODES in value:
            value, ranges = value[codes.CODES], value.get(codes.RANGES)
            # Saved codes are in row-major order, whatever strides they were given since.
            value = value.contiguous() if isinstance(value, Tensor) else value
        elif value is None or (ranges is None and getattr(value, "dtype", None) != torch.uint8):
            return value, None
        kinds = getattr(value, "dtype", None), getattr(ranges, "dtype", None)
        if kinds != (torch.uint8, torch.int32) or value.shape != self._param.shape:
            raise self._error(key, "is not the 8-bit codes and ranges that mmopt made for it")
        if ranges.shape != (-(-local(value).numel() // BLOCK),) or not has_memory(ranges):
            raise self._error(ranges_key(key), "does not have a range for each block")
        return value, ranges.contiguous()

    def _build_scalar(self, key: str, start: float, dtype: torch.dtype) -> None:
        value, device = self.entries.get(key, start), self._param.device
        if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
            value = local(value)
            # One in shared memory counts for several processes, and a copy would not.
            shared = (
                value.is_cpu and value.is_shared() and value.dtype in (torch.float32, torch.float64)
            )
            fits = value.device == device and (shared or (value.dtype, value.ndim) == (dtype, 0))
            if self._loading or not fits:
                value = converted(value.detach().reshape(()), device, dtype, copy=True)
        elif isinstance(value, Real):
            value = torch.full((), float(value), dtype=dtype, device=device)
        else:
            raise self._error(key, f"is {value!r:.60}, where one number is needed")
        if self._loading and key == COUNT and not 0 <= float(value) < math.inf:
            raise self._error(key, f"is {float(value)}, which is not a count")
        self.entries[key] = value

    def _start(self, slot: Slot) -> float:
        return float(self._group[slot.start] if isinstance(slot.start, str) else slot.start)

    def _is_required(self, slot: Slot) -> bool:
        return self.started and (self._loading or slot.when is None)

    def _missing(self, key: Any) -> ValueError:
        return self._error(key, f"is missing, and {self._rule.name} needs it")
