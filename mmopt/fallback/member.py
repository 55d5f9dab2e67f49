"""One tensor during one step: its loads and stores, piece by piece."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..plan import codes
from ..plan.plan import LaunchClass
from ..plan.state import join_master
from ..plan.storage import ranges_key
from ..plan.tensors import NARROW, flat, is_sharded, memory_order, real, unflat, working_dtype
from ..rules.definition import Group, Slot
from .rounding import round_stochastically, split_master

Flag: TypeAlias = Tensor | bool
"""A tensor where the host must not wait to learn it. Stores are then masked, not skipped."""
Piece: TypeAlias = slice | None
"""A run of elements in memory order, as a flat view; or None for the whole tensor as it is."""


def piece_size(device: torch.device) -> int:
    """On two Zen 5 cores Adam's nine passes are fastest at 2^18, and a third slower at 2^16."""
    return 1 << 18 if device.type == "cpu" else 1 << 23


def pieces(begin: int, end: int, device: torch.device) -> list[slice]:
    """Of a size that keeps temporaries in cache, or at least bounded."""
    size = piece_size(device)
    return [slice(start, min(end, start + size)) for start in range(begin, end, size)]


def put(destination: Tensor, value: Tensor | float, when: Flag) -> None:
    if not isinstance(value, Tensor):
        value = destination.new_full((), value)
    if isinstance(when, Tensor):
        value = torch.where(when.to(value.device), value.to(destination.dtype), destination.clone())
    if value is not destination and when is not False:
        destination.copy_(value)


