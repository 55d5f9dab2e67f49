"""Whole training steps of a population: forward, backward, a clip for each model, and AdamW."""

import copy
import gc
import sys
from functools import partial
from itertools import pairwise
from statistics import median

import pytest
import torch
from tensors import DEVICE
from timing import assert_backend, in_turn, peak_bytes, seconds
from torch import nn
from torch.func import functional_call, stack_module_state, vmap
from torch.nn import functional

import mmopt
from mmopt.cli import tiny_gpt
from mmopt.cli.stock import StockStep

CLIP = 1.0
# A large eps keeps rounding from deciding the sign of an update, so the entrants can be compared.
ADAMW = {"lr": 1e-3, "eps": 1e-4, "weight_decay": 0.01}
STOCK_ADAMW = ADAMW | {"capturable": DEVICE == "cuda"}


def mlp(widths, batch):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return (
        nn.Sequential(*layers[:-1]),
        torch.randn(batch, widths[0]),
        torch.randn(batch, widths[-1]),
    )


def captured_mlp():
    """One Sequential inside another is no perceptron to the stack, which has to capture it."""
    model, *batch = mlp((8, 32, 32, 1), 32)
    return nn.Sequential(model), *batch


def transformer(width=32, batch=4, length=16):
    text = torch.randint(tiny_gpt.VOCABULARY, (batch, length + 1))
    return tiny_gpt.TinyGPT(width), text[:, :-1], text[:, 1:]


