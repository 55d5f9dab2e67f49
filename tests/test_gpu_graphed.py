"""`graphed` against the plain function. Each scenario runs once with it and once without."""

import copy
import gc
import random
import warnings
import weakref
from collections import Counter, UserDict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
import standin
import torch
from helpers import ADAM, params_of
from reference import assert_same, snapshot
from test_gpu_calls import no_waiting
from torch import nn
from torch.optim import lr_scheduler

import mmopt
from mmopt.graphs.function import MOST_SIGNATURES

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Synchronization debug mode")]


@pytest.fixture
def counts(monkeypatch):
    """How many graphs have been captured and launched."""
    found = Counter()

    def count(name, label):
        def counted(*args, **kwargs):
            found[label] += 1
            return method(*args, **kwargs)

        method = getattr(torch.cuda.CUDAGraph, name)
        monkeypatch.setattr(torch.cuda.CUDAGraph, name, counted)

    count("capture_begin", "captures")
    count("replay", "replays")
    return found


def plain(*optimizers):
    return lambda function: function


def mlp(*between):
    return nn.Sequential(nn.Linear(4, 6), *between, nn.Tanh(), nn.Linear(6, 1)).cuda()


def batch(size=8):
    return torch.randn(size, 4).cuda()


def drop_in(target, *between, name="adamw", **options):
    model = mlp(*between)
    options = ADAM | options if name == "adamw" else options
    params = mmopt.muon_groups(model) if name == "muon" else model.parameters()
    return model, mmopt.create(name, params, backend=target.backend, **options)


def population(target, is_stack=True, make=mlp, **options):
    models = {name: make() for name in "abc"}
    stack = mmopt.Stack(models) if is_stack else None
    options = ADAM | {"clip_grad_norm": 1.0, "backend": target.backend} | options
    optimizer = mmopt.MultiModelOptimizer(stack or models, **options)
    return stack or (lambda x: torch.stack([m(x) for m in optimizer.models.values()])), optimizer


