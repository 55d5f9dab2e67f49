"""Checks each tensor that a step will touch, and writes its addresses into the step's arguments.

csrc/guard/guard.cpp does the same ten times faster. This version serves installs that had no
compiler, and states the contract.
"""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..rules.trace import Option
from . import tensors
from .layout import (
    BLOCK,
    FORMAT_SHIFT,
    LEAST_CODED,
    Format,
    ModelArgs,
    NoGrad,
    Number,
    Rates,
    Scaling,
    Seen,
    Size,
    SourceRow,
    TensorRow,
    Wants,
)
from .options import read_option, switch_print
from .storage import DLPACK_CODES, Entry
from .tensors import FORMATS, Groups, State, is_plain, is_sharded, is_usable, local


class Findings(NamedTuple):
    """A guard returns these as a plain tuple. Lists of numbers are of sources."""

    held: list[Any]
    """What must stay alive while kernels run."""
    written: list[Tensor]
    unplaced: list[int]
    stateless: list[int]
    """Sound, and with a gradient, but with no state at all."""
    doubtful: list[int]
    """For Python to check."""
    overlapping: list[int]
    on_device: list[tuple[int, Tensor]]
    """Options that the host must not wait for, each after the index of its Number."""
    seen: int


_IN_STATE = Wants.RULE | Wants.MASTER | Wants.AVERAGE | Wants.SLOW


class Terms(NamedTuple):
    """What a guard is told once. The first five are the addresses of tables."""

    numbers: int
    model_args: int
    rows: int
    sources: int
    row_list: int
    row_words: int
    model_count: int
    source_count: int
    sizes: Sequence[int]
    """Of the groups."""
    readers: Sequence[tuple[Sequence[Option], Sequence[str]]]
    """A group's options, and the keys that decide which state entries it has."""
    reader_of_group: Sequence[int]


def shape_print(tensor: Tensor) -> int:
    mine = local(tensor)
    if not is_plain(mine):
        return hash((type(mine), mine.dtype, mine.device))
    return hash((is_sharded(tensor), mine.dtype, mine.device, mine.shape, mine.stride()))


def _table(address: int, scalar: Any, rows: int, width: int) -> Any:
    return np.ctypeslib.as_array((scalar * (rows * width)).from_address(address)).reshape(-1, width)


def _is_like(array: Tensor, param: Tensor, same_order: bool) -> bool:
    alike = (array.shape, array.device) == (param.shape, param.device)
    return alike and (not same_order or tensors.same_layout(array, param))


