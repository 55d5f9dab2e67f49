"""Wrote format_1_runs.pt under mmopt 0.1.0 (commit ac775d5): `python write_format_1.py FILE`.

Each run holds a checkpoint taken after `STEPS` steps, the weights at that time, and the weights
after as many steps again. The tests build the same optimizers and gradients from this module.
"""

import copy
import sys
import warnings
from functools import partial

import torch

import mmopt

STEPS = 7
SHAPES = [(3, 2), (4,)]
CLASSES = """
    a2gradexp a2gradinc a2graduni accsgd adabelief adabound adafactor adam adamod adamp adamw aggmo
    apollo diffgrad fusedlamb lamb lookahead novograd pid qhadam qhm radam ranger rangerqh rangerva
    sgd sgdp sgdw shampoo swats yogi
"""
EXACT = {"master_weights": True, "state_dtype": torch.float32}


def pattern(shape, seed):
    """Values of like size that no version of torch's generator can change."""
    count = torch.Size(shape).numel()
    return (torch.arange(1.0, count + 1).double() * 2.3 + seed).sin().add(0.4).reshape(shape)


def weights(dtype=torch.float32, seed=0):
    return [torch.nn.Parameter(pattern(shape, seed).to(dtype)) for shape in SHAPES]


def drop_in(name, dtype=torch.float32, **options):
    if name in ("sgd", "sgdw", "sgdp", "pid", "shampoo"):
        options["momentum"] = 0.9
    if name != "adafactor":
        options["lr"] = 0.05
    return mmopt.create(name, weights(dtype), **options)


def population(dtype=torch.float32, **options):
    """Its checkpoint is taken one batch into a window of three."""
    models = {name: list(zip("wb", weights(dtype, ord(name)), strict=True)) for name in "abc"}
    factor = "lr_scale" if mmopt.__version__ == "0.1.0" else "lr_factor"
    with warnings.catch_warnings(action="ignore"):
        return mmopt.MultiModelOptimizer(
            models,
            lr=0.05,
            model_weights={"a": 1, "b": 2, "c": 4},
            overrides={"a.w": {factor: 0.25}, "c.b": {factor: 3.0, "share": False}},
            gradient_accumulation_steps=3,
            warmup_steps=3,
            sync_frequency=2,
            **options,
        )


RUNS = {name: partial(drop_in, name) for name in CLASSES.split()} | {
    "clipped amsgrad": partial(drop_in, "adamw", amsgrad=True, clip_grad_norm=1.0),
    "bfloat16": partial(drop_in, "adamw", torch.bfloat16),
    "bfloat16 master": partial(drop_in, "adamw", torch.bfloat16, **EXACT),
    "float16 master": partial(drop_in, "adamw", torch.float16, **EXACT),
    "lookahead master": partial(drop_in, "lookahead", torch.bfloat16, k=3, **EXACT),
    "lookahead around torch": lambda: mmopt.Lookahead(torch.optim.Adam(weights(), 0.05), k=3),
    "population": population,
    "population clipped": partial(population, clip_grad_norm=1.0),
    "population lookahead": partial(population, rule="lookahead", k=3),
    "population master": partial(population, torch.bfloat16, **EXACT),
}


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, first_step):
    for step in range(first_step, first_step + STEPS):
        for index, param in enumerate(params_of(optimizer)):
            # Sixteenths, whose sums over a window are exact in bfloat16 too.
            grad = (pattern(param.shape, step + index / 2) * 16).round() / 16
            param.grad = grad.to(param.dtype)
        optimizer.step()


def flat_weights(optimizer):
    return torch.cat([param.detach().flatten() for param in params_of(optimizer)])


def record(optimizer):
    train(optimizer, 0)
    run = {"checkpoint": copy.deepcopy(optimizer.state_dict()), "before": flat_weights(optimizer)}
    train(optimizer, STEPS)
    return run | {"after": flat_weights(optimizer)}


if __name__ == "__main__":
    assert mmopt.__version__ == "0.1.0" and CLASSES.split() == mmopt.available()
    torch.save({name: record(make()) for name, make in RUNS.items()}, sys.argv[1])
