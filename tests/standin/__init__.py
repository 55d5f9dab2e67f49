"""Two GPUs where there are none: `python tests/standin ARGUMENTS` is `python ARGUMENTS` on them.

A preloaded library answers for the CUDA runtime and driver. So torch's CUDA dispatch, allocators,
streams, graphs and sync detection are the real ones, and so are Triton's compiler and launcher.
No GPU instruction runs: `operators.py` and `kernels.py` work out each kernel's effect on the CPU.

It has no NCCL, no sparse tensors and no torch.compile, only the main thread and autograd's get
values from it, and its timings mean nothing.
"""

import os
from importlib import import_module

ACTIVE = "MMOPT_STANDIN" in os.environ


def runs_cpu_kernels():
    """Whether the CPU's kernels give the values of mmopt's GPU kernels, as `kernels.py` has them
    do. A driver that executes GPU code takes that file's place."""
    return ACTIVE and hasattr(import_module(".kernels", __name__), "Launcher")