class _Source:
    """One guarded tensor, during one read."""

    def __init__(self, guard: "Guard", index: int, tensor: Tensor) -> None:
        self.guard, self.index, self.tensor, self.row = guard, index, tensor, guard.sources[index]
        self.slices, first = max(1, int(self.row[SourceRow.SLICES])), self.row[SourceRow.FIRST]
        self.rows = guard.row_list[first : first + self.slices]
        self.mine = local(tensor)

    def set(self, column: int, first: int, stride: int = 0) -> None:
        self.guard.rows[self.rows, column] = first + stride * np.arange(self.slices)

    def bind(self, column: int, array: Tensor, form: int, written: bool = True) -> None:
        address = array.data_ptr() if array.numel() else 0
        self.set(column, address | form << FORMAT_SHIFT, array.nbytes // self.slices)
        if written and address:
            self.guard.spans.append((address, address + array.nbytes, self.index))

    def note_shape(self) -> None:
        if self.row[SourceRow.SHAPE_PRINT] == (found := shape_print(self.tensor)):
            return
        self.row[[SourceRow.SHAPE_PRINT, SourceRow.KIND, SourceRow.SORT]] = found, -1, 0
        if is_plain(self.mine):
            self.set(TensorRow.NUMEL, numel := self.mine.numel() // self.slices)
            if not is_sharded(self.tensor) and tensors.is_dense(self.mine):
                sort = self.mine.device, self.mine.dtype, numel < LEAST_CODED
                self.row[SourceRow.SORT] = hash(sort) & 0xFFFFFFFFFF

    def read_grad(self, grad: Tensor, fused: bool, wants: int) -> bool:
        theirs = local(grad)
        if tensors.placement(grad) != tensors.placement(self.tensor) or not is_plain(theirs):
            return False
        if (
            not _is_like(theirs, self.mine, fused)
            or theirs._is_zerotensor()
            or not is_usable(theirs)
        ):
            return False
        if not fused or theirs.dtype not in FORMATS:
            return not fused and theirs.dtype == self.mine.dtype
        self.guard.seen |= Seen.MIXED_GRAD * (theirs.dtype != self.mine.dtype)
        self.bind(TensorRow.GRAD, theirs, FORMATS[theirs.dtype], bool(wants & Wants.WRITES_GRAD))
        return True

    def read_entry(self, entry: Entry, value: Any, fused: bool) -> bool:
        if not (is_plain(array := local(value)) and is_usable(array)):
            return False
        if entry.size == Size.LIKE_PARAM:
            fits = _is_like(array, self.mine, fused)
        else:
            blocks = -(-(self.mine.numel() // self.slices) // BLOCK)
            size = blocks if entry.size == Size.PER_BLOCK else entry.size
            fits = (array.device, array.numel()) == (self.mine.device, size * self.slices)
        is_number = not entry.code and array.dtype in (torch.float32, torch.float64)
        if not fits or not (is_number or DLPACK_CODES.get(array.dtype) == entry.code):
            return False
        if fused:
            self.bind(entry.column, array, Format.FLOAT64 if array.itemsize == 8 else entry.format)
        return True

    def read_state(self, entries: dict[str, Any], read: int, trainable: bool) -> bool:
        fused, kind = self.guard.kinds[self.row[SourceRow.KIND]]
        addresses = [len(entries)]
        for entry in kind:
            if entry.serves & read and entry.key in entries:
                self.guard.held.append(value := entries[entry.key])
                if not self.read_entry(entry, value, fused):
                    return False
                if entry.serves & (Wants.RULE | Wants.MASTER):
                    addresses.append(local(value).data_ptr())
            elif entry.serves & read and trainable:
                return False
            elif fused:
                self.set(entry.column, 0)
        if read & Wants.RULE and not self.row[SourceRow.STATE_PRINT]:
            self.row[SourceRow.STATE_PRINT] = hash((*addresses,))
        return not read & Wants.RULE or self.row[SourceRow.STATE_PRINT] == hash((*addresses,))


class Guard:
    def __init__(self, terms: Terms) -> None:
        self._terms, positions = terms, sum(terms.sizes)
        self._readers = [terms.readers[index] for index in terms.reader_of_group]
        numbers = len(Scaling) + sum(len(options) for options, _ in self._readers)
        self._numbers = _table(terms.numbers, ctypes.c_double, numbers, len(Number))
        self._models = _table(terms.model_args, ctypes.c_double, terms.model_count, len(ModelArgs))
        self.rows = _table(terms.rows, ctypes.c_int64, positions, terms.row_words)
        self.sources = _table(terms.sources, ctypes.c_int64, terms.source_count, len(SourceRow))
        self.row_list = _table(terms.row_list, ctypes.c_int64, positions, 1)[:, 0]
        self.kinds: list[tuple[bool, Sequence[Entry]]] = []
        self._switches: list[list[int]] | None = None
        self._identities: list[int] = []

    def add_kind(self, fused: bool, entries: Sequence[Entry]) -> int:
        self.kinds.append((fused, entries))
        return len(self.kinds) - 1

    def read(
        self,
        groups: Groups,
        state: State,
        stacked: list[Tensor] | None,
        grads: list[Tensor | None] | None,
        wants: int,
    ) -> Findings | None:
        """None if the groups need a new plan. `stacked` is guarded in place of their parameters,
        and `grads` stand in for `.grad`."""
        if [len(group["params"]) for group in groups] != list(self._terms.sizes):
            return None
        pairs = list(zip(groups, self._readers, strict=True))
        switches = [[switch_print(group.get(key)) for key in keys] for group, (_, keys) in pairs]
        self._switches = self._switches or switches
        guarded = tensors.parameters_of(groups) if stacked is None else stacked
        if switches != self._switches or len(guarded) != len(self.sources):
            return None

        on_device, moves, index = [], [], len(Scaling)
        for group, (options, _) in pairs:
            for at, option in enumerate(options, index):
                if isinstance(value := read_option(group, option), Tensor):
                    on_device.append((at, value))
                    value = 1.0  # a rate that may not be 0
                self._numbers[at] = value, 0
            rate = self._numbers[index + Rates.LR, 0] * self._numbers[index + Rates.LR_FACTOR, 0]
            moves += [bool(rate or wants & Wants.ANY_RATE)] * len(group["params"])
            index += len(options)

        identities = list(map(id, guarded))
        self.seen = Seen.OTHER_TENSOR * (identities != self._identities)
        self._identities = identities
        self._models[:, ModelArgs.HAS_GRAD] = 0
        self.spans: list[tuple[int, int, int]] = []
        self.held: list[Any] = [guarded]
        self._found: tuple[list[Tensor], list[int], list[int], list[int]] = [], [], [], []
        for index, tensor in enumerate(guarded):
            grad = tensor.grad if grads is None else grads[index]
            moving = moves[index] if stacked is None else any(moves)
            self._visit(_Source(self, index, tensor), grad, state, wants | Wants.NEW, moving)
        found = Findings(self.held, *self._found, self._overlapping(), on_device, self.seen)
        del self.held, self._found
        return found

    def _visit(self, source: _Source, grad: Any, state: State, wants: int, moves: bool) -> None:
        (written, unplaced, _, doubtful), tensor, row = self._found, source.tensor, source.row
        visits = row[SourceRow.VISITS] & wants
        source.set(TensorRow.GRAD, NoGrad.IDLE if grad is None else 0)
        if grad is not None:
            self.seen |= Seen.GRAD
            self.held.append(grad)
            self._models[self.rows[source.rows, TensorRow.MODEL], ModelArgs.HAS_GRAD] = 1
        elif not visits:
            return
        trainable, was_placed = grad is not None or tensor.requires_grad, row[SourceRow.KIND] >= 0
        row[SourceRow.VISITS] &= ~Wants.NEW
        source.note_shape()
        if row[SourceRow.KIND] < 0:
            unplaced += [source.index] * bool(trainable or was_placed)
            return
        if grad is None:
            if visits == Wants.NEW:
                return
            source.set(TensorRow.GRAD, NoGrad.TRAINABLE if trainable else NoGrad.FROZEN)
        fused = self.kinds[row[SourceRow.KIND]][0]
        sound = is_plain(source.mine) and (grad is None or source.read_grad(grad, fused, wants))
        if sound and wants & ~(Wants.NEW | Wants.WRITES_GRAD):
            if (sound := is_usable(tensor)) and fused:
                source.bind(TensorRow.PARAM, source.mine, FORMATS[tensor.dtype])
            read = wants & _IN_STATE & (~Wants.RULE if grad is None else ~0)
            sound = sound and (
                not read or source.read_state(state.get(tensor, {}), read, trainable)
            )
        if not sound:
            doubtful.append(source.index)
        elif fused:
            moved = (grad is not None and wants & Wants.RULE) or visits & (Wants.SYNC | Wants.SLOW)
            targets = [grad] if grad is not None and wants & Wants.WRITES_GRAD else []
            for target in targets + [tensor] * bool(moved and trainable and moves):
                written += [target, local(target)] if is_sharded(target) else [target]

    def _overlapping(self) -> list[int]:
        found, furthest, holder = [], 0, -1
        for begin, end, index in sorted(self.spans):
            if begin < furthest:
                found += [index, holder]
            if end > furthest:
                furthest, holder = end, index
        return found
