"""The two 8-bit formats in torch operations, with the same bits as csrc/core/codes.h."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from .layout import BLOCK, Codes
from .tensors import flat, local

CODES, RANGES = "codes", "ranges"
"""The keys of a slot's two parts in a checkpoint."""
_INFINITY, _LEAST_NORMAL = 0x7F800000, 0x00800000
_DROPPED = 20
_PIECE = 1 << 20
"""Elements converted at a time, which bounds the temporaries."""


def _blocks(values: Tensor) -> Tensor:
    return pad(values, (0, -len(values) % BLOCK)).view(-1, BLOCK)


def _floats(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def _encode_positive(x: Tensor, noise: Tensor | int) -> tuple[Tensor, Tensor, Tensor]:
    size = (x + 0).view(torch.int32)
    finite = (size >= 0) & (size < _INFINITY)
    most = size.where(finite, 0).amax(1, keepdim=True).clamp(min=_LEAST_NORMAL)
    least = size.where(finite & (size > 0), most).amin(1, keepdim=True).clamp(min=_LEAST_NORMAL)
    shift = 16 + sum(
        (((most + (1 << s) - 1) >> s) - (least >> s) >= Codes.TOP).int()
        for s in range(16, Codes.MOST_SHIFT)
    )
    step = torch.ones_like(most) << shift
    base = (((most + step - 1) >> shift) - int(Codes.TOP)) * step
    kept = size.maximum((base + step).clamp(min=_LEAST_NORMAL)) - base + noise * (step >> 16)
    odd = torch.where(size == _INFINITY, int(Codes.INFINITY), int(Codes.NAN))
    return torch.where(finite, (kept >> shift) * (size != 0), odd), base | shift, finite


def _encode_signed(x: Tensor, noise: Tensor | int) -> tuple[Tensor, Tensor, Tensor]:
    size, finite = x.abs(), x.isfinite()
    most = size.where(finite, 0).amax(1, keepdim=True).view(torch.int32)
    unit = (((most + (1 << _DROPPED) - 1) >> 23) - 15).clamp(min=4) << 23
    moved = size.maximum(size * 0.5 + _floats(unit)).view(torch.int32)
    bare = (moved - unit + noise * (1 << (_DROPPED - 16))) >> _DROPPED
    signed = (bare != 0) | finite.all(1, keepdim=True)
    codes = bare | (x.signbit() & signed) * 128
    return codes.where(finite, int(Codes.SIGNED_NAN)), unit, finite


def encode(values: Tensor, positive: bool, noise: Tensor | None) -> tuple[Tensor, Tensor]:
    """The codes and ranges of flat values that start a block. No noise rounds to nearest."""
    encoder = _encode_positive if positive else _encode_signed
    draws = 0x8000 if noise is None else _blocks(noise)
    codes, ranges, finite = encoder(_blocks(values.float()), draws)
    special = ~finite.all(1) * int(Codes.SPECIAL)
    return codes.flatten()[: len(values)].to(torch.uint8), ranges.flatten() | special.int()


def decode(codes: Tensor, ranges: Tensor, positive: bool) -> Tensor:
    code, ranges = _blocks(codes).int(), ranges.unsqueeze(1)
    base, special = ranges & -0x10000, (ranges & int(Codes.SPECIAL)) != 0
    if positive:
        x = _floats(((code << (ranges & int(Codes.SHIFT))) + base) * (code != 0))
        x = x.masked_fill_(code == Codes.INFINITY, torch.inf).masked_fill_(
            code == Codes.NAN, torch.nan
        )
    else:
        moved = _floats(((code & 127) << _DROPPED) + base)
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
