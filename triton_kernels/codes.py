"""The two 8-bit formats, with the same bits as csrc/core/codes.h. The last axis is a block.

A GPU shifts and selects at half the rate at which it multiplies. So a code is made in the top byte
of its word, and only a program that has a NaN, an inf or an outlier has to be `CAREFUL` of them.
"""

import triton
import triton.language as tl

from . import columns as col
from .instructions import power_of_two
from .rounding import bits_of, float_of, word

INFINITY, LEAST_NORMAL = tl.constexpr(0x7F800000), tl.constexpr(0x00800000)


@triton.jit
def _to_code(bits: tl.tensor, base: tl.tensor, dropped: tl.tensor, noise: tl.tensor) -> tl.tensor:
    power = power_of_two(24 - dropped).to(tl.uint32)
    return bits.to(tl.uint32) * power + ((noise << 8) - base.to(tl.uint32) * power)


@triton.jit
def _below_least(size: tl.tensor) -> tl.tensor:
    return tl.min(size - word(1), 2, keep_dims=True)  # which makes 0 the largest


@triton.jit
def _positive(
    size: tl.tensor, most: tl.tensor, traded: tl.tensor, noise: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    most = tl.maximum(most, LEAST_NORMAL)
    least = tl.minimum(_below_least(size), most.to(tl.uint32) - 1).to(tl.int32) + 1
    least = tl.maximum(least, LEAST_NORMAL)
    shift = tl.full(most.shape, col.CODES.DROPPED, tl.int32)
    for s in tl.static_range(16, tl.constexpr(col.CODES.DROPPED)):
        shift += (most - (least & -(1 << s)) - (1 + ((col.CODES.TOP - 1) << s))) >> 31
    shift = tl.where(traded != 0, traded + col.CODES.DROPPED, shift)
    base = (((most - 1) >> shift) + (1 - col.CODES.TOP)) << shift
    floor = tl.maximum(base + (1 << shift), LEAST_NORMAL)
    code = _to_code(tl.maximum(size.to(tl.int32), floor), base, shift, noise)
    return tl.where(size != 0, code, 0), base | shift


@triton.jit
def _signed(
    x: tl.tensor, most: tl.tensor, traded: tl.tensor, noise: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    dropped = traded + col.CODES.DROPPED
    unit = tl.maximum(((most + (1 << dropped) - 1) >> 23) + 1 - (16 << traded), 4) << 23
    moved = tl.maximum(tl.abs(x), tl.abs(x) * 0.5 + float_of(unit))
    return _to_code(bits_of(moved), unit, dropped, noise) | (bits_of(x) >> 31 << 31), unit | traded


@triton.jit
def size_of(x: tl.tensor, POSITIVE: tl.constexpr) -> tl.tensor:
    """A negative number would be no second moment: its bits are beyond INFINITY, as NaN's are."""
    return bits_of(x + 0.0 if POSITIVE else tl.abs(x))


@triton.jit
def largest(size: tl.tensor) -> tl.tensor:
    return tl.max(size, 2, keep_dims=True)


@triton.jit
def _reach(POSITIVE: tl.constexpr) -> tl.tensor:
    return word(col.CODES.POSITIVE_REACH if POSITIVE else col.CODES.SIGNED_REACH)


@triton.jit
def needs_care(x: tl.tensor, POSITIVE: tl.constexpr, DECIDES: tl.constexpr) -> tl.tensor:
    """Whether each block has a NaN or an inf or, if this slot `DECIDES`, might trade bits."""
    size = size_of(x, POSITIVE)
    most = largest(size)
    found = most >= INFINITY
    if DECIDES:
        found |= most - tl.minimum(_below_least(size), most) > _reach(POSITIVE)
    return found


@triton.jit
def bits_to_trade(
    x: tl.tensor, grad: tl.tensor, old_ranges: tl.tensor, POSITIVE: tl.constexpr
) -> tl.tensor:
    size = size_of(x, POSITIVE)
    most = largest(tl.where(size < INFINITY, size, 0))
    traded = tl.zeros(most.shape, tl.int32)
    shift = old_ranges & col.CODES.SHIFT
    for_idle = shift
    if POSITIVE:
        old_most = (old_ranges >> 16 << 16) + (col.CODES.TOP << shift)
        spiked = most.to(tl.int32) - old_most > col.CODES.SPIKE
        for_idle = tl.where(spiked, col.CODES.MOST_TRADED, shift - col.CODES.DROPPED)
    for bit in tl.static_range(tl.constexpr(col.CODES.MOST_TRADED)):
        floor = most - tl.minimum(most, _reach(POSITIVE) << bit)
        has_voice = (size != 0) & ((grad != 0) | (bit < for_idle))
        votes = tl.sum(tl.where(size < floor, has_voice.to(tl.int32), -1), 2, keep_dims=True)
        traded += (votes >= 0).to(tl.int32)
    return traded


@triton.jit
def encode(
    x: tl.tensor, traded: tl.tensor, noise: tl.tensor, POSITIVE: tl.constexpr, CAREFUL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The codes, each in the top byte of its word, and each block's range."""
    size = size_of(x, POSITIVE)
    finite = size < INFINITY
    most = largest(tl.where(finite, size, 0) if CAREFUL else size).to(tl.int32)
    if POSITIVE:
        code, ranges = _positive(size, most, traded, noise)
    else:
        code, ranges = _signed(x, most, traded, noise)
    if CAREFUL:
        special = largest(size) >= INFINITY
        if POSITIVE:
            odd = tl.where(size == INFINITY, word(col.CODES.INFINITY), word(col.CODES.NAN))
        else:
            odd = word(col.CODES.SIGNED_NAN)
            code = tl.where(special & (code >> 24 == odd), 0, code)
        code = tl.where(finite, code, odd << 24)
        ranges |= tl.where(special, col.CODES.SPECIAL, 0)
    return code, ranges


@triton.jit
def decode(
    code: tl.tensor, ranges: tl.tensor, POSITIVE: tl.constexpr, CAREFUL: tl.constexpr
) -> tl.tensor:
    base = ranges >> 16 << 16
    if POSITIVE:
        number = code.to(tl.int32)
        bits = tl.where(number != 0, number * power_of_two(ranges & col.CODES.SHIFT) + base, 0)
        if CAREFUL:
            odd = number * 0x400000 + (INFINITY - col.CODES.INFINITY * 0x400000)
            bits = tl.where(number >= col.CODES.INFINITY, odd, bits)
        x = float_of(bits)
    else:
        # The code is a float32 with its exponent cut short.
        dropped = col.CODES.DROPPED + (
            ranges & col.CODES.SHIFT if CAREFUL else word(0).to(tl.int32)
        )
        bits = code.to(tl.int8).to(tl.int32) << dropped & (0x7F << dropped | -(2**31))
        x = float_of(bits) * 2.0**127 * float_of(base)
        if CAREFUL:
            nan_bits = tl.where((ranges & col.CODES.SPECIAL) != 0, -(2**31), 1)
            x = tl.where(bits == nan_bits, float("nan"), x)
    return x
