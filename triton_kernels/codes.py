"""The two 8-bit formats, with the same bits as csrc/core/codes.h. The last axis is a block."""

import triton
import triton.language as tl

from . import columns as col
from .rounding import bits_of, float_of, word

INFINITY, LEAST_NORMAL = tl.constexpr(0x7F800000), tl.constexpr(0x00800000)
DROPPED, DROPPED_BITS = tl.constexpr(20), tl.constexpr(0xFFFFF)


@triton.jit
def _largest(size: tl.tensor, finite: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of a block's finite sizes; and the bit that says whether it has others."""
    most = tl.max(tl.where(finite, size, 0).to(tl.int32), 2, keep_dims=True)
    return most, tl.max(tl.where(finite, 0, col.CODES.SPECIAL), 2, keep_dims=True)


@triton.jit
def encode_positive(x: tl.tensor, noise: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    size = tl.where(x == 0, 0, bits_of(x))
    finite = size < INFINITY
    most, special = _largest(size, finite)
    most = tl.maximum(most, LEAST_NORMAL)
    least = tl.min(size - word(1), 2, keep_dims=True)  # which makes 0 the largest
    least = tl.maximum(tl.minimum(least, most.to(tl.uint32) - 1).to(tl.int32) + 1, LEAST_NORMAL)
    shift = tl.full(most.shape, 16, tl.int32)
    for s in tl.static_range(16, col.CODES.MOST_SHIFT):
        shift += (((most + ((1 << s) - 1)) >> s) - (least >> s) >= col.CODES.TOP).to(tl.int32)
    step = 1 << shift
    base = (((most + step - 1) >> shift) - col.CODES.TOP) << shift
    floor = tl.maximum(base + step, LEAST_NORMAL)
    kept = tl.maximum(size.to(tl.int32), floor) - base + (noise.to(tl.int32) << (shift - 16))
    odd = tl.where(size == INFINITY, col.CODES.INFINITY, col.CODES.NAN)
    return tl.where(finite, tl.where(size != 0, kept >> shift, 0), odd), base | shift | special


@triton.jit
def decode_positive(code: tl.tensor, ranges: tl.tensor) -> tl.tensor:
    bits = (code.to(tl.int32) << (ranges & col.CODES.SHIFT)) + (ranges >> 16 << 16)
    odd = INFINITY + (code.to(tl.int32) & 1) * 0x400000
    return float_of(tl.where(code >= col.CODES.INFINITY, odd, tl.where(code != 0, bits, 0)))


@triton.jit
def encode_signed(x: tl.tensor, noise: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    size = tl.abs(x)
    finite = size < float("inf")
    most, special = _largest(bits_of(size), finite)
    unit = tl.maximum(((most + DROPPED_BITS) >> 23) - 15, 4) << 23
    moved = tl.maximum(size, size * 0.5 + float_of(unit))
    bare = (bits_of(moved) - unit.to(tl.uint32) + (noise << (DROPPED - 16))) >> DROPPED
    code = tl.where((bare != 0) | (special == 0), bare | ((bits_of(x) >> 24) & 0x80), 0)
    return tl.where(finite, code, col.CODES.SIGNED_NAN), unit | special


@triton.jit
def decode_signed(code: tl.tensor, ranges: tl.tensor) -> tl.tensor:
    unit = (ranges >> 16 << 16).to(tl.uint32)
    moved = float_of(((code & 0x7F) << DROPPED) + unit)
    size = tl.minimum(moved, (moved - float_of(unit)) * 2)
    nan_code = tl.where((ranges & col.CODES.SPECIAL) != 0, col.CODES.SIGNED_NAN, 256).to(tl.uint32)
    return tl.where(code == nan_code, float("nan"), float_of(bits_of(size) | (code >> 7 << 31)))
