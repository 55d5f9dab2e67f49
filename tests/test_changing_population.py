"""copy_model, remove_model and add_model."""

import copy

import pytest
import torch
from helpers import give_grads, params_of, through_disk
from reference import assert_same, snapshot
from torch import nn
from torch.optim import lr_scheduler

import mmopt
from mmopt import MultiModelOptimizer, MultiModelScheduler

RATES = {"a": 0.1, "b": 0.2, "c": 0.3}


def net():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))


def sweep(models, **options):
    overrides = {f"{name}.*": {"lr": RATES[name]} for name in models}
    return MultiModelOptimizer(models, sharing_ratio=0, overrides=overrides, **options)


def train(*optimizers, steps=3):
    for _ in range(steps):
        give_grads(*map(params_of, optimizers))
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_copy_goes_on_like_its_source(wrapped):
    models = {name: net() for name in "ab"}
    options = {} if wrapped else {"rule": "lookahead", "k": 2, "gradient_accumulation_steps": 2}
    inner = MultiModelOptimizer(models, sharing_ratio=0, **options)
    optimizer = mmopt.Lookahead(inner, k=2) if wrapped else inner
    models["a"](torch.randn(5, 3))
    train(optimizer)
    inner.copy_model("a", "b")
    for _ in range(5):
        give_grads(*(list(model.parameters()) for model in models.values()))
        optimizer.step()
    assert_same(models["a"].state_dict(), models["b"].state_dict())


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr_scheduler.LambdaLR(o, lambda t: 1 / (1 + t)),
        lambda o: lr_scheduler.CosineAnnealingLR(o, 9, eta_min=0.01),
        lambda o: lr_scheduler.OneCycleLR(o, [g["lr"] for g in o.param_groups], total_steps=20),
        lambda o: MultiModelScheduler(o, 9, 2),
    ],
)
def test_schedulers_keep_giving_each_model_its_own_rate(schedule):
    whole, changing = (sweep({name: net() for name in names}) for names in ("abc", "ab"))
    schedulers = [schedule(whole), schedule(changing)]
    for step in range(7):
        if step == 3:
            changing.remove_model("a")
            changing.add_model("c", net(), lr=RATES["c"])
        for name, (group,) in changing.model_param_groups.items():
            assert group["lr"] == pytest.approx(whole.model_param_groups[name][0]["lr"])
        for scheduler in schedulers:
            scheduler.optimizer.step()
            scheduler.step()


def test_timms_schedulers_follow_too():
    from timm.scheduler import CosineLRScheduler

    optimizer = sweep({name: net() for name in "ab"})
    scheduler = CosineLRScheduler(optimizer, 4, warmup_t=1)
    optimizer.remove_model("a")
    optimizer.add_model("c", net(), lr=RATES["c"])
    scheduler.step(2)
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.1, 0.15])
    scheduler.step(0)
    assert [group["lr"] for group in optimizer.param_groups] == [0, 0]


@pytest.mark.parametrize("names", ["ab", "abc"])
def test_a_checkpoint_fits_the_present_members_and_their_trunk(names):
    trunk = nn.Linear(3, 3)
    models = {name: nn.Sequential(trunk, net()) for name in names}
    optimizer = MultiModelOptimizer(models, clip_grad_norm=1.0, gradient_accumulation_steps=2)
    train(optimizer)
    optimizer.remove_model("a")
    for joins in (False, True):
        if joins:
            optimizer.add_model("d", nn.Sequential(trunk, net()))
        assert set(optimizer.state) <= set(params_of(optimizer))
        resumed = MultiModelOptimizer(
            copy.deepcopy(optimizer.models), gradient_accumulation_steps=2
        )
        resumed.load_state_dict(through_disk(optimizer.state_dict()))
        for group, other in zip(optimizer.param_groups, resumed.param_groups, strict=True):
            assert sorted(group["param_names"]) == sorted(other["param_names"])
        for _ in range(2):
            give_grads(*(list(nn.ModuleDict(o.models).parameters()) for o in (optimizer, resumed)))
            optimizer.step()
            resumed.step()
        torch.testing.assert_close(
            *(nn.ModuleDict(o.models).state_dict() for o in (optimizer, resumed))
        )


def test_a_stack_changes_with_the_population():
    stack = mmopt.Stack({name: net() for name in "ab"})
    optimizer = MultiModelOptimizer(stack, sharing_ratio=0)
    for change in (lambda: optimizer.add_model("c", net()), lambda: optimizer.remove_model("a")):
        change()
        before = copy.deepcopy(stack["c"][0].weight.data)
        optimizer.zero_grad()
        (stack(torch.randn(5, 3)) * torch.randn(5, 4)).sum().backward()
        optimizer.step()
        assert not stack["c"][0].weight.equal(before)
    assert list(stack.keys()) == list(optimizer.models) == ["b", "c"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda o: o.copy_model("a", "b"), "same architecture"),
        (lambda o: o.remove_model("z"), "no model 'z'"),
        (lambda o: o.add_model("a", net()), "already a model"),
        (lambda o: o.add_model("c", net(), lr=-1), "lr must be"),
    ],
)
def test_a_change_that_raises_has_changed_nothing(change, message):
    train(optimizer := sweep({"a": net(), "b": nn.Linear(1, 1)}))
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        change(optimizer)
    assert_same(snapshot(optimizer), before)


def test_limits_by_name_are_saved_and_follow_the_members():
    optimizer = sweep({name: net() for name in "ab"}, clip_grad_norm={"b": 2})
    optimizer.add_model("c", net(), clip_grad_norm=3)
    assert optimizer._clip_limits() == [None, 2, 3, None]
    optimizer.remove_model("b")
    (resumed := sweep(optimizer.models)).load_state_dict(through_disk(optimizer.state_dict()))
    assert resumed.clip_grad_norm == {"c": 3}
    with pytest.raises(ValueError, match=r"clip_grad_norm names \['b'\]"):
        optimizer.clip_grad_norm = {"b": 1}


def test_each_model_is_clipped_to_its_own_limit():
    weights = {name: nn.Parameter(torch.zeros(1)) for name in "abc"}
    models = {name: [("w", weight)] for name, weight in weights.items()}
    limits = {"a": 1, "c": 3}
    optimizer = MultiModelOptimizer(models, 1, rule="sgd", sharing_ratio=0, clip_grad_norm=limits)
    for weight in weights.values():
        weight.grad = torch.full((1,), -10.0)
    optimizer.step()
    assert [weight.item() for weight in weights.values()] == pytest.approx([1, 10, 3])
