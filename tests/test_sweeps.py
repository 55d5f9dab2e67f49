"""Options for each model, pausing, and a diverged model under a GradScaler."""

import copy
import gc

import numpy as np
import pytest
import torch
from helpers import ADAM, give_grads, make_params, multi, params_of, through_disk
from reference import assert_same
from torch import nn

import mmopt
from mmopt import MultiModelOptimizer


def net():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 6), nn.Linear(6, 2))


def backward(models, x, scaler=None):
    is_stack = isinstance(models, mmopt.Stack)
    outputs = models(x) if is_stack else torch.stack([model(x) for model in models.values()])
    loss = (outputs - 1).square().mean((1, 2)).sum()
    (scaler.scale(loss) if scaler else loss).backward()


def train(optimizer, models, batches):
    for x in batches:
        optimizer.zero_grad()
        backward(models, x)
        optimizer.step()


def state_of(optimizer, params):
    return copy.deepcopy([(param.detach(), optimizer.state.get(param)) for param in params])


@pytest.mark.parametrize("form", [list, np.array, lambda x: torch.tensor(x, dtype=torch.float64)])
def test_each_model_has_its_own_options(form):
    models = [nn.Linear(3, 2) for _ in range(3)]
    alone = copy.deepcopy(models)
    optimizer = MultiModelOptimizer(
        models,
        lr=form([0.1, 0.2, 0.3]),
        betas={"0": (0.5, 0.6)},
        weight_decay={"1": 0.3, "2": 0.1},
        overrides={"1.*": {"lr": 0.05}},
    )
    others = [
        torch.optim.AdamW(alone[0].parameters(), 0.1, (0.5, 0.6), weight_decay=0),
        torch.optim.AdamW(alone[1].parameters(), 0.05, weight_decay=0.3),
        torch.optim.AdamW(alone[2].parameters(), 0.3, weight_decay=0.1),
    ]
    for _ in range(3):
        give_grads(params_of(optimizer), [p for other in others for p in params_of(other)])
        for each in (optimizer, *others):
            each.step()
    torch.testing.assert_close(*([m.state_dict() for m in each] for each in (models, alone)))


def test_a_list_is_one_value_where_the_option_is_a_tuple():
    optimizer = MultiModelOptimizer([net(), net()], betas=[0.5, 0.6], clip_grad_norm=[1, None])
    assert [tuple(group["betas"]) for group in optimizer.param_groups] == [(0.5, 0.6)] * 2
    assert optimizer.clip_grad_norm == {"0": 1, "1": None}


def test_common_tensors_take_the_default_or_a_value_of_their_own():
    trunk = nn.Linear(2, 2)
    models = [nn.Sequential(trunk, nn.Linear(2, 2)) for _ in range(2)]
    optimizer = MultiModelOptimizer(models, {"0": 0.1, "(common)": 0.5}, eps=[0.1, 0.2])
    found = {g["model_name"]: (g["lr"], g["eps"]) for g in optimizer.param_groups}
    assert found == {None: (0.5, 1e-8), "0": (0.1, 0.1), "1": (1e-3, 0.2)}


def test_only_a_dict_shares_unless_asked():
    models = {name: net() for name in "ab"}
    forms = models, nn.ModuleDict(models), list(models.values()), mmopt.Stack(models)
    assert [MultiModelOptimizer(form).sharing_ratio for form in forms] == [0.2, 0.2, 0, 0]


@pytest.mark.parametrize("how", ["rule", "override", "add_model"])
def test_muon_sorts_a_whole_module_as_muon_groups_does(how):
    alone = copy.deepcopy(model := net())
    options = {"lr": 0.02, "weight_decay": 0.1}
    if how == "rule":
        optimizer = MultiModelOptimizer([model], rule="muon", **options)
    elif how == "override":
        optimizer = MultiModelOptimizer([model], overrides={"0.*": {"rule": "muon"}}, **options)
    else:
        optimizer = MultiModelOptimizer([net()], **options)
        optimizer.add_model("new", model, rule="muon")
    other = mmopt.Muon(mmopt.muon_groups(alone), **options)
    for _ in range(3):
        give_grads(list(model.parameters()), list(alone.parameters()))
        optimizer.step(), other.step()
    torch.testing.assert_close(model.state_dict(), alone.state_dict())


def test_a_rule_for_named_tensors_wins_over_muons_sorting():
    overrides = {"*.3.weight": {"rule": "muon"}, "*.0.weight": {"rule": "sgd"}}
    optimizer = MultiModelOptimizer([net()], rule="muon", overrides=overrides)
    rules = {n: optimizer.rule_of(g).name for g in optimizer.param_groups for n in g["param_names"]}
    assert [rules[f"{layer}.weight"] for layer in range(4)] == ["sgd", "adamw", "muon", "muon"]


def test_losses_as_a_vector():
    optimizer = MultiModelOptimizer([net(), net()])
    optimizer.log_metrics(torch.tensor([1.0, 2.0], requires_grad=True))
    optimizer.log_metrics([3, 4])
    with pytest.raises(ValueError, match="one number for each of the 2 models"):
        optimizer.log_metrics(torch.ones(3))
    assert optimizer.model_losses == {"0": [1, 3], "1": [2, 4]}


