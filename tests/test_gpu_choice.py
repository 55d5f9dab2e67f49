"""Which backend a GPU gets."""

from pathlib import Path

import pytest
import torch
from helpers import ROOT, backends_used, give_grads, make_params, run_python

import mmopt
from mmopt.codegen.cpp import digest
from mmopt.rules.stages import identity

pytestmark = pytest.mark.gpu
PROGRAM = ROOT / "tests/programs/gpu_backends.py"


def stepped(params, **options):
    give_grads(params)
    (optimizer := mmopt.SGD(params, **options)).step()
    return optimizer


def test_auto_takes_the_best_backend_for_each_device():
    params = make_params([(3,)], "cuda") + make_params([(3,)])
    assert backends_used(stepped(params)) == {mmopt.backends()[0], "cpu"}


def test_a_named_backend_refuses_tensors_that_it_cannot_reach():
    with pytest.raises(RuntimeError, match="takes cpu tensors, and the parameters are on cuda:0"):
        stepped(make_params([(3,)], "cuda"), backend="cpu")


def test_rocm_gets_triton(monkeypatch):
    stepped(params := make_params([(3,)], "cuda"), backend="triton")  # Triton picks its driver
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert mmopt.backends() == ["triton", "cpu", "torch"]
    assert backends_used(stepped(params)) == {"triton"}


def test_falling_back_to_torch_warns_once_with_the_reasons(tmp_path):
    no_compiler = {"CC": str(tmp_path / "absent-compiler"), "TRITON_CACHE_DIR": str(tmp_path)}
    (warning,) = run_python(PROGRAM, "no_kernels", **no_compiler).stdout.splitlines()
    assert "nvcc" in warning
    assert "absent-compiler" in warning


@pytest.mark.standin
@pytest.mark.skipif(not any(Path(mmopt.__file__).parent.glob("_cuda.*")), reason="needs nvcc")
def test_auto_moves_on_from_a_build_that_the_driver_cannot_run():
    usable, refusal = run_python(PROGRAM, "unusable_build").stdout.splitlines()
    assert usable == str(["triton", "cpu", "torch"])
    assert "driver" in refusal


def test_tritons_cache_tells_layouts_apart(monkeypatch):
    """Its key leaves out the constants that a kernel takes from a module, but not its arguments."""
    from triton.runtime.jit import JITFunction

    launch, launches = JITFunction.run, {}

    def launch_and_note(kernel, *arguments, **options):
        launches[kernel.__name__] = repr([a for a in arguments if not isinstance(a, torch.Tensor)])
        return launch(kernel, *arguments, **options)

    give_grads(params := make_params([(3,)], "cuda"))
    optimizer = mmopt.Lamb(params, clip_grad_norm=1.0, backend="triton")
    mmopt.backends()  # which launches a kernel that reads no table
    monkeypatch.setattr(JITFunction, "run", launch_and_note)
    optimizer.step()
    assert len(launches) >= 5
    for name, arguments in launches.items():
        assert digest(identity) in arguments or digest(optimizer.rule) in arguments, name
