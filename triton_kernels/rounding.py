"""From float32 to 16 bits and back, with the same bits as csrc/core/rounding.h.

Bits are uint32, with a 16-bit value in the low half. bfloat16 is rounded by integer arithmetic,
because the interpreter's own conversion truncates.
"""

import triton
import triton.language as tl

from . import columns as col


@triton.jit
def word(value: tl.constexpr) -> tl.tensor:
    return tl.full((), value, tl.uint32)


@triton.jit
def bits_of(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint32, bitcast=True)


@triton.jit
def float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def scramble(counter: tl.tensor, key: tl.tensor) -> tl.tensor:
    x = tl.mul(counter ^ (counter >> 16), word(col.NOISE.FIRST), sanitize_overflow=False) ^ key
    x = tl.mul(x ^ (x >> 15), word(col.NOISE.SECOND), sanitize_overflow=False)
    return x ^ (x >> 16)


@triton.jit
def draw(first: tl.tensor, lanes: tl.tensor, key: tl.tensor, NUMBER: tl.constexpr) -> tl.tensor:
    """16 random bits per element. The compiler shares a hash among eight elements and all draws."""
    eighth = (first >> 3).to(tl.uint32) + (lanes // 8).to(tl.uint32)
    hashed = scramble(eighth, key + (first >> 35).to(tl.uint32))
    odd = scramble((lanes % 8 + NUMBER // 2 * 8).to(tl.uint32), word(col.NOISE.STRIDE)) | 1
    product = tl.mul(hashed, odd, sanitize_overflow=False)
    return product & 0xFFFF if NUMBER % 2 else product >> 16


@triton.jit
def truncate_after(x: tl.tensor, adds: tl.tensor, addend: tl.tensor) -> tl.tensor:
    return tl.where(adds, bits_of(x) + addend, bits_of(x)) >> 16


@triton.jit
def to_bfloat16(x: tl.tensor, stochastic: tl.tensor, noise: tl.tensor) -> tl.tensor:
    nearest = truncate_after(x, x == x, 0x7FFF + ((bits_of(x) >> 16) & 1))
    # No noise from the largest bfloat16 up: it alone must not make a value infinite.
    noisy = truncate_after(x, tl.abs(x) < 3.3895313892515355e38, noise)
    return tl.where(stochastic, noisy, nearest)


@triton.jit
def nearest_float16(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.uint32)


@triton.jit
def from_float16(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def to_float16(x: tl.tensor, stochastic: tl.tensor, noise: tl.tensor) -> tl.tensor:
    # Subnormals are first moved into the lowest normal binade, whose spacing they share.
    size = tl.abs(x)
    shift = tl.where(size < 2.0**-14, 2.0**-14, 0.0)
    snapped = float_of((bits_of(size + shift) + (noise >> 3)) >> 13 << 13)
    rounded = float_of(bits_of(snapped - shift) | (bits_of(x) >> 31 << 31))
    return nearest_float16(tl.where((size < 65504.0) & stochastic, rounded, x))


@triton.jit
def join_halves(visible: tl.tensor, low: tl.tensor) -> tl.tensor:
    """Zero, inf and NaN take no low half: after an outside edit it could turn one into another."""
    size = bits_of(visible) & 0x7FFFFFFF
    offset = low.to(tl.uint16).to(tl.int16, bitcast=True).to(tl.int32)
    joined = float_of(visible.to(tl.int32, bitcast=True) + offset)
    return tl.where((size != 0) & (size < 0x7F800000), joined, visible)
