"""What a whole run gains: the time and peak memory of forward, backward and optimizer together."""

import copy
from functools import partial

import peers
import pytest
import test_stack
import torch
from tensors import DEVICE
from timing import assert_backend, in_turn, peak_bytes

import mmopt
from mmopt.cli import tiny_gpt

CLIP = 1.0


def race_runs(record, makers, rounds, against=None, tolerance=0.05):
    """Each maker builds its own models and optimizer, and returns a step that returns the loss."""
    steps, gains, peaks = {}, {}, {}

    def start(name):
        steps[name] = step = makers[name]()
        losses = [step().item() for _ in range(3)]
        gains[name] = losses[0] - losses[-1]

    for name in makers:
        if "compile" in name:  # the compiler's own tensors are no part of a step
            start(name)
        else:
            peaks[name] = peak_bytes(partial(start, name))
    assert gains["mmopt"] > 0
    assert gains == pytest.approx(dict.fromkeys(gains, gains["mmopt"]), rel=tolerance)
    record(in_turn(steps, rounds, warm=rounds > 10), against=against, peaks=peaks)


def compiles(config):
    return config.getoption("--compile") != "none"


def test_run_of_a_stack(record, pytestconfig):
    torch.manual_seed(0)
    models, inputs, targets = zip(
        *(test_stack.mlp((12, 48, 48, 3), 32) for _ in range(50)), strict=True
    )
    models, batch = [m.to(DEVICE) for m in models], (inputs[0].to(DEVICE), targets[0].to(DEVICE))
    ways = {"mmopt": test_stack.stacked, **{n: test_stack.ENTRANTS[n] for n in ("loop", "vmap")}}
    if compiles(pytestconfig):
        ways["compiled vmap"] = partial(test_stack.vmapped, compiled=True)
    makers = {
        name: lambda way=way: way(copy.deepcopy(models), *batch) for name, way in ways.items()
    }
    makers["mmopt"]()()  # a process's first stack frees a block that it never touched
    race_runs(record, makers, 31, tolerance=0.01)


def language_model(start, rows):
    """Returns a maker of runs, given the weights' dtype and a function from model to update."""
    batch = tiny_gpt.sample(tiny_gpt.load_text()["train"], rows).to(DEVICE)

    def make(dtype, update_for, autocast=False):
        model = copy.deepcopy(start).to(DEVICE, dtype)
        update = update_for(model)

        def step():
            model.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
                loss = tiny_gpt.loss_on(model, batch)
            loss.backward()
            update()
            return loss

        return step

    return make


def checked(optimizer, *backends):
    def update():
        optimizer.step()
        assert_backend(optimizer, *backends)

    return update


def torch_adamw(model, compiled=False):
    params = list(model.parameters())
    optimizer = torch.optim.AdamW(params, 1e-4, **{"foreach" if compiled else "fused": True})
    update = peers.clipped(optimizer, params, CLIP)
    return torch.compile(update) if compiled else update


SMALL_RUNS = {
    "in_backward": (torch.bfloat16, {"step_in_backward": True}),
    "bfloat16": (torch.bfloat16, {"clip_grad_norm": CLIP}),
    "float32": (torch.float32, {"clip_grad_norm": CLIP}),
}


@pytest.mark.parametrize("run", SMALL_RUNS)
def test_run_in_8_bits(record, pytestconfig, run):
    """The peers hold float32 weights and state, and multiply in the dtype that mmopt's run does."""
    torch.manual_seed(0)
    make, (dtype, options) = language_model(tiny_gpt.TinyGPT(512, 4, 8), 32), SMALL_RUNS[run]

    def ours(model):
        return checked(mmopt.AdamW8bit(model.parameters(), 1e-4, **options))

    theirs = partial(make, torch.float32, autocast=dtype == torch.bfloat16)
    makers = {"mmopt": partial(make, dtype, ours), "torch fused": partial(theirs, torch_adamw)}
    if compiles(pytestconfig):
        torch.compiler.reset()
        makers["torch.compile"] = partial(theirs, partial(torch_adamw, compiled=True))
    race_runs(record, makers, 7, tolerance=0.1)


def torch_muon(model, compiled=False):
    matrices, rest = (group["params"] for group in mmopt.muon_groups(model))
    muon = torch.optim.Muon(matrices, 1e-3, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(rest, 1e-3, weight_decay=0.1, fused=True)
    first = peers.clipped(muon, list(model.parameters()), CLIP)

    def update():
        first()
        adamw.step()

    return torch.compile(update) if compiled else update


def test_run_with_muon(record, pytestconfig):
    torch.manual_seed(0)
    make = partial(language_model(tiny_gpt.TinyGPT(192, 4, 6), 8), torch.float32)

    def ours(model):
        return checked(mmopt.Muon(mmopt.muon_groups(model), 1e-3, clip_grad_norm=CLIP))

    makers = {"mmopt": partial(make, ours), "torch": partial(make, torch_muon)}
    if compiles(pytestconfig):
        torch.compiler.reset()
        makers["torch.compile"] = partial(make, partial(torch_muon, compiled=True))
    race_runs(record, makers, 15)
