"""Bad arguments get an error that names the cause, and change nothing."""

import math

import pytest
import torch
from helpers import give_grads, make_params, multi, params_of
from reference import assert_same, snapshot
from torch import nn

import mmopt

ERRORS = (TypeError, ValueError, RuntimeError)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("adamw", {"lr": -1}, "lr must be .* not -1"),
        ("adamw", {"lr": math.nan}, "lr must be .* not nan"),
        ("adamw", {"lr": "1e-3"}, "lr must be .* not '1e-3'"),
        ("adamw", {"lr": torch.ones(2)}, "Tensor lr must be 1-element"),
        ("adamw", {"betas": (0.9, 1)}, r"betas\[1\] must be .* below 1"),
        ("adamw", {"betas": 0.9}, "betas must be a tuple of 2"),
        ("adamw", {"amsgrad": "no"}, "amsgrad must be True or False"),
        ("adamw", {"clip_grad_norm": 0}, "clip_grad_norm must be .* above 0"),
        ("adamw", {"state_dtype": torch.float16}, "state_dtype must be one of"),
        ("adamw", {"backend": "gpu"}, "backend must be .* not 'gpu'"),
        ("adamw", {"momentum": 0.9}, "'momentum'; its options are lr, betas"),
        ("sgd", {"nesterov": True}, "Nesterov momentum requires"),
        ("fusedlamb", {"amsgrad": True}, "no AMSGrad"),
        ("qhm", {"weight_decay_type": "both"}, "weight_decay_type must be one of"),
        ("ranger", {"k": 1.5}, "k must be an integer"),
        ("aggmo", {"betas": (0.5, 0.5)}, "betas must all differ"),
        ("adafactor", {"relative_step": False}, "lr must be given"),
        ("lookahead", {"k": 0}, "k must be an integer of 1 or more"),
        ("lookahead", {"base": "lookahead"}, "not a rule"),
        ("adamww", {}, "the nearest are adamw"),
    ],
)
def test_rule_options(name, options, message):
    with pytest.raises(ERRORS, match=message):
        mmopt.create(name, make_params([(2,)]), **options)
    with pytest.raises(ERRORS, match=message):
        mmopt.MultiModelOptimizer({"a": nn.Linear(1, 1)}, rule=name, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": {}}, "models is empty"),
        ({"models": nn.Linear(1, 1)}, "models must map names"),
        ({"models": {1: nn.Linear(1, 1)}}, "keys of models"),
        ({"models": {"a": nn.Linear(1, 1).parameters()}}, r"models\['a'\] .* named_parameters"),
        ({"models": {"a": nn.ReLU()}}, "no floating-point parameters"),
        ({"model_weights": {"z": 1}}, r"model_weights names \['z'\]"),
        ({"model_weights": {"a": -1}}, r"model_weights\['a'\] must be"),
        ({"model_weights": {"a": 0, "b": 0}}, "all 0"),
        ({"model_weights": [1, 2]}, "model_weights must map"),
        ({"sharing_ratio": 1.5}, "sharing_ratio must be from 0 to 1"),
        ({"sync_ratio": math.nan}, "sync_ratio must be"),
        ({"sync_frequency": 0}, "sync_frequency must be"),
        ({"grad_sync_frequency": 2.0}, "grad_sync_frequency must be an integer"),
        ({"gradient_accumulation_steps": 0}, "gradient_accumulation_steps must be"),
        ({"warmup_steps": -1}, "warmup_steps must be"),
        ({"match": "shape"}, "match must be"),
        ({"reduction": "max"}, "reduction must be"),
        ({"overrides": {"*.Bias": {"lr": 0}}}, r"'\*.Bias' matches no"),
        ({"overrides": {"*": {"rate": 0}}}, r"sets \['rate'\]"),
        ({"overrides": {"*": {"lr_factor": -1}}}, "lr_factor must be"),
        ({"overrides": {"*": {"lr_scale": 1}}}, r"sets \['lr_scale'\]"),
        ({"lr": [0.1, 0.2, 0.3]}, "one for each of the 2 models, not 3"),
        ({"lr": {"z": 0.1}}, r"lr names \['z'\]"),
        ({"lr": [0.1, -1]}, "lr must be"),
        ({"momentum": {"a": 0.9}}, "AdamW: .*'momentum'"),
        ({"rule": "sgd", "betas": (0.9, 0.99)}, "SGD: .*'betas'"),
    ],
)
def test_multi_model_options(options, message):
    with pytest.raises(ERRORS, match=message):
        mmopt.MultiModelOptimizer(
            **{"models": {"a": nn.Linear(1, 1), "b": nn.Linear(1, 1)}, **options}
        )


