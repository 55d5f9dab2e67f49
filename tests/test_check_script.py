"""`make gpu-check` must not pass on a GPU that it did not test."""

import sys

import pytest
from gpu_check import PARTS, Check, Outcome, Part, digest
from helpers import ROOT, run_python


@pytest.mark.parametrize(
    ("program", "seconds", "problem"),
    [
        ("print('2 passed, 1 skipped in 1s')", 60, None),
        ("print('3 skipped in 1s')", 60, "nothing ran"),
        ("print('2 passed in 1s'); exit(1)", 60, "exit 1"),
        ("import time; time.sleep(60)", 0.1, "out of time"),
    ],
)
def test_verdicts(monkeypatch, tmp_path, program, seconds, problem):
    monkeypatch.setitem(PARTS, "cuda", Part(seconds, [sys.executable, "-c", program]))
    outcome = Check(tmp_path, patience=1).part("cuda")
    assert outcome.problem == problem
    assert (tmp_path / "cuda.log").read_text() == outcome.log


def test_the_digest_names_every_part_in_under_60_lines():
    log = "FAILED a test\n" * 99 + "benchmark  ms  ratio\n" + "row\n" * 99 + "Results and chart"
    lines = digest([Outcome(name, "exit 1", 1, log) for name in PARTS], "out").splitlines()
    assert len(lines) == 59
    assert [line.split()[0] for line in lines if "FAILED (exit 1)" in line] == list(PARTS)


def test_a_target_that_was_named_and_cannot_run_fails():
    test = f"{ROOT}/tests/kernels/test_step.py::test_missing_gradients"
    result = run_python(
        "-m", "pytest", test, "--targets=cuda", check=False, CUDA_VISIBLE_DEVICES=""
    )
    assert result.returncode == 1
    assert "cuda cannot run" in result.stdout
