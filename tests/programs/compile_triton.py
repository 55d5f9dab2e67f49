"""Compiles the Triton kernels for a GPU that need not be here.

Arguments: a folder, the architecture, then cases. A case is a rule, its dtypes and any extras, as
in `adamw:bfloat16:int8:members=4`. Each kernel's code is written to FOLDER/CASE/NAME.*.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from mmopt.triton_kernels.launch import Launcher
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import mmopt
from mmopt.engine import choice

OPTIONS = {
    "masters": {"master_weights": True},
    "int8": {"state_dtype": torch.int8},
    "ema": {"ema_decay": 0.9},
    "nearest": {"stochastic_rounding": False},
    "amsgrad": {"amsgrad": True},
}
PASSES = ("update", "measure", "pool_grads", "pool_weights")
folder, architecture, *cases = sys.argv[1:]
launch, construct, update = JITFunction.run, Launcher.__init__, Launcher.update


def compile_instead(kernel, *arguments, grid, warmup, **options):
    """All of a launch but the last step, so what is compiled is what the package would run."""
    code = launch(kernel, *arguments, grid=grid, warmup=True, **options).asm
    name = kernel.__name__.removesuffix("_kernel")
    path = Path(folder, case, PASSES[arguments[-2]] if name == "tile" else name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".cubin").write_bytes(code["cubin"])
    for kind in ("ptx", "ttgir"):
        path.with_suffix(f".{kind}").write_text(code[kind])


def construct_with_stream(self, rule, fields, context):
    construct(self, rule, fields | {"pool": 16}, context)


def pool_and_update(self, stream):
    self.pool(False, stream)
    self.pool(True, stream)
    update(self, stream)


def step(rule, dtypes, *extras):
    extras = dict(extra.partition("=")[::2] for extra in extras)
    streamed = extras.pop("streamed", None) is not None
    Launcher.__init__ = construct_with_stream if streamed else construct
    Launcher.update = pool_and_update if streamed else update
    models = {
        str(member): [
            (dtype, torch.ones(4096, dtype=getattr(torch, dtype))) for dtype in dtypes.split(",")
        ]
        for member in range(int(extras.pop("members", 1)))
    }
    for params in models.values():
        for _, param in params:
            param.grad = param.clone()
    options = {name: value for extra in extras for name, value in OPTIONS[extra].items()}
    mmopt.MultiModelOptimizer(
        models, rule=rule, clip_grad_norm=1, sync_frequency=1, backend="triton", **options
    ).step()


triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", int(architecture), 32),
    )
)
JITFunction.run = compile_instead
choice.device_type = lambda backend: "cpu"
for case in cases:
    step(*case.split(":"))
