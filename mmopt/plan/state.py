"""Which entries a parameter's state has, and bringing live or loaded state into that form."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ..rules.definition import Group, Rule, Slot
from ..rules.trace import trace
from .tensors import (
    NARROW,
    has_memory,
    is_dense,
    is_plain,
    local,
    placement,
    same_layout,
    widest_dtype,
    working_dtype,
)

COUNT = "step"
MASTERS = {
    torch.bfloat16: ("master_low_bits", torch.int16),
    torch.float16: ("master_weight", torch.float32),
}
MASTER_KEYS = tuple(key for key, _ in MASTERS.values())
STATE_DTYPES = (None, torch.float32, torch.bfloat16)
STORAGE_DEFAULTS: dict[str, Any] = {
    "stochastic_rounding": True,
    "master_weights": False,
    "state_dtype": None,
}


def join_master(visible: Tensor, master: Tensor) -> Tensor:
    """The float32 weight. Where the parameter was edited from outside, the edit wins."""
    wide = visible.float()
    if visible.dtype == torch.float16:
        return torch.where(
            master.half().view(torch.int16) == visible.view(torch.int16), master, wide
        )
    ordinary = wide.isfinite() & (wide != 0)
    return (wide.view(torch.int32) + master * ordinary).view(torch.float32)


@dataclass(frozen=True, slots=True)
class Storage:
    """How the tensors of one dtype in one group are kept."""

    state_dtype: torch.dtype
    master_key: str | None
    stochastic: bool
    counts: bool
    wide_count: bool

    @staticmethod
    def of(rule: Rule, dtype: torch.dtype, group: Group) -> "Storage":
        state_dtype = dtype
        if dtype in (torch.float32, *NARROW):
            usual = torch.float32 if dtype == torch.float16 else dtype
            state_dtype = group.get("state_dtype") or usual
            if state_dtype not in STATE_DTYPES:
                raise ValueError(f"state_dtype must be one of {STATE_DTYPES}, not {state_dtype!r}")
        keeps_master = dtype in NARROW and group.get("master_weights") and trace(rule).grad is None
        master = MASTERS[dtype][0] if keeps_master else None
        rounds = state_dtype in NARROW or (dtype in NARROW and master is None)
        stochastic = rounds and bool(group.get("stochastic_rounding"))
        counts = rule.keeps_count(group) or (stochastic and rule.counts is not None)
        return Storage(state_dtype, master, stochastic, counts, stochastic or not rule.narrow_count)


def laid_out_like(param: Tensor, value: Tensor, dtype: torch.dtype, copy: bool = False) -> Tensor:
    """`value` in the parameter's layout and device: itself, if it already is."""
    mine, theirs = local(param), local(value)
    if not copy and value.dtype == dtype and theirs.device == mine.device:
        if not is_plain(mine) and not value.is_sparse:
            return value
        usable = is_plain(theirs) and is_dense(theirs) and has_memory(theirs)
        if usable and (same_layout(mine, theirs) or not is_dense(mine)):
            return value
    return torch.empty_like(param, dtype=dtype).copy_(
        value.to_dense() if value.is_sparse else value
    )


class EntryChecker:
    """Checks the state entries of one parameter. `loading` also copies each."""

    def __init__(self, param: Tensor, label: str, loading: bool) -> None:
        self._param, self._label, self._loading = param, label, loading

    def tensor(self, key: Any, value: Any, dtype: torch.dtype, shape: Any = None) -> Tensor:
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
        return laid_out_like(param, value, dtype, self._loading)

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
        self._slots = [s for s in rule.slots_for(tuple(param.shape), group) if s.exists(group)]
        self.entries = dict(entries)
        self.started = any(entries.get(slot.key) is not None for slot in self._slots) or (
            rule.counts is not None and COUNT in entries
        )

    def build(self, storage: Storage) -> dict[str, Any]:
        rule, group = self._rule, self._group
        wide = widest_dtype(self._param.device)
        self.build_master(storage)
        for slot in self._slots:
            self._build_slot(slot, storage.state_dtype)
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
        return self.entries

    def build_master(self, storage: Storage) -> None:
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

    def _build_slot(self, slot: Slot, dtype: torch.dtype) -> None:
        param = self._param
        if slot.shape is not None:
            dtype = working_dtype(param.dtype)
        if (value := self.entries.get(slot.key)) is not None:
            value = self.tensor(slot.key, value, dtype, slot.shape)
        elif slot.deferred:
            return
        elif self._is_required(slot):
            raise self._missing(slot.key)
        elif slot.start == "param":
            value = laid_out_like(param, param.detach(), dtype, copy=True)
            for master in (self.entries[key] for key in MASTER_KEYS if key in self.entries):
                local(value).copy_(join_master(local(param).detach(), local(master)))
        elif slot.shape is None:
            start = self._start(slot) * (1 + 1j if dtype.is_complex else 1)
            value = torch.full_like(param, start, dtype=dtype)
        else:
            value = torch.full(slot.shape, self._start(slot), dtype=dtype, device=param.device)
        self.entries[slot.key] = value

    def _build_scalar(self, key: str, start: float, dtype: torch.dtype) -> None:
        value, device = self.entries.get(key, start), self._param.device
        if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
            value = local(value)
            if self._loading or (value.dtype, value.device, value.ndim) != (dtype, device, 0):
                value = value.detach().reshape(()).to(device, dtype, copy=True)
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
