"""Reads the GPU code that the compilers made, which needs no GPU."""

import os
import re
import subprocess
from functools import cache
from pathlib import Path

import pytest
from helpers import ROOT, run_python

from mmopt.engine import native
from mmopt.engine.kernels import span_of
from mmopt.plan.layout import Variant
from mmopt.rules.compiled import COMPILED
from mmopt.rules.tuned import TUNED

triton = pytest.importorskip("triton")
TRITON_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"
DOUBLE = re.compile(r"\b(DADD|DMUL|DFMA|F2F\.F64)")


def cuobjdump(*arguments):
    command, path = [TOOLS / "cuobjdump", *arguments], f"{TOOLS}:{os.environ['PATH']}"
    return subprocess.check_output(command, text=True, env={"PATH": path})


def usage_in(report):
    """Each kernel's registers, and the bytes that it spills."""
    pattern = r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)"
    return {
        name: (int(registers), int(stack) + int(local))
        for name, registers, stack, local in re.findall(pattern, report)
    }


def dump_cuda(*arguments):
    module, reason = native.load("cuda")
    if module is None:
        pytest.skip(reason)
    if "sm_90" not in module.built_for:
        pytest.skip("the build has no sm_90")
    return cuobjdump("--gpu-architecture", "sm_90", *arguments, module.__file__)


@cache
def cuda_usage():
    return usage_in(dump_cuda("-res-usage"))


def cuda_kernel(pattern):
    (name,) = (name for name in cuda_usage() if re.search(pattern, name))
    return dump_cuda("-sass", "-fun", name), cuda_usage()[name]


def test_every_cuda_pass_fits_twice_on_a_multiprocessor_without_spills():
    passes = {
        name: use
        for name, use in cuda_usage().items()
        if re.search("(update|measure|sumsq|pool)_kernel", name)
    }
    assert len(passes) > 2 * len(COMPILED)
    assert {name for name, (_, spilled) in passes.items() if spilled} == set()
    assert {name for name, (registers, _) in passes.items() if registers > 128} == set()


@pytest.mark.parametrize("rule", [rule.name for rule in TUNED.values()])
@pytest.mark.parametrize(
    ("variant", "peers", "loads", "stores"),
    [
        (Variant.FLOAT32, False, 8, 6),
        (Variant.BFLOAT16, False, 4, 3),
        (Variant.BFLOAT16_MASTER, False, 5, 4),
        (Variant.FLOAT32_INT8, False, 6, 4),
        (Variant.BFLOAT16_INT8, False, 4, 3),
        (Variant.FLOAT32, True, 8, 6),
        (Variant.BFLOAT16, True, 4, 3),
    ],
)
def test_tuned_cuda_kernels(rule, variant, peers, loads, stores):
    """64 registers leave room for four blocks on a multiprocessor."""
    code, (registers, spilled) = cuda_kernel(rf"update_kernel.*\d{rule}ELi{variant:d}ELb{peers:d}")
    assert registers <= 64
    assert not spilled
    wide_load, wide_store = (rf"{op}\.E\.(?:128|64)\.STRONG" for op in ("LDG", "STG"))
    # Whole packs have code of their own, in which no branch parts the loads.
    assert max(len(re.findall(wide_load, part)) for part in code.split("BRA")) >= loads
    assert len(re.findall(wide_store, code)) >= 2 * stores
    assert not DOUBLE.search(code)
    assert ("BAR.SYNC" in code) == peers
    assert ("MUFU.SQRT" in code) == (variant != Variant.FLOAT32)  # the approximate root


def test_cuda_norm_has_its_loads_in_flight_together():
    code, _ = cuda_kernel(f"sumsq_kernelILi{Variant.FLOAT32:d}E")
    assert len(re.findall(r"LDG\.E\.128", code)) >= 8


@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_a_small_population_is_spread_over_the_chip(backend):
    """24 MLPs of 32-64-64-10. Their members in turn would make 7 blocks."""
    span = span_of(24, backend, needs_blocks=False, itemsize=4)
    assert sum(-(-size // span) for size in (2048, 64, 4096, 64, 640, 10)) >= 30


TRITON_TUNED = {  # the registers, and the wide loads and stores
    "adamw:float32": (64, 8, 6),
    "adamw:bfloat16": (64, 4, 3),
    "adamw:bfloat16:masters": (64, 5, 4),
    "adamw:bfloat16:int8": (64 if TRITON_VERSION >= (3, 8) else 80, 4, 3),
    "adamw:bfloat16:members=4": (64, 4, 3),
    "adamw:bfloat16:members=64": (128, 8, 6),  # it takes two packs in each thread
    "adamw:float32:members=64": (128, 8, 6),  # exact quotients and roots take the rest
}
TRITON_GENERAL = (  # between them, all of the rule language and every kind of storage and pool
    "lamb:float32:members=2:ema",
    "rangerva:float16:nearest",
    "yogi:float32:int8:members=9:streamed",
    "apollo:float32",
    "sgd:float32,bfloat16,float16:members=2:masters",
)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Gives a case's folder. Triton takes seconds for each, so an architecture has only some."""
    cases = {90: TRITON_TUNED, 80: TRITON_GENERAL}

    @cache
    def folder_for(architecture):
        folder, program = tmp_path_factory.mktemp("triton"), "tests/programs/compile_triton.py"
        hidden = {"TRITON_INTERPRET": None, "CUDA_VISIBLE_DEVICES": ""}
        run_python(ROOT / program, folder, architecture, *cases[architecture], **hidden)
        return folder

    return lambda case: folder_for(90 if case in TRITON_TUNED else 80) / case


def test_tuned_triton_kernels(compiled):
    for case, (most_registers, loads, stores) in TRITON_TUNED.items():
        folder = compiled(case)
        ((registers, spilled),) = usage_in(
            cuobjdump("-res-usage", folder / "update.cubin")
        ).values()
        assert registers <= most_registers, case
        assert not spilled, case
        code = (folder / "update.ptx").read_text()
        assert len(re.findall(r"ld\.global\.v[24]\.b32", code)) >= loads, case
        assert len(re.findall(r"st\.global\.v[24]\.b32", code)) >= stores, case
        assert not re.search(r"\b(add|mul|fma|div|sqrt)[.\w]*\.f64", code), case
        approximates = re.search(r"(sqrt|div|rcp)\.(approx|full)", code)
        assert bool(approximates) == ("bfloat16" in case), case
        assert "ld.global.v4.b32" in (folder / "sumsq.ptx").read_text(), case


def test_triton_compiles_every_operation_and_format(compiled):
    made = {path.stem for case in TRITON_GENERAL for path in compiled(case).glob("*.cubin")}
    tiled = {"update", "measure", "pool_grads", "pool_weights"}
    assert made == {"sumsq", "decide", "prepare", "add_partials", *tiled}

    # The interpreter runs a program as one thread, so it cannot miss a barrier.
    # An update has two of them, each in its code for whole tiles and in that for the rest.
    syncs, averages = "yogi:float32:int8:members=9:streamed", "lamb:float32:members=2:ema"
    for case, name, least in (
        (syncs, "update", 4),
        (averages, "update", 4),
        (averages, "prepare", 1),
    ):
        code = (compiled(case) / f"{name}.ttgir").read_text()
        assert len(re.findall(r"\w\.barrier", code)) >= least, case
