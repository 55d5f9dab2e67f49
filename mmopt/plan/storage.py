"""How a parameter's state is kept: which entries it has, and the format of each."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..rules.definition import Group, Rule, Slot
from ..rules.eight_bit import coded_slots, undeclared_divisors
from ..rules.spikes import find_spikes
from ..rules.stages import pull_back
from .layout import LEAST_CODED, Format, Need, Size, TensorRow
from .tensors import FORMATS, NARROW, is_dense, is_plain, local, working_dtype

COUNT, SLOW = "step", pull_back.slots[0].key
AVERAGE, AVERAGE_WEIGHT = "ema", "ema_weight"
MASTERS = {
    torch.bfloat16: ("master_low_bits", torch.int16),
    torch.float16: ("master_weight", torch.float32),
}
MASTER_KEYS = tuple(key for key, _ in MASTERS.values())
STATE_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int8": torch.int8}
STORAGE_DEFAULTS: dict[str, Any] = {
    "stochastic_rounding": True,
    "master_weights": False,
    "state_dtype": None,
    "ema_decay": None,
}
MEMORY_DEFAULTS: dict[str, Any] = {"clip_spikes": None, "offload_state": False}
"""A group has these only while they are on, since torch.distributed.checkpoint refuses an older
checkpoint for any key that it lacks."""
SPIKE_KEYS = tuple(scalar.key for scalar in find_spikes.scalars)
_DLPACK_TYPES = {
    0: (torch.int16, torch.int32),
    1: (torch.uint8,),
    2: (torch.float16, torch.float32, torch.float64),
    4: (torch.bfloat16,),
    5: (torch.complex64, torch.complex128),
}
DLPACK_CODES = {d: code << 8 | 8 * d.itemsize for code, ds in _DLPACK_TYPES.items() for d in ds}


def ranges_key(key: str) -> str:
    """Beside an 8-bit slot: the range of each of its blocks."""
    return f"{key}_ranges"


def state_dtype_of(rule: Rule, group: Group) -> torch.dtype | None:
    asked: Any = group.get("state_dtype")
    found: Any = STATE_DTYPES.get(asked, asked) if isinstance(asked, str) else asked
    if found is not None and found not in STATE_DTYPES.values():
        raise ValueError(f"state_dtype must be one of {[None, *STATE_DTYPES]}, not {asked!r}")
    if found is torch.int8 and rule.whole:
        raise ValueError(
            f"8-bit state needs a fused rule, and {rule.name} works on whole tensors: "
            "use state_dtype='bfloat16'"
        )
    if found is torch.int8 and (keys := undeclared_divisors(rule)):
        raise ValueError(
            f"rule {rule.name} divides by {keys}, which 8 bits could round to 0: declare its "
            "second moment as Slot(key, positive=True), or use state_dtype='bfloat16'"
        )
    return found


def _coded_slots(rule: Rule, param: Tensor, group: Group) -> frozenset[str]:
    fits = param.numel() >= LEAST_CODED and is_plain(local(param)) and is_dense(local(param))
    fits = fits and not group.get("differentiable")  # no gradient passes through codes
    return coded_slots(rule, group) if fits else frozenset()


class Entry(NamedTuple):
    """What the guard expects under one key of a parameter's state."""

    key: str
    column: int
    code: int
    """Its dtype, as DLPack has it; 0 for a number, which is float32 or float64."""
    size: int
    serves: int
    format: int


