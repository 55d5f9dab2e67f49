"""The weighted sum over a bucket's members that sharing and sync blend toward."""

from typing import NamedTuple

import triton
import triton.language as tl

from . import columns as col
from .member import Members, factor, has, load_grad, load_param
from .operand import words
from .rounding import bits_of, float_of
from .storage import Elements, read, write


class Bucket(NamedTuple):
    launch: tl.tensor
    tasks: tl.tensor
    first: tl.tensor
    """The index of its first member in the launch."""
    size: tl.tensor


class Pool(NamedTuple):
    total: tl.tensor
    weight: tl.tensor
    """For weights, one for each element."""
    members: tl.tensor


@triton.jit
def members_from(bucket: Bucket, start: tl.tensor, SPEC: tl.constexpr) -> Members:
    if SPEC.side_by_side == 1:
        task = bucket.tasks + start * SPEC.task_words
        return Members(task, tl.load(task + col.TASK.FLAGS).to(tl.int32))
    else:  # noqa: RET505  (Triton would compile what follows a return)
        index = start + tl.arange(0, SPEC.side_by_side)[:, None, None]
        task = bucket.tasks + tl.minimum(index, bucket.size - 1) * SPEC.task_words
        flags = tl.load(task + col.TASK.FLAGS).to(tl.int32)
        return Members(task, tl.where(index < bucket.size, flags, 0))


@triton.jit
def _over_members(x: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    return x if SPEC.side_by_side == 1 else tl.sum(x, 0, keep_dims=True)


@triton.jit
def pool_of(m: Members, x: tl.tensor, WEIGHTS: tl.constexpr, SPEC: tl.constexpr) -> Pool:
    """A finite norm has vouched for gradients. Of weights, NaN and the too large are left out."""
    taken = has(m, col.FLAGS.PRESENT if WEIGHTS else col.FLAGS.GIVES)
    counts = taken & (tl.abs(x) < col.POOL_LIMIT) if WEIGHTS else taken
    weight = factor(m, col.FACTORS.WEIGHT, SPEC)
    return Pool(
        _over_members(tl.where(counts, x * weight, 0.0), SPEC),
        _over_members(tl.where(counts, weight, 0.0), SPEC),
        _over_members(taken.to(tl.float32), SPEC),
    )


@triton.jit
def _pool_from(
    bucket: Bucket,
    start: tl.tensor,
    at: Elements,
    WEIGHTS: tl.constexpr,
    SPEC: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> Pool:
    m = members_from(bucket, start, SPEC)
    x = load_param(m, at, SPEC, ALIGNED) if WEIGHTS else load_grad(m, at, SPEC, ALIGNED)
    return pool_of(m, x, WEIGHTS, SPEC)


@triton.jit
def gathered(
    bucket: Bucket, at: Elements, WEIGHTS: tl.constexpr, SPEC: tl.constexpr, ALIGNED: tl.constexpr
) -> Pool:
    """In a pass of its own over the members."""
    total, weight, members = _pool_from(bucket, bucket.size * 0, at, WEIGHTS, SPEC, ALIGNED)
    start = bucket.size * 0 + SPEC.side_by_side
    while start < bucket.size:
        more = _pool_from(bucket, start, at, WEIGHTS, SPEC, ALIGNED)
        total, weight, members = total + more.total, weight + more.weight, members + more.members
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
    write(sums, bits_of(pool.total), sums != 0, at, 32, ALIGNED)
    anywhere = tl.zeros(pool.members.shape, tl.int32)
    if WEIGHTS:
        write(importance, bits_of(pool.weight), sums != 0, at, 32, ALIGNED)
    else:
        tl.store(totals + anywhere, pool.weight)
    tl.store(totals + 1 + anywhere, pool.members)


@triton.jit
def received(bucket: Bucket, at: Elements, WEIGHTS: tl.constexpr, ALIGNED: tl.constexpr) -> Pool:
    sums, importance, totals = _in_stream(bucket)
    weight = float_of(read(importance, sums != 0, at, 32, ALIGNED)) if WEIGHTS else tl.load(totals)
    return Pool(float_of(read(sums, sums != 0, at, 32, ALIGNED)), weight, tl.load(totals + 1))


@triton.jit
def blend(x: tl.tensor, target: tl.tensor, ratio: tl.tensor) -> tl.tensor:
    """A value with no target stays as it is, and so does an infinite one."""
    moved = x + ratio * (target - x)
    return tl.where((moved == moved) & (ratio != 0), moved, x)


@triton.jit
def target_of(pool: Pool, divides: tl.tensor, WEIGHTS: tl.constexpr) -> tl.tensor:
    """NaN where there is nothing to blend toward."""
    usable = (pool.members > 1) & (pool.weight > 0)
    if WEIGHTS:
        return tl.where(usable, tl.div_rn(pool.total, pool.weight), float("nan"))
    else:  # noqa: RET505  (Triton would compile what follows a return)
        inverse = tl.div_rn(tl.full(pool.weight.shape, 1, tl.float32), pool.weight)
        return pool.total * tl.where(usable, tl.where(divides, inverse, 1.0), float("nan"))
