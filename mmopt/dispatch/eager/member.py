"""One tensor during one step: its loads and stores, piece by piece."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...plan.layout import Noise
from ...plan.state import join_master
from ...plan.survey import Record
from ...plan.tensors import NARROW, is_sharded, local, working_dtype
from .pieces import Piece
from .rounding import draws, round_stochastically, scramble, split_master

Flag = Tensor | bool
"""A tensor where the host must not wait to learn it. Stores are then masked, not skipped."""


def real(tensor: Any) -> Any:
    """The local part, with complex numbers as pairs of real ones, as torch's optimizers do."""
    tensor = local(tensor)
    return torch.view_as_real(tensor) if tensor is not None and tensor.is_complex() else tensor


def _put(destination: Tensor, value: Tensor, when: Flag) -> None:
    if isinstance(when, Tensor):
        value = torch.where(when.to(value.device), value.to(destination.dtype), destination.clone())
    if value is not destination:
        destination.copy_(value)


class Member:
    # Set by `prepare`.
    present: Flag
    steps: Flag
    writable: Flag
    scale: Tensor | float
    rate: Tensor | float
    """What multiplies its group's `lr`."""
    count: Any
    coefs: Sequence[Any]

    def __init__(
        self,
        record: Record,
        param: Tensor,
        grad: Tensor | None,
        entries: dict[str, Any],
        slots: int,
    ) -> None:
        self.record, self.owner, self.entries = record, param, entries
        self.trainable = grad is not None or param.requires_grad
        found = [entries.get(path or "") for path in record.paths]
        self.slots: list[Tensor | None] = found[:slots]
        self.scalars: list[Tensor | None] = found[slots:]
        """The count, then the rule's own."""
        self.param, self.grad = param, grad
        self.master: Tensor | None = entries.get(record.storage.master_key or "")
        self.dtype = working_dtype(dtype := param.dtype)
        self._is_sharded = is_sharded(param)
        if self._is_sharded or dtype.is_complex:
            self.param, self.master = real(param), real(self.master)
            self.grad = None if grad is None else real(grad.resolve_conj())
            self.slots = [real(slot) for slot in self.slots]
        self.salt = 0
        self._rows: tuple[list[Any], tuple[Tensor, ...]] | None = None

    def narrow_to_rows(self, sparse: Tensor) -> None:
        """Works on just the rows that have a gradient, until `finish`."""
        self._rows = tables, rows = [self.param, *self.slots], tuple(sparse.indices())
        self.slots = [None if table is None else table[rows] for table in tables[1:]]
        self.param, self.grad = self.param[rows], sparse.values()

    def finish(self) -> None:
        if self._rows is not None:
            values = [None if self.writable is False else self.param, *self.slots]
            for table, value in zip(self._rows[0], values, strict=True):
                if value is not None:
                    table.index_put_(self._rows[1], value)
        if self.writable is False:
            return
        if self._is_sharded and self.steps is not False:
            torch.autograd.graph.increment_version(self.owner)

    def load_param(self, piece: Piece) -> Tensor:
        if self.master is None:
            return piece.of(self.param).to(self.dtype)
        return join_master(piece.of(self.param), piece.of(self.master))

    def load_grad(self, piece: Piece) -> Tensor:
        assert self.grad is not None
        grad = piece.of(self.grad)
        if grad.dtype != self.dtype:
            grad = grad.to(self.dtype)
        if isinstance(self.scale, float):
            return grad if self.scale == 1 else grad * self.scale
        return grad * self.scale.to(grad.device)

    def views(self, piece: Piece) -> list[Tensor | None]:
        """This piece of the parameter, the gradient and each slot."""
        tensors = [self.param, self.grad, *self.slots]
        return [None if t is None else t[piece.where] for t in tensors] if piece.where else tensors

    def store(
        self, piece: Piece, views: Sequence[Tensor | None], values: Sequence[Tensor | None]
    ) -> None:
        """Stores each of `values` that is not None, in the order of `views`."""
        if all(value is view or value is None for value, view in zip(values, views, strict=True)):
            return  # the rule worked in place
        param, grad, *slots = values
        noise = self._noise(piece, views[0], 0, 1 + len(slots))
        if param is not None and self.writable is not False:
            self._store_param(piece, views[0], param, noise[0], self.writable)
        if grad is not None:
            _put(views[1], grad, self.steps)  # type: ignore[arg-type]
        for view, value, bits in zip(views[2:], slots, noise[1:], strict=True):
            if view is not None and value is not None and value is not view:
                _put(view, self._rounded(value, view.dtype, bits), self.steps)

    def store_synced(self, piece: Piece, value: Tensor) -> None:
        view = piece.of(self.param)
        noise = self._noise(piece, view, Noise.SYNC, 1)[0]
        self._store_param(piece, view, value, noise, self.writable)
        if self._is_sharded:
            torch.autograd.graph.increment_version(self.owner)

    def _store_param(self, piece: Piece, view: Any, value: Tensor, noise: Any, when: Flag) -> None:
        if self.master is None:
            _put(view, self._rounded(value, view.dtype, noise), when)
        else:
            visible, kept = split_master(value, view.dtype)
            _put(view, visible, when)
            _put(piece.of(self.master), kept, when)

    def _noise(self, piece: Piece, like: Any, offset: int, count: int) -> Sequence[Tensor | None]:
        if not self.record.storage.stochastic:
            return [None] * count
        counter: Any = Noise.SALTED + self.salt
        if self.grad is not None and self.scalars[0] is not None:
            is_tensor = isinstance(self.count, Tensor)
            counter = self.count.to(like.device, torch.int64) if is_tensor else int(self.count)
        return draws(like, piece.first, scramble(counter, self.record.seed) + int(offset), count)

    @staticmethod
    def _rounded(value: Tensor, dtype: torch.dtype, noise: Tensor | None) -> Tensor:
        if noise is None or dtype not in NARROW or value.requires_grad:
            return value
        return round_stochastically(value.expand_as(noise), dtype, noise)
