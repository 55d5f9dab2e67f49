"""Times the headline cases beside torch's fastest eager path, and checks that both agree."""

import copy
from collections.abc import Callable, Sequence
from statistics import median

import torch
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state

import mmopt

from .stopwatch import seconds

LR, CLIP = 1e-3, 1.0
EXACT, NOISY = 0.01, 0.1  # How far updates may differ. 8-bit moments are rounded at random.
# Each side of a case is a step and the weights that it changes. mmopt's comes first.
Side = tuple[Callable[[], object], Sequence[Tensor]]


def _adamw(count: int, size: int, device: str, kind: type = mmopt.AdamW) -> tuple[Side, Side]:
    ours = [nn.Parameter(torch.randn(size, device=device)) for _ in range(count)]
    theirs = copy.deepcopy(ours)
    for mine, other in zip(ours, theirs, strict=True):
        mine.grad = torch.randn_like(mine)
        other.grad = mine.grad.clone()
    stock = torch.optim.AdamW(theirs, LR, fused=True)

    def step() -> None:
        nn.utils.clip_grad_norm_(theirs, CLIP, foreach=True)
        stock.step()

    return (kind(ours, LR, clip_grad_norm=CLIP).step, ours), (step, theirs)


def _mlp() -> nn.Module:
    hidden = nn.Linear(12, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(48, 3))


def _sweep(count: int, device: str) -> tuple[Side, Side]:
    shell, *models = (_mlp().to(device) for _ in range(1 + count))
    named, inputs = stack_module_state(models)[0], torch.randn(32, 12, device=device)
    stock = torch.optim.AdamW(named.values(), LR, weight_decay=0, fused=True)
    forward = torch.vmap(lambda weights: functional_call(shell, weights, inputs))
    stack = mmopt.Stack(models)
    optimizer = mmopt.MultiModelOptimizer(stack, LR, clip_grad_norm=CLIP)

    def stacked() -> None:
        optimizer.zero_grad()
        stack(inputs).square().mean((1, 2)).sum().backward()
        optimizer.step()

    def vmapped() -> None:
        stock.zero_grad()
        forward(named).square().mean((1, 2)).sum().backward()
        grads = [param.grad for param in named.values() if param.grad is not None]
        norms = torch.stack([grad.flatten(1).norm(dim=1) for grad in grads]).norm(dim=0)
        factors = (CLIP / (norms + 1e-6)).clamp(max=1)
        for grad in grads:
            grad.flatten(1).mul_(factors[:, None])
        stock.step()

    rows = [model.get_parameter(name) for name in named for model in models]
    return (stacked, rows), (vmapped, list(named.values()))


def _change(step: Callable[[], object], weights: Sequence[Tensor]) -> Tensor:
    """What three steps do to the weights. They also warm the step up."""
    start = torch.cat([weight.detach().flatten() for weight in weights])
    for _ in range(3):
        step()
    return torch.cat([weight.detach().flatten() for weight in weights]) - start


def _race(name: str, sides: tuple[Side, Side], tolerance: float, duration: float) -> None:
    ours, theirs = (_change(*side) for side in sides)
    error = ((ours - theirs).norm() / theirs.norm()).item()
    if not error < tolerance:
        raise SystemExit(f"{name}: mmopt's update differs from torch's by {error:.1%}")
    count = 1 + int(duration / sum(seconds(step) for step, _ in sides))
    rounds = [[seconds(step) for step, _ in sides] for _ in range(count)]  # The sides take turns.
    mine, other = (1000 * median(times) for times in zip(*rounds, strict=True))
    print(f"{name:48}{mine:9.2f}{other:9.2f}{other / mine:7.2f}x", flush=True)


def main(duration: float) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    where = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    print(f"torch {torch.__version__} on {where}; backends {', '.join(mmopt.backends())}")
    print("torch runs clip_grad_norm_ and fused AdamW, or vmap for the MLPs, without compiling.")
    print(f"\n{'Median ms of a step':48}{'mmopt':>9}{'torch':>9}{'ratio':>8}")
    size = 2**22 if device == "cuda" else 2**19
    large = f"32 tensors of {size:,}"
    _race("Clip + AdamW, 300 tensors of 1,024", _adamw(300, 1024, device), EXACT, duration)
    _race(f"Clip + AdamW, {large}", _adamw(32, size, device), EXACT, duration)
    _race(f"Clip + AdamW8bit, {large}", _adamw(32, size, device, mmopt.AdamW8bit), NOISY, duration)
    _race("Whole step of 50 MLPs 12-48-48-3, batch 32", _sweep(50, device), EXACT, duration)