def step_with(optimizer, key, value):
    group = optimizer.param_groups[-1]
    old, group[key] = group[key], value
    try:
        optimizer.step()
    finally:
        group[key] = old


CALLS = {
    "lr is NaN": lambda o: step_with(o, "lr", math.nan),
    "lr must be a number, not None": lambda o: step_with(o, "lr", None),
    "eps must be a number": lambda o: step_with(o, "eps", "small"),
    "betas must be a tuple": lambda o: step_with(o, "betas", 0.9),
    "betas must have more": lambda o: step_with(o, "betas", (0.9,)),
    "state_dtype must be": lambda o: step_with(o, "state_dtype", torch.int16),
    "sharing_ratio must be": lambda o: setattr(o, "sharing_ratio", -0.1),
    "clip_grad_norm must be": lambda o: setattr(o, "clip_grad_norm", -1),
    "losses names 'z'": lambda o: o.log_metrics({"a": 1.0, "z": 1.0}),
    "must be one number": lambda o: o.log_metrics({"a": 1.0, "b": torch.ones(2)}),
    "more than one parameter group": lambda o: o.add_param_group({"params": params_of(o)[:1]}),
    "weight_decay must be": lambda o: o.add_param_group(
        {"params": make_params([(1,)]), "weight_decay": -1}
    ),
    "total_steps must be": lambda o: mmopt.MultiModelScheduler(o, 0),
    "model_schedule_weights names": lambda o: mmopt.MultiModelScheduler(o, 9, 1, 0.1, {"z": 1}),
    "division by zero": lambda o: o.step(lambda: 1 / 0),
}


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("message", CALLS)
def test_a_call_that_raises_has_changed_nothing(message, accumulation):
    optimizer = multi([make_params([(3,)]) for _ in "ab"], gradient_accumulation_steps=accumulation)
    for _ in range(2):  # before any state exists, and after
        give_grads(params_of(optimizer))
        before = snapshot(optimizer)
        with pytest.raises((*ERRORS, ZeroDivisionError), match=message):
            CALLS[message](optimizer)
        assert_same(snapshot(optimizer), before)
        assert all(param.grad is not None for param in params_of(optimizer))
        optimizer.step()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_named_backend_that_cannot_run_says_why():
    assert "cuda" not in mmopt.backends()
    with pytest.raises(RuntimeError, match=r"backend 'cuda' cannot run: .*(no NVIDIA GPU|nvcc)"):
        mmopt.AdamW(make_params([(1,)]), backend="cuda")


@pytest.mark.parametrize(
    "edit",
    [{"clip_grad_norm": 1e-3}, {"backend": "triton"}, {"amsgrad": "no"}, {"master_weights": "yes"}],
    ids=str,
)
def test_an_edited_group_is_checked_as_a_new_one_is(edit):
    give_grads(params := make_params([(4,)]))
    (optimizer := mmopt.AdamW(params)).step()
    optimizer.param_groups[0].update(edit)
    before = snapshot(optimizer)
    with pytest.raises((TypeError, ValueError), match=next(iter(edit))):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, mmopt.Lookahead])
def test_an_optimizer_tells_which_backends_ran(wrap):
    give_grads(params := make_params([(4,)], dtype=torch.float64))
    optimizer = wrap(mmopt.AdamW(params))
    assert optimizer.backends_used == set()
    optimizer.step()
    assert (optimizer.backend, optimizer.backends_used) == ("auto", {"torch"})
    with pytest.raises(AttributeError):
        optimizer.backend = "cpu"
