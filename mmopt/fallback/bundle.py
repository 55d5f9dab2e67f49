"""Loads and stores, for one tensor or for a stack of small ones that are alike."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..plan import codes
from ..plan.state import join_master
from ..plan.storage import ranges_key
from ..plan.tensors import NARROW, converted, flat, memory_order, unflat, working_dtype
from ..plan.workspace import CPU
from ..rules.definition import Slot
from .member import Flag, Member, Number
from .rounding import round_stochastically, split_master

Piece: TypeAlias = slice | None
"""A run of a large tensor's elements in memory order; or None for all of them, in their shape."""

PIECE_SIZES = {"cpu": 1 << 18, "cuda": 1 << 23}
"""Elements, which bound the temporaries. On two Zen 5 cores 2^16 is a third slower than 2^18."""


def piece_size(device: torch.device) -> int:
    return PIECE_SIZES["cpu" if device == CPU else "cuda"]


def pieces(begin: int, end: int, device: torch.device) -> list[slice]:
    size = piece_size(device)
    return [slice(start, min(end, start + size)) for start in range(begin, end, size)]


def both(a: Flag, b: Flag) -> Flag:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a if a is b else a & b
    return b if a is True else a if b is True else False


def put(destination: Tensor, value: Number, when: Flag) -> None:
    if value is destination or when is False:
        return
    if not isinstance(value, Tensor):
        value = destination.new_full((), value)
    if when is not True:
        # Autograd keeps the operands of `where`, and the store would overwrite this one.
        old = destination.clone() if torch.is_grad_enabled() else destination
        value = torch.where(when.to(old.device), value.to(old), old)
    destination.copy_(value)


