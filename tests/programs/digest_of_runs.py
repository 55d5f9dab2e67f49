"""Prints the instruction set in use, then a digest of each of several runs on the `cpu` backend."""

import hashlib
import warnings

import numpy as np
import torch

import mmopt
from mmopt import _cpu
from mmopt.plan.layout import CHUNK, TILE

SIZES = (1, 7, 33, TILE - 1, 5 * TILE + 3, 2 * CHUNK + 77)
RUNS = [
    ("adamw", torch.float32, {}),
    ("adamw", torch.bfloat16, {"ema_decay": 0.9}),
    ("adamw", torch.float16, {}),
    ("adamw", torch.bfloat16, {"master_weights": True, "state_dtype": "int8"}),
    ("lamb", torch.float32, {}),
    ("fusedlamb", torch.bfloat16, {}),
]


def digest(rule, dtype, options):
    generator, found = np.random.default_rng(0), hashlib.sha256()

    def values(size):
        return torch.from_numpy(generator.uniform(-1, 1, size)).to(dtype)

    models = {name: [(f"p{n}", values(n).requires_grad_()) for n in SIZES] for name in "abc"}
    params = [param for pairs in models.values() for _, param in pairs]
    optimizer = mmopt.MultiModelOptimizer(
        models, rule=rule, clip_grad_norm=1, sync_frequency=2, backend="cpu", **options
    )
    for _ in range(3):
        for param in params:
            param.grad = values(len(param))
        optimizer.step()
        found.update(optimizer._engine.counters.norms(torch.float64).numpy().tobytes())
    for param in params:
        for tensor in (param.detach(), *optimizer.state[param].values()):
            found.update(tensor.flatten().view(torch.uint8).numpy().tobytes())
    return found.hexdigest()


warnings.simplefilter("ignore")
print(_cpu.built_for, *(digest(*run) for run in RUNS))
