"""Wrote format_2.tar.xz under mmopt 0.2.0 (commit 5c35cfe): `python write_format_2.py FILE`.

Each run has a folder. Its `run.pt` holds a checkpoint taken after `STEPS` steps, the model at that
time, and the weights after as many steps again. The rest is the same checkpoint as
torch.distributed.checkpoint wrote it. The tests build the same runs from this module.
"""

import contextlib
import shutil
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.nn.utils import parameters_to_vector

import mmopt

STEPS = 5
EXACT = {"master_weights": True, "state_dtype": torch.float32}


def pattern(shape, seed):
    """Values that no version of torch's generator can change. They repeat, so they compress."""
    index = torch.arange(torch.Size(shape).numel()) % 37
    return (index.double() * 2.3 + seed).sin().add(0.4).reshape(shape)


def layer(dtype=torch.float32, width=3, seed=0):
    made = nn.Linear(width, width + 1, dtype=dtype)
    for param in made.parameters():
        param.detach().copy_(pattern(param.shape, seed))
    return made


def drop_in(name, dtype=torch.float32, width=3, **options):
    model = layer(dtype, width)
    params = model.parameters()
    if name == "muon":
        params = [{"params": [model.weight]}, {"params": [model.bias], "rule": "adamw"}]
    return model, mmopt.create(name, params, lr=0.05, **options)


def around_torch():
    model = layer()
    return model, mmopt.Lookahead(torch.optim.Adam(model.parameters(), 0.05), k=3)


def population(container=nn.ModuleDict, dtype=torch.float32, wrapped=False, **options):
    models = container({name: layer(dtype, seed=ord(name)) for name in "ab"})
    with warnings.catch_warnings(action="ignore"):
        optimizer = mmopt.MultiModelOptimizer(
            models, lr=0.05, sharing_ratio=0.3, warmup_steps=3, clip_grad_norm=1.0, **options
        )
    return models, mmopt.Lookahead(optimizer, k=3) if wrapped else optimizer


RUNS = {
    "8-bit": partial(drop_in, "adamw8bit", width=64, clip_grad_norm=1.0),
    "bfloat16 master": partial(drop_in, "adamw", torch.bfloat16, ema_decay=0.9, **EXACT),
    "float16 master": partial(drop_in, "adamw", torch.float16, **EXACT),
    "average": partial(drop_in, "adamw", ema_decay=0.9),
    "muon": partial(drop_in, "muon"),
    "muon 8-bit": partial(drop_in, "muon", width=64, state_dtype="int8"),
    "lookahead": partial(drop_in, "lookahead", torch.bfloat16, k=3, ema_decay=0.9, **EXACT),
    "lookahead around torch": around_torch,
    "schedule-free": partial(drop_in, "adamwschedulefree"),
    "schedule-free master": partial(drop_in, "adamwschedulefree", torch.bfloat16, **EXACT),
    "schedule-free bfloat16": partial(drop_in, "adamwschedulefree", torch.bfloat16),
    "population": partial(population, gradient_accumulation_steps=2, sync_frequency=2),
    "population lookahead": partial(population, rule="lookahead", k=3, ema_decay=0.9),
    "population in lookahead": partial(population, wrapped=True),
    "stack": partial(population, mmopt.Stack, ema_decay=0.9),
    "stack master": partial(population, mmopt.Stack, torch.bfloat16, **EXACT),
}


def train(model, optimizer, first_step):
    """A schedule-free run ends in eval mode, in which it is saved."""
    getattr(optimizer, "train", int)()
    for step in range(first_step, first_step + STEPS):
        optimizer.zero_grad()
        if isinstance(model, mmopt.Stack):  # by its own pass, which gives it stacked gradients
            inputs = pattern((2, 3), step).mul(4).round().to(next(model.parameters()))
            model(inputs).sum().backward()
        else:
            for index, param in enumerate(model.parameters()):
                param.grad = pattern(param.shape, step + index / 2).to(param.dtype)
        optimizer.step()
    getattr(optimizer, "eval", int)()


def outcome(model, optimizer):
    found = {"weights": parameters_to_vector(model.parameters()).detach()}
    if optimizer.param_groups[0].get("ema_decay"):
        with optimizer.ema_weights():
            found["averages"] = parameters_to_vector(model.parameters()).detach()
    return found


def record(model, optimizer, folder):
    train(model, optimizer, 0)
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder)
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "run.pt"
    )
    train(model, optimizer, STEPS)
    torch.save(torch.load(folder / "run.pt") | outcome(model, optimizer), folder / "run.pt")


if __name__ == "__main__":
    assert mmopt.__version__ == "0.2.0"
    archive = str(Path(sys.argv[1].removesuffix(".tar.xz")).resolve())
    with tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
        for name, make in RUNS.items():
            record(*make(), Path(name))
        shutil.make_archive(archive, "xztar")
