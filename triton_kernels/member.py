"""The members that a program has side by side, as csrc/core/member.h."""

from typing import NamedTuple

import triton
import triton.language as tl

from . import columns as col
from .codes import INFINITY, bits_to_trade, decode, encode, needs_care
from .instructions import as_mask, top_byte
from .operand import address_of, format_of
from .rounding import bits_of, draw, float_of, join_halves, nearest_float16, truncate_after, word
from .storage import Elements, has_format, load, read, store, write


class Members(NamedTuple):
    """Scalars for one, else along the middle axis. Spare ones have a real task, and no flags."""

    task: tl.tensor
    flags: tl.tensor
    words: "tuple[tl.tensor, ...]"
    """The task's first. Were they read after a store, nothing that follows could be reused."""


@triton.jit
def has(m: Members, FLAG: tl.constexpr) -> tl.tensor:
    return (m.flags & FLAG) != 0


@triton.jit
def _task_word(m: Members, COLUMN: tl.constexpr) -> tl.tensor:
    return m.words[COLUMN] if len(m.words) > COLUMN else tl.load(m.task + COLUMN)


@triton.jit
def _operand(m: Members, COLUMN: tl.constexpr, FLAG: tl.constexpr) -> tl.tensor:
    """Absent for members without `FLAG`."""
    return tl.where(has(m, FLAG), _task_word(m, COLUMN), 0)


