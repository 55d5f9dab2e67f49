"""Gives mmopt's GPU kernels their effects, by running its CPU kernels on the same tables."""

import sys
from functools import wraps
from types import ModuleType

import torch

from . import library

LOWEST_ADDRESS = 1 << 40  # no size comes near it


class Launcher:
    """For `mmopt._cuda.Launcher`."""

    counted = True

    def __init__(self, digest, fields):
        from mmopt import _cpu

        self._on_cpu, self._device = _cpu.Launcher(digest, fields), fields["device"]
        for name, value in fields.items():
            if value >= LOWEST_ADDRESS:
                reachable = library.place_of(value) in (self._device, library.PINNED)
                assert reachable, f"cuda:{self._device} cannot reach {name}"

    def __getattr__(self, name):
        kernel = getattr(self._on_cpu, name)

        def launch(*arguments):
            *arguments, stream = arguments
            assert stream == torch.cuda.current_stream(self._device).cuda_stream
            with torch.cuda.device(self._device):
                if self.counted:
                    assert library.launch(stream) == 0
                library.submit(stream, lambda: kernel(*arguments, 1))

        return launch


def shadow(triton_class, native_class):
    """Triton compiles and launches as ever, and a native twin follows each call."""
    construct = triton_class.__init__

    def construct_both(self, *arguments):
        construct(self, *arguments)
        self.twin = native_class("cuda", *arguments)
        self.twin._launcher.counted = False

    def followed(method):
        @wraps(method)
        def both(self, *arguments):
            method(self, *arguments)
            getattr(self.twin, method.__name__)(*arguments)

        return both

    triton_class.__init__ = construct_both
    for name, method in list(vars(triton_class).items()):
        if callable(method) and not name.startswith("_"):
            setattr(triton_class, name, followed(method))


def install():
    from mmopt import _cpu
    from mmopt.backend import native, triton

    def probe(device, stream):
        assert library.launch(stream) == 0

    module = sys.modules["mmopt._cuda"] = ModuleType("mmopt._cuda")
    public = {name: value for name, value in vars(_cpu).items() if not name.startswith("_")}
    vars(module).update(public, Launcher=Launcher, probe=probe, built_for="the stand-in")
    shadow(triton.TritonStages, native.NativeStages)
