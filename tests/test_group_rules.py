"""A rule for each group."""

import copy
import pickle

import pytest
import torch
from helpers import backends_used, copies, give_grads, make_params, multi, params_of, through_disk
from torch.optim import lr_scheduler

import mmopt
from mmopt.rules import rule

SHAPES = [(5, 4), (7,), (3, 2)]


@rule("velocity")
def heavy(x, lr=0.1, drag=0.5):
    x.velocity = drag * x.velocity + x.grad
    x.param -= lr * x.velocity


class Heavy(mmopt.RuleOptimizer):
    rule = heavy


def assert_close(ours, theirs):
    torch.testing.assert_close(
        [p.detach().cpu().double() for p in ours], [p.detach() for p in theirs], rtol=0, atol=5e-6
    )


def twins(target=None):
    ours = make_params(SHAPES, target.device if target else "cpu")
    return ours, copies(ours, torch.float64, "cpu")


def three_rules(params, **options):
    groups = [
        {"params": params[:1]},
        {"params": params[1:2], "rule": "SGD", "momentum": 0.8},
        {"params": params[2:], "rule": mmopt.RMSprop},
    ]
    return mmopt.AdamW(groups, 0.02, eps=1e-3, **options)


def test_each_group_follows_its_rule_under_one_norm(target):
    ours, theirs = twins(target)
    optimizer = three_rules(ours, clip_grad_norm=1.0, backend=target.backend)
    others = [
        torch.optim.AdamW(theirs[:1], 0.02, eps=1e-3),
        torch.optim.SGD(theirs[1:2], 0.02, momentum=0.8),
        torch.optim.RMSprop(theirs[2:], 0.02, eps=1e-3),
    ]
    for _ in range(3):
        give_grads(ours, theirs)
        torch.nn.utils.clip_grad_norm_(theirs, 1.0)
        for each in (optimizer, *others):
            each.step()
    assert_close(ours, theirs)
    assert backends_used(optimizer) == {target.backend}


def test_a_group_has_its_rules_defaults_and_the_options_that_were_given():
    a, b, c = make_params(SHAPES)
    optimizer = mmopt.AdamW([a], lr=0.5, state_dtype="bfloat16")
    optimizer.add_param_group(lion := {"params": [b], "rule": mmopt.Lion})
    optimizer.add_param_group({"params": [c], "rule": "adam"})
    assert optimizer.param_groups[1] is lion and lion["rule"] == "lion"
    assert (lion["lr"], lion["betas"], lion["weight_decay"]) == (0.5, (0.9, 0.99), 0)
    assert lion["state_dtype"] == "bfloat16" and not {"eps", "amsgrad"} & lion.keys()
    assert optimizer.param_groups[2]["decoupled_weight_decay"] is False


@pytest.mark.parametrize(
    "group, options, message",
    [
        ({"rule": "adamww"}, {}, "the nearest are adamw"),
        ({"rule": torch.optim.SGD}, {}, "RuleOptimizer subclass"),
        ({"rule": "lookahead"}, {}, "whole optimizer"),
        ({"rule": "adamwschedulefree"}, {}, "needs its own train"),
        ({"rule": "sgd", "momentum": -1}, {}, "momentum must be"),
        ({"rule": "sgd", "nesterov": True}, {}, "(?i)nesterov"),
        ({"rule": "lion"}, {"maximize": True}, "no option maximize"),
    ],
)
def test_a_bad_rule_is_refused(group, options, message):
    a, b, _ = make_params(SHAPES)
    optimizer = mmopt.AdamW([a], **options)
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.add_param_group({"params": [b], **group})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("host", ["adamw", "aggmo", "fusedlamb", "adamwschedulefree", "lookahead"])
def test_a_run_resumes_from_disk_and_from_copies(host):
    def make(params):
        rules = [None, Heavy, "nadam"]
        return mmopt.create(
            host, [{"params": [p], "rule": r} for p, r in zip(params, rules, strict=True)]
        )

    first = make(params := make_params(SHAPES))
    give_grads(params)
    first.step()
    (loaded := make(copies(params))).load_state_dict(through_disk(first.state_dict()))
    runs = [first, loaded, copy.deepcopy(first), pickle.loads(pickle.dumps(first))]
    give_grads(*map(params_of, runs))
    for run in runs:
        run.step()
        assert all(map(torch.equal, params_of(run), params))
    assert loaded.param_groups[1]["rule"] is Heavy
    assert "velocity" in getattr(loaded, "optimizer", loaded).state[params_of(loaded)[1]]


