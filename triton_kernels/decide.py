"""Runs the policy, as csrc/core/decide.h: one program, with a lane for each model."""

import triton
import triton.language as tl

from . import columns as col
from .operand import doubles, number_at
from .sums import add_partials

MODELS_AT_A_TIME = tl.constexpr(128)


@triton.jit
def _inputs(launch: tl.tensor, model: tl.tensor) -> tuple[tl.tensor, ...]:
    """In the order of `codegen.triton.POLICY_INPUTS`."""
    squares, zero = doubles(launch, col.LAUNCH.SUMS), model * 0
    return (
        doubles(launch, col.LAUNCH.HEADER) + zero,
        doubles(launch, col.LAUNCH.MODEL_ARGS) + model * col.MODEL_ARGS.WIDTH,
        doubles(launch, col.LAUNCH.MODELS) + model * col.MODEL.WIDTH,
        number_at(launch, zero + col.SCALING.GRAD_SCALE),
        number_at(launch, zero + col.SCALING.FOUND_INF),
        tl.load(squares + model, zero + tl.load(launch + col.LAUNCH.SUMS) != 0, other=0),
    )


@triton.jit
def _report(
    launch: tl.tensor, model: tl.tensor, live: tl.tensor, faults: tl.tensor, skips: tl.tensor
) -> None:
    """The status lies in host memory, so it is written only when it changes."""
    row = doubles(launch, col.LAUNCH.MODELS) + model * col.MODEL.WIDTH
    status, first = doubles(launch, col.LAUNCH.STATUS) + model * 0, live & (model == 0)
    new_faults, new_skips = (
        tl.load(row + col.MODEL.FAULTS),
        tl.load(row + col.MODEL.CONSECUTIVE_SKIPS),
    )
    tl.store(status + col.STATUS.WIDTH + model, new_faults, live & (new_faults != faults))
    tl.store(status + col.STATUS.FAULTS, 1.0, live & (new_faults != faults))
    tl.store(status + col.STATUS.CONSECUTIVE_SKIPS, new_skips, first & (new_skips != skips))
    tl.store(
        status + col.STATUS.OUT_OF_STEP, 1.0, first & (tl.load(row + col.MODEL.OUT_OF_STEP) != 0)
    )


@triton.jit
def decide_kernel(
    launch: tl.tensor,
    TERMS: tl.constexpr,
    DECIDE: tl.constexpr,
    TOTALS: tl.constexpr,
    PHASES: tl.constexpr,
    SIDE_BY_SIDE: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    """`SIDE_BY_SIDE` is how many models' squares are added at a time."""
    models, totals = tl.load(launch + col.LAUNCH.MODEL_COUNT), doubles(launch, col.LAUNCH.TOTALS)
    lanes = tl.arange(0, MODELS_AT_A_TIME)
    if PHASES & col.PHASE.SQUARES:
        first = models * 0
        while first < models:
            add_partials(launch, first, SIDE_BY_SIDE, 1024 // SIDE_BY_SIDE)
            first += SIDE_BY_SIDE
        tl.debug_barrier()
    if PHASES & col.PHASE.TOTALS:
        first = models * 0
        while first < models:
            live = first + lanes < models
            terms = TERMS(_inputs(launch, tl.where(live, first + lanes, 0)))
            for i in tl.static_range(TOTALS):
                total = tl.load(totals + i, first > 0, other=0) + tl.sum(
                    tl.where(live, terms[i], 0.0)
                )
                tl.debug_barrier()
                tl.store(totals + i, total)
            tl.debug_barrier()
            first += MODELS_AT_A_TIME
    if PHASES & col.PHASE.DECIDE:
        first = models * 0
        while first < models:
            live = first + lanes < models
            model = tl.where(live, first + lanes, 0)
            inputs = _inputs(launch, model)
            faults, skips = (
                tl.load(inputs[2] + col.MODEL.FAULTS),
                tl.load(inputs[2] + col.MODEL.CONSECUTIVE_SKIPS),
            )
            DECIDE(inputs, totals, live)
            _report(launch, model, live, faults, skips)
            first += MODELS_AT_A_TIME
