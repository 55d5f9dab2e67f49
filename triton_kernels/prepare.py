"""The per-tensor stage, as csrc/core/prepare.h: a lane for each tensor, all in double."""

import triton
import triton.language as tl

from . import columns as col
from .member import factors_of
from .operand import (
    address_of,
    doubles,
    format_of,
    load_number,
    number_at,
    row_at,
    store_number,
    words,
)
from .rounding import scramble, word

TENSORS_PER_PROGRAM = tl.constexpr(128)


@triton.jit
def _sampled_bits(operand: tl.tensor, element: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    form, start = format_of(operand), address_of(operand).to(tl.pointer_type(tl.uint16))
    index = tl.where(form == col.FORMAT.FLOAT32, 2 * element + 1, element)
    half = tl.load(start + index, wanted, other=0).to(tl.uint32)
    return ((half >> 8) & 0x80) | (tl.where(form == col.FORMAT.FLOAT16, half >> 3, half) & 0x7F)


@triton.jit
def _noise_key(row: tl.tensor, counter: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    key = scramble(counter.to(tl.uint32), tl.load(row + col.TENSOR.SEED).to(tl.uint32))
    row, number = row[:, None], tl.arange(0, col.SAMPLES).to(tl.uint32)[None, :]
    reach = tl.minimum(tl.load(row + col.TENSOR.NUMEL), 0x7FFFFFFF)
    element = (key[:, None] + number * word(col.NOISE.STRIDE)).to(tl.int64) * reach >> 32
    grad, sampled = tl.load(row + col.TENSOR.GRAD), wanted[:, None] & (reach > 0)
    bits = _sampled_bits(tl.load(row + col.TENSOR.PARAM), element, sampled) << 8
    bits |= _sampled_bits(grad, element, sampled & (grad >= 0))
    return scramble(tl.sum(bits * (scramble(number, word(col.NOISE.SYNC)) | 1), 1), key)


@triton.jit
def _has(roles: tl.tensor, ROLE: tl.constexpr) -> tl.tensor:
    return (roles & ROLE) != 0


@triton.jit(do_not_specialize=["commit"])
def prepare_kernel(
    launch: tl.tensor, tasks: tl.tensor, commit: tl.tensor, RULE: tl.constexpr, SPEC: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * TENSORS_PER_PROGRAM + tl.arange(0, TENSORS_PER_PROGRAM)
    live = index < tl.load(launch + col.LAUNCH.MEMBER_COUNT)
    # Spare lanes read a real row, and store nothing.
    index = tl.load(launch + col.LAUNCH.FIRST_MEMBER) + tl.where(live, index, 0)
    member = words(launch, col.LAUNCH.MEMBERS) + index * col.MEMBER.WIDTH
    row, task = row_at(launch, tl.load(member + col.MEMBER.ROW)), tasks + index * SPEC.task_words
    number, grad = tl.load(row + col.TENSOR.MODEL), tl.load(row + col.TENSOR.GRAD)
    model = doubles(launch, col.LAUNCH.MODELS) + number * col.MODEL.WIDTH
    roles, stores = tl.load(launch + col.LAUNCH.ROLES) + index * 0, live & (commit + index * 0 != 0)
    state, options = (
        row + tl.load(launch + col.LAUNCH.STATE_COLUMN),
        tl.load(row + col.TENSOR.OPTIONS),
    )
    lr = number_at(launch, options + col.RATES.LR) * number_at(
        launch, options + col.RATES.LR_FACTOR
    )
    lr *= tl.load(model + col.MODEL.RATE)

    present = live & (grad != col.NO_GRAD.IDLE) & (tl.load(model + col.MODEL.ACTIVE) != 0)
    has_grad, trainable = present & (grad >= 0), present & (grad != col.NO_GRAD.FROZEN)
    clipped = tl.load(
        row + col.TENSOR.SPIKE_FACTOR, has_grad & _has(roles, col.ROLE.CLIPS_SPIKES), other=0
    )
    spike_factor = tl.where(clipped != 0, load_number(clipped), 1.0)
    has_grad &= spike_factor >= 0
    finds_spikes = _has(roles, col.ROLE.FINDS_SPIKES)
    steps = (has_grad if SPEC.reads_grad else trainable) & SPEC.does_anything
    steps &= tl.load(model + tl.load(launch + col.LAUNCH.GATE)) != 0
    reads_count = _has(roles, col.ROLE.COUNTS) | _has(roles, col.ROLE.FROM_BUFFER)
    count = tl.where(steps & reads_count, tl.load(row + col.TENSOR.COUNT), 0)
    scalars = (load_number(count) + 1,)
    for i in tl.static_range(tl.constexpr(SPEC.scalars)):
        scalars += (
            load_number(
                tl.load(
                    state + 2 * SPEC.slots + i,
                    steps & (_has(roles, col.ROLE.COUNTS) | finds_spikes),
                    other=0,
                )
            ),
        )  # type: ignore[assignment]
    factors, sums = factors_of(task, SPEC), doubles(launch, col.LAUNCH.SUMS) + index * SPEC.sums
    own = options + tl.load(launch + col.LAUNCH.OPTION_OFFSET)
    values = (lr, tl.load(model + col.MODEL.CLIPPED_NORM))
    for i in tl.static_range(tl.constexpr(SPEC.options)):
        values += (number_at(launch, own + i),)  # type: ignore[assignment]
    scalars = RULE(values, sums, scalars, factors + col.FACTORS.WIDTH, live)
    tl.debug_barrier()  # should another thread have read the same count
    store_number(count, scalars[0], stores & _has(roles, col.ROLE.COUNTS))
    for i in tl.static_range(tl.constexpr(SPEC.scalars)):
        store_number(tl.load(state + 2 * SPEC.slots + i), scalars[1 + i], stores & steps)
    if SPEC.scalars:
        status = doubles(launch, col.LAUNCH.STATUS) + col.STATUS.SKIPPED_TENSOR + index * 0
        tl.store(status, 1.0, stores & steps & finds_spikes & (scalars[1] < 0))

    averaged = tl.load(
        row + col.TENSOR.AVERAGE_WEIGHT, present & _has(roles, col.ROLE.AVERAGES), other=0
    )
    old_weight = load_number(averaged)
    average_weight = 1 + number_at(launch, options + col.RATES.EMA_DECAY) * old_weight
    nudge = tl.where(average_weight == old_weight, average_weight * 2.0**-30, 0.0)
    store_number(averaged, average_weight - nudge, stores)
    seed = average_weight.to(tl.int64, bitcast=True).to(tl.uint32)
    keys = scramble(seed, word(col.NOISE.SYNC)).to(tl.int64) << 32

    buffer, buffered = tl.load(member + col.MEMBER.BUFFER), _has(roles, col.ROLE.FROM_BUFFER)
    source = tl.where(buffered, buffer, tl.where(has_grad, grad, 0))
    out = tl.where(_has(roles, col.ROLE.TO_BUFFER), buffer, source)
    param, master = tl.load(row + col.TENSOR.PARAM), tl.load(row + col.TENSOR.MASTER)
    average = tl.load(row + col.TENSOR.AVERAGE)
    addresses = param | source | out | master | average
    for i in tl.static_range(tl.constexpr(SPEC.slots)):
        addresses |= tl.load(state + 2 * i)
        tl.store(task + col.TASK.WIDTH + i, tl.load(state + 2 * i), live)
        tl.store(task + col.TASK.WIDTH + SPEC.slots + i, tl.load(state + 2 * i + 1), live)
    scale = tl.where(buffered, 1.0, tl.load(model + col.MODEL.SCALE) * spike_factor)
    prescaled, noise = (scale < col.PRESCALE) & (scale > 0), tl.load(row + col.TENSOR.NOISE)
    writable = trainable & ((lr != 0) | _has(roles, col.ROLE.ANY_RATE))
    flags = tl.where(steps, col.FLAGS.STEPS, 0) | tl.where(writable, col.FLAGS.WRITABLE, 0)
    flags |= tl.where(has_grad & (tl.load(model + col.MODEL.GIVES) != 0), col.FLAGS.GIVES, 0)
    flags |= tl.where(averaged != 0, col.FLAGS.AVERAGES, 0) | tl.where(
        noise == 1, col.FLAGS.STOCHASTIC, 0
    )
    flags |= tl.where(addresses % 16 == 0, col.FLAGS.ALIGNED, 0) | tl.where(
        prescaled, col.FLAGS.PRESCALED, 0
    )
    if SPEC.has_noise:
        salt = tl.load(doubles(launch, col.LAUNCH.HEADER) + col.HEADER.SALT) + tl.load(
            model + col.MODEL.UPDATE
        )
        counter = tl.where(
            count != 0, scalars[0].to(tl.int64), salt.to(tl.int64) + col.NOISE.SALTED
        )
        key = _noise_key(row, counter, present & (noise != 0)).to(tl.int64)
        key += tl.load(launch + col.LAUNCH.SALT) * col.NOISE.STRIDE
        keys |= key.to(tl.uint32).to(tl.int64)
    tl.store(task + col.TASK.KEY, keys, live)
    tl.store(task + col.TASK.PARAM, param, live)
    tl.store(task + col.TASK.GRAD, source, live)
    tl.store(task + col.TASK.NUMEL, tl.load(row + col.TENSOR.NUMEL), live)
    tl.store(task + col.TASK.FLAGS, tl.where(present, flags | col.FLAGS.PRESENT, 0), live)
    tl.store(task + col.TASK.MASTER, master, live)
    tl.store(task + col.TASK.AVERAGE, average, live)
    tl.store(task + col.TASK.OUT, out, live)
    weight = tl.load(
        doubles(launch, col.LAUNCH.MODEL_ARGS)
        + number * col.MODEL_ARGS.WIDTH
        + col.MODEL_ARGS.WEIGHT
    )
    tl.store(
        factors + col.FACTORS.SCALE,
        tl.where(prescaled, scale / col.PRESCALE, scale).to(tl.float32),
        live,
    )
    tl.store(factors + col.FACTORS.WEIGHT, weight.to(tl.float32), live)
    tl.store(factors + col.FACTORS.SHARE, tl.load(model + col.MODEL.SHARE).to(tl.float32), live)
    tl.store(factors + col.FACTORS.AVERAGE_RATE, (1 / average_weight).to(tl.float32), live)
