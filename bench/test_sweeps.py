"""What a sweep adds to a stack's steps: early stopping, copies, and members that come and go."""

import copy
import importlib
import itertools
from pathlib import Path

import pytest
import torch
from sweep_loop import looped_sweep
from tensors import DEVICE
from test_stack import mlp, multi_model, total_loss
from timing import assert_backend, in_turn

import mmopt

MEMBERS = 64


class Run:
    """64 small MLPs that have taken a step."""

    def __init__(self):
        torch.manual_seed(0)
        models, inputs, targets = zip(
            *(mlp((8, 32, 32, 1), 32) for _ in range(MEMBERS)), strict=True
        )
        self.inputs, self.targets = inputs[0].to(DEVICE), targets[0].to(DEVICE)
        self.stack = mmopt.Stack(models).to(DEVICE)
        self.optimizer = multi_model(self.stack)
        self.step()
        assert self.stack.fallback is None
        assert_backend(self.optimizer)

    def step(self):
        self.optimizer.zero_grad()
        total_loss(self.stack(self.inputs), self.targets).backward()
        self.optimizer.step()

    def weight(self, name):
        return self.stack[name][0].weight.detach().clone()


def test_paused_member(record):
    paused, whole = Run(), Run()
    paused.optimizer.pause_model("7")
    before = paused.weight("7")
    times = in_turn({"one paused": paused.step, "none paused": whole.step}, 201, warm=True)
    assert paused.weight("7").equal(before) and paused.weight("8").equal(whole.weight("8"))
    record(times, (1 / 1.05, 1 / 1.05))


def test_copy_model(record):
    run, other = Run(), Run()
    steps = {
        "copy_model": lambda: run.optimizer.copy_model("0", "1"),
        "the optimizer's step": other.optimizer.step,
    }
    times = in_turn(steps, 201, warm=True)
    run.step()
    assert run.weight("1").equal(run.weight("0")) and not run.weight("2").equal(run.weight("0"))
    record(times, (1, 1), "the optimizer's step")


def test_replacing_a_member(record):
    """With the step that follows, which has to plan again."""
    run, other, names = Run(), Run(), map(str, itertools.count(MEMBERS))

    def replace():
        oldest = next(iter(run.stack))
        model = run.stack[oldest]
        run.optimizer.remove_model(oldest)
        run.optimizer.add_model(next(names), model)
        run.step()

    def rebuild():
        other.stack = mmopt.Stack(list(other.stack.values()))
        other.optimizer = multi_model(other.stack)
        other.step()

    times = in_turn(
        {"remove_model and add_model": replace, "a new stack and optimizer": rebuild}, 15
    )
    assert list(run.stack) == [str(name) for name in range(15, MEMBERS + 15)]
    record(times, (1, 1))


def test_sweep(record, monkeypatch):
    """The whole of examples/sweep.py's training. Its loop skips the members that have stopped."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    example, losses = importlib.import_module("sweep"), {}
    torch.manual_seed(0)
    trials = [trial for trial in example.TRIALS for _ in range(example.FOLDS)]
    models = [example.network(trial.dropout).to(DEVICE) for trial in trials]
    train, held_out = example.load_folds(len(example.TRIALS), DEVICE)
    data = trials, train, held_out, torch.rand(30, train.labels.shape[1], device=DEVICE).argsort()

    def stacked():
        stack = mmopt.Stack(copy.deepcopy(models))
        losses["stack"] = example.sweep(stack, *data).curves.amin(0)
        assert stack.fallback is None

    def looped():
        results = looped_sweep(example, copy.deepcopy(models), *data, fused=True)
        losses["loop"] = torch.tensor([loss for loss, _ in results])

    times = in_turn({"stack": stacked, "loop": looped}, 2)
    exact = torch.tensor([trial.dropout == 0 for trial in trials])
    torch.testing.assert_close(losses["stack"][exact], losses["loop"][exact], rtol=0.02, atol=0)
    assert losses["stack"].mean().item() == pytest.approx(losses["loop"].mean().item(), rel=0.05)
    record(times, (8, None))
