"""The members that a program has side by side, as csrc/core/member.h."""

from typing import NamedTuple

import triton
import triton.language as tl

from . import columns as col
from .codes import decode, encode
from .operand import address_of, format_of
from .rounding import bits_of, draw, float_of, join_halves, nearest_float16, truncate_after, word
from .storage import Elements, has_format, load, read, store, write


class Members(NamedTuple):
    """Scalars for one, else along the first axis. Spare ones have a real task, and no flags."""

    task: tl.tensor
    flags: tl.tensor


@triton.jit
def has(m: Members, FLAG: tl.constexpr) -> tl.tensor:
    return (m.flags & FLAG) != 0


@triton.jit
def _operand(m: Members, COLUMN: tl.constexpr, FLAG: tl.constexpr) -> tl.tensor:
    """Absent for members without `FLAG`."""
    return tl.where(has(m, FLAG), tl.load(m.task + COLUMN), 0)


@triton.jit
def factors_of(task: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    return (task + (col.TASK.WIDTH + 2 * SPEC.slots)).to(tl.pointer_type(tl.float32))


@triton.jit
def factor(m: Members, COLUMN: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    return tl.load(factors_of(m.task, SPEC) + COLUMN)


@triton.jit
def _noise(m: Members, offset: tl.tensor, at: Elements, NUMBER: tl.constexpr) -> tl.tensor:
    return draw(at.first, at.lanes, tl.load(m.task + col.TASK.KEY).to(tl.uint32) + offset, NUMBER)


@triton.jit
def _is_stochastic(m: Members, SPEC: tl.constexpr) -> tl.tensor:
    return tl.full((), 1, tl.int1) if SPEC.always_stochastic else has(m, col.FLAGS.STOCHASTIC)


@triton.jit
def load_grad(m: Members, at: Elements, SPEC: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    operand = _operand(m, col.TASK.GRAD, col.FLAGS.STEPS | col.FLAGS.GIVES)
    prescale = tl.where(has(m, col.FLAGS.PRESCALED), col.PRESCALE, 1.0)
    return (
        load(operand, at, SPEC.grad_formats, ALIGNED)
        * prescale
        * factor(m, col.FACTORS.SCALE, SPEC)
    )


@triton.jit
def load_param(m: Members, at: Elements, SPEC: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    operand = _operand(m, col.TASK.PARAM, col.FLAGS.PRESENT)
    x = load(operand, at, SPEC.param_formats, ALIGNED)
    if SPEC.has_masters:
        master = _operand(m, col.TASK.MASTER, col.FLAGS.PRESENT)
        if SPEC.param_formats & 1 << col.FORMAT.BFLOAT16:
            is_split = (master != 0) & (format_of(operand) == col.FORMAT.BFLOAT16)
            x = join_halves(x, read(master, is_split, at, 16, ALIGNED))
        if SPEC.param_formats & 1 << col.FORMAT.FLOAT16:
            has_copy = (master != 0) & (format_of(operand) == col.FORMAT.FLOAT16)
            copy = float_of(read(master, has_copy, at, 32, ALIGNED))
            # A copy that no longer rounds to the parameter has been overruled by an outside edit.
            x = tl.where((nearest_float16(copy) == nearest_float16(x)) & has_copy, copy, x)
    return x


@triton.jit
def store_param(
    m: Members,
    x: tl.tensor,
    wanted: tl.tensor,
    offset: tl.tensor,
    at: Elements,
    SPEC: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """`offset` sets this store's noise apart from an earlier one's."""
    operand = tl.where(wanted, _operand(m, col.TASK.PARAM, col.FLAGS.WRITABLE), 0)
    if SPEC.has_masters:
        master = tl.where(operand != 0, tl.load(m.task + col.TASK.MASTER), 0)
        if SPEC.param_formats & 1 << col.FORMAT.BFLOAT16:
            is_split = (master != 0) & (format_of(operand) == col.FORMAT.BFLOAT16)
            write(operand, truncate_after(x, x == x, word(0x8000)), is_split, at, 16, ALIGNED)
            write(master, bits_of(x), is_split, at, 16, ALIGNED)
        if SPEC.param_formats & 1 << col.FORMAT.FLOAT16:
            has_copy = (master != 0) & (format_of(operand) == col.FORMAT.FLOAT16)
            write(operand, nearest_float16(x), has_copy, at, 16, ALIGNED)
            write(master, bits_of(x), has_copy, at, 32, ALIGNED)
        operand = tl.where(master != 0, 0, operand)
    if not SPEC.always_masters:
        noise = _noise(m, offset, at, 0)
        store(operand, x, _is_stochastic(m, SPEC), noise, at, SPEC.param_formats, ALIGNED)


@triton.jit
def _ranges(
    m: Members, is_coded: tl.tensor, at: Elements, NUMBER: tl.constexpr, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where the range of each block of a slot lies, and whether it has one."""
    start = address_of(tl.load(m.task + (col.TASK.WIDTH + SPEC.slots + NUMBER)))
    blocks = tl.arange(0, at.lanes.shape[1])[None, :, None]
    pointer = start.to(tl.pointer_type(tl.int32)) + at.first // col.BLOCK + blocks
    return pointer, is_coded & (at.first + blocks * col.BLOCK < tl.load(m.task + col.TASK.NUMEL))


@triton.jit
def _is_coded(slot: tl.tensor, FORMATS: tl.constexpr) -> tl.tensor:
    return has_format(
        slot,
        col.FORMAT.POSITIVE8 if FORMATS & 1 << col.FORMAT.POSITIVE8 else col.FORMAT.SIGNED8,
        FORMATS,
    )


@triton.jit
def _load_slot(
    m: Members, at: Elements, NUMBER: tl.constexpr, SPEC: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    FORMATS: tl.constexpr = SPEC.slot_formats[NUMBER]
    slot = _operand(m, col.TASK.WIDTH + NUMBER, col.FLAGS.STEPS)
    x = load(slot, at, FORMATS, ALIGNED)
    if FORMATS & col.CODED:
        is_coded = _is_coded(slot, FORMATS)
        pointer, exists = _ranges(m, is_coded, at, NUMBER, SPEC)
        code, ranges = read(slot, is_coded, at, 8, ALIGNED), tl.load(pointer, exists, other=0)
        decoded = decode(code, ranges, FORMATS & 1 << col.FORMAT.POSITIVE8)
        x = decoded if FORMATS & col.CODED == FORMATS else tl.where(is_coded, decoded, x)
    return x


@triton.jit
def _store_slot(
    m: Members,
    x: tl.tensor,
    at: Elements,
    NUMBER: tl.constexpr,
    SPEC: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    FORMATS: tl.constexpr = SPEC.slot_formats[NUMBER]
    slot = _operand(m, col.TASK.WIDTH + NUMBER, col.FLAGS.STEPS)
    noise = _noise(m, word(0), at, 1 + NUMBER)
    store(slot, x, _is_stochastic(m, SPEC), noise, at, FORMATS, ALIGNED)
    if FORMATS & col.CODED:
        if not ALIGNED:  # else its blocks are whole
            x = tl.where(at.in_range, x, 0.0)
        code, ranges = encode(x, noise, FORMATS & 1 << col.FORMAT.POSITIVE8)
        is_coded = _is_coded(slot, FORMATS)
        pointer, exists = _ranges(m, is_coded, at, NUMBER, SPEC)
        write(slot, code, is_coded, at, 8, ALIGNED)
        tl.store(pointer, ranges, exists)


@triton.jit
def load_operands(
    m: Members, at: Elements, SPEC: tl.constexpr, ALIGNED: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The parameter, the gradient and each slot."""
    x = (load_param(m, at, SPEC, ALIGNED), load_grad(m, at, SPEC, ALIGNED))
    for number in tl.static_range(tl.constexpr(SPEC.slots)):
        x += (_load_slot(m, at, number, SPEC, ALIGNED),)  # type: ignore[assignment]
    return x


@triton.jit
def store_state(
    m: Members, x: "tuple[tl.tensor, ...]", at: Elements, SPEC: tl.constexpr, ALIGNED: tl.constexpr
) -> None:
    """All of a rule's results but the weight."""
    if SPEC.stores_grad:
        out = _operand(m, col.TASK.OUT, col.FLAGS.STEPS)
        store(out, x[1], word(0) != 0, word(0), at, SPEC.out_formats, ALIGNED)
    for number in tl.static_range(tl.constexpr(SPEC.slots)):
        _store_slot(m, x[2 + number], at, number, SPEC, ALIGNED)


@triton.jit
def average(m: Members, at: Elements, SPEC: tl.constexpr, ALIGNED: tl.constexpr) -> None:
    """Of the weight as it was stored, which is still in cache."""
    if SPEC.averages:
        tl.debug_barrier()  # another thread may have stored what this one now loads
        mean = _operand(m, col.TASK.AVERAGE, col.FLAGS.AVERAGES)
        old = float_of(read(mean, mean != 0, at, 32, ALIGNED))
        new = old + factor(m, col.FACTORS.AVERAGE_RATE, SPEC) * (
            load_param(m, at, SPEC, ALIGNED) - old
        )
        write(mean, bits_of(new), mean != 0, at, 32, ALIGNED)