def test_a_checkpoint_of_other_rules_is_refused():
    params = make_params(SHAPES)
    mixed, plain = three_rules(params), mmopt.AdamW([{"params": [p]} for p in params])
    for source, destination in ((mixed, plain), (plain, mixed)):
        with pytest.raises(ValueError, match="saved by the rule"):
            destination.load_state_dict(source.state_dict())
    assert [group.get("rule") for group in mixed.param_groups] == [None, "sgd", "rmsprop"]


@pytest.mark.parametrize("host", ["Adam", "SGD"])
@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr_scheduler.OneCycleLR(o, 0.1, 10),
        lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2),
    ],
)
def test_a_scheduler_cycles_each_rules_own_momentum(host, schedule):
    ours, theirs = twins()
    names = ["Adam", "SGD", "Adagrad"]
    optimizer = getattr(mmopt, host)(
        [{"params": [p], "rule": n} for p, n in zip(ours, names, strict=True)]
    )
    others = [getattr(torch.optim, n)([p]) for p, n in zip(theirs, names, strict=True)]
    schedulers = [*map(schedule, [optimizer, *others[:2]])]
    for _ in range(5):
        give_grads(ours, theirs)
        others[2].param_groups[0]["lr"] = optimizer.param_groups[2]["lr"]
        for each in (optimizer, *others, *schedulers):
            each.step()
    assert_close(ours, theirs)


def test_adamw_follows_decoupled_weight_decay_at_any_time(target):
    ours, theirs = twins(target)
    options = {"lr": 0.1, "weight_decay": 0.5, "eps": 1e-3}
    pair = [
        mmopt.AdamW(ours[:2], backend=target.backend, **options),
        torch.optim.AdamW(theirs[:2], **options),
    ]
    for optimizer, params in zip(pair, (ours, theirs), strict=True):
        optimizer.add_param_group({"params": params[2:], "decoupled_weight_decay": False})
    for decoupled in (True, False, True, False):
        give_grads(ours, theirs)
        for optimizer in pair:
            optimizer.param_groups[0]["decoupled_weight_decay"] = decoupled
            optimizer.step()
    assert_close(ours, theirs)
    resumed = mmopt.AdamW([{"params": ours[:2]}, {"params": ours[2:]}])
    resumed.load_state_dict(pair[0].state_dict())
    assert not any(group["decoupled_weight_decay"] for group in resumed.param_groups)


def test_overrides_name_rules(target):
    models = [make_params(SHAPES, target.device) for _ in range(2)]
    alone = [copies(model, torch.float64, "cpu") for model in models]
    overrides = {"*.p1": {"rule": "sgd"}, "b.*": {"rule": mmopt.SGD}, "b.p0": {"momentum": 0.5}}
    optimizer = multi(models, target, sharing_ratio=0, overrides=overrides)
    common = {"lr": 0.01, "weight_decay": 0.1}
    others = [
        torch.optim.AdamW(alone[0][::2], eps=1e-3, **common),
        torch.optim.SGD([alone[0][1], *alone[1][1:]], **common),
        torch.optim.SGD(alone[1][:1], momentum=0.5, **common),
    ]
    for _ in range(3):
        for pair in zip(models, alone, strict=True):
            give_grads(*pair)
        for each in (optimizer, *others):
            each.step()
        optimizer.load_state_dict(through_disk(optimizer.state_dict()))
    for pair in zip(models, alone, strict=True):
        assert_close(*pair)


def test_a_model_joins_with_its_own_rule():
    optimizer = multi([make_params([(2, 2)])], sharing_ratio=0)
    optimizer.add_model("new", model := torch.nn.Linear(2, 2), rule="sgd", momentum=0.5)
    give_grads(params_of(optimizer))
    optimizer.step()
    assert optimizer.state[model.weight].keys() == {"momentum_buffer"}
    with pytest.raises(ValueError, match=r"sets \['betas'\]"):
        optimizer.add_model("bad", torch.nn.Linear(2, 2), rule="sgd", betas=(0.9, 0.99))


def test_a_group_with_a_rule_keeps_the_8_bit_state_of_its_class():
    params = make_params([(64, 64), (64, 64)])
    rules = [
        {"params": [p], "rule": name} for p, name in zip(params, ("adamw", "lion"), strict=True)
    ]
    give_grads(params)
    (optimizer := mmopt.AdamW8bit(rules)).step()
    assert [optimizer.state[param]["exp_avg"].dtype for param in params] == [torch.uint8] * 2