@dataclass(frozen=True, slots=True)
class Storage:
    dtype: torch.dtype
    """The parameter's."""
    state_dtype: torch.dtype
    """Of the slots that are not 8-bit."""
    coded: frozenset[str]
    """The keys of those that are."""
    master_key: str | None
    stochastic: bool
    counts: bool
    wide_count: bool
    averages: bool
    clips_spikes: bool
    offloads: bool

    @staticmethod
    def of(rule: Rule, param: Tensor, group: Group) -> "Storage":
        dtype, asked = param.dtype, state_dtype_of(rule, group)
        state_dtype, coded = dtype, frozenset[str]()
        if dtype in FORMATS:
            state_dtype = torch.float32 if dtype == torch.float16 else dtype
            if asked is torch.int8:
                coded = _coded_slots(rule, param, group)
                # The other slots may hold weights, and must then keep up with the master.
                asked = torch.float32 if group.get("master_weights") else None
            state_dtype = asked or state_dtype
        keeps_master = dtype in NARROW and group.get("master_weights") and rule.moves_weights
        master = MASTERS[dtype][0] if keeps_master else None
        rounds = state_dtype in NARROW or (dtype in NARROW and master is None)
        stochastic = rounds and bool(group.get("stochastic_rounding"))
        noisy = stochastic or bool(coded)
        counts = rule.keeps_count(group) or (noisy and rule.counts is not None)
        averages = group.get("ema_decay") is not None and rule.moves_weights
        wide_count = noisy or not rule.narrow_count
        clips_spikes = group.get("clip_spikes") is not None and rule.counts is not None
        offloads = bool(group.get("offload_state")) and param.is_cuda
        if offloads and not (is_plain(param) and is_dense(param)):
            raise ValueError(
                "offload_state takes only plain, dense parameters. Under fully_shard, use its "
                "CPUOffloadPolicy"
            )
        flags = stochastic, counts, wide_count, averages, clips_spikes, offloads
        return Storage(dtype, state_dtype, coded, master, *flags)

    @property
    def noise(self) -> int:
        """For `TensorRow.NOISE`."""
        return 1 if self.stochastic else 2 * bool(self.coded)

    @property
    def average_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    def slot_format(self, slot: Slot) -> int:
        if slot.key in self.coded:
            return Format.POSITIVE8 if slot.positive else Format.SIGNED8
        return FORMATS.get(self.state_dtype, 0)

    def entries(self, rule: Rule, shape: tuple[int, ...], group: Group) -> tuple[Entry, ...]:
        def array(key: str, column: int, dtype: torch.dtype, serves: int) -> Entry:
            form = FORMATS.get(dtype, 0)
            return Entry(key, column, DLPACK_CODES[dtype], Size.LIKE_PARAM, serves, form)

        def number(key: str, column: int, serves: int = Need.RULE) -> Entry:
            return Entry(key, column, 0, 1, serves, Format.FLOAT32)

        found = [array(SLOW, TensorRow.SLOW, self.state_dtype, Need.SLOW)]
        if self.master_key:
            found.append(
                array(self.master_key, TensorRow.MASTER, MASTERS[self.dtype][1], Need.MASTER)
            )
        if self.averages:
            found.append(array(AVERAGE, TensorRow.AVERAGE, self.average_dtype, Need.AVERAGE))
            found.append(number(AVERAGE_WEIGHT, TensorRow.AVERAGE_WEIGHT, Need.AVERAGE))
        if self.counts:
            found.append(number(COUNT, TensorRow.COUNT))
        if self.clips_spikes:
            found += [number(key, at) for at, key in enumerate(SPIKE_KEYS, TensorRow.SPIKE_FACTOR)]
        slots = rule.slots_for(shape, group)
        for index, slot in enumerate(slots):
            column = len(TensorRow) + 2 * index
            if not slot.exists(group) or slot.deferred:
                continue
            entry = array(slot.key, column, self.state_dtype, Need.RULE)
            if slot.shape is not None:
                code = DLPACK_CODES[working_dtype(self.dtype)]
                entry = entry._replace(code=code, size=math.prod(slot.shape))
            elif slot.key in self.coded:
                entry = entry._replace(
                    code=DLPACK_CODES[torch.uint8], format=self.slot_format(slot)
                )
                ranges = array(ranges_key(slot.key), column + 1, torch.int32, Need.RULE)
                found.append(ranges._replace(size=Size.PER_BLOCK))
            found.append(entry)
        for column, scalar in enumerate(rule.scalars, len(TensorRow) + 2 * len(slots)):
            found += [number(scalar.key, column)] * scalar.exists(group)
        return tuple(found)