def step_of(model, optimizer, scaler=None):
    def train(x):
        optimizer.zero_grad()
        losses = (model(x) - x[:, :1]).square().mean((-1, -2))
        if scaler is None:
            losses.sum().backward()
            optimizer.step()
        else:
            scaler.scale(losses.sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return losses

    return train


def values(tree):
    if isinstance(tree, torch.optim.Optimizer):
        return [p.detach().cpu() for p in params_of(tree)], values(tree.state_dict()["state"])
    if isinstance(tree, dict | list | tuple):
        return list(map(values, tree.values() if isinstance(tree, dict) else tree))
    return tree.detach().cpu() if isinstance(tree, torch.Tensor) else tree


@pytest.fixture
def compare(target, counts):
    """Runs a generator both ways. Its results are read last, so none may be overwritten."""

    def run(scenario, captures, replays):
        results = []
        for decorator in (plain, mmopt.graphed):
            torch.manual_seed(0)
            results.append(values(list(scenario(decorator))))
        if target.backend == "torch":  # Its operators round a number and a tensor differently.
            torch.testing.assert_close(*results, rtol=1e-4, atol=1e-6, equal_nan=True)
        else:
            assert_same(*results)
        assert (counts["captures"], counts["replays"]) == (captures, replays)

    return run


RULES = {name: {"lr": 0.01} for name in ("adamw", "sgd", "lamb", "muon", "adamp", "ranger")}
RULES["prodigy"] = {"d0": 0.01}
RULES["adafactor"] = {"lr": 0.01, "relative_step": False}


@pytest.mark.parametrize("name", RULES)
def test_each_call_is_one_step_at_the_schedulers_rate(target, compare, name):
    def scenario(graphed):
        model, optimizer = drop_in(target, name=name, clip_grad_norm=1.0, **RULES[name])
        train = graphed(optimizer)(step_of(model, optimizer))
        scheduler = lr_scheduler.LambdaLR(optimizer, [0.5, 1, 0, 2, 0, 3, 1, 1].__getitem__)
        for _ in range(7):
            yield train(batch())
            yield [param.grad.clone() for param in model.parameters()]
            scheduler.step()
        yield optimizer, optimizer.grad_norm

    compare(scenario, 1, 5)


def test_spikes_are_clipped_and_state_is_offloaded(target, compare):
    def scenario(graphed):
        model, optimizer = drop_in(target, clip_spikes=2.0, offload_state=True)
        train = graphed(optimizer)(step_of(model, optimizer))
        yield [train(batch() * scale) for scale in (1, 1, 1, 100, 1)], optimizer

    compare(scenario, 1, 3)


def test_every_number_of_a_group_may_change(target, compare):
    if target.backend == "torch":
        pytest.skip("follows only the rate")

    def scenario(graphed):
        model, optimizer = drop_in(target, clip_grad_norm=1.0)
        train = graphed(optimizer)(step_of(model, optimizer))
        yield [train(batch()) for _ in range(3)]
        with warnings.catch_warnings(action="error"):  # of a scheduler that steps first
            scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
            for step in range(1, 4):
                optimizer.param_groups[0]["weight_decay"] = optimizer.clip_grad_norm = step / 10
                yield train(batch())
                scheduler.step()
        yield optimizer

    compare(scenario, 1, 4)


def test_what_a_graph_cannot_follow_gets_a_new_one(target, compare):
    def scenario(graphed):
        model, optimizer = drop_in(target, nn.BatchNorm1d(6, track_running_stats=True))
        config, offset = SimpleNamespace(weights={"loss": 1.0}), torch.zeros(1).cuda()

        def loss_of(x):
            return (model(x) - offset).square().mean() * config.weights["loss"]

        @graphed(optimizer)
        def train(x):
            optimizer.zero_grad()
            (loss := loss_of(x)).backward()
            optimizer.step()
            return loss

        def move_offset():
            nonlocal offset
            offset = offset + 1

        for change in (
            lambda: None,
            model.eval,
            lambda: model[0].requires_grad_(False),
            lambda: config.weights.update(loss=0.5),
            move_offset,
            lambda: optimizer.param_groups[0].update(maximize=True, ema_decay=0.9),
            optimizer.state.clear,
            lambda: setattr(model[1].running_mean, "data", offset.repeat(6)),
            lambda: model[2].register_forward_hook(lambda *given: given[2] * 2),
            lambda: model[3].weight.register_hook(torch.neg),
        ):
            change()
            yield [train(batch()) for _ in range(3)]
        yield optimizer, model.state_dict()

    compare(scenario, 10, 10)


@pytest.mark.parametrize("is_scaled", [False, True])
def test_a_change_just_before_a_capture_puts_it_off(target, compare, is_scaled):
    def scenario(graphed):
        model, optimizer = population(target, is_stack=False)
        train = graphed(optimizer)(
            step_of(model, optimizer, torch.amp.GradScaler(enabled=is_scaled))
        )
        for change in (
            lambda: None,
            optimizer.state.clear,
            lambda: optimizer.param_groups[0].update(ema_decay=0.9),
            lambda: optimizer.add_model("d", mlp()),
            lambda: None,
        ):
            change()
            yield [train(batch()) for _ in range(2)]
        yield optimizer

    compare(scenario, 3, 2)


def test_a_model_may_join_while_another_signature_is_about_to_be_captured(target, compare):
    def scenario(graphed):
        model, optimizer = population(target, is_stack=False)

        @graphed(optimizer)
        def train(x):
            model(x).square().mean().backward()
            optimizer.step()

        for index, size in enumerate([8, 8, 5, 8, 8, 8, 8]):
            if index == 2:
                optimizer.add_model("d", mlp())
            optimizer.zero_grad()
            train(batch(size))
            yield [param.grad.clone() for param in params_of(optimizer)]
        yield optimizer

    compare(scenario, 1, 2)


@pytest.mark.parametrize("case", ["first is frozen", "backward after the step"])
def test_a_stacks_gradients_are_those_of_the_plain_function(target, compare, case):
    def scenario(graphed):
        stack, optimizer = population(target)
        stack["a"].requires_grad_(case != "first is frozen")

        @graphed(optimizer)
        def train(x):
            stack(x).square().mean().backward()
            mmopt.clip_grad_norm_(stack["b"].parameters(), 0.1)
            optimizer.step()
            if case == "backward after the step":
                stack(x).mean().backward()

        for _ in range(5):
            optimizer.zero_grad()
            train(batch())
            yield [param.grad.clone() for param in stack["b"].parameters()]
        yield optimizer

    compare(scenario, 1, 3)


def test_it_sees_changes_in_every_kind_of_container(target, compare):
    def scenario(graphed):
        model, optimizer = drop_in(target)
        chosen, queue, table, entries = {1}, deque([1.0]), UserDict(a=1.0), {"gain": 1.0}
        hidden = [1.0]
        package = ModuleType("project")
        vars(package).update(__path__=[], gain=1.0)

        class Config(Mapping):
            __getattr__, __getitem__ = entries.get, entries.__getitem__
            __iter__, __len__ = entries.__iter__, entries.__len__

        @dataclass(slots=True)
        class Slots:
            gain: float = 1.0
            for_all: ClassVar = [1.0]
            first = staticmethod(lambda: hidden[0])

        slots, config = Slots(), Config()

        @graphed(optimizer)
        def train(x):
            gain = len(chosen) * queue[0] * table["a"] * package.gain * config.gain
            return step(x) * gain * slots.gain * slots.for_all[0] * slots.first()

        step = step_of(model, optimizer)
        for change in (
            lambda: None,
            lambda: chosen.add(2),
            lambda: queue.appendleft(2.0),
            lambda: table.update(a=2.0),
            lambda: setattr(package, "gain", 2.0),
            lambda: entries.update(gain=2.0),
            lambda: setattr(slots, "gain", 2.0),
            lambda: slots.for_all.insert(0, 2.0),
            lambda: hidden.insert(0, 2.0),
        ):
            change()
            yield [train(batch()) for _ in range(3)]

    compare(scenario, 9, 9)


def test_a_function_may_ask_who_is_paused_and_how_models_are_weighted(target, compare):
    def scenario(graphed):
        _, optimizer = population(target, is_stack=False)

        @graphed(optimizer)
        def train(x):
            optimizer.zero_grad()
            for name, model in optimizer.models.items():
                if name not in optimizer.paused:
                    (model(x).square().mean() * optimizer.model_weights[name]).backward()
            optimizer.step()

        for change in (
            lambda: optimizer.pause_model("a"),
            lambda: optimizer.resume_model("a"),
            lambda: setattr(optimizer, "model_weights", {"b": 9}),
        ):
            change()
            yield [train(batch()) for _ in range(3)]
        yield optimizer

    compare(scenario, 3, 3)


def test_a_function_that_reads_the_count_of_updates_is_refused(target):
    model, optimizer = population(target, is_stack=False, warmup_steps=9)
    step = step_of(model, optimizer)
    train = mmopt.graphed(optimizer)(lambda x: step(x * optimizer.get_lr_multiplier()))
    with pytest.raises(RuntimeError, match=r"cannot be captured.* step_count"):
        for _ in range(3):
            train(batch())
    assert optimizer.step_count == 2


def test_a_population_of_one_needs_no_option_for_a_scaler(target, compare):
    def scenario(graphed):
        optimizer = mmopt.MultiModelOptimizer([model := mlp()], backend=target.backend)
        train = graphed(optimizer)(step_of(model, optimizer, torch.amp.GradScaler()))
        yield [train(batch()) for _ in range(4)], optimizer

    compare(scenario, 1, 2)


def test_validation_and_a_last_batch_of_another_size(target, compare):
    def scenario(graphed):
        model, optimizer = drop_in(target, nn.BatchNorm1d(6))
        train = graphed(optimizer)(step_of(model, optimizer))
        for _ in range(4):
            model.train()
            for size in (8, 8, 3):
                yield train(batch(size)), model[0].weight.grad.clone()
            with torch.no_grad():
                yield model.eval()(batch())
        yield optimizer, model.state_dict()

    compare(scenario, 2, 8)


@pytest.mark.parametrize("make", [drop_in, population])
def test_a_scaler_skips_and_grows(target, compare, make):
    def scenario(graphed):
        (model, optimizer), scaler = make(target), torch.amp.GradScaler(growth_interval=2)
        train = graphed(optimizer)(step_of(model, optimizer, scaler))
        for step in range(7):
            yield train(batch() * (1e36 if step == 4 else 1)), scaler.get_scale()
        yield optimizer, getattr(optimizer, "step_count", 0)

    compare(scenario, 1, 5)


def test_a_model_that_is_paused_does_not_make_a_scaler_skip(target, compare):
    def scenario(graphed):
        stack, optimizer = population(target)
        train = graphed(optimizer)(step_of(stack, optimizer, scaler := torch.amp.GradScaler()))
        yield [train(batch()) for _ in range(3)]
        stack["b"][0].weight.detach().fill_(torch.nan)
        optimizer.pause_model("b")
        yield [train(batch()) for _ in range(4)]
        assert scaler.get_scale() == 65536
        yield optimizer

    compare(scenario, 2, 3)


@pytest.mark.parametrize("together", [True, False])
def test_two_optimizers_whose_backward_passes_reach_both_models(target, compare, together):
    def scenario(graphed):
        (actor, first), (critic, second) = drop_in(target), drop_in(target, name="sgd", lr=0.1)

        def update(optimizer, x, sign):
            optimizer.zero_grad()
            (loss := sign * critic(x * actor(x)).mean()).backward()
            norm = mmopt.clip_grad_norm_(params_of(optimizer), 0.1)
            optimizer.step()
            return {"loss": loss, "norm": norm}

        def both(x):
            return update(first, x, 1), update(second, x, -1)

        if together:
            both = graphed(first, second)(both)
        else:
            update = graphed(first, second)(update)
        for _ in range(5):
            yield both(batch()), [p.grad.clone() for p in params_of(first) + params_of(second)]
            second.param_groups[0]["lr"] *= 0.5
        yield first, second

    compare(scenario, *((1, 3) if together else (2, 6)))


@pytest.mark.parametrize("make", [drop_in, population])
@pytest.mark.parametrize("clears", ["last", "in place", "outside", "after a backward pass outside"])
def test_gradients_may_be_cleared_anywhere(target, compare, make, clears):
    def scenario(graphed):
        model, optimizer = make(target)

        @graphed(optimizer)
        def train(x):
            if clears == "in place":
                optimizer.zero_grad(set_to_none=False)
            model(x).square().sum().backward()
            optimizer.step()
            if clears not in ("in place", "outside"):
                optimizer.zero_grad()

        def gradients():
            return [0 if p.grad is None else p.grad.clone() for p in params_of(optimizer)]

        for _ in range(5):
            if clears == "outside":
                optimizer.zero_grad()
            elif clears == "after a backward pass outside":
                model(batch()).sum().backward()
            train(batch())
            yield gradients()
        model(batch()).sum().backward()  # The next step has to count this, or clear it.
        yield gradients()
        train(batch())
        yield optimizer

    compare(scenario, 1, 3 if clears in ("last", "outside") else 4)


@pytest.mark.parametrize("make", [drop_in, population])
def test_a_roll_back_needs_no_new_capture(target, compare, make):
    def scenario(graphed):
        model, optimizer = make(target)
        train = graphed(optimizer)(step_of(model, optimizer))
        yield [train(batch()) for _ in range(3)]
        saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        optimizer.param_groups[0]["lr"] = 1.0
        yield train(batch())
        model.load_state_dict(saved[0]), optimizer.load_state_dict(saved[1])
        yield [train(batch()) for _ in range(2)]
        yield optimizer, getattr(optimizer, "step_count", 0)

    compare(scenario, 1, 4)


@pytest.mark.filterwarnings("ignore:sync is on")
@pytest.mark.parametrize("is_stack", [True, False])
def test_a_changing_population(target, compare, is_stack):
    def scenario(graphed):
        options = {"sharing_ratio": 0.2, "sync_frequency": 3, "warmup_steps": 9}
        model, optimizer = population(target, is_stack, **options)
        train = graphed(optimizer)(step_of(model, optimizer))
        for change in (
            lambda: None,
            lambda: optimizer.copy_model("a", "b"),
            lambda: optimizer.pause_model("c"),
            lambda: optimizer.resume_model("c"),
            lambda: optimizer.add_model("d", mlp(), lr=0.1),
            lambda: optimizer.remove_model("a"),
        ):
            change()
            yield [train(batch()) for _ in range(3)]
        yield optimizer, optimizer.step_count

    compare(scenario, *((5, 8) if target.backend == "torch" else (3, 12)))


def test_dropout_draws_anew_at_each_replay(target, counts):
    model, optimizer = drop_in(target, nn.Dropout(), lr=0.0)
    train, x = mmopt.graphed(optimizer)(step_of(model, optimizer)), batch()
    assert len({train(x).item() for _ in range(6)}) == 6
    assert counts["replays"] == 4


def test_autocast_around_the_calls_casts_the_present_weights(target, counts):
    model, optimizer = drop_in(target)

    @mmopt.graphed(optimizer)
    def train(x):
        optimizer.zero_grad()
        hidden = model[0](x)
        hidden.float().square().mean().backward()
        optimizer.step()
        return hidden

    x = batch()
    with torch.autocast("cuda", torch.bfloat16):
        for _ in range(5):
            expected = nn.functional.linear(x, model[0].weight.detach(), model[0].bias.detach())
            assert_same(found := train(x), expected)
    assert not found.requires_grad
    assert train(x).dtype == torch.float32
    assert counts["replays"] == 3


def test_skips_warn_and_then_raise(target, counts):
    model, optimizer = drop_in(target, clip_grad_norm=1.0)
    train = mmopt.graphed(optimizer)(step_of(model, optimizer))
    for _ in range(3):
        train(batch())
    before, bad = values(optimizer), batch() * torch.nan
    with pytest.warns(RuntimeWarning, match="not finite"):
        for _ in range(2):
            train(bad), torch.cuda.synchronize()
    with pytest.raises(RuntimeError, match="nothing is training"):
        for _ in range(200):
            train(bad), torch.cuda.synchronize()
    assert_same(values(optimizer), before)
    assert counts["captures"] == 1


@pytest.mark.parametrize("make", [drop_in, population])
def test_a_call_is_one_launch_beside_its_copies_and_never_waits(target, counts, make):
    model, optimizer = make(target)
    train, x = mmopt.graphed(optimizer)(step_of(model, optimizer)), batch()
    for _ in range(3):
        train(x)
    with no_waiting():
        train(x)
    assert counts == {"captures": 1, "replays": 2}
    if standin.ACTIVE:
        with standin.library.counting() as calls:
            train(x)
        assert (calls.kernels, calls.copies) == (0, 3)  # the batch, the options and the losses


def test_results_and_arguments_may_be_nested_and_it_may_be_a_method(target, compare):
    @dataclass
    class Result:
        loss: torch.Tensor
        name: str

    def scenario(graphed):
        model, optimizer = drop_in(target)

        class Trainer:
            scale, step = 1.0, 0

            @graphed(optimizer)
            def train(self, inputs, *, name):
                optimizer.zero_grad()
                (loss := model(inputs["x"][0]).mean() * self.scale).backward()
                optimizer.step()
                return Result(loss, name)

        trainer = Trainer()
        for trainer.step in range(8):
            if trainer.step == 4:
                trainer.scale = 2.0
            result = trainer.train({"x": [batch()]}, name="loss")
            yield result.loss, result.name == "loss"

    compare(scenario, 2, 4)


SCRIPT = """
@graphed(optimizer)
def train(x):
    optimizer.zero_grad()
    (loss := model(x).mean() * weight).backward()
    optimizer.step()
    return loss

losses = []
for step in range(8):
    weight, x = 1.0 + step // 4, batch()
    losses.append(loss := train(x))
"""


def test_only_the_global_variables_that_it_reads_cause_a_new_capture(target, compare):
    def scenario(graphed):
        model, optimizer = drop_in(target)
        names = {"graphed": graphed, "model": model, "optimizer": optimizer, "batch": batch}
        exec(SCRIPT, names)
        yield names["losses"], optimizer

    compare(scenario, 2, 4)


FAULTS = {
    "waits for the GPU": lambda job, loss: loss.item(),
    "waits for the GPU or": lambda job, loss: torch.cuda.synchronize(),
    "changes job.scheduler.last_epoch": lambda job, loss: job.scheduler.step(),
    "changes job.history": lambda job, loss: job.history.append(loss.detach()),
    "generator of `random`": lambda job, loss: loss * random.random(),
    "NumPy's generator": lambda job, loss: loss * np.random.beta(1, 1),
    "torch's CPU generator": lambda job, loss: loss * torch.rand(()),
    "SGD that graphed.. was not given": lambda job, loss: job.other.step(),
    "twice": lambda job, loss: job.optimizer.step(),
    "returns a SimpleNamespace": lambda job, loss: SimpleNamespace(loss=loss),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_what_cannot_be_captured_raises_and_training_can_go_on(target, cause):
    model, optimizer = drop_in(target, nn.Dropout())
    job = SimpleNamespace(optimizer=optimizer, other=torch.optim.SGD(mlp().parameters()))
    job.scheduler, job.history = lr_scheduler.StepLR(optimizer, 100), []
    step, fault = step_of(model, optimizer), FAULTS[cause]

    @mmopt.graphed(optimizer)
    def train(x):
        assert job.scheduler and job.history.append
        return fault(job, step(x))

    with pytest.raises(RuntimeError, match=f"train cannot be captured .*{cause}"):
        for _ in range(4):
            before = snapshot(optimizer), copy.deepcopy([p.grad for p in model.parameters()])
            train(batch())
    assert_same((snapshot(optimizer), [p.grad for p in model.parameters()]), before)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    count = optimizer.state[model[0].weight]["step"].item()
    for call in [step] + [mmopt.graphed(optimizer)(step)] * 4:
        assert call(batch()).isfinite()
    assert optimizer.state[model[0].weight]["step"] == count + 5


def test_a_capture_that_fails_halfway_leaves_a_scaler_usable(target):
    (model, optimizer), scaler = drop_in(target), torch.amp.GradScaler()

    def train(x):
        optimizer.zero_grad()
        scaler.scale(model(x).mean()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
        scaler.step(optimizer)
        scaler.update()

    with pytest.raises(RuntimeError, match="waits for the GPU"):
        for call in [mmopt.graphed(optimizer)(train)] * 3:
            call(batch())
    train(batch())
    assert optimizer.state[model[0].weight]["step"] == 3


def test_arguments_that_a_graph_cannot_take_are_refused(target):
    model, optimizer = drop_in(target)
    step = step_of(model, optimizer)
    train = mmopt.graphed(optimizer)(lambda x: step(x.mul_(2)))
    for bad, error in {"move it": batch().cpu(), "detach": batch().requires_grad_()}.items():
        with pytest.raises(ValueError, match=bad):
            train(error)
    with pytest.raises(TypeError, match="ndarray"):
        train(np.ones(3))
    assert not optimizer.state
    with pytest.raises(RuntimeError, match="argument in place"):
        for _ in range(3):
            train(batch())


def test_steps_that_the_host_decides_are_refused(target):
    model, optimizer = drop_in(target, name="shampoo")
    with pytest.raises(RuntimeError, match="shampoo reads values on the host"):
        for train in [mmopt.graphed(optimizer)(step_of(model, optimizer))] * 3:
            train(batch())
    model, optimizer = drop_in(target, step_in_backward=True)
    with pytest.raises(RuntimeError, match="with step_in_backward"):
        mmopt.graphed(optimizer)(step_of(model, optimizer))(batch())
    stack, optimizer = population(target)
    for train in [mmopt.graphed(optimizer)(step_of(stack, optimizer))] * 3:
        train(batch())
    optimizer.gradient_accumulation_steps = 2
    with pytest.raises(RuntimeError, match="gradient_accumulation_steps"):
        train(batch())
    assert optimizer.step_count == 3


@pytest.mark.parametrize("passed", [True, False])
def test_a_number_that_keeps_changing_warns_and_runs_eagerly(target, compare, passed):
    def scenario(graphed):
        model, optimizer = drop_in(target)
        step = step_of(model, optimizer)
        train = graphed(optimizer)(lambda x, given: step(x * given * named))
        for count in range(12):
            given, named = (count, 1) if passed else (1, count)
            yield train(batch(), given)

    cause = f"{MOST_SIGNATURES} signatures" if passed else "named keeps changing"
    with pytest.warns(UserWarning, match=cause):
        compare(scenario, 0, 0)


def test_dropping_it_frees_its_graphs_and_buffers(target, monkeypatch):
    (model, optimizer), graphs, taken = drop_in(target), [], []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(
        torch.cuda.CUDAGraph,
        "replay",
        lambda self: (graphs.append(weakref.ref(self)), replay(self)),
    )
    gc.collect(), gc.disable()
    try:
        for calls in (2, 3, 3):
            train = mmopt.graphed(optimizer)(step_of(model, optimizer))
            for _ in range(calls):
                train(batch(1000))
            del train
            optimizer.zero_grad()
            taken.append(torch.cuda.memory_allocated())
    finally:
        gc.enable()
    assert [graph() for graph in graphs] == [None, None]
    assert taken[2] == taken[1] < taken[0] + batch(1000).nbytes


def test_a_stack_keeps_a_paused_members_buffers_and_follows_freezing(target, compare):
    def scenario(graphed):
        stack, optimizer = population(target, make=lambda: mlp(nn.BatchNorm1d(6)))
        train = graphed(optimizer)(step_of(stack, optimizer))
        for change in (
            lambda: None,
            lambda: optimizer.pause_model("a"),
            lambda: stack["b"][0].requires_grad_(False),
            lambda: stack["b"][0].requires_grad_(True),
            stack.eval,
        ):
            change()
            yield [train(batch()) for _ in range(3)], copy.deepcopy(stack.state_dict())

    compare(scenario, *((5, 5) if target.backend == "torch" else (4, 7)))


def test_a_rate_that_is_a_tensor_and_gradients_in_another_layout(target, compare):
    def scenario(graphed):
        model, optimizer = drop_in(target, lr=torch.tensor(0.1).cuda())
        weight, group = model[0].weight, optimizer.param_groups[0]

        @graphed(optimizer)
        def train(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            weight.grad = weight.grad.T.contiguous().T
            optimizer.step()

        for step in range(8):
            train(batch())
            group["lr"] = group["lr"] / 2 if step == 4 else group["lr"].mul_(0.9)
        yield optimizer

    compare(scenario, 2, 4)