class Member:
    def __init__(
        self,
        home: LaunchClass,
        group: Group,
        param: Tensor,
        grad: Tensor | None,
        entries: dict[str, Any],
    ) -> None:
        self.home, self.group, self.owner, self.entries = home, group, param, entries
        self.trainable = grad is not None or param.requires_grad
        self.dtype = working_dtype(param.dtype)
        self.param, self.grad = param, grad
        self._is_wrapped = is_sharded(param) or param.dtype.is_complex
        if self._is_wrapped:
            self.param, self.grad = real(param), None if grad is None else real(grad.resolve_conj())
        self.master = self.entry(home.storage.master_key or "")
        self.order: Sequence[int] | None = None
        """Of the axes in a piece, if not that of its own memory."""
        self._flat: dict[int, tuple[Tensor, Tensor]] = {}
        self._unblocked: dict[Slot, tuple[Tensor, Tensor]] = {}
        self._rows: tuple[tuple[Tensor, ...], list[tuple[Tensor, Tensor]]] | None = None

    def entry(self, key: str) -> Any:
        return real(self.entries.get(key)) if self._is_wrapped else self.entries.get(key)

    def axes(self) -> Sequence[int]:
        return memory_order(self.param) if self.order is None else self.order

    def flat(self, tensor: Tensor) -> Tensor:
        """A view; or a copy, which `finish` writes back, if its elements lie in another order."""
        if (key := tensor.data_ptr()) not in self._flat:
            self._flat[key] = tensor, flat(tensor, self.axes())
        return self._flat[key][1]

    def of(self, tensor: Tensor, piece: Piece) -> Tensor:
        if piece is not None:
            return self.flat(tensor)[piece]
        if self.order is not None and tensor.numel() and tensor.data_ptr() in self._flat:
            return self.shaped(self.flat(tensor), None)  # an earlier stage's copy is the newer
        return tensor

    def shaped(self, values: Tensor, piece: Piece) -> Tensor:
        """Flat values as `of` would give them."""
        return unflat(values, self.param.shape, self.axes()) if piece is None else values

    def elements(self, piece: Piece) -> slice:
        return piece or slice(0, self.param.numel())

    def narrow_to_rows(self, sparse: Tensor, keys: Sequence[str]) -> None:
        """Works on just the rows that have a gradient, until `finish`."""
        rows, tables = tuple(sparse.indices()), [self.param, *(self.entries[key] for key in keys)]
        self._rows = rows, [(table, table[rows]) for table in tables]
        self.param, *slots = (taken for _, taken in self._rows[1])
        self.grad, self.entries = (
            sparse.values(),
            self.entries | dict(zip(keys, slots, strict=True)),
        )

    def _values_and_noise(self, slot: Slot) -> tuple[Tensor, Tensor] | None:
        """A whole 8-bit slot, flat, until `finish`: if pieces would cut across its blocks."""
        if tuple(self.axes()) == memory_order(self.param):
            return None
        if slot not in self._unblocked:
            stored, ranges = self.entry(slot.key), self.entries[ranges_key(slot.key)]
            values = flat(codes.decoded(stored, ranges, slot.positive), self.axes()).float()
            self._unblocked[slot] = values, torch.zeros_like(values, dtype=torch.int32)
        return self._unblocked[slot]

    def finish(self) -> None:
        for slot, (values, noise) in self._unblocked.items():
            stored, own = self.entry(slot.key), memory_order(self.param)
            in_own_order = flat(unflat(values, stored.shape, self.axes()), own)
            new, ranges = codes.encode(in_own_order, slot.positive, noise)
            stored.copy_(unflat(new, stored.shape, own))
            self.entries[ranges_key(slot.key)].copy_(ranges)
        for tensor, values in self._flat.values():
            if (
                tensor is not self.grad
                and values.data_ptr() != tensor.data_ptr()
                and self.trainable
            ):
                tensor.copy_(unflat(values, tensor.shape, self.axes()))
        if self._rows is not None:
            for table, taken in self._rows[1]:
                table.index_put_(self._rows[0], taken)

    def widened(self, values: Tensor) -> Tensor:
        """Even where it does nothing, `to` takes as long as an operation on a small tensor."""
        return values if values.dtype is self.dtype else values.to(self.dtype)

    def load_param(self, piece: Piece) -> Tensor:
        if self.master is None:
            return self.widened(self.of(self.param, piece))
        return join_master(self.of(self.param, piece), self.of(self.master, piece))

    def load_slot(self, slot: Slot, piece: Piece) -> Tensor | None:
        """In the working dtype: the stored tensor itself, if it has that."""
        if (stored := self.entry(slot.key)) is None or not slot.exists(self.group):
            return None
        if slot.key not in self.home.storage.coded:
            return self.widened(self.of(stored, piece))
        elements, ranges = self.elements(piece), self.entries[ranges_key(slot.key)]
        if whole := self._values_and_noise(slot):
            return self.shaped(whole[0][elements].clone(), piece)
        values = codes.decode(
            self.flat(stored)[elements], ranges[codes.blocks_of(elements)], slot.positive
        )
        return self.shaped(values, piece)

    def store_param(self, piece: Piece, value: Any, noise: Tensor | None, when: Flag) -> None:
        view = self.of(self.param, piece)
        if self.master is None:
            put(view, self._rounded(value, view, noise, piece), when)
        else:
            visible, kept = split_master(_like(value, view), view.dtype)
            put(view, visible, when)
            put(self.of(self.master, piece), kept, when)
        if is_sharded(self.owner):
            torch.autograd.graph.increment_version(self.owner)

    def store_slot(self, slot: Slot, piece: Piece, value: Any, noise: Any, when: Flag) -> None:
        stored = self.entry(slot.key)
        if slot.key not in self.home.storage.coded:
            view = self.of(stored, piece)
            put(view, self._rounded(value, view, noise, piece), when)
            return
        elements, ranges = self.elements(piece), self.entries[ranges_key(slot.key)]
        value = _like(value, self.of(self.param, piece))
        value = value if piece else flat(value, self.axes())
        if whole := self._values_and_noise(slot):
            put(whole[0][elements], value, when)
            put(whole[1][elements], noise, when)
            return
        new = codes.encode(value, slot.positive, noise)
        put(self.flat(stored)[elements], new[0], when)
        put(ranges[codes.blocks_of(elements)], new[1], when)

    def _rounded(self, value: Any, view: Tensor, noise: Tensor | None, piece: Piece) -> Any:
        if noise is None or view.dtype not in NARROW or not self.home.storage.stochastic:
            return value
        value = _like(value, view)
        return (
            value
            if value.requires_grad
            else round_stochastically(value, view.dtype, self.shaped(noise, piece))
        )


def _like(value: Tensor | float, view: Tensor) -> Tensor:
    """A rule's result may be one number for all elements."""
    return torch.as_tensor(value, dtype=torch.float32, device=view.device).expand_as(view)