def cnn(width=8, batch=8, side=12):
    def stage(*channels):
        norm = nn.BatchNorm2d(channels[1])
        return nn.Conv2d(*channels, 3, padding=1), norm, nn.ReLU(), nn.MaxPool2d(2)

    head = nn.Linear(2 * width * (side // 4) ** 2, 10)
    model = nn.Sequential(*stage(1, width), *stage(width, 2 * width), nn.Flatten(), head)
    return model, torch.randn(batch, 1, side, side), torch.randint(10, (batch,))


# The members, a maker of one with its batch, and the ratio wanted on a CPU over the loop.
POPULATIONS = {
    "64 MLPs 8-32-32-1": (64, partial(mlp, (8, 32, 32, 1), 32), 20),
    "64 captured MLPs": (64, captured_mlp, 15),
    "24 MLPs 17-96-96-6": (24, partial(mlp, (17, 96, 96, 6), 64), 5),
    "10 critics 23-256-256-1": (10, partial(mlp, (23, 256, 256, 1), 256), 1.45),
    "32 MLPs 64-512-512-1": (32, partial(mlp, (64, 512, 512, 1), 16), 1.3),
    "16 tiny transformers": (16, transformer, 2.4),
    "16 small CNNs": (16, cnn, 2.4),
}


def mean_loss(outputs, targets):
    if targets.is_floating_point():
        return functional.mse_loss(outputs, targets)
    return functional.cross_entropy(outputs.flatten(0, -2), targets.flatten())


def total_loss(rows, targets):
    """The sum of the members' losses."""
    return mean_loss(rows, targets.expand(len(rows), *targets.shape)) * len(rows)


def multi_model(models):
    return mmopt.MultiModelOptimizer(models, clip_grad_norm=CLIP, sharing_ratio=0, **ADAMW)


def stacked(models, inputs, targets, compiled=False):
    stack = mmopt.Stack(models)
    optimizer = multi_model(stack)
    if compiled:
        stack.compile(dynamic=False)

    def step():
        optimizer.zero_grad()
        (loss := total_loss(stack(inputs), targets)).backward()
        optimizer.step()
        return loss

    def check():
        assert stack.fallback is None
        assert_backend(optimizer)

    step.check = check
    return step


def looped(models, inputs, targets, stock):
    if stock:
        update = StockStep(
            [list(model.parameters()) for model in models], [], CLIP, 0, 0, **STOCK_ADAMW
        )
        optimizer = update.optimizer
    else:
        update = optimizer = multi_model({str(row): model for row, model in enumerate(models)})

    def step():
        optimizer.zero_grad()
        losses = []
        for model in models:
            losses.append(mean_loss(model(inputs), targets))
            losses[-1].backward()
        update.step()
        return torch.stack(losses).sum()

    return step


def vmapped(models, inputs, targets, compiled=False):
    params, buffers = stack_module_state(models)
    optimizer = torch.optim.AdamW(params.values(), fused=True, **STOCK_ADAMW)

    def forward():
        rows = vmap(lambda *state: functional_call(models[0], state, inputs))(params, buffers)
        return total_loss(rows, targets)

    def clip(grads):
        norms = torch.stack([grad.flatten(1).norm(dim=1) for grad in grads]).norm(dim=0)
        factors = (CLIP / (norms + 1e-6)).clamp(max=1)
        for grad in grads:
            grad.mul_(factors.view(-1, *[1] * (grad.dim() - 1)))

    if compiled:
        forward, clip = torch.compile(forward), torch.compile(clip)

    def step():
        optimizer.zero_grad()
        (loss := forward()).backward()
        clip([param.grad for param in params.values()])
        optimizer.step()
        return loss

    return step


def race_steps(count, make, entrants, rounds=31):
    """Each entrant's times, in interleaved rounds, once they are seen to train alike."""
    torch.manual_seed(0)
    models, inputs, targets = zip(*(make() for _ in range(count)), strict=True)
    models, batch = [model.to(DEVICE) for model in models], (inputs[0], targets[0])
    batch = [tensor.to(DEVICE) for tensor in batch]
    steps = {name: build(copy.deepcopy(models), *batch) for name, build in entrants.items()}
    gains = {}
    for name, step in steps.items():
        losses = [step().item() for _ in range(4)]
        gains[name] = losses[0] - losses[-1]
    assert gains["stack"] > 0
    assert gains == pytest.approx(dict.fromkeys(gains, gains["stack"]), rel=1e-2)
    for name in steps.keys() & {"stack", "compiled stack"}:
        steps[name].check()
    return in_turn(steps, rounds, warm=True)


ENTRANTS = {
    "stack": stacked,
    "loop": partial(looped, stock=True),
    "mmopt's loop": partial(looped, stock=False),
    "vmap": vmapped,
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("population", POPULATIONS)
def test_stack(record, pytestconfig, population):
    count, make, over_loop = POPULATIONS[population]
    entrants = dict(ENTRANTS)
    if compiles := pytestconfig.getoption("--compile") != "none":
        torch.compiler.reset()
        entrants["compiled vmap"] = partial(vmapped, compiled=True)
        entrants["compiled stack"] = partial(stacked, compiled=True)
    times = race_steps(count, make, entrants)
    if compiles:
        both = {name: times.pop(name) for name in ("compiled stack", "compiled vmap")}
        record(both, (1.1 if "transformers" in population else None, None), suffix=" compiled")
    record(times, (over_loop, None), "loop")
    record({name: times[name] for name in ("stack", "vmap")}, (1, None), suffix=" against vmap")


def test_stack_grows_linearly(note):
    make = partial(mlp, (8, 32, 32, 1), 32)
    for count in (10, 100, 1000):
        time = median(race_steps(count, make, {"stack": stacked})["stack"])
        peak = peak_bytes(partial(race_steps, count, make, {"stack": stacked}, rounds=0))
        note(f"Stack of {count}: {time / count * 1e6:.1f} µs and {peak / count:.0f} bytes a member")


@pytest.mark.parametrize(
    "population", ["64 captured MLPs", "16 tiny transformers", "16 small CNNs"]
)
def test_first_call(note, population):
    count, make, _ = POPULATIONS[population]
    stack = mmopt.Stack([make()[0].to(DEVICE) for _ in range(count)])
    time = seconds(partial(stack, make()[1].to(DEVICE)))
    assert stack.fallback is None
    note(f"First call of {population}: {time:.2f} s, where under 2 s is wanted")


def test_stack_stays_flat(note):
    """The critic loop of docs/stack.md, which freezes the stack for a second pass."""
    model, *batch = captured_mlp()
    stack = mmopt.Stack([copy.deepcopy(model).to(DEVICE) for _ in range(10)])
    optimizer, (inputs, targets) = multi_model(stack), (tensor.to(DEVICE) for tensor in batch)

    def step():
        optimizer.zero_grad()
        total_loss(stack(inputs), targets).backward()
        optimizer.step()
        stack.requires_grad_(False)(inputs.clone().requires_grad_()).sum().backward()
        stack.requires_grad_(True)

    for first, last in pairwise((0, 1_000, 10_000)):
        time = median(seconds(step) for _ in range(first, last))
        assert stack.fallback is None
        gc.collect()
        note(f"Stack to step {last}: {time * 1e3:.2f} ms, {sys.getallocatedblocks()} Python blocks")
