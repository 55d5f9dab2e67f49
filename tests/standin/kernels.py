"""Gives mmopt's GPU kernels their effects, by running its CPU kernels on the same tables."""

import sys
from types import ModuleType

import torch

from mmopt import _cpu
from mmopt.codegen.cpp import digest
from mmopt.engine import triton
from mmopt.plan.layout import Phase

from . import library

LOWEST_ADDRESS = 1 << 40  # no size comes near it
OFFSET = ("pool", "pool_totals")  # these point to before their buffers


class Launcher:
    """Stands for `mmopt._cuda.Launcher`, or follows Triton's, which then makes the launches."""

    def __init__(self, rule_digest, fields, followed=None):
        self._on_cpu, self._followed = _cpu.Launcher(rule_digest, fields), followed
        self._device = fields["device"]
        self._out_of_reach = {
            name
            for name, value in fields.items()
            if value >= LOWEST_ADDRESS
            and name not in OFFSET
            and library.place_of(value) not in (self._device, library.PINNED)
        }

    def __getattr__(self, name):
        kernel = getattr(self._on_cpu, name)

        def launch(*arguments):
            *arguments, stream = arguments
            reports = name == "decide" and arguments[0] & Phase.DECIDE
            assert self._out_of_reach <= (set() if reports else {"status"}), self._out_of_reach
            assert torch.cuda.current_device() == self._device
            assert torch.cuda.current_stream().cuda_stream == stream
            if self._followed:
                getattr(self._followed, name)(*arguments, stream)
            else:
                assert library.launch(stream) == 0
            library.submit(stream, lambda: kernel(*arguments, 1))

        return launch


def install():
    module = sys.modules["mmopt._cuda"] = ModuleType("mmopt._cuda")
    module.Launcher, module.digests, module.built_for = Launcher, _cpu.digests, "the stand-in"
    module.probe = lambda device, stream: library.launch(stream)
    make = triton.launcher
    triton.launcher = lambda rule, fields, *rest: Launcher(
        digest(rule), fields, make(rule, fields, *rest)
    )
