"""The norm pass, and the sum of partial sums. No atomics, so the bits never vary."""

import triton
import triton.language as tl

from . import columns as col
from .operand import doubles, number_at, row_at, words
from .storage import Elements, load

STRIDE = tl.constexpr(8192)


@triton.jit
def _sum_of_squares(
    grad: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    factor: tl.tensor,
    FORMATS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    lanes = tl.arange(0, STRIDE)
    squares = tl.zeros([STRIDE], tl.float32)
    while first < end:
        count = (end - first).to(tl.int32)
        in_range = lanes < (count // 8 * 8 if ALIGNED else count)
        x = load(grad, Elements(first, lanes, in_range), FORMATS, ALIGNED) * factor
        squares += x * x
        first += STRIDE
    return tl.sum(squares).to(tl.float64)


@triton.jit
def sumsq_kernel(launch: tl.tensor, chunks: tl.tensor, SPEC: tl.constexpr) -> None:
    """Of unscaled values, and again of smaller ones if float32 overflows."""
    place = tl.load(chunks + tl.program_id(0))
    row, first = row_at(launch, place >> 32), (place & 0xFFFFFFFF) * col.CHUNK
    grad = tl.load(row + col.TENSOR.GRAD)
    end = tl.where(grad < 0, first, tl.minimum(first + col.CHUNK, tl.load(row + col.TENSOR.NUMEL)))
    scale = number_at(launch, place * 0 + col.SCALING.GRAD_SCALE)
    factor = tl.minimum(tl.maximum((1 / scale).to(tl.float32), col.PRESCALE), 1 / col.PRESCALE)
    if ((end - first) % 8 == 0) & (grad % 16 == 0):
        total = _sum_of_squares(grad, first, end, factor, SPEC.grad_formats, True)
    else:
        total = _sum_of_squares(grad, first, end, factor, SPEC.grad_formats, False)
    if total == float("inf"):
        factor = tl.where(factor < 2.0**-20, col.PRESCALE, factor * 2.0**-80)
        total = _sum_of_squares(grad, first, end, factor, SPEC.grad_formats, False)
    undo = factor.to(tl.float64) * scale
    tl.store(doubles(launch, col.LAUNCH.PARTIALS) + tl.program_id(0), total / (undo * undo))


@triton.jit
def add_partials(
    launch: tl.tensor, first: tl.tensor, SUMS: tl.constexpr, LANES: tl.constexpr
) -> None:
    """Works out `SUMS` sums from number `first`, each in `LANES` lanes."""
    index = first + tl.arange(0, SUMS)[:, None]
    live = index < tl.load(launch + col.LAUNCH.SUM_COUNT)
    offsets = words(launch, col.LAUNCH.OFFSETS) + index
    start, end = tl.load(offsets, live, other=0), tl.load(offsets + 1, live, other=0)
    places, left = start + tl.arange(0, LANES)[None, :], tl.max(end - start)
    total = tl.zeros([SUMS, LANES], tl.float64)
    while left > 0:
        total += tl.load(doubles(launch, col.LAUNCH.PARTIALS) + places, places < end, other=0)
        places += LANES
        left -= LANES
    tl.store(doubles(launch, col.LAUNCH.SUMS) + index, tl.sum(total, 1, keep_dims=True), live)


@triton.jit
def add_partials_kernel(launch: tl.tensor, SPEC: tl.constexpr) -> None:
    add_partials(launch, tl.program_id(0), 1, 1024)