@pytest.mark.parametrize(
    "options",
    [
        {"clip_grad_norm": 1.0, "ema_decay": 0.9, **ADAM},
        {"gradient_accumulation_steps": 2, **ADAM},
        {"rule": "lookahead", "k": 2, **ADAM},
        {"rule": "muon", "lr": 0.01},
    ],
    ids=["clip", "window", "lookahead", "muon"],
)
@pytest.mark.filterwarnings("error")
def test_a_paused_model_stays_as_it_is_and_the_others_go_on_without_it(target, options):
    models = [make_params([(5, 3), (4, 4)], target.device) for _ in range(3)]
    optimizer = multi(models, target, sync_frequency=2, **options)

    def steps(count, *optimizers, poisoned=()):
        for _ in range(count):
            give_grads(params_of(optimizer))
            for other in optimizers[1:]:
                for param, twin in zip(params_of(optimizer), params_of(other), strict=False):
                    twin.grad = param.grad.clone()
            for param in poisoned:
                param.grad.fill_(torch.nan)
            for each in optimizers:
                each.step()

    steps(2, optimizer)
    without = copy.deepcopy(optimizer)
    without.remove_model("c")
    optimizer.pause_model("c")
    before = state_of(optimizer, models[2])
    steps(4, optimizer, without, poisoned=models[2])
    for each in (optimizer, without):
        each.synchronize_similar_parameters()
    assert_same(state_of(optimizer, models[2]), before)
    torch.testing.assert_close(params_of(optimizer)[:4], params_of(without))
    assert optimizer.paused == {"c"} and optimizer.skipped_steps["c"] == 0
    optimizer.resume_model("c")
    steps(2, optimizer)
    assert not optimizer.paused and not models[2][0].equal(before[0][0])


def test_a_paused_member_of_a_stack_keeps_its_buffers_through_a_checkpoint():
    stack, batches = mmopt.Stack([net() for _ in range(3)]), torch.randn(3, 8, 4)
    train(optimizer := MultiModelOptimizer(stack, 0.1), stack, batches)
    resumed = MultiModelOptimizer(twin := copy.deepcopy(stack), 0.1)
    unpaused = through_disk(optimizer.state_dict())
    optimizer.pause_model("1")
    resumed.load_state_dict(through_disk(optimizer.state_dict()))
    before = copy.deepcopy(stack["1"].state_dict())
    for each, models in ((optimizer, stack), (resumed, twin)):
        train(each, models, batches)
        assert each.paused == {"1"} and models.fallback is None
        assert_same(models["1"].state_dict(), before)
    assert_same(stack.state_dict(), twin.state_dict())
    resumed.load_state_dict(unpaused)
    train(resumed, twin, batches)
    assert not resumed.paused and twin["1"][1].num_batches_tracked == 6
    optimizer.remove_model("1")
    assert not optimizer.paused
    with pytest.raises(ValueError, match="no model '1'"):
        optimizer.pause_model("1")


@pytest.mark.parametrize("way_out", ["pause_model", "remove_model"])
@pytest.mark.parametrize("container", [nn.ModuleDict, mmopt.Stack])
@pytest.mark.parametrize(("clip", "unscales"), [(None, False), (1.0, False), (None, True)])
def test_a_diverged_model_is_named_and_then_stops_nobody(way_out, container, clip, unscales):
    models = container({name: nn.Linear(4, 2) for name in ("good", "bad")})
    alone, x = nn.ModuleDict({"good": copy.deepcopy(models["good"])}), torch.randn(8, 4)
    options = {"lr": 0.1, "rule": "sgd", "clip_grad_norm": clip, "sharing_ratio": 0}
    optimizer, scaler = MultiModelOptimizer(models, **options), torch.amp.GradScaler("cpu")
    with torch.no_grad():
        models["bad"].weight.fill_(torch.nan)

    def steps(count):
        for _ in range(count):
            optimizer.zero_grad()
            backward(models, x, scaler)
            if unscales:
                scaler.unscale_(optimizer)
            try:
                scaler.step(optimizer)
            finally:
                scaler.update()

    with pytest.raises(RuntimeError, match="gradients of 'bad' overflow"):
        steps(30)
    getattr(optimizer, way_out)("bad")
    scale = scaler.get_scale()
    steps(3)
    train(MultiModelOptimizer(alone, **options), alone, [x] * 3)
    assert scaler.get_scale() == scale > 2**-8
    torch.testing.assert_close(models["good"].state_dict(), alone["good"].state_dict())


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_diverged_model_is_named_under_accumulation_and_lookahead_too(wrapped):
    models, scaler = nn.ModuleDict({n: nn.Linear(4, 2) for n in "ab"}), torch.amp.GradScaler("cpu")
    inner = MultiModelOptimizer(models, gradient_accumulation_steps=1 if wrapped else 2)
    optimizer = mmopt.Lookahead(inner) if wrapped else inner
    models["b"].bias.data.fill_(torch.inf)
    before = models["a"].weight.detach().clone()
    for call in range(22):
        optimizer.zero_grad()
        backward(models, torch.randn(8, 4), scaler)
        if call == 19:
            with pytest.raises(RuntimeError, match="gradients of 'b' overflow"):
                scaler.step(optimizer)
            inner.pause_model("b")
        else:
            scaler.step(optimizer)
        scaler.update()
    assert not hasattr(optimizer, "grad_scale") and not hasattr(inner, "grad_scale")
    assert scaler.get_scale() == 2**-4 and (models["a"].weight != before).all()


def test_a_dropped_optimizer_leaves_no_hook_on_a_paused_model():
    models, scaler = nn.ModuleDict({n: nn.Linear(4, 2) for n in "ab"}), torch.amp.GradScaler("cpu")
    (optimizer := MultiModelOptimizer(models)).pause_model("b")
    backward(models, torch.randn(8, 4), scaler)
    scaler.step(optimizer)
    del optimizer
    gc.collect()
    (models["b"].bias.sum() * torch.inf).backward()
    assert models["b"].bias.grad.isinf().all()