@triton.jit
def factors_of(task: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    return (task + (col.TASK.WIDTH + 2 * SPEC.slots)).to(tl.pointer_type(tl.float32))


@triton.jit
def factor(m: Members, COLUMN: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    return tl.load(factors_of(m.task, SPEC) + COLUMN)


@triton.jit
def _noise(m: Members, offset: tl.tensor, at: Elements, NUMBER: tl.constexpr) -> tl.tensor:
    return draw(at.first, at.lanes, _task_word(m, col.TASK.KEY).to(tl.uint32) + offset, NUMBER)


@triton.jit
def _is_stochastic(m: Members, SPEC: tl.constexpr) -> tl.tensor:
    return tl.full((), 1, tl.int1) if SPEC.always_stochastic else has(m, col.FLAGS.STOCHASTIC)


@triton.jit
def load_grad(m: Members, at: Elements, SPEC: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    operand = _operand(m, col.TASK.GRAD, col.FLAGS.STEPS | col.FLAGS.GIVES)
    grad = load(operand, at, SPEC.grad_formats, ALIGNED)
    if not ALIGNED:  # the survey sends such rare members this way
        grad *= tl.where(has(m, col.FLAGS.PRESCALED), col.PRESCALE, 1.0)
    return grad * factor(m, col.FACTORS.SCALE, SPEC)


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
        master = tl.where(operand != 0, _task_word(m, col.TASK.MASTER), 0)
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
    start = address_of(_task_word(m, col.TASK.WIDTH + SPEC.slots + NUMBER))
    blocks = tl.arange(0, at.lanes.shape[0])[:, None, None]
    pointer = start.to(tl.pointer_type(tl.int32)) + at.first // col.BLOCK + blocks
    return pointer, as_mask(is_coded) & (
        at.first + blocks * col.BLOCK < _task_word(m, col.TASK.NUMEL)
    )


@triton.jit
def _is_coded(slot: tl.tensor, FORMATS: tl.constexpr) -> tl.tensor:
    return has_format(
        slot, col.FORMAT.POSITIVE8 if FORMATS & col.POSITIVE else col.FORMAT.SIGNED8, FORMATS
    )


@triton.jit
def _fetch_codes(
    m: Members, at: Elements, NUMBER: tl.constexpr, SPEC: tl.constexpr, ALIGNED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A slot's codes, its ranges, and the ranges again as a list that each warp has whole."""
    slot = _operand(m, col.TASK.WIDTH + NUMBER, col.FLAGS.STEPS)
    is_coded = _is_coded(slot, SPEC.slot_formats[NUMBER])
    pointer, exists = _ranges(m, is_coded, at, NUMBER, SPEC)
    return (
        read(slot, is_coded, at, 8, ALIGNED),
        tl.load(pointer, exists, other=0),
        tl.load(tl.ravel(pointer), tl.ravel(exists), other=0),
    )


@triton.jit
def _decoded(
    m: Members,
    x: "tuple[tl.tensor, ...]",
    fetched: "tuple[tl.tensor, ...]",
    SPEC: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    values = x[:2]
    for i in tl.static_range(tl.constexpr(SPEC.slots)):
        value = x[2 + i]
        if SPEC.slot_formats[i] & col.CODED:
            code, ranges = fetched[2 * i], fetched[2 * i + 1]
            decoded = decode(code, ranges, SPEC.slot_formats[i] & col.POSITIVE, CAREFUL)
            if SPEC.slot_formats[i] & col.CODED == SPEC.slot_formats[i]:
                value = decoded
            else:
                slot = _operand(m, col.TASK.WIDTH + i, col.FLAGS.STEPS)
                value = tl.where(_is_coded(slot, SPEC.slot_formats[i]), decoded, value)
        values += (value,)
    return values


@triton.jit
def load_operands(
    m: Members, at: Elements, SPEC: tl.constexpr, ALIGNED: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The parameter, the gradient and each slot. All are asked for before any is waited for."""
    x = (load_param(m, at, SPEC, ALIGNED), load_grad(m, at, SPEC, ALIGNED))
    fetched, marks = (), word(0).to(tl.int32)
    for i in tl.static_range(tl.constexpr(SPEC.slots)):
        slot = _operand(m, col.TASK.WIDTH + i, col.FLAGS.STEPS)
        x += (load(slot, at, SPEC.slot_formats[i], ALIGNED),)  # type: ignore[assignment]
        if SPEC.slot_formats[i] & col.CODED:
            code, ranges, listed = _fetch_codes(m, at, i, SPEC, ALIGNED)
            marks |= listed & (col.CODES.SPECIAL if SPEC.slot_formats[i] & col.POSITIVE else 0xFFFF)
        else:
            code, ranges = slot, slot  # unused, but they keep the places of the others
        fetched += (code, ranges)  # type: ignore[assignment]
    if SPEC.side_by_side > 1 and SPEC.shares:
        tl.debug_barrier()  # or the compiler puts the other loads off until the gradient is pooled
    if SPEC.has_codes:
        if not ALIGNED:
            x = _decoded(m, x, fetched, SPEC, True)
        elif tl.max(marks) == 0:
            x = _decoded(m, x, fetched, SPEC, False)
        else:
            x = _decoded(m, x, fetched, SPEC, True)
    return x


@triton.jit
def _traded(
    m: Members, x: "tuple[tl.tensor, ...]", at: Elements, SPEC: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The bits of mantissa that each slot trades for reach. Signed ones follow second moments."""
    common = word(0).to(tl.int32)
    own = ()
    for i in tl.static_range(tl.constexpr(SPEC.slots)):
        bits = common
        if SPEC.slot_formats[i] & SPEC.deciding_format:
            slot = _operand(m, col.TASK.WIDTH + i, col.FLAGS.STEPS)
            is_coded = _is_coded(slot, SPEC.slot_formats[i])
            pointer, exists = _ranges(m, is_coded, at, i, SPEC)
            value, old = tl.where(at.in_range, x[2 + i], 0.0), tl.load(pointer, exists, other=0)
            bits = bits_to_trade(value, x[1], old, SPEC.slot_formats[i] & col.POSITIVE)
            common = tl.maximum(common, tl.where(is_coded, bits, 0))
        own += (bits,)  # type: ignore[assignment]
    traded = ()
    for i in tl.static_range(tl.constexpr(SPEC.slots)):
        traded += (own[i] if SPEC.slot_formats[i] & SPEC.deciding_format else common,)  # type: ignore[assignment]
    return traded


@triton.jit
def _store_codes(
    m: Members,
    x: "tuple[tl.tensor, ...]",
    at: Elements,
    SPEC: tl.constexpr,
    ALIGNED: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> None:
    if CAREFUL:
        traded = _traded(m, x, at, SPEC)
    for i in tl.static_range(tl.constexpr(SPEC.slots)):
        if SPEC.slot_formats[i] & col.CODED:
            # Aligned blocks are whole.
            value = x[2 + i] if ALIGNED else tl.where(at.in_range, x[2 + i], 0.0)
            noise = _noise(m, word(0), at, 1 + i)
            bits = traded[i] if CAREFUL else word(0).to(tl.int32)
            code, ranges = encode(value, bits, noise, SPEC.slot_formats[i] & col.POSITIVE, CAREFUL)
            slot = _operand(m, col.TASK.WIDTH + i, col.FLAGS.STEPS)
            is_coded = _is_coded(slot, SPEC.slot_formats[i])
            write(slot, top_byte(code, ALIGNED), is_coded, at, 8, ALIGNED)
            # Shaped so that each range is stored by the warp that made it, with no barrier.
            pointer, exists = _ranges(m, is_coded, at, i, SPEC)
            lane = tl.arange(0, 32)[None, None, :]
            tl.store(tl.max_contiguous(pointer + lane, [1, 1, 1]), ranges, exists & (lane == 0))


@triton.jit
def store_state(
    m: Members, x: "tuple[tl.tensor, ...]", at: Elements, SPEC: tl.constexpr, ALIGNED: tl.constexpr
) -> None:
    """All of a rule's results but the weight."""
    if SPEC.stores_grad:
        out = _operand(m, col.TASK.OUT, col.FLAGS.STEPS)
        store(out, x[1], word(0) != 0, word(0), at, SPEC.out_formats, ALIGNED)
    careful = word(0) != 0
    for i in tl.static_range(tl.constexpr(SPEC.slots)):
        slot = _operand(m, col.TASK.WIDTH + i, col.FLAGS.STEPS)
        noise = _noise(m, word(0), at, 1 + i)
        if SPEC.stored_slots >> i & 1:
            store(slot, x[2 + i], _is_stochastic(m, SPEC), noise, at, SPEC.slot_formats[i], ALIGNED)
        if SPEC.slot_formats[i] & col.CODED:
            careful |= needs_care(
                x[2 + i],
                SPEC.slot_formats[i] & col.POSITIVE,
                SPEC.slot_formats[i] & SPEC.deciding_format,
            )
    if SPEC.has_codes:
        if not ALIGNED:
            _store_codes(m, x, at, SPEC, ALIGNED, True)
        elif tl.max(careful.to(tl.int32)) == 0:
            _store_codes(m, x, at, SPEC, ALIGNED, False)
        else:
            _store_codes(m, x, at, SPEC, ALIGNED, True)


@triton.jit
def average(m: Members, at: Elements, SPEC: tl.constexpr, ALIGNED: tl.constexpr) -> None:
    """Of the weight as it was stored, which is still in cache."""
    if SPEC.averages:
        tl.debug_barrier()  # another thread may have stored what this one now loads
        mean = _operand(m, col.TASK.AVERAGE, col.FLAGS.AVERAGES)
        old = float_of(read(mean, mean != 0, at, 32, ALIGNED))
        rate = factor(m, col.FACTORS.AVERAGE_RATE, SPEC)
        change = rate * (load_param(m, at, SPEC, ALIGNED) - old)
        # A change below half the last bit would be lost, so up to that much noise is added to it.
        dither = (tl.load(m.task + col.TASK.KEY) >> 32).to(tl.int32).to(tl.float32) * 2.0**-55
        noise = tl.where(change != 0, float_of(bits_of(old) & INFINITY) * dither, 0.0)
        new = old + (change + noise)
        write(mean, bits_of(new), mean != 0, at, 32, ALIGNED)
