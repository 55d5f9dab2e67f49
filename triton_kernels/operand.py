"""Reaching tables and single numbers by address, as csrc/core/operand.h."""

import triton
import triton.language as tl

from . import columns as col


@triton.jit
def address_of(operand: tl.tensor) -> tl.tensor:
    return operand & ((1 << col.FORMAT_SHIFT) - 1)


@triton.jit
def format_of(operand: tl.tensor) -> tl.tensor:
    return (operand >> col.FORMAT_SHIFT).to(tl.int32)


@triton.jit
def words(launch: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    return tl.load(launch + TABLE).to(tl.pointer_type(tl.int64))


@triton.jit
def doubles(launch: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    return tl.load(launch + TABLE).to(tl.pointer_type(tl.float64))


@triton.jit
def row_at(launch: tl.tensor, position: tl.tensor) -> tl.tensor:
    return words(launch, col.LAUNCH.ROWS) + position * tl.load(launch + col.LAUNCH.ROW_WORDS)


@triton.jit
def load_number(operand: tl.tensor) -> tl.tensor:
    """A count, a scalar or a tensor option: float32 or float64. An absent one is 0."""
    address, wide = address_of(operand), format_of(operand) == col.FORMAT.FLOAT64
    narrow = tl.load(address.to(tl.pointer_type(tl.float32)), (operand != 0) & ~wide, other=0)
    return tl.load(address.to(tl.pointer_type(tl.float64)), wide, other=0) + narrow.to(tl.float64)


@triton.jit
def store_number(operand: tl.tensor, value: tl.tensor, wanted: tl.tensor) -> None:
    address, wide = address_of(operand), format_of(operand) == col.FORMAT.FLOAT64
    tl.store(address.to(tl.pointer_type(tl.float64)), value, wanted & wide)
    narrow = address.to(tl.pointer_type(tl.float32))
    tl.store(narrow, value.to(tl.float32), wanted & (operand != 0) & ~wide)


@triton.jit
def number_at(launch: tl.tensor, index: tl.tensor) -> tl.tensor:
    number = words(launch, col.LAUNCH.NUMBERS) + index * col.NUMBER.WIDTH
    operand, value = tl.load(number + col.NUMBER.OPERAND), tl.load(number + col.NUMBER.VALUE)
    return tl.where(operand != 0, load_number(operand), value.to(tl.float64, bitcast=True))
