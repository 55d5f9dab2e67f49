"""The two 8-bit formats in torch operations, with the same bits as csrc/core/codes.h."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .layout import BLOCK, Codes
from .tensors import flat, local

CODES, RANGES = "codes", "ranges"
"""The keys of a slot's two parts in a checkpoint."""
_INFINITY, _LEAST_NORMAL = 0x7F800000, 0x00800000
_DROPPED, _MOST_TRADED = int(Codes.DROPPED), int(Codes.MOST_TRADED)
_PIECE = 1 << 20
"""Elements converted at a time, which bounds the temporaries."""


def _blocks(values: Tensor) -> Tensor:
    return pad(values, (0, -len(values) % BLOCK)).view(-1, BLOCK)


def _floats(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


class _Blocks:
    """A slot's values in rows of `BLOCK`, with the bit patterns of their sizes."""

    def __init__(self, values: Tensor, positive: bool) -> None:
        self.count, self.positive, self.x = len(values), positive, _blocks(values.float())
        # A negative number would be no second moment, and counts as a NaN.
        self.size = (self.x + 0 if positive else self.x.abs()).view(torch.int32)
        self.finite = (self.size >= 0) & (self.size < _INFINITY)
        self.most = self.size.where(self.finite, 0).amax(1, keepdim=True)

    def beyond_reach(self, traded: int) -> Tensor:
        reach = Codes.POSITIVE_REACH if self.positive else Codes.SIGNED_REACH
        return (self.size > 0) & (self.size < self.most - (reach << traded))

    def bits_to_trade(self, is_live: Tensor | bool, for_idle: Tensor | int) -> Tensor:
        """A bit is traded if at least as many elements lie beyond the reach as within it. One that
        is not live counts toward no more than `for_idle` bits."""
        traded, present = torch.zeros_like(self.most), self.size.count_nonzero(1).unsqueeze(1)
        for bit in range(_MOST_TRADED):
            beyond = self.beyond_reach(bit)
            within = present - beyond.sum(1, keepdim=True)
            votes = (beyond & (is_live | (for_idle > bit))).sum(1, keepdim=True)
            traded += votes >= within.clamp(min=1)
        return traded

    def traded_for_idle(self, old_ranges: Tensor) -> Tensor:
        old_ranges = old_ranges.unsqueeze(1)
        shift = old_ranges & int(Codes.SHIFT)
        if not self.positive:
            return shift
        old_most = (old_ranges & -0x10000) + (int(Codes.TOP) << shift)
        return torch.where(self.most - old_most > Codes.SPIKE, _MOST_TRADED, shift - _DROPPED)

    def encode(self, traded: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        encoder = self._positive if self.positive else self._signed
        codes, ranges = encoder(traded, 0x8000 if noise is None else _blocks(noise))
        special = ~self.finite.all(1) * int(Codes.SPECIAL)
        return codes.flatten()[: self.count].to(torch.uint8), ranges.flatten() | special.int()

    def _positive(self, traded: Tensor, noise: Tensor | int) -> tuple[Tensor, Tensor]:
        size, finite, most = self.size, self.finite, self.most.clamp(min=_LEAST_NORMAL)
        least = size.where(finite & (size > 0), most).amin(1, keepdim=True).clamp(min=_LEAST_NORMAL)
        needed = 16 + sum(
            (((most + (1 << s) - 1) >> s) - (least >> s) >= Codes.TOP).int()
            for s in range(16, _DROPPED)
        )
        shift = (traded + _DROPPED).where(traded > 0, needed)
        step = 1 << shift
        base = (((most + step - 1) >> shift) - int(Codes.TOP)) * step
        kept = size.maximum((base + step).clamp(min=_LEAST_NORMAL)) - base + noise * (step >> 16)
        odd = torch.where(size == _INFINITY, int(Codes.INFINITY), int(Codes.NAN))
        return torch.where(finite, (kept >> shift) * (size != 0), odd), base | shift

    def _signed(self, traded: Tensor, noise: Tensor | int) -> tuple[Tensor, Tensor]:
        size, dropped = _floats(self.size), traded + _DROPPED
        step = 1 << dropped
        unit = (((self.most + step - 1) >> 23) + 1 - (16 << traded)).clamp(min=4) << 23
        moved = size.maximum(size * 0.5 + _floats(unit)).view(torch.int32)
        bare = (moved - unit + noise * (step >> 16)) >> dropped
        signed = (bare != 0) | self.finite.all(1, keepdim=True)
        codes = bare | (self.x.signbit() & signed) * 128
        return codes.where(self.finite, int(Codes.SIGNED_NAN)), unit | traded


class Stepped(NamedTuple):
    """A slot's flat values after a step. They start a block."""

    values: Tensor
    positive: bool
    noise: Tensor
    old_ranges: Tensor


def encode_step(slots: Sequence[Stepped], grad: Tensor | None) -> list[tuple[Tensor, Tensor]]:
    """The codes and ranges of all the 8-bit slots of some elements. Signed slots take the reach of
    the second moments, if there are any."""
    blocks = [_Blocks(slot.values, slot.positive) for slot in slots]
    is_live, has_positive = grad is not None and _blocks(grad != 0), any(s.positive for s in slots)
    decided = {
        index: each.bits_to_trade(is_live, each.traded_for_idle(slot.old_ranges))
        for index, (slot, each) in enumerate(zip(slots, blocks, strict=True))
        if slot.positive or not has_positive
    }
    common = torch.stack(list(decided.values())).amax(0)
    return [each.encode(decided.get(i, common), slots[i].noise) for i, each in enumerate(blocks)]


def encode(values: Tensor, positive: bool, noise: Tensor | None) -> tuple[Tensor, Tensor]:
    """The codes and ranges of flat values that start a block, outside a step. Values that were
    codes stay exactly as they are. No noise rounds to nearest."""
    blocks = _Blocks(values, positive)
    traded = torch.zeros_like(blocks.most)
    for bit in range(_MOST_TRADED):
        lost_bits = (blocks.size & (2 << _DROPPED + bit) - 1).where(blocks.finite, 0)
        traded += blocks.beyond_reach(bit).any(1, keepdim=True) & (lost_bits == 0).all(1, True)
    return blocks.encode(traded.maximum(blocks.bits_to_trade(positive, 0)), noise)


def decode(codes: Tensor, ranges: Tensor, positive: bool) -> Tensor:
    code, ranges = _blocks(codes).int(), ranges.unsqueeze(1)
    base, shift = ranges & -0x10000, ranges & int(Codes.SHIFT)
    special = (ranges & int(Codes.SPECIAL)) != 0
    if positive:
        x = _floats(((code << shift) + base) * (code != 0))
        x = x.masked_fill_(code == Codes.INFINITY, torch.inf).masked_fill_(
            code == Codes.NAN, torch.nan
        )
    else:
        moved = _floats(((code & 127) << (shift + _DROPPED)) + base)
        size = moved.minimum(2 * (moved - _floats(base)))
        x = size.where(code < 128, -size).masked_fill_(
            special & (code == Codes.SIGNED_NAN), torch.nan
        )
    return x.flatten()[: len(codes)]


def blocks_of(elements: slice) -> slice:
    return slice(elements.start // BLOCK, -(-elements.stop // BLOCK))


def _pieces(size: int) -> Iterator[slice]:
    return (slice(start, min(size, start + _PIECE)) for start in range(0, size, _PIECE))


def encoded(values: Tensor | float, like: Tensor, positive: bool) -> tuple[Tensor, Tensor]:
    """A whole slot, from a number or from values that are laid out as `like`."""
    codes = torch.empty_like(like, dtype=torch.uint8, requires_grad=False)
    into = flat(local(codes))
    ranges = into.new_empty(-(-len(into) // BLOCK), dtype=torch.int32)
    if isinstance(values, Tensor):
        source = flat(local(values))
        for piece in _pieces(len(into)):
            into[piece], ranges[blocks_of(piece)] = encode(source[piece], positive, None)
    else:
        code, block = encode(torch.full((1,), values, device="cpu"), positive, None)
        into.fill_(code.item()), ranges.fill_(block.item())
    return codes, ranges


def decoded(codes: Tensor, ranges: Tensor, positive: bool) -> Tensor:
    """A whole slot in bfloat16, which holds every code exactly."""
    values = torch.empty_like(codes, dtype=torch.bfloat16)
    source, into = flat(local(codes)), flat(local(values))
    for piece in _pieces(len(source)):
        into[piece] = decode(source[piece], ranges[blocks_of(piece)].to(source.device), positive)
    return values
