"""MultiModelOptimizer on a Stack, against the same optimizer on the same modules in a loop."""

import copy
import sys

import pytest
import torch
from helpers import ADAM, through_disk
from test_stack import BATCHED, LOOPED, Custom, in_loop, mlp, twins, vectors
from torch import nn
from torch.testing import assert_close

import mmopt

pytestmark = pytest.mark.filterwarnings("ignore:sync is on|the models")


class Runs:
    """The two runs. A loss is linear in the outputs, so both get the same gradients to rounding."""

    def __init__(self, make=mlp, inputs=vectors, count=3, **options):
        self.models, self.inputs = twins(make, count), inputs
        options = {"clip_grad_norm": 1.0, "sharing_ratio": 0} | options
        self.options = options if "rule" in options else ADAM | options
        self.optimizers = [mmopt.MultiModelOptimizer(m, **self.options) for m in self.models]

    def __iter__(self):
        return zip(self.models, self.optimizers, strict=True)

    def train(self, steps=3, edit=None, clear=True):
        """`edit(models, optimizer)` runs between the backward pass and the step."""
        for _ in range(steps):
            batch, direction = self.inputs(), None
            for models, optimizer in self:
                if clear:
                    optimizer.zero_grad()
                is_stack = isinstance(models, mmopt.Stack)
                outputs = models(batch) if is_stack else in_loop(models, batch)
                direction = torch.randn_like(outputs) / 4 if direction is None else direction
                outputs.backward(direction)
                if edit:
                    edit(models, optimizer)
                optimizer.step()
        return self

    def check(self, **tolerance):
        tolerance = {"atol": 2e-5, "rtol": 1e-4, "equal_nan": True} | tolerance
        assert_close(*(models.state_dict() for models in self.models), **tolerance)
        ours, theirs = (optimizer.state_dict() for optimizer in self.optimizers)
        assert ours["param_groups"] == theirs["param_groups"]
        assert_close(ours["state"], theirs["state"], **tolerance)
        assert_close(*(optimizer.grad_norms for optimizer in self.optimizers), **tolerance)
        return self


@pytest.mark.parametrize("kind", ["cnn", "channels last", "tied gpt", "scalar", "unused", "LSTM"])
def test_each_kind_of_model(kind):
    Runs(*(BATCHED | LOOPED)[kind], sharing_ratio=0.3, sync_frequency=2).train(4).check()


OPTIONS = {
    "no clip": {"clip_grad_norm": None},
    "own rates": {"overrides": {"1.*": {"lr": 0.1}, "*.bias": {"weight_decay": 0.0}}},
    "weights": {"model_weights": {"0": 3.0}, "sharing_ratio": 0.5, "sync_frequency": 1},
    "one apart": {"overrides": {"2.*": {"share": False}}, "sharing_ratio": 0.5},
    "accumulation": {"gradient_accumulation_steps": 2},
    "amsgrad for one": {"overrides": {"1.*": {"amsgrad": True}}},
    "sgd": {"rule": "sgd", "lr": 0.1, "momentum": 0.9},
    "plain sgd": {"rule": "sgd", "lr": 0.1},
    "lamb": {"rule": "lamb", "lr": 0.01, "eps": 1e-3, "sharing_ratio": 0.2},
    "adafactor": {"rule": "adafactor"},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(name):
    Runs(**OPTIONS[name]).train(4).check()


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.bfloat16},
        {"dtype": torch.bfloat16, "master_weights": True, "sync_frequency": 2},
        {"dtype": torch.float16, "sharing_ratio": 0.2},
        {"dtype": torch.float32, "state_dtype": "int8"},
        {"dtype": torch.float32, "ema_decay": 0.9, "sync_frequency": 2},
    ],
    ids=str,
)
def test_storage_options_give_the_bits_of_a_loop(options):
    """A product by elements has the same gradient either way, so even the noise has to agree."""
    options, shape = dict(options), (3, 1500)
    dtype = options.pop("dtype")

    def make():
        return Custom(lambda m, x: m.weight * x, weight=nn.Parameter(torch.randn(shape).to(dtype)))

    runs = Runs(make, lambda: torch.randn(shape).to(dtype), **options).train(4)
    runs.check(atol=0, rtol=0)


