"""Launches the kernels. Nothing is autotuned: a trial run would update the weights again."""

import linecache
import types
from collections.abc import Iterable
from functools import cache, cached_property
from typing import Any

import numpy
import torch
import triton

from mmopt.codegen.cpp import digest
from mmopt.codegen.traits import traits_of
from mmopt.codegen.triton import policy_source, rule_source
from mmopt.engine.kernels import LINE, Context
from mmopt.plan.layout import BLOCK, TILE, Role, Variant, task_words
from mmopt.plan.tensors import FORMATS
from mmopt.rules.definition import Rule
from mmopt.rules.policy import traced_policy
from mmopt.rules.stages import identity
from mmopt.rules.tuned import TUNED

from . import tile
from .columns import CODED, POSITIVE
from .decide import decide_kernel
from .prepare import TENSORS_PER_PROGRAM, prepare_kernel
from .spec import Spec
from .sums import add_partials_kernel, sumsq_kernel

INTERPRETED = not isinstance(tile.tile_kernel, triton.JITFunction)

_WARP = 64 if torch.version.hip else 32
_LANES = 8
"""Elements per thread, as in the CUDA kernels."""
_THREADS = TILE // _LANES
_MOST_SIDE_BY_SIDE = 4096
"""Elements in a program whose members each have the shortest span."""


@triton.jit
def _empty_kernel() -> None:
    pass


def probe() -> None:
    _empty_kernel[(1,)](enable_fp_fusion=False)


@cache
def _module(text: str, name: str) -> Any:
    module, filename = types.ModuleType(f"mmopt_{name}"), f"<mmopt_{name}>"
    # Triton reads a function's source through `inspect`, which looks here.
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    exec(compile(text, filename, "exec"), vars(module))
    return module


def _bits(formats: Iterable[int]) -> int:
    return sum({1 << form for form in formats})


