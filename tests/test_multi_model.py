"""MultiModelOptimizer's groups, buckets, schedules and reports."""

import copy
import json
import logging
import math
import warnings

import pytest
import torch
from helpers import copies, give_grads, make_params, multi, params_of, through_disk
from reference import assert_same, snapshot
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import mmopt
from mmopt import MultiModelOptimizer, MultiModelScheduler


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 2))


def relatives(count=2):
    first = mlp()
    return {name: copy.deepcopy(first) for name in "abc"[:count]}


def with_names(*names):
    return [(name, nn.Parameter(torch.ones(2))) for name in names]


def test_without_sharing_models_train_as_under_separate_optimizers():
    ours = [make_params([(5, 3), (7,)]) for _ in range(3)]
    theirs = [copies(model) for model in ours]
    optimizers = [
        multi(ours, rule="adamw", sharing_ratio=0),
        *(mmopt.AdamW(m, weight_decay=0) for m in theirs),
    ]
    for _ in range(3):
        for pair in zip(ours, theirs, strict=True):
            give_grads(*pair)
        for optimizer in optimizers:
            optimizer.step()
    assert_same(ours, theirs)


def test_defaults_come_from_the_rule():
    defaults = MultiModelOptimizer(relatives()).defaults
    assert [defaults[k] for k in ("lr", "betas", "eps", "weight_decay", "amsgrad")] == [
        1e-3,
        (0.9, 0.999),
        1e-8,
        0,
        False,
    ]
    assert MultiModelOptimizer(relatives(), rule="Yogi").defaults["lr"] == 1e-2
    assert MultiModelOptimizer(relatives(), sync_every_step=True).sync_frequency == 10


def test_weights_and_rate_scales():
    optimizer = MultiModelOptimizer(
        models := nn.ModuleDict(relatives(3)), model_weights={"a": 7, "b": 0}
    )
    assert optimizer.models == dict(models)
    assert optimizer.model_weights == {"a": 0.875, "b": 0, "c": 0.125}
    assert [groups[0]["lr_factor"] for groups in optimizer.model_param_groups.values()] == [
        1.5,
        0.5,
        0.6875,
    ]


def test_overrides_make_one_group_per_set_of_options():
    overrides = {
        "*.bias": {"weight_decay": 0},
        "b.*": {"lr": 0.5},
        "b.2.*": {"lr": 0.1, "share": False},
        "a.1.*": {"lr": 0.1},
    }
    optimizer = MultiModelOptimizer(relatives(), lr=0.1, weight_decay=0.2, overrides=overrides)
    keys = ("model_name", "param_names", "lr", "weight_decay", "share")
    assert [[group[key] for key in keys] for group in optimizer.param_groups] == [
        ["a", ["0.weight", "1.weight", "2.weight"], 0.1, 0.2, True],
        ["a", ["0.bias", "1.bias", "2.bias"], 0.1, 0, True],
        ["b", ["0.weight", "1.weight"], 0.5, 0.2, True],
        ["b", ["0.bias", "1.bias"], 0.5, 0, True],
        ["b", ["2.weight"], 0.1, 0.2, False],
        ["b", ["2.bias"], 0.1, 0, False],
    ]
    assert [bucket[0][1] for bucket in optimizer.buckets()] == [
        "0.weight",
        "1.weight",
        "0.bias",
        "1.bias",
    ]


def test_names_match_through_wrappers_and_base_prefixes():
    def headed(prefix):
        model = nn.ModuleDict({prefix: nn.Sequential(nn.Linear(2, 2, bias=False))})
        model.base_model_prefix = prefix
        return model

    wrapped = headed("roberta")
    wrapped["roberta"][0] = checkpoint_wrapper(wrapped["roberta"][0])
    models = {"a": torch.compile(headed("bert")), "b": nn.ModuleDict({"module": wrapped})}
    assert MultiModelOptimizer(models).buckets() == [
        [("a", "bert.0.weight"), ("b", "roberta.0.weight")]
    ]


def test_a_bucket_has_one_tensor_per_model_even_if_names_collide():
    models = {name: with_names("w", "module.w") for name in "ab"}
    assert MultiModelOptimizer(models).buckets() == [
        [("a", n), ("b", n)] for n in ("w", "module.w")
    ]


def test_roles():
    models = {
        "a": with_names(
            "bert.0.query.bias", "bert.1.value.weight", "bert.LayerNorm.weight", "x.fc.w"
        ),
        "b": with_names("roberta.key.weight", "gpt.key.weight", "bert.other.weight", "y.dense.w"),
    }
    assert MultiModelOptimizer(models, match="role").buckets() == [
        [("a", "bert.0.query.bias"), ("a", "bert.1.value.weight"), ("b", "roberta.key.weight")],
        [("a", "bert.LayerNorm.weight"), ("b", "bert.other.weight")],
        [("a", "x.fc.w"), ("b", "y.dense.w")],
    ]


