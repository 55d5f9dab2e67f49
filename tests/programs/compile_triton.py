"""Compiles the Triton kernels for GPUs that need not be here, and prints what came out as JSON.

Arguments: the architecture, then cases such as `adamw:bfloat16:peers`.
"""

import json
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import mmopt
from mmopt.backend import choice

compiled = {}


launch = JITFunction.run
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", int(sys.argv[1]), 32),
    )
)


def compile_instead(kernel, *arguments, grid, warmup, **options):
    """All of a launch but the last step, so what is compiled is what the package would run."""
    result = launch(kernel, *arguments, grid=grid, warmup=True, **options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(result.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "--dump-resource-usage", file.name], text=True)
    name = kernel.__name__ + (" measure" if any(value is True for value in arguments) else "")
    compiled[case][name] = {"ptx": result.asm["ptx"], "ttgir": result.asm["ttgir"], "usage": usage}


JITFunction.run = compile_instead
choice.device_type = lambda backend: "cpu"
for case in sys.argv[2:]:
    compiled[case] = {}
    rule, dtypes, *extras = case.split(":")
    params = [torch.ones(8, dtype=getattr(torch, dtype)) for dtype in dtypes.split(",") * 2]
    for param in params:
        param.grad = param.clone()
    models = {
        str(i): [("w" if "peers" in extras else str(i), param)] for i, param in enumerate(params)
    }
    mmopt.MultiModelOptimizer(
        models,
        rule=rule,
        clip_grad_norm=1,
        backend="triton",
        sharing_ratio=0,
        master_weights="masters" in extras,
    ).step()
print(json.dumps(compiled))
