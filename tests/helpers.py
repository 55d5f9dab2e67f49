"""Makes parameters, gradients and populations."""

import io
import os
import subprocess
import sys
import warnings
from pathlib import Path

import torch
from reference import Reference

import mmopt

ROOT = Path(__file__).parents[1]
# Adam's first step is sign(g) where eps is tiny, and no float32 result is then near float64's.
ADAM = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}


def make_params(shapes, device="cpu", dtype=torch.float32):
    return [torch.nn.Parameter(torch.randn(shape).to(device, dtype)) for shape in shapes]


def shapes_for(name, shapes):
    """Muon takes only matrices."""
    return [(*shape, 1, 1)[:2] for shape in shapes] if name == "muon" else shapes


def copies(params, dtype=None, device=None):
    return [torch.nn.Parameter(p.detach().to(device, dtype, copy=True)) for p in params]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def give_grads(params, *twins, scale=1.0):
    """Fresh random gradients, the same for each list of twins."""
    for param, *others in zip(params, *twins, strict=True):
        grad = (
            torch.randn(param.shape, dtype=torch.promote_types(param.dtype, torch.float32)) * scale
        ).to(param.dtype)
        for tensor in (param, *others):
            tensor.grad = torch.empty_like(tensor).copy_(grad) if tensor.requires_grad else None


def named(params):
    return [(f"p{index}", param) for index, param in enumerate(params)]


def multi(models, target=None, **options):
    """Over lists of parameters, whose random weights are not worth a warning."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "sync is on|the models .* are in no bucket")
        return mmopt.MultiModelOptimizer(
            {name: named(params) for name, params in zip("abcdefghijklmnop", models, strict=False)},
            backend=target.backend if target else "auto",
            **(options if "rule" in options else ADAM | options),
        )


def population(target, shapes, count=3, dtype=torch.float32, **options):
    models = [make_params(shapes, target.device, dtype) for _ in range(count)]
    return models, multi(models, target, **options)


def run_beside_reference(optimizer, steps=3, edit=None, **reference_options):
    """`edit(step)` runs after the gradients are made."""
    reference = Reference(optimizer, **reference_options)
    for step in range(steps):
        give_grads(params_of(optimizer))
        if edit:
            edit(step)
        reference.step()
        optimizer.step()
    reference.check()
    return reference


def check_one_step(optimizer):
    reference = Reference(optimizer)
    reference.step()
    optimizer.step()
    reference.check()


def backends_used(optimizer):
    return optimizer.backends_used


def through_disk(value):
    torch.save(value, buffer := io.BytesIO())
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


def run_python(*arguments, check=True, cwd=None, **environment):
    """`None` removes a variable from the environment."""
    changed = {**os.environ, **environment}
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={key: value for key, value in changed.items() if value is not None},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result