class Bundle:
    """Members of one class and shape, whose tensors are worked on as one.

    Several are stacked along the axes `lead`: one for the members of a bucket, and one for
    buckets. An axis of length 1 is left out, so a single tensor is worked on where it lies.
    """

    def __init__(self, members: Sequence[Member], buckets: int = 1) -> None:
        self.members, self.first, self.peers = members, members[0], len(members) // buckets
        self.lead = tuple(size for size in (self.peers, buckets) if size > 1)
        self.param: Tensor = self.first.tensors["param"]
        self.storage, self.dtype = self.first.launch_class.storage, working_dtype(self.param.dtype)
        self.options = self.first.option_set.options
        self.differentiable = bool(self.options.get("differentiable"))
        self._stacks: dict[str, Tensor] = {}
        self._stored: set[str] = set()

    def has(self, key: str | None) -> bool:
        return self.first.tensors.get(key or "") is not None

    def view(self, key: str, piece: Piece) -> Tensor:
        """The stored values, in the stored dtype."""
        if not self.lead:
            tensor: Tensor = self.first.tensors[key]
            return tensor if piece is None else self.flat(tensor)[piece]
        if key not in self._stacks:
            stack = torch.stack([member.tensors[key] for member in self.members])
            self._stacks[key] = stack.unflatten(0, self.lead)
        return self._stacks[key]

    def flat(self, tensor: Tensor) -> Tensor:
        """With one axis for each member's elements, in the order of the parameter's memory."""
        if self.lead or self.param.is_contiguous():
            return tensor.reshape(*self.lead, self.param.numel())
        return flat(tensor, memory_order(self.param))

    def shaped(self, values: Tensor, piece: Piece) -> Tensor:
        """Flat values, in the shape that `view` gives."""
        if self.lead:
            return values.view(*self.lead, *self.param.shape)
        return values if piece else unflat(values, self.param.shape, memory_order(self.param))

    def load(self, key: str, piece: Piece) -> Tensor:
        """In the working dtype: the stored tensor itself, if it has that."""
        view = self.view(key, piece)
        return view if view.dtype is self.dtype else view.to(self.dtype)

    def store(self, key: str, piece: Piece, value: Number, when: Flag, noise: Any = None) -> None:
        view = self.view(key, piece)
        if noise is not None and view.dtype in NARROW and self.storage.stochastic:
            value = _expanded(value, view)
            if not value.requires_grad:
                value = round_stochastically(value, view.dtype, self.shaped(noise, piece))
        put(view, value, when)
        if when is not False:
            self._stored.add(key)

    def load_param(self, piece: Piece) -> Tensor:
        if (key := self.storage.master_key) and self.has(key):
            return join_master(self.view("param", piece), self.view(key, piece))
        return self.load("param", piece)

    def store_param(self, piece: Piece, value: Number, when: Flag, noise: Tensor | None) -> None:
        if (key := self.storage.master_key) and self.has(key):
            value, kept = split_master(_expanded(value, self.view(key, piece)), self.param.dtype)
            self.store(key, piece, kept, when)
            noise = None
        self.store("param", piece, value, when, noise)

    def load_slot(self, slot: Slot, piece: Piece) -> Tensor | None:
        if not (self.has(slot.key) and slot.exists(self.options)):
            return None
        if slot.key not in self.storage.coded:
            return self.load(slot.key, piece)
        return self.shaped(codes.decode(*self._codes(slot, piece), slot.positive), piece)

    def store_codes(
        self, slots: Sequence[tuple[Slot, Number, Any]], piece: Piece, grad: Any, when: Flag
    ) -> None:
        """`slots` has every 8-bit slot, with its value and its noise."""
        stepped, places = [], [self._codes(slot, piece) for slot, _, _ in slots]
        for (slot, value, noise), (_, ranges) in zip(slots, places, strict=True):
            full = _expanded(value, self.view(slot.key, piece))
            values = full if piece else self.flat(full)
            stepped.append(codes.Stepped(values, slot.positive, noise, ranges))
        encoded = codes.encode_step(stepped, grad if piece or grad is None else self.flat(grad))
        for stored, new in zip(chain(*places), chain(*encoded), strict=True):
            put(stored, new, when)

    def _codes(self, slot: Slot, piece: Piece) -> tuple[Tensor, Tensor]:
        elements = piece or slice(0, self.param.numel())
        ranges = self.first.tensors[ranges_key(slot.key)]
        return self.view(slot.key, elements), ranges[codes.blocks_of(elements)]

    def per_member(self, values: Sequence[Number]) -> Number:
        """One value if all are equal; else a float64 tensor that broadcasts over the elements."""
        if values.count(values[0]) == len(values):
            return values[0]
        return self.column(torch.tensor(values, dtype=torch.float64, device="cpu"))

    def column(self, values: Tensor) -> Tensor:
        return values.view(self.lead + (1,) * self.param.ndim if self.lead else ())

    def cast(self, value: Number) -> Number:
        """A number, in the form in which it meets the elements."""
        if isinstance(value, Tensor):
            return converted(value, self.param.device, self.dtype)
        overflows = abs(value) > 3.4e38 and self.dtype is torch.float32  # torch would raise
        return value * math.inf if overflows else value

    def numbers(self, values: Sequence[Tensor], on_host: bool) -> Number:
        """From a tensor of one element for each member, in float64."""
        if on_host:
            return self.per_member([value.item() for value in values])
        return self.column(torch.stack([value.detach().reshape(()) for value in values]).double())

    def load_number(self, key: str, on_host: bool) -> Number:
        return self.numbers([member.tensors[key] for member in self.members], on_host)

    @torch.no_grad()
    def store_number(self, key: str, value: Number, when: Flag) -> None:
        stored = [member.tensors[key] for member in self.members]
        if when is True and not isinstance(value, Tensor):
            if len(stored) == 1:
                stored[0].fill_(value)
            else:
                torch._foreach_copy_(stored, [stored[0].new_full((), value)] * len(stored))
            return
        stored = [tensor.view(()) if tensor.ndim else tensor for tensor in stored]
        put(self.column(values := torch.stack(stored)), value, when)
        torch._foreach_copy_(stored, values.unbind())

    def finish(self) -> None:
        """Copies what was stored in a stack to its members."""
        for key in self._stored if self.lead else ():
            rows = self._stacks[key].flatten(0, len(self.lead) - 1).unbind()
            torch._foreach_copy_([member.tensors[key] for member in self.members], rows)
        if "param" in self._stored and (self.lead or self.param is not self.first.owner):
            torch.autograd.graph.increment_version([member.owner for member in self.members])


def _expanded(value: Number, like: Tensor) -> Tensor:
    """A rule's result may be one number for all elements."""
    return torch.as_tensor(value, dtype=torch.float32, device=like.device).expand_as(like)
