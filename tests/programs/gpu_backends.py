"""Cases that need a process in which no backend has been tried yet: `gpu_backends.py CASE`."""

import importlib
import sys
import warnings

import torch

import mmopt


def descend(device, backend="auto"):
    param = torch.zeros(3, device=device)
    param.grad = torch.ones_like(param)
    mmopt.SGD([param], lr=1, backend=backend).step()
    assert param.tolist() == [-1, -1, -1]


def second_gpu():
    for backend in ("auto", "cuda", "triton", "torch"):
        descend("cuda:1", backend)
    print([index for index in range(2) if torch._C._cuda_hasPrimaryContext(index)])


def no_kernels():
    """Run it with no C compiler for Triton."""
    sys.modules["mmopt._cuda"] = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        descend("cuda", "torch")
        assert not caught
        descend("cuda"), descend("cuda")
    print(*(repr(warning.message) for warning in caught), sep="\n")


def unusable_build():
    """The real module has its own copy of the runtime, which finds no driver in the stand-in."""
    stand_in = sys.modules.pop("mmopt._cuda")
    real = importlib.import_module("mmopt._cuda")
    stand_in.probe, stand_in.toolkit = real.probe, real.toolkit
    sys.modules["mmopt._cuda"] = stand_in
    descend("cuda")
    print(mmopt.backends())
    try:
        descend("cuda", "cuda")
    except RuntimeError as error:
        print(error)


globals()[sys.argv[1]]()