def _spec(rule: Rule, fields: dict[str, int], context: Context) -> Spec:
    traits, roles, classes = traits_of(rule), fields["roles"], context.classes
    storages = [each.storage for each in classes]
    params, every = _bits(FORMATS[s.dtype] for s in storages), _bits(FORMATS.values())
    grads = every if context.mixed_grads else params
    members, span = fields["bucket_size"], fields["span"]
    side_by_side = 1
    if span and not traits.sums:
        side_by_side = min(
            triton.next_power_of_2(members), max(TILE, _MOST_SIDE_BY_SIDE * (span < 256)) // span
        )
    pools = members > 1 or bool(fields["pool"])
    masters = [bool(storage.master_key) for storage in storages]
    grain = BLOCK if any(storage.coded for storage in storages) else _LANES
    line = LINE // min(storage.dtype.itemsize for storage in storages) if storages else 0
    slots = tuple(
        _bits(h.storage.slot_format(slot) for h in classes if h.rule is not rule or h.slots[index])
        for index, slot in enumerate(rule.slots)
    )
    return Spec(
        digest(rule),
        **{name: getattr(traits, name) for name in traits._fields if name in Spec._fields},
        task_words=task_words(traits.slots, traits.coefs),
        param_formats=params,
        grad_formats=context.buffer_formats if roles & Role.FROM_BUFFER else grads,
        out_formats=context.buffer_formats if roles & Role.TO_BUFFER else grads,
        slot_formats=slots,
        has_codes=any(formats & CODED for formats in slots),
        deciding_format=POSITIVE if traits.coded_slots & traits.positive_slots else CODED,
        has_masters=any(masters),
        always_masters=all(masters) and bool(roles & Role.COUNTS),
        has_noise=any(s.noise for s in storages) and bool(traits.slots or not traits.stores_grad),
        always_stochastic=all(storage.stochastic for storage in storages),
        rough=fields["variant"] not in (Variant.FLOAT32, Variant.ANY),
        averages=bool(roles & Role.AVERAGES) and any(storage.averages for storage in storages),
        shares=pools and bool(roles & Role.SHARES),
        syncs=pools and bool(roles & Role.SYNCS),
        streamed=bool(fields["pool"]),
        side_by_side=side_by_side,
        all_at_once=members <= side_by_side,
        span=span,
        width=BLOCK if grain == BLOCK or side_by_side == 1 else line,
        grain=grain,
        piece=span if traits.sums else max(span // 4, grain),
    )


class Launcher:
    """Each method is one launch, as in the compiled modules."""

    def __init__(self, rule: Rule, fields: dict[str, int], context: Context) -> None:
        self._rule, self._fields, self._spec = rule, fields, _spec(rule, fields, context)
        self._tiles, self._tasks = context.tiles, context.tasks
        self._launch = context.workspace.upload(numpy.array(list(fields.values()), numpy.int64))
        self._compiled: dict[Any, tuple[Any, tuple[Any, ...]]] = {}

    @cached_property
    def _functions(self) -> Any:
        rough = self._spec.rough
        return _module(rule_source(self._rule, rough), f"{self._spec.digest}_{rough:d}")

    def _repeat(self, key: Any, stream: int) -> bool:
        """Launches as before, without the 20 microseconds that Triton takes to bind arguments."""
        if (known := self._compiled.get(key)) is not None:
            known[0](*known[1], stream=stream)
        return known is not None

    def _start(
        self,
        key: Any,
        kernel: Any,
        programs: int,
        threads: int,
        *arguments: Any,
        fuses: bool = False,
        **options: int,
    ) -> None:
        """Without fusion into FMA the results are those of the C++ kernels, bit for bit."""
        if not programs:
            return
        arguments, grid = (self._launch, *arguments, self._spec), (programs, 1, 1)
        # The interpreter would warn of lanes that are masked off.
        with numpy.errstate(all="ignore"):
            compiled = kernel[grid](
                *arguments, num_warps=threads // _WARP, enable_fp_fusion=fuses, **options
            )
        if compiled is not None and not INTERPRETED:
            self._compiled[key] = compiled[grid], arguments

    def _needs_register_limit(self) -> bool:
        """Four programs of these fit a multiprocessor, but from Triton 3.8 only if it is told."""
        spec, variants = self._spec, (Variant.FLOAT32, Variant.BFLOAT16_INT8)
        is_lean = self._rule in TUNED.values() and not (spec.shares or spec.syncs or spec.averages)
        is_new = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 8)
        return is_lean and is_new and self._fields["variant"] in variants and not torch.version.hip

    def _tile_pass(self, kind: Any, function: str, stream: int) -> None:
        if not self._repeat(kind.value, stream):
            spec, formula = self._spec, getattr(self._functions, function)
            arguments = self._tiles, self._tasks, formula, kind.value
            tiles = self._fields["tile_count"]
            options: dict[str, Any] = {"maxnreg": 64} if self._needs_register_limit() else {}
            self._start(
                kind.value,
                tile.tile_kernel,
                tiles,
                _THREADS,
                *arguments,
                fuses=spec.rough,
                **options,
            )

    def sumsq(self, stream: int) -> None:
        if not self._repeat("sumsq", stream):
            self._start("sumsq", sumsq_kernel, self._fields["tile_count"], _THREADS, self._tiles)

    def add_partials(self, stream: int) -> None:
        if not self._repeat("add", stream):
            self._start("add", add_partials_kernel, self._fields["sum_count"], _THREADS)

    def decide(self, phases: int, stream: int) -> None:
        if not self._repeat(key := ("decide", phases), stream):
            policy, models = _module(policy_source(), digest(identity)), self._fields["model_count"]
            arguments = policy.terms, policy.decide, len(traced_policy().terms), phases
            self._start(
                key,
                decide_kernel,
                1,
                TENSORS_PER_PROGRAM.value,
                *arguments,
                1 if models <= 4 else 32,
            )

    def prepare(self, commit: bool, stream: int) -> None:
        # A thread for each tensor. Were there more, several would read and then advance one count.
        if not self._repeat(key := ("prepare", commit), stream):
            threads = TENSORS_PER_PROGRAM.value
            programs = triton.cdiv(self._fields["member_count"], threads)
            self._start(
                key,
                prepare_kernel,
                programs,
                threads,
                self._tasks,
                int(commit),
                self._functions.prepare,
            )

    def measure(self, stream: int) -> None:
        self._tile_pass(tile.MEASURE, "measure", stream)

    def pool(self, weights: bool, stream: int) -> None:
        self._tile_pass(tile.POOL_WEIGHTS if weights else tile.POOL_GRADS, "update", stream)

    def update(self, stream: int) -> None:
        self._tile_pass(tile.UPDATE, "update", stream)
