"""The backends that every case in the table runs on."""

import os
import sys
from importlib.util import find_spec, module_from_spec
from typing import NamedTuple

import pytest
import standin
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
GPU_TARGETS = ("torch-gpu", "triton", "cuda")
pytest.register_assert_rewrite("reference", "helpers")


class Target(NamedTuple):
    backend: str
    device: str
    name: str

    @property
    def emulated(self):
        """GPU kernels run on the host, which is slow."""
        return self.device == "cpu" and self.name in ("cuda", "triton")


def pytest_addoption(parser):
    parser.addoption("--targets", help="comma-separated names from conftest.py; each must run")
    parser.addoption("--checked", help="the folder of a MMOPT_CHECKED build, to test in its place")


def import_mmopt_with_modules_from(folder):
    assert "mmopt" not in sys.modules
    spec = find_spec("mmopt")
    spec.submodule_search_locations.insert(0, os.path.abspath(folder))
    spec.loader.exec_module(sys.modules.setdefault("mmopt", module_from_spec(spec)))


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, or the stand-in for one")
    config.addinivalue_line("markers", "standin: needs the stand-in, to count calls or to fail")
    if folder := config.getoption("--checked"):
        import_mmopt_with_modules_from(folder)
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def interpreted_triton():
    if not HAS_GPU and find_spec("triton"):
        import triton_interpreter

        triton_interpreter.install()


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        names = ["cpu", "cpu-python-guard", "torch", *GPU_TARGETS]
        if metafunc.config.getoption("--checked"):
            names = ["cpu", "cuda"]
        if chosen := metafunc.config.getoption("--targets"):
            names = chosen.split(",")
        if metafunc.definition.get_closest_marker("gpu"):
            names = [name for name in names if name in GPU_TARGETS]
        metafunc.parametrize("target", names, indirect=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("standin") and not standin.ACTIVE:
        pytest.skip("runs on the stand-in GPU: make test-standin")
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU, or make test-standin")


def pretend_to_be_a_gpu(monkeypatch):
    """Sends each step's arguments to a copy, and keeps the torch backend from reading values."""
    from mmopt.plan import workspace

    monkeypatch.setattr(workspace, "is_host", lambda device: False)


@pytest.fixture
def target(request, monkeypatch):
    from mmopt.engine import choice, native
    from mmopt.plan import guard

    name = request.param
    backend, device = name.partition("-")[0], "cpu"
    if name == "cuda" and request.config.getoption("--checked"):
        monkeypatch.setattr(choice, "device_type", lambda backend: "cpu")
        pretend_to_be_a_gpu(monkeypatch)
    elif name in GPU_TARGETS and HAS_GPU:
        device = "cuda"
        if standin.ACTIVE and "sparse" in request.node.name:
            pytest.skip("the stand-in has no sparse tensors")
    elif name == "torch-gpu":
        pretend_to_be_a_gpu(monkeypatch)
    elif name == "cpu-python-guard":
        monkeypatch.setattr(native, "guard_type", lambda: guard.Guard)
    if reason := choice.why_not_here(backend):
        was_built = backend == "cpu" and native.load("cpu")[0]
        if was_built or request.config.getoption("--targets"):
            pytest.fail(f"{name} cannot run: {reason}", pytrace=False)
        pytest.skip(reason)
    return Target(backend, device, name)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
