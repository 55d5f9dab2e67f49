"""Reads the GPU code that the compilers made, which needs no GPU."""

import json
import os
import re
import subprocess
from functools import cache
from pathlib import Path

import pytest
from helpers import ROOT, run_python

from mmopt.backend import native
from mmopt.rules.compiled import COMPILED

triton = pytest.importorskip("triton")
TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"
DOUBLE = re.compile(r"\b(DADD|DMUL|DFMA|F2F\.F64)")


def cuobjdump(*arguments):
    module, reason = native.load("cuda")
    if module is None:
        pytest.skip(reason)
    if "sm_90" not in module.built_for:
        pytest.skip("the build has no sm_90")
    command = [TOOLS / "cuobjdump", "--gpu-architecture", "sm_90", *arguments, module.__file__]
    return subprocess.check_output(
        command, text=True, env={"PATH": f"{TOOLS}:{os.environ['PATH']}"}
    )


@cache
def cuda_usage():
    found = re.findall(
        r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", cuobjdump("-res-usage")
    )
    return {name: tuple(map(int, numbers)) for name, *numbers in found}


def cuda_kernel(pattern):
    (name,) = (name for name in cuda_usage() if re.search(pattern, name))
    return cuobjdump("-sass", "-fun", name), cuda_usage()[name][0]


def test_no_cuda_element_kernel_spills():
    passes = {
        name: use for name, use in cuda_usage().items() if re.search("update|measure|sumsq", name)
    }
    assert len(passes) > 2 * len(COMPILED)
    assert {name for name, (_, stack, local) in passes.items() if stack or local} == set()


@pytest.mark.parametrize(
    ("formats", "accesses", "registers"),
    [(0, 2, 80), (1, 1, 80), (2, 3, 128)],
    ids=["float32", "bfloat16", "any"],
)
def test_cuda_adamw(formats, accesses, registers):
    """80 registers leave room for three blocks on a multiprocessor, and 128 for two."""
    code, used = cuda_kernel(rf"update_kernel.*5adamw.*FormatsE{formats}")
    assert len(re.findall(r"LDG\.E\.128", code)) >= 5 * accesses
    assert len(re.findall(r"STG\.E\.128", code)) >= 4 * accesses
    assert not DOUBLE.search(code)
    assert not re.search(r"\b(LD|ST|LDL|STL)\b", code)  # generic or local memory
    assert used <= registers


def test_cuda_norm_has_its_loads_in_flight_together():
    code, _ = cuda_kernel("sumsq_kernel.*FormatsE0")
    assert len(re.findall(r"LDG\.E\.128", code)) >= 8


@cache
def triton_kernels(architecture, *cases):
    program = ROOT / "tests/programs/compile_triton.py"
    return json.loads(
        run_python(
            program, architecture, *cases, TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES=""
        ).stdout
    )


CASES = ("adamw:float32", "adamw:bfloat16", "lamb:float32:peers", "adamw:bfloat16:masters")


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(
    ("case", "loads", "stores"), list(zip(CASES, (8, 4, 14, 5), (6, 3, 8, 4), strict=True))
)
def test_triton_element_kernels(architecture, case, loads, stores):
    kernels = triton_kernels(architecture, *CASES)[case]
    update = kernels["tile_kernel"]["ptx"]
    assert update.count("ld.global.v4.b32") >= loads
    assert update.count("st.global.v4.b32") >= stores
    assert "ld.global.v4.b32" in kernels["sumsq_kernel"]["ptx"]
    assert not re.search(r"\b(add|mul|fma|div|sqrt)[.\w]*\.f64", update)
    for name, kernel in kernels.items():
        assert re.search(r"STACK:0 .*LOCAL:0", kernel["usage"]), name
        assert name == "prepare_kernel" or not re.search(
            r"(sqrt|div|rcp)\.(approx|full)", kernel["ptx"]
        ), name


def test_triton_sync_waits_for_the_update():
    """The interpreter runs a program as one thread, so it cannot miss a barrier."""
    assert re.search(
        r"\w\.barrier", triton_kernels(90, *CASES)["lamb:float32:peers"]["tile_kernel"]["ttgir"]
    )


def test_triton_prepare_has_one_thread_for_each_tensor():
    code = triton_kernels(90, *CASES)["adamw:float32"]["prepare_kernel"]
    assert ".reqntid 128" in code["ptx"]
    assert set(re.findall(r"sizePerThread = \[(\d+)\]", code["ttgir"])) == {"1"}


def test_triton_compiles_every_operation_and_format():
    """Between them these rules use all of the language."""
    cases = (
        "rangerva:float16",
        "yogi:float32",
        "apollo:float32",
        "sgd:float32,bfloat16,float16:peers:masters",
    )
    assert all("tile_kernel" in kernels for kernels in triton_kernels(90, *cases).values())
