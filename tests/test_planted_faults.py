"""Tests of the tests: each fault, planted in a copy of the source, must fail one with no GPU."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import ADAM, ROOT, give_grads, make_params
from reference import Reference

import mmopt

EDGES, VIEWS, HUGE = (
    "test_sizes_around_edges",
    "test_views_into_flat_buffers",
    "test_offsets_beyond_32_bits",
)
LAMB = "test_lamb_takes_its_sums_from_shared_gradients"
FOUND_IN = [
    *(f"tests/kernels/test_{name}.py" for name in ("step", "tensors", "numbers", "16_bit")),
    "tests/test_compiled_code.py",
]
# The file, the right text, the wrong text, and the test that has to notice.
FAULTS = {
    "cuda tail off by one": (
        "csrc/cuda/memory.cuh",
        "offset(lane) < remaining",
        "offset(lane) <= remaining",
        VIEWS,
    ),
    "cuda misaligned access": (
        "csrc/cuda/memory.cuh",
        "address % 16 == 0",
        "address % 8 == 0",
        VIEWS,
    ),
    "cuda barrier before the sum": (
        "csrc/cuda/reduce.cuh",
        "= value;\n  __syncthreads();",
        "= value;",
        LAMB,
    ),
    "cuda barrier after the sum": (
        "csrc/cuda/reduce.cuh",
        "__syncthreads();  // the next",
        "// the next",
        LAMB,
    ),
    "cuda 32-bit offset": (
        "csrc/cuda/memory.cuh",
        "{first_ + uint32_t(start),",
        "{uint32_t(first_ + start),",
        HUGE,
    ),
    "cuda wrong stride": (
        "csrc/cuda/memory.cuh",
        "adjacent_ ? 4 : 32",
        "adjacent_ ? 4 : 16",
        EDGES,
    ),
    "triton tail off by one": (
        "triton_kernels/tile.py",
        "lanes < count)",
        "lanes <= count)",
        VIEWS,
    ),
    "triton 32-bit offset": (
        "triton_kernels/storage.py",
        ") + at.first",
        ") + at.first.to(tl.int32)",
        HUGE,
    ),
    "triton wrong stride": (
        "triton_kernels/tile.py",
        "0xFFFFFFFF) * SPEC.span",
        "0xFFFFFFFF) * SPEC.span // 2",
        EDGES,
    ),
    "triton missing barrier": (
        "triton_kernels/tile.py",
        "tl.debug_barrier()",
        "pass",
        "test_triton_compiles_every_operation",
    ),
    "triton hint on a misaligned array": (
        "triton_kernels/prepare.py",
        "addresses % 16",
        "addresses % 2",
        VIEWS,
    ),
    "triton norm that overflows": (
        "triton_kernels/sums.py",
        "factor * 2.0**-80",
        "factor",
        "test_a_huge_finite_gradient_is_clipped",
    ),
    "torch noise that repeats": (
        "mmopt/fallback/rounding.py",
        "scramble((bits * ",
        "scramble((0 * ",
        "test_noise_is_fresh_in_each_round",
    ),
    "torch sharing with no bound": (
        "mmopt/rules/policy.py",
        "(own < 1)",
        "(own < 0)",
        "test_the_pool_counts_as_at_most_four",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_has_one_place_and_a_test(fault):
    file, right, _, test = FAULTS[fault]
    assert (ROOT / file).read_text().count(right) == 1
    assert any(f"def {test}" in (ROOT / path).read_text() for path in FOUND_IN)


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, tmp_path):
    file, right, wrong, test = FAULTS[fault]
    for folder in ("csrc", "mmopt", "triton_kernels", "tests"):
        shutil.copytree(
            ROOT / folder,
            tmp_path / folder,
            ignore=shutil.ignore_patterns("__pycache__", "triton_kernels"),
        )
    for name in ("Makefile", "CMakeLists.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "mmopt/triton_kernels").symlink_to(tmp_path / "triton_kernels")
    source = (tmp_path / file).read_text()
    (tmp_path / file).write_text(source.replace(right, wrong))

    backend = fault.split()[0]
    arguments = [
        *FOUND_IN,
        "-x",
        "-s",
        f"--targets={backend}",
        "-k",
        test,
    ]
    command = [sys.executable, "-m", "pytest", *arguments]
    if backend == "cuda":
        command = [
            "make",
            "test-checked",
            "READY=",
            f"PYTHON={sys.executable}",
            "RULES=identity;rewrite_grad;adamw;adamw_tuned;sgd;lamb",
        ]
        command.append(f"ARGS={' '.join(arguments)}")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    output = result.stdout + result.stderr
    assert result.returncode != 0
    assert any(
        sign in output
        for sign in (
            "AssertionError",
            "AddressSanitizer",
            "misaligned address",
            "Segmentation fault",
        )
    ), output[-3000:]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("share", [0, 0.5])
def test_the_reference_notices_16_bit_weights_that_miss_part_of_a_step(dtype, share):
    (param,) = params = make_params([(500,)], dtype=dtype)
    give_grads(params)
    reference, before = Reference(optimizer := mmopt.AdamW(params, **ADAM)), param.detach().clone()
    reference.step()
    optimizer.step()
    reference.check()
    param.detach().lerp_(before, 1 - share)
    with pytest.raises(AssertionError):
        reference.check()
