"""Loads and stores by format.

Arrays are reached by predicates, not branches, so that all of a member's loads are in flight
together. `FORMATS` has a bit for each format that can occur; the others cost nothing.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from . import columns as col
from .instructions import as_high_half, as_mask
from .operand import address_of, format_of
from .rounding import bits_of, float_of, from_float16, to_bfloat16, to_float16


class Elements(NamedTuple):
    """Those from `first` that a program works on. Values have the axes (block, member, lane)."""

    first: tl.tensor
    lanes: tl.tensor
    in_range: tl.tensor


@triton.jit
def _locate(
    operand: tl.tensor, at: Elements, BITS: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """`ALIGNED` promises that the operand starts on 16 bytes, and ends with a whole pack."""
    item: tl.constexpr = tl.uint32 if BITS == 32 else tl.uint16 if BITS == 16 else tl.uint8
    start = address_of(operand).to(tl.pointer_type(item)) + at.first
    if ALIGNED:  # without this the accesses are scalar
        start = tl.multiple_of(start, [16, 16, 16] if len(start.shape) else 16)
    return start + at.lanes


@triton.jit
def read(
    operand: tl.tensor, wanted: tl.tensor, at: Elements, BITS: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    mask = at.in_range & as_mask(wanted)
    return tl.load(_locate(operand, at, BITS, ALIGNED), mask, other=0).to(tl.uint32)


@triton.jit
def write(
    operand: tl.tensor,
    bits: tl.tensor,
    wanted: tl.tensor,
    at: Elements,
    BITS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    tl.store(_locate(operand, at, BITS, ALIGNED), bits, at.in_range & as_mask(wanted))


@triton.jit
def has_format(operand: tl.tensor, FORMAT: tl.constexpr, FORMATS: tl.constexpr) -> tl.tensor:
    """False of an operand that is absent."""
    if FORMATS == 1 << FORMAT:
        return operand != 0
    else:  # noqa: RET505  (Triton would compile what follows a return)
        return (operand != 0) & (format_of(operand) == FORMAT)


@triton.jit
def load(
    operand: tl.tensor, at: Elements, FORMATS: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """Zeros where there is no array, or no element."""
    bits = tl.zeros((at.lanes + operand).shape, tl.uint32)
    if FORMATS & 1 << col.FORMAT.FLOAT32:
        bits |= read(operand, has_format(operand, col.FORMAT.FLOAT32, FORMATS), at, 32, ALIGNED)
    if FORMATS & 1 << col.FORMAT.BFLOAT16:
        wanted = has_format(operand, col.FORMAT.BFLOAT16, FORMATS)
        bits |= as_high_half(read(operand, wanted, at, 16, ALIGNED), ALIGNED)
    if FORMATS & 1 << col.FORMAT.FLOAT16:
        wanted = has_format(operand, col.FORMAT.FLOAT16, FORMATS)
        bits |= bits_of(from_float16(read(operand, wanted, at, 16, ALIGNED)))
    return float_of(bits)


@triton.jit
def store(
    operand: tl.tensor,
    x: tl.tensor,
    stochastic: tl.tensor,
    noise: tl.tensor,
    at: Elements,
    FORMATS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Stores nothing in an operand that is absent."""
    if FORMATS & 1 << col.FORMAT.FLOAT32:
        write(
            operand, bits_of(x), has_format(operand, col.FORMAT.FLOAT32, FORMATS), at, 32, ALIGNED
        )
    if FORMATS & 1 << col.FORMAT.BFLOAT16:
        wanted = has_format(operand, col.FORMAT.BFLOAT16, FORMATS)
        write(operand, to_bfloat16(x, stochastic, noise), wanted, at, 16, ALIGNED)
    if FORMATS & 1 << col.FORMAT.FLOAT16:
        wanted = has_format(operand, col.FORMAT.FLOAT16, FORMATS)
        write(operand, to_float16(x, stochastic, noise), wanted, at, 16, ALIGNED)
