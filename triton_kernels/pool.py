"""The weighted sum over a bucket's members that sharing and sync blend toward."""

from typing import NamedTuple

import triton
import triton.language as tl

from . import columns as col
from .instructions import as_mask, rough_reciprocal
from .member import Members, factor, factors_of, has, load_grad, load_param
from .operand import words
from .rounding import bits_of, float_of
from .storage import Elements, read, write


class Bucket(NamedTuple):
    launch: tl.tensor
    tasks: tl.tensor
    first: tl.tensor
    """The index of its first member in the launch."""
    size: tl.tensor


class Survey(NamedTuple):
    """Sums over a bucket's members."""

    present: tl.tensor
    odd: tl.tensor
    """Those that are not aligned, or are prescaled."""
    givers: tl.tensor
    weight: tl.tensor
    """Of the givers."""


class Pool(NamedTuple):
    total: tl.tensor
    weight: tl.tensor
    """For weights, one for each element."""
    members: tl.tensor


@triton.jit
def _tasks_and_flags(
    bucket: Bucket, index: tl.tensor, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if SPEC.side_by_side == 1:
        task = bucket.tasks + index * SPEC.task_words
        flags = tl.load(task + col.TASK.FLAGS).to(tl.int32)
    else:
        task = bucket.tasks + tl.minimum(index, bucket.size - 1) * SPEC.task_words
        flags = tl.where(index < bucket.size, tl.load(task + col.TASK.FLAGS).to(tl.int32), 0)
    return task, flags


@triton.jit
def members_from(
    bucket: Bucket, start: tl.tensor, SPEC: tl.constexpr, ALIGNED: tl.constexpr
) -> Members:
    index = start
    if SPEC.side_by_side > 1:
        index += tl.arange(0, SPEC.side_by_side)[None, :, None]
    task, flags = _tasks_and_flags(bucket, index, SPEC)
    row = (tl.load(task),)
    # A thread with scalar loads of codes has several members, and no registers for their words.
    if ALIGNED or SPEC.side_by_side == 1 or not SPEC.has_codes:
        for column in tl.static_range(1, tl.constexpr(col.TASK.WIDTH + 2 * SPEC.slots)):
            row += (tl.load(task + column),)  # type: ignore[assignment]
    return Members(task, flags, row)


@triton.jit
def _survey_of(bucket: Bucket, index: tl.tensor, SPEC: tl.constexpr) -> Survey:
    task, flags = _tasks_and_flags(bucket, index, SPEC)
    present, gives = (flags & col.FLAGS.PRESENT) != 0, (flags & col.FLAGS.GIVES) != 0
    odd = present & ((flags & (col.FLAGS.ALIGNED | col.FLAGS.PRESCALED)) != col.FLAGS.ALIGNED)
    weight = tl.where(gives, tl.load(factors_of(task, SPEC) + col.FACTORS.WEIGHT), 0.0)
    return Survey(present.to(tl.int32), odd.to(tl.int32), gives.to(tl.int32), weight)


@triton.jit
def _joined(a: Survey, b: Survey) -> Survey:
    return Survey(a.present + b.present, a.odd + b.odd, a.givers + b.givers, a.weight + b.weight)


@triton.jit
def survey(bucket: Bucket, SPEC: tl.constexpr) -> Survey:
    """Each warp takes all the members for itself, so that none has to wait for another."""
    WIDTH: tl.constexpr = 1 if SPEC.side_by_side == 1 else 32
    index = bucket.size * 0 if WIDTH == 1 else tl.arange(0, WIDTH)
    found = _survey_of(bucket, index, SPEC)
    if SPEC.all_at_once:
        for first in tl.static_range(WIDTH, tl.constexpr(SPEC.side_by_side), WIDTH):
            found = _joined(found, _survey_of(bucket, index + first, SPEC))
    else:
        start = bucket.size * 0 + WIDTH
        while start < bucket.size:
            found = _joined(found, _survey_of(bucket, index + start, SPEC))
            start += WIDTH
    if WIDTH > 1:
        found = Survey(tl.sum(found[0]), tl.sum(found[1]), tl.sum(found[2]), tl.sum(found[3]))
    return found


@triton.jit
def _over_members(x: tl.tensor, SPEC: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    """Up to four members lie in one warp. Of more, a plain sum would have every thread add up
    eight columns by shuffles. Splitting deals the columns out instead, until `_spread`."""
    # Scalar loads would take on the same layout, and each thread the addresses of eight members.
    if SPEC.side_by_side >= 8 and ALIGNED:
        x = tl.reshape(x.permute(0, 2, 1), x.shape[0], x.shape[2], x.shape[1] // 8, 2, 2, 2)
        for _ in tl.static_range(3):
            even, odd = tl.split(x)
            x = even + odd
        x = tl.sum(x, 2, keep_dims=True)
    elif SPEC.side_by_side > 1:
        x = tl.sum(x, 1, keep_dims=True)
    return x


@triton.jit
def _spread(x: tl.tensor) -> tl.tensor:
    """Gives columns back to every member's threads. A sum of one term, unlike a reshape, keeps the
    compiler from doing so before the division, which each thread would then repeat."""
    return tl.sum(x, 2)[:, None, :] if x.shape[2] == 1 else x


@triton.jit
def pool_of(
    found: Survey,
    m: Members,
    x: tl.tensor,
    WEIGHTS: tl.constexpr,
    SPEC: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> Pool:
    """A finite norm has vouched for gradients. Of weights, NaN and the too large are left out."""
    weight = factor(m, col.FACTORS.WEIGHT, SPEC)
    if WEIGHTS:
        counts = has(m, col.FLAGS.PRESENT) & (tl.abs(x) < col.POOL_LIMIT)
        importance = _over_members(tl.where(counts, weight, 0.0), SPEC, ALIGNED)
        members = found.present
    else:
        counts, importance, members = has(m, col.FLAGS.GIVES), found.weight, found.givers
    total = _over_members(tl.where(counts, x * weight, 0.0), SPEC, ALIGNED)
    return Pool(total, importance, members.to(tl.float32))


@triton.jit
def _pool_from(
    bucket: Bucket,
    found: Survey,
    start: tl.tensor,
    at: Elements,
    WEIGHTS: tl.constexpr,
    SPEC: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> Pool:
    m = members_from(bucket, start, SPEC, ALIGNED)
    x = load_param(m, at, SPEC, ALIGNED) if WEIGHTS else load_grad(m, at, SPEC, ALIGNED)
    return pool_of(found, m, x, WEIGHTS, SPEC, ALIGNED)


@triton.jit
def gathered(
    bucket: Bucket,
    found: Survey,
    at: Elements,
    WEIGHTS: tl.constexpr,
    SPEC: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> Pool:
    """In a pass of its own over the members."""
    start = bucket.size * 0
    total, weight, members = _pool_from(bucket, found, start, at, WEIGHTS, SPEC, ALIGNED)
    start += SPEC.side_by_side
    while start < bucket.size:
        more = _pool_from(bucket, found, start, at, WEIGHTS, SPEC, ALIGNED)
        total += more.total
        if WEIGHTS:
            weight += more.weight
        start += SPEC.side_by_side
    return Pool(total, weight, members)


@triton.jit
def _in_stream(bucket: Bucket) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The addresses of the bucket's sums and of their importance, and a pointer to its totals."""
    launch = bucket.launch
    member = words(launch, col.LAUNCH.MEMBERS) + bucket.first * col.MEMBER.WIDTH
    sums = tl.load(launch + col.LAUNCH.POOL) + 4 * tl.load(member + col.MEMBER.STREAM_OFFSET)
    totals = tl.load(launch + col.LAUNCH.POOL_TOTALS) + 8 * tl.load(
        member + col.MEMBER.STREAM_BUCKET
    )
    importance = sums + tl.load(launch + col.LAUNCH.POOL_PLANE)
    return sums, importance, totals.to(tl.pointer_type(tl.float32))


@triton.jit
def send(
    bucket: Bucket, pool: Pool, at: Elements, WEIGHTS: tl.constexpr, ALIGNED: tl.constexpr
) -> None:
    sums, importance, totals = _in_stream(bucket)
    write(sums, bits_of(_spread(pool.total)), sums != 0, at, 32, ALIGNED)
    if WEIGHTS:
        write(importance, bits_of(_spread(pool.weight)), sums != 0, at, 32, ALIGNED)
    else:
        tl.store(totals, pool.weight)
    tl.store(totals + 1, pool.members)


@triton.jit
def received(bucket: Bucket, at: Elements, WEIGHTS: tl.constexpr, ALIGNED: tl.constexpr) -> Pool:
    sums, importance, totals = _in_stream(bucket)
    weight = float_of(read(importance, sums != 0, at, 32, ALIGNED)) if WEIGHTS else tl.load(totals)
    return Pool(float_of(read(sums, sums != 0, at, 32, ALIGNED)), weight, tl.load(totals + 1))


@triton.jit
def blend(x: tl.tensor, target: tl.tensor, ratio: tl.tensor) -> tl.tensor:
    """A value with no target stays as it is, and so does an infinite one."""
    moved = x + ratio * (target - x)
    return tl.where((moved == moved) & as_mask(ratio != 0), moved, x)


@triton.jit
def _quotient(a: tl.tensor, b: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """Rough only for weights that keep 16 bits."""
    NARROW: tl.constexpr = SPEC.param_formats == 1 << col.FORMAT.BFLOAT16 and not SPEC.has_masters
    return a * rough_reciprocal(b) if SPEC.rough and NARROW else tl.div_rn(a, b)


@triton.jit
def target_of(
    pool: Pool, divides: tl.tensor, WEIGHTS: tl.constexpr, SPEC: tl.constexpr
) -> tl.tensor:
    """NaN where there is nothing to blend toward."""
    if WEIGHTS:  # with no importance at all, this is NaN too
        weight = tl.where(pool.members > 1, pool.weight, float("nan"))
        mean = _quotient(pool.total, weight, SPEC)
    else:
        usable = (pool.members > 1) & (pool.weight > 0)
        inverse = _quotient(tl.full((), 1, tl.float32), pool.weight, SPEC)
        mean = pool.total * tl.where(usable, tl.where(divides, inverse, 1.0), float("nan"))
    return _spread(mean)
