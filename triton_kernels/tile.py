"""A program takes one range of elements across all members of a bucket, as csrc/core/tile.h.

If it has all the members side by side they stay in registers from sharing to sync. Otherwise it
takes them some at a time, and pools them in passes of their own.
"""

import triton
import triton.language as tl

from . import columns as col
from .instructions import as_mask
from .member import (
    Members,
    average,
    factor,
    factors_of,
    has,
    load_operands,
    load_param,
    store_param,
    store_state,
)
from .operand import doubles, words
from .pool import (
    Bucket,
    Survey,
    blend,
    gathered,
    members_from,
    pool_of,
    received,
    send,
    survey,
    target_of,
)
from .rounding import word
from .storage import Elements

UPDATE, MEASURE, POOL_GRADS, POOL_WEIGHTS = map(tl.constexpr, range(4))


@triton.jit
def _store_sums(
    bucket: Bucket,
    member: tl.tensor,
    steps: tl.tensor,
    terms: "tuple[tl.tensor, ...]",
    at: Elements,
    SPEC: tl.constexpr,
) -> None:
    row = words(bucket.launch, col.LAUNCH.MEMBERS) + (bucket.first + member) * col.MEMBER.WIDTH
    out = doubles(bucket.launch, col.LAUNCH.PARTIALS) + tl.load(row + col.MEMBER.FIRST_PARTIAL)
    tiles = tl.cdiv(tl.load(bucket.tasks + col.TASK.NUMEL), SPEC.span)
    for number in tl.static_range(tl.constexpr(SPEC.sums)):
        total = tl.sum(tl.where(at.in_range & steps, terms[number], 0.0))
        tl.store(out + number * tiles + at.first // SPEC.span, total.to(tl.float64))


@triton.jit
def _finish(
    m: Members,
    x: tl.tensor,
    target: tl.tensor,
    ratio: tl.tensor,
    at: Elements,
    SPEC: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Stores weights, blended if sync is due."""
    offset = tl.where(ratio != 0, word(col.NOISE.SYNC), word(0))
    store_param(
        m,
        blend(x, target, ratio),
        has(m, col.FLAGS.STEPS) | as_mask(ratio != 0),
        offset,
        at,
        SPEC,
        ALIGNED,
    )
    average(m, at, SPEC, ALIGNED)


@triton.jit
def _step(
    bucket: Bucket,
    found: Survey,
    start: tl.tensor,
    target: tl.tensor,
    at: Elements,
    RULE: tl.constexpr,
    PASS: tl.constexpr,
    SPEC: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    IN_REGISTERS: tl.constexpr = SPEC.all_at_once and not SPEC.streamed
    m = members_from(bucket, start, SPEC, ALIGNED)
    divides, ratio = _divides(bucket), _sync_ratio(bucket)  # while the operands are on their way
    x = load_operands(m, at, SPEC, ALIGNED)
    if SPEC.shares:
        if IN_REGISTERS:
            target = target_of(pool_of(found, m, x[1], False, SPEC, ALIGNED), divides, False, SPEC)
        x = (x[0], blend(x[1], target, factor(m, col.FACTORS.SHARE, SPEC))) + x[2:]  # noqa: RUF005
    results = RULE(x, factors_of(m.task, SPEC) + col.FACTORS.WIDTH)
    if PASS == MEASURE:
        _store_sums(bucket, start, has(m, col.FLAGS.STEPS), results, at, SPEC)
    else:
        store_state(m, results, at, SPEC, ALIGNED)
        if SPEC.syncs and IN_REGISTERS:
            weight = tl.where(
                has(m, col.FLAGS.STEPS) & has(m, col.FLAGS.WRITABLE), results[0], x[0]
            )
            mean = target_of(pool_of(found, m, weight, True, SPEC, ALIGNED), True, True, SPEC)
            _finish(m, weight, mean, ratio, at, SPEC, ALIGNED)
        else:
            # Behind a branch the weight is worked out after the state has left its registers.
            # Codes leave too late for that to spare any.
            BRANCHES: tl.constexpr = SPEC.side_by_side == 1 and not SPEC.has_codes
            if SPEC.writes_param and (not BRANCHES or has(m, col.FLAGS.WRITABLE)):
                store_param(m, results[0], has(m, col.FLAGS.STEPS), word(0), at, SPEC, ALIGNED)
            if not SPEC.syncs:
                average(m, at, SPEC, ALIGNED)


@triton.jit
def _divides(bucket: Bucket) -> tl.tensor:
    return tl.load(doubles(bucket.launch, col.LAUNCH.HEADER) + col.HEADER.SHARE_SUM) == 0


@triton.jit
def _sync_ratio(bucket: Bucket) -> tl.tensor:
    return tl.load(doubles(bucket.launch, col.LAUNCH.MODELS) + col.MODEL.SYNC).to(tl.float32)


@triton.jit
def _target(
    bucket: Bucket,
    found: Survey,
    at: Elements,
    WEIGHTS: tl.constexpr,
    SPEC: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    if SPEC.streamed:
        pool = received(bucket, at, WEIGHTS, ALIGNED)
    else:
        pool = gathered(bucket, found, at, WEIGHTS, SPEC, ALIGNED)
    return target_of(pool, _divides(bucket), WEIGHTS, SPEC)


@triton.jit
def _walk(
    bucket: Bucket,
    found: Survey,
    at: Elements,
    RULE: tl.constexpr,
    PASS: tl.constexpr,
    SPEC: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    start = bucket.size * 0
    if PASS >= POOL_GRADS:
        send(
            bucket,
            gathered(bucket, found, at, PASS == POOL_WEIGHTS, SPEC, ALIGNED),
            at,
            PASS == POOL_WEIGHTS,
            ALIGNED,
        )
    elif SPEC.all_at_once and not SPEC.streamed:
        _step(bucket, found, start, start, at, RULE, PASS, SPEC, ALIGNED)
    else:
        target = _target(bucket, found, at, False, SPEC, ALIGNED) if SPEC.shares else start
        while start < bucket.size:
            _step(bucket, found, start, target, at, RULE, PASS, SPEC, ALIGNED)
            start += SPEC.side_by_side
        if SPEC.syncs and PASS == UPDATE:
            tl.debug_barrier()  # another thread may have stored what this one now loads
            mean, start = _target(bucket, found, at, True, SPEC, ALIGNED), bucket.size * 0
            while start < bucket.size:
                m = members_from(bucket, start, SPEC, ALIGNED)
                _finish(
                    m,
                    load_param(m, at, SPEC, ALIGNED),
                    mean,
                    _sync_ratio(bucket),
                    at,
                    SPEC,
                    ALIGNED,
                )
                start += SPEC.side_by_side


@triton.jit
def _elements(
    first: tl.tensor, count: tl.tensor, SIZE: tl.constexpr, SPEC: tl.constexpr
) -> Elements:
    WIDTH: tl.constexpr = min(SIZE, SPEC.width)
    lanes = tl.arange(0, SIZE // WIDTH)[:, None, None] * WIDTH + tl.arange(0, WIDTH)[None, None, :]
    return Elements(first, lanes, lanes < count)


@triton.jit(do_not_specialize_on_alignment=["tiles"])
def tile_kernel(
    launch: tl.tensor,
    tiles: tl.tensor,
    tasks: tl.tensor,
    RULE: tl.constexpr,
    PASS: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    place = tl.load(tiles + tl.program_id(0))
    alone: tl.constexpr = SPEC.all_at_once and SPEC.side_by_side == 1
    size = (
        tl.full((), 1, tl.int32) if alone else tl.load(launch + col.LAUNCH.BUCKET_SIZE).to(tl.int32)
    )
    bucket = Bucket(launch, tasks + (place >> 32) * SPEC.task_words, place >> 32, size)
    first = (place & 0xFFFFFFFF) * SPEC.span
    count = tl.minimum(tl.load(bucket.tasks + col.TASK.NUMEL) - first, SPEC.span).to(tl.int32)
    found = survey(bucket, SPEC)
    if (found.present != 0) & (found.odd == 0) & (count % SPEC.grain == 0):
        _walk(
            bucket,
            found,
            _elements(first, count // SPEC.grain * SPEC.grain, SPEC.span, SPEC),
            RULE,
            PASS,
            SPEC,
            True,
        )
    elif (found.present != 0) | (PASS == MEASURE):  # An idle tensor's sums must become 0.
        done = count * 0
        while done < count:
            at = _elements(first + done, count - done, SPEC.piece, SPEC)
            _walk(bucket, found, at, RULE, PASS, SPEC, False)
            done += SPEC.piece