def test_a_step_makes_no_python_call_for_each_member():
    def calls(count):
        stack, made = mmopt.Stack([mlp() for _ in range(count)]), []
        optimizer = mmopt.MultiModelOptimizer(stack, clip_grad_norm=1.0)
        for step in range(4):
            sys.setprofile((lambda *_: made.append(1)) if step == 3 else None)
            optimizer.zero_grad()
            stack(vectors()).sum().backward()
            optimizer.step()
        sys.setprofile(None)
        return len(made)

    assert calls(40) == calls(3)


def test_a_step_invalidates_a_members_own_graph():
    runs = Runs().train(2)
    loss = runs.models[0]["1"](vectors()).sum()
    runs.train(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_on_each_backend(target):
    runs = Runs(
        lambda: mlp().to(target.device),
        lambda: vectors().to(target.device),
        backend=target.backend,
        sharing_ratio=0.3,
        sync_frequency=2,
    )
    runs.train(3).check()


@pytest.mark.filterwarnings("ignore:the gradient norm of")
def test_a_member_with_a_nan_sits_out_alone():
    runs = Runs().train(2)
    for models, _ in runs:
        models["1"][2].weight.detach().fill_(torch.nan)
    before = copy.deepcopy(runs.models[0].state_dict())
    runs.train(2).check()
    for key, value in runs.models[0].state_dict().items():
        assert torch.allclose(value, before[key], 0, 0, equal_nan=True) == key.startswith("1.")


def state_of(models, optimizer, name="1"):
    return optimizer.state[models[name][0].weight]


def swap_parameter(models, optimizer):
    del optimizer.state[models["1"][0].weight]
    models["1"][0].weight = optimizer.param_groups[1]["params"][0] = nn.Parameter(torch.ones(8, 4))


EDITS = {
    "read a gradient": lambda m, o: m["0"][0].weight.grad.norm(),
    "scale a gradient": lambda m, o: m["1"][0].weight.grad.mul_(3),
    "drop a gradient": lambda m, o: m["1"].zero_grad(),
    "a pass alone": lambda m, o: m["2"](torch.ones(4)).sum().backward(),
    "assign a gradient": lambda m, o: setattr(m["2"][0].bias, "grad", torch.ones(8)),
    "new data": lambda m, o: setattr(m["1"][0].weight, "data", m["1"][0].weight.data + 1),
    "set_": lambda m, o: torch.no_grad()(m["1"][0].bias.set_)(torch.ones(8)),
    "freeze one": lambda m, o: m["0"].requires_grad_(False),
    "freeze a layer": lambda m, o: [model[0].requires_grad_(False) for model in m.values()],
    "a rate": lambda m, o: o.param_groups[1].update(lr=0.05),
    "amsgrad": lambda m, o: o.param_groups[1].update(amsgrad=True),
    "zero a moment": lambda m, o: state_of(m, o)["exp_avg"].zero_(),
    "replace a moment": lambda m, o: state_of(m, o).update(exp_avg=torch.ones(8, 4)),
    "a count": lambda m, o: state_of(m, o).update(step=torch.tensor(40.0)),
    "move a moment": lambda m, o: setattr(state_of(m, o)["exp_avg"], "data", torch.ones(8, 4)),
    "swap a parameter": swap_parameter,
    "forget one": lambda m, o: o.state.pop(m["1"][0].weight, None),
    "forget all": lambda m, o: o.state.clear(),
    "reload": lambda m, o: o.load_state_dict(through_disk(o.state_dict())),
    "share by hand": lambda m, o: o.share_gradients(),
    "sync by hand": lambda m, o: o.synchronize_similar_parameters(),
}


@pytest.mark.parametrize("name", EDITS)
def test_edits_between_steps(name):
    runs = Runs(sharing_ratio=0.2).train(2)
    runs.train(1, EDITS[name]).train(2).train(1, EDITS[name]).train(1).check()


def test_entries_that_were_taken_earlier_stay_live():
    runs = Runs().train(2)
    held = [state_of(*run) for run in runs]
    runs.train(2)
    for entries in held:
        entries["exp_avg"] = torch.ones(8, 4)
    runs.train(2).check()
    assert_close(*held)


def test_gradients_accumulate_and_can_be_zeroed_in_place():
    runs = Runs().train(2).train(2, clear=False)
    for _ in range(2):
        for _, optimizer in runs:
            optimizer.zero_grad(set_to_none=False)
        runs.train(1, clear=False)
    runs.check()
    for _, optimizer in runs:
        optimizer.zero_grad()
    assert all(param.grad is None for param in runs.models[0].parameters())


def test_a_common_trunk_and_a_group_of_no_model():
    trunk = nn.Linear(4, 4)
    runs, extras = Runs(lambda: nn.Sequential(trunk, mlp())), {}
    for _, optimizer in runs:
        extras[optimizer] = nn.Parameter(torch.ones(3))
        optimizer.add_param_group({"params": [extras[optimizer]]})
    runs.train(3, lambda _, optimizer: extras[optimizer].sum().backward()).check()
    assert_close(*extras.values())


@pytest.mark.parametrize("options", [{}, OPTIONS["sgd"]], ids=["adamw", "sgd"])
def test_tensors_that_get_their_first_gradient_late(options):
    def run(module, x):
        return module.late(module.common(module.net(x))) if module.training else module.net(x)

    common = nn.Linear(2, 2)
    runs = Runs(
        lambda: Custom(run, net=mlp(), common=common, late=nn.Linear(2, 2)).eval(), **options
    )
    runs.train(2, None).check()
    runs.train(2, lambda models, _: models["0"].common.bias.sum().backward()).check()
    for models, _ in runs:
        models.train()
    runs.train(2).check()


def test_the_stack_runs_on_the_average_inside_ema_weights():
    (stack, ours), (looped, theirs) = Runs(ema_decay=0.9).train(4)
    batch = vectors()
    plain = stack(batch)
    with ours.ema_weights(), theirs.ema_weights():
        assert_close(stack(batch), in_loop(looped, batch))
        assert not torch.allclose(stack(batch), plain)
    assert torch.equal(stack(batch), plain)


def test_a_grad_scaler():
    runs = Runs()
    scalers = [torch.amp.GradScaler("cpu", 256.0) for _ in range(2)]
    for step in range(4):
        batch = vectors() * (torch.inf if step == 2 else 1)
        for (models, optimizer), scaler in zip(runs, scalers, strict=True):
            optimizer.zero_grad()
            outputs = models(batch) if models is runs.models[0] else in_loop(models, batch)
            scaler.scale(outputs.square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
    runs.check()
    assert [scaler.get_scale() for scaler in scalers] == [128, 128]


def test_checkpoints_load_between_stacked_and_looped_runs():
    runs = Runs().train(3)
    saved = [through_disk([models.state_dict(), o.state_dict()]) for models, o in runs]
    resumed = Runs().train(2)
    for (models, optimizer), (weights, state) in zip(resumed, saved[::-1], strict=True):
        models.load_state_dict(weights)
        optimizer.load_state_dict(state)
    for pair in (runs, resumed):
        torch.manual_seed(1)
        pair.train(2).check()
    assert_close(runs.models[0].state_dict(), resumed.models[0].state_dict())


def test_copies_and_conversions_keep_training():
    runs = Runs().train(2)
    runs.models, runs.optimizers = copy.deepcopy((runs.models, runs.optimizers))
    runs.train(2).check()
    for models, _ in runs:
        models.double()
    runs.inputs = lambda: vectors().double()
    runs.train(2).check()


def test_members_come_and_go():
    runs, new = Runs(count=4, sharing_ratio=0.2).train(2), mlp()
    for change in (
        lambda o: o.copy_model("0", "2"),
        lambda o: o.remove_model("1"),
        lambda o: o.add_model("new", copy.deepcopy(new), lr=0.03),
    ):
        for optimizer in runs.optimizers:
            change(optimizer)
        runs.models = [runs.models[0], nn.ModuleDict(runs.optimizers[1].models)]
        runs.train(3).check()
    assert list(runs.models[0]) == ["0", "2", "3", "new"]
    assert runs.models[0].fallback is None