def test_a_matcher_can_leave_tensors_out():
    optimizer = MultiModelOptimizer(
        relatives(), match=lambda model, name, p: name if p.ndim > 1 else None
    )
    assert [bucket[0][1] for bucket in optimizer.buckets()] == ["0.weight", "2.weight"]


def warnings_of(*arguments, then=None, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer = MultiModelOptimizer(*arguments, **options)
        for _ in range(2):
            for key, value in (then or {}).items():
                setattr(optimizer, key, value)
            for param in optimizer.param_groups[0]["params"]:
                param.grad = torch.zeros_like(param)
            optimizer.step()
    return [str(warning.message) for warning in caught]


def test_warnings_are_given_once_and_only_when_they_apply():
    with_loner = {**relatives(), "z": nn.Linear(1, 1)}
    strangers = {"a": mlp(), "b": mlp()}
    assert warnings_of(relatives(), sync_frequency=1) == []
    assert warnings_of(with_loner, sharing_ratio=0) == warnings_of(strangers) == []
    for expected, messages in [
        ("['z'] are in no bucket", warnings_of(with_loner)),
        (
            "['z'] are in no bucket",
            warnings_of(with_loner, sharing_ratio=0, then={"sharing_ratio": 0.1}),
        ),
        ("role", warnings_of(relatives(), match="role", sync_frequency=1)),
    ]:
        assert [expected in message for message in messages] == [True]


@pytest.mark.parametrize(
    ("t", "expected"), [(1, 0.25), (4, 1.0), (10004, 0.5), (19000, 0.1), (42004, 0.1)]
)
def test_the_built_in_schedule(t, expected):
    optimizer = MultiModelOptimizer(
        relatives(), warmup_steps=4, use_cosine_schedule=True, gradient_accumulation_steps=2
    )
    optimizer.step_count = t
    assert optimizer.get_lr_multiplier() == pytest.approx(expected)


@pytest.mark.parametrize("as_rate", [float, torch.tensor])
def test_scheduler_shape_and_weights(as_rate):
    optimizer = MultiModelOptimizer(relatives(), lr=as_rate(2.0))
    scheduler = MultiModelScheduler(optimizer, 6, 2, 0.2, {"b": 0.5})
    rates = []
    for _ in range(9):
        rates.append([float(group["lr"]) for group in optimizer.param_groups])
        optimizer.step()
        scheduler.step()
    shape = [0, 0.5, 1, (1 + math.cos(math.pi / 4)) / 2, 0.5, 0.2, 0.2, 0.2, 0.2]
    assert rates == [pytest.approx([2 * value, value]) for value in shape]


@pytest.mark.parametrize(
    ("losses", "rate"),
    [
        ([9, 4, 3, 2, 1], 0.9 + 0.1 / 2.6),
        ([400, 300, 200, 100], 0.9 + 0.1 / 2.6),
        ([torch.tensor(x) for x in (1.0, 2.0, 3.0, 4.0)], 0.9 + 0.1 * 2.6),
        ([3, 2, 1], 1),
        ([4, 3, math.nan, 1], 1),
        ([0, 0, 0, 0], 1),
    ],
)
def test_convergence_rates(losses, rate):
    optimizer = MultiModelOptimizer(relatives(), lr=1.0)
    scheduler = MultiModelScheduler(optimizer, 10, 0, min_lr_ratio=1)
    scheduler.update_convergence_rates({"a": losses}, window=4)
    optimizer.step()
    scheduler.step()
    assert scheduler.get_last_lr() == pytest.approx([1 / rate, 1])


def test_a_second_schedule_warns():
    with pytest.warns(UserWarning, match="schedule of its own"):
        MultiModelScheduler(MultiModelOptimizer(relatives(), warmup_steps=5), 10, 1)


def test_losses_are_bounded_and_logged(caplog):
    optimizer = MultiModelOptimizer(relatives(), lr=0.5)
    with caplog.at_level(logging.INFO, "mmopt"):
        for step in range(1, 1201):
            optimizer.step()
            optimizer.log_metrics({"a": step, "b": torch.ones(1, requires_grad=True) * 2})
    assert optimizer.model_losses == {"a": list(range(201, 1201)), "b": [2] * 1000}
    assert len(caplog.messages) == 24
    assert caplog.messages[0] == "update 100, a: loss 50.5000, lr 0.5"
    assert not logging.getLogger("mmopt").handlers


@pytest.mark.filterwarnings("ignore:the weights of")
def test_averaged_state_dict():
    a, b = mlp(), mlp()
    for model, batches in ((a, 1), (b, 2)):
        for _ in range(batches):
            model(torch.randn(4, 8))
    merged = MultiModelOptimizer(
        {"a": torch.compile(a), "b": b}, model_weights={"b": 3}
    ).averaged_state_dict(update_bn=False)
    expected = {
        k: 0.25 * v + 0.75 * b.state_dict()[k] if v.ndim else v for k, v in a.state_dict().items()
    }
    torch.testing.assert_close(merged, expected)
    assert merged["1.num_batches_tracked"].data_ptr() != a[1].num_batches_tracked.data_ptr()
    assert not any(value.requires_grad for value in merged.values())


def test_batch_norm_statistics_are_recomputed_for_the_mean_or_it_is_refused():
    models, batches = relatives(), torch.randn(3, 8, 8)
    optimizer = MultiModelOptimizer(models)
    models["b"][0].weight.data += 0.05
    (expected := mlp()).load_state_dict(optimizer.averaged_state_dict())  # They are still equal.
    models["a"](batches[0])
    before = copy.deepcopy(models["a"].state_dict())
    with pytest.raises(ValueError, match=r"'1.running_mean'.* update_bn=batches"):
        optimizer.averaged_state_dict()
    torch.optim.swa_utils.update_bn(batches, expected)
    torch.testing.assert_close(optimizer.averaged_state_dict(batches), expected.state_dict())
    torch.testing.assert_close(optimizer.averaged_state_dict(iter(batches)), expected.state_dict())
    with pytest.raises(ValueError, match="no batches"):
        optimizer.averaged_state_dict(iter([]))
    assert_same(models["a"].state_dict(), before)


def test_averaging_uses_master_weights():
    models = [[torch.ones(1, dtype=torch.bfloat16, requires_grad=True)] for _ in "ab"]
    optimizer = multi(models, rule="sgd", lr=2**-7, sharing_ratio=0, master_weights=True)
    for (param,), ulps in zip(models, (0.375, 0.875), strict=True):
        param.grad = torch.full_like(param, -ulps)
    optimizer.step()
    # The visible weights are 0 and 1 steps above 1, whose mean would round to even, down.
    assert optimizer.averaged_state_dict()["p0"].item() == 1 + 2**-7


def test_models_that_differ_are_not_averaged():
    models = relatives(3)
    models["c"][2] = nn.Linear(16, 3)
    with pytest.raises(
        ValueError, match=r"'2.weight' is .*\(2, 16\) in 'a', and .*\(3, 16\) in 'c'"
    ):
        MultiModelOptimizer(models).averaged_state_dict()


def test_summary():
    models = {**relatives(), "z": mlp()}
    lines = (
        MultiModelOptimizer(models, 0.5, overrides={"z.*": {"lr": 2}, "*.2.*": {"share": False}})
        .summary()
        .splitlines()
    )
    assert lines[0] == "adamw, 4 buckets; sharing 0.2 every 1; no sync"
    related, stranger = lines[2].split(), lines[4].split()
    assert related[:3] + related[4:] == ["a", "210", "83.8%", "0.333", "0.5", "cpu"]
    assert float(related[3]) > 0.6 > 0.3 > abs(float(stranger[3]))
    assert stranger[5] == "2"


@pytest.mark.parametrize("clip", [None, 1.0])
def test_metrics(clip):
    models = [[torch.full((4,), value, requires_grad=True)] for value in (0.0, 4.0)]
    optimizer = multi(models, lr=0, clip_grad_norm=clip, model_weights={"a": 3})
    for param in params_of(optimizer):
        param.grad = torch.ones(4) * 3
    optimizer.step()
    for loss in (1.0, 2.0):
        optimizer.log_metrics({"a": loss})
    assert json.loads(json.dumps(optimizer.metrics())) == {
        "loss/a": 1.5,
        "lr/a": 0,
        "grad_norm/a": 6,
        "updates_sat_out/a": 0,
        "distance/a": 2,
        "lr/b": 0,
        "grad_norm/b": 6,
        "updates_sat_out/b": 0,
        "distance/b": 6,
    }


def factors(optimizer):
    return [group["lr_factor"] for group in optimizer.param_groups]


def test_a_default_rate_factor_follows_the_weights_through_a_checkpoint():
    def make():
        return MultiModelOptimizer(relatives(3), overrides={"b.*": {"lr_factor": 1.0}})

    optimizer = make()
    optimizer.param_groups[2]["lr_factor"] = 0.25
    optimizer.model_weights = {"a": 0}
    optimizer.clip_grad_norm, optimizer.sync_frequency = 0.5, 7
    assert factors(optimizer) == [0.5, 1, 0.25]
    (resumed := make()).load_state_dict(through_disk(optimizer.state_dict()))
    assert resumed.model_weights == optimizer.model_weights
    assert (resumed.clip_grad_norm, resumed.sync_frequency) == (0.5, 7)
    resumed.model_weights = {}
    assert factors(resumed) == [1, 1, 0.25]
    with pytest.raises(ValueError, match="lr_factor, not lr_scale"):
        resumed.add_param_group({"params": make_params([(1,)]), "lr_scale": 0.5})


def test_a_glob_that_starts_with_a_name_is_for_that_model():
    rates = {"lr=0.1": 0.1, "lr=0": 0, "lr[2]": 2}
    overrides = {f"{name}.*": {"lr": rate} for name, rate in rates.items()}
    optimizer = MultiModelOptimizer({name: mlp() for name in rates}, overrides=overrides)
    assert {group["model_name"]: group["lr"] for group in optimizer.param_groups} == rates


def test_edits_that_would_be_ignored_are_refused():
    optimizer = MultiModelOptimizer(models := relatives())
    del models["a"]
    assert list(optimizer.models) == ["a", "b"]
    for view in (optimizer.models, optimizer.model_weights):
        with pytest.raises(TypeError, match="read-only"):
            view["a"] = 1
    with pytest.raises(ValueError, match="reduction must be"):
        optimizer.reduction = "max"
    with pytest.raises(ValueError, match="more than total_steps"):
        MultiModelScheduler(optimizer, 10)


def test_averaging_keeps_a_submodule_called_module():
    model = nn.Sequential(nn.ModuleDict({"module": nn.Linear(2, 2)}))
    models = {"a": nn.DataParallel(model), "b": copy.deepcopy(model)}
    assert list(MultiModelOptimizer(models).averaged_state_dict()) == list(model.state_dict())


@pytest.mark.filterwarnings("error")
def test_a_few_weights_are_too_few_to_call_models_strangers():
    models = {name: nn.Linear(8, 1) for name in "abc"}
    assert mmopt.MultiModelOptimizer(models).averaged_state_dict().keys() == {"weight", "bias"}


def test_strangers_warn_when_averaged():
    models = {name: nn.Linear(32, 32) for name in "abcde"}
    with pytest.warns(UserWarning, match=r"\['a', 'b', 'c'\] and 2 more are uncorrelated"):
        MultiModelOptimizer(models).averaged_state_dict()


def test_a_long_window_of_bfloat16_gradients_is_summed_exactly():
    (param,) = params = [torch.zeros(1, dtype=torch.bfloat16, requires_grad=True)]
    optimizer = multi([params], rule="sgd", lr=1, gradient_accumulation_steps=320)
    for _ in range(320):
        param.grad = torch.ones_like(param)
        optimizer.step()
    assert param.item() == -320


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("lr", [0, 1])
def test_a_window_takes_sparse_gradients_only_if_the_rule_does(backend, lr):
    table = nn.Embedding.from_pretrained(torch.zeros(2, 1), freeze=False, sparse=True)
    options = {"lr": lr, "backend": backend, "gradient_accumulation_steps": 2}
    adam, sgd = (MultiModelOptimizer([table], rule=rule, **options) for rule in ("adam", "sgd"))
    for _ in range(2):
        table(torch.tensor([1])).backward()
        with pytest.raises(RuntimeError, match=r"'0.weight' .* does not support sparse"):
            adam.step()
        sgd.step()
    assert table.weight.tolist() == [[0], [-2 * lr]]


def test_an_overflow_drops_one_batch_without_zero_grad():
    param = torch.zeros(1, requires_grad=True)
    optimizer = multi([[param]], rule="sgd", lr=1, gradient_accumulation_steps=2)
    scaler = torch.amp.GradScaler("cpu")
    for grad in (math.inf, 1, 2, 4):
        scaler.scale(param.sum() * grad).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (param.item(), optimizer.step_count) == (-7, 2)


@pytest.mark.parametrize("options", [{"gradient_accumulation_steps": 2}, {"rule": "lookahead"}])
def test_a_distributed_checkpoint_before_the_first_step_changes_nothing(options):
    roots = [nn.ModuleDict(relatives())]
    roots.append(copy.deepcopy(roots[0]))
    optimizers = [MultiModelOptimizer(root, warmup_steps=3, **options) for root in roots]
    get_optimizer_state_dict(roots[0], optimizers[0])
    for _ in range(6):
        give_grads(*map(params_of, optimizers))
        for optimizer in optimizers:
            optimizer.step()
    assert_same(*map(snapshot, optimizers))


def test_averaged_keys_leave_out_wrappers_inside_wrappers():
    def model():
        wrapped = checkpoint_wrapper(nn.DataParallel(nn.Linear(2, 2, bias=False)))
        return nn.ModuleDict({"a": wrapped, "module": nn.Linear(2, 2, bias=False)})

    averaged = mmopt.MultiModelOptimizer([model(), model()]).averaged_state_dict()
    assert list(averaged) == ["a.weight", "module.weight"]
