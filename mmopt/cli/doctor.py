"""Says what was built and what can run, and checks one step on each backend."""

import platform
from importlib.metadata import PackageNotFoundError, version

import torch

import mmopt

from ..engine import choice, native


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def step_error(backend: str) -> float:
    """The largest error of one step that clips, shares, updates and syncs two models.

    The gradients are 3 and -4 in every element. Clipping makes them 1 and -1, and sharing 0.75 and
    -0.75. Adam's first step is then lr * g / (|g| + eps) = 0.5 * 0.75 / 1, which takes the weights
    from 1 and 3 to 0.625 and 3.375; and sync halves their distances from 2.
    """
    size, device = 2500, choice.device_type(backend) or "cpu"
    ramp = torch.arange(size, device=device) / size  # so that a wrong address shows
    weights = {"a": ramp + 1, "b": ramp + 3}
    for weight, grad in zip(weights.values(), (3.0, -4.0), strict=True):
        weight.grad = torch.full_like(weight, grad)
    mmopt.MultiModelOptimizer(
        {name: [("w", weight)] for name, weight in weights.items()},
        lr=0.5,
        eps=0.25,
        clip_grad_norm=size**0.5,
        sharing_ratio=0.25,
        sync_ratio=0.5,
        sync_frequency=1,
        backend=backend,
    ).step()
    errors = torch.cat([weights["a"] - ramp - 1.3125, weights["b"] - ramp - 2.6875])
    return errors.abs().max().item()


def main() -> int:
    """Returns 1 if a backend that can run gets the step wrong."""
    print(f"mmopt {mmopt.__version__}, Python {platform.python_version()}, {platform.machine()}")
    print(
        f"torch {torch.__version__}, {torch.get_num_threads()} threads; Triton {_version('triton')}"
    )
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    print(f"GPUs: {', '.join(gpus) or 'none'}\n")
    failed = False
    for backend in choice.NAMES:
        module = native.load(backend)[0] if backend in ("cuda", "cpu") else None
        built = f"built ({module.built_for}); " if module else ""
        if reason := choice.why_not_here(backend):
            print(f"{backend:7}{built}cannot run: {reason}")
            continue
        error = step_error(backend)
        right = error < 1e-5
        failed |= not right
        verdict = "ok" if right else f"WRONG by {error:.3g}"
        print(f"{backend:7}{built}runs; known-answer step {verdict}")
    return int(failed)
