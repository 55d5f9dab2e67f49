"""Checks that mmopt and its peers do the same work, and measures what bounds them."""

import gc
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from statistics import median
from unittest import mock

import torch
from tensors import DEVICE, Field

from mmopt.cli.stopwatch import seconds, wait

ON_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
"""Such a CPU has half the lanes, so narrow formats have lower targets on it."""


@dataclass
class Entrant:
    step: Callable[[], object]
    field: Field
    eager: bool = True
    static: bool = False
    """It is a CUDA graph, which needs its gradients where it found them."""
    checked: bool = True
    """False for one that does other work, and is there for scale."""


@cache
def _buffers():
    return [torch.rand(1 << 27, device=DEVICE) for _ in range(2)]


def ceiling():
    """GB/s of a copy on a GPU. On a CPU, the faster of two passes in place, over 512 MiB arrays."""
    a, b = _buffers()
    passes = [(2, lambda: a.mul_(1.0)), (3, lambda: a.add_(b))]
    passes = [(2, lambda: a.copy_(b))] if DEVICE == "cuda" else passes
    return max(streams * a.nbytes / seconds(call) / 1e9 for streams, call in passes)


def check(entrants, tolerance, watched=0):
    """Two steps from the same weights must change them, or the gradients, alike."""
    changes = {}
    for name, entrant in entrants.items():
        entrant.field.reset_weights()
        entrant.field.fresh_gradients(0, not entrant.static)
        start = 0 if watched else entrant.field.sample()[0]
        entrant.step()
        entrant.field.fresh_gradients(1, not entrant.static)
        entrant.step()
        if entrant.checked:
            changes[name] = entrant.field.sample()[watched] - start
    ours, *_ = changes.values()
    for name, theirs in changes.items():
        error = ((ours - theirs).norm() / theirs.norm()).item()
        assert error < tolerance, f"mmopt and {name} differ by {error:.2g} of the change"


def plan_of(optimizer):
    return optimizer._engine.plan


def assert_backend(optimizer, backend=DEVICE):
    """The native backends are named as their devices are."""
    assert optimizer.backends_used == {backend}


def host_seconds(optimizer):
    """The host's part of a step: on a GPU until it returns, and on a CPU without its kernels."""
    if DEVICE == "cuda":
        return median(_until_return(optimizer.step) for _ in range(25))
    with ExitStack() as patches:
        for launches in plan_of(optimizer).cache.values():
            patches.enter_context(mock.patch.multiple(launches, _launches=[], _spaces=[]))
        return median(seconds(optimizer.step) for _ in range(25))


def _until_return(call):
    wait()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def in_turn(steps, rounds, warm=False):
    """Each one's times. If `warm`, the caches hold what it left, as they do in training."""
    times = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            if warm:
                step()
            times[name].append(seconds(step))
    return times


def peak_bytes(call):
    """The most that torch's allocator holds at once of what `call` allocates."""
    gc.collect()  # or what an earlier call left could be freed here, and count against this one
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = profile.profiler.kineto_results.events()
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        if event.name() == "[memory]" and event.device_type().name.lower() == DEVICE:
            held += event.nbytes()
            peak = max(peak, held)
    return peak
