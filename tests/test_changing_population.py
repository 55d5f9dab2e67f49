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
        lambda o: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o, total_iters=4), lr_scheduler.StepLR(o, 1)], [5]
        ),
        lambda o: MultiModelScheduler(o, 9, 2),
    ],
)
def test_schedulers_keep_giving_each_model_its_own_rate(schedule):
    whole, changing = (sweep({name: net() for name in names}) for names in ("abc", "ab"))
    schedulers = [schedule(whole), schedule(changing)]
    for step in range(7):
        if step == 3:
            changing.remove_model("a", schedulers=schedulers[1:])
            changing.add_model("c", net(), lr=RATES["c"], schedulers=schedulers[1:])
        for name, (group,) in changing.model_param_groups.items():
            assert group["lr"] == pytest.approx(whole.model_param_groups[name][0]["lr"])
        for scheduler in schedulers:
            scheduler.optimizer.step()
            scheduler.step()


def test_timms_schedulers_follow_too():
    from timm.scheduler import CosineLRScheduler

    optimizer = sweep({name: net() for name in "ab"})
    scheduler = CosineLRScheduler(optimizer, 4, warmup_t=2, warmup_lr_init=0.1)
    optimizer.remove_model("a", schedulers=[scheduler])
    optimizer.add_model("c", net(), lr=RATES["c"], schedulers=[scheduler])
    for epoch, rates in ((2, [0.1, 0.15]), (1, [0.15, 0.2])):
        scheduler.step(epoch)
        assert [group["lr"] for group in optimizer.param_groups] == pytest.approx(rates)


def test_a_warm_up_that_ends_below_the_rate_keeps_its_slope():
    from timm.scheduler import TanhLRScheduler

    changed, whole = (sweep({name: net() for name in names}) for names in ("ab", "bc"))
    schedulers = [TanhLRScheduler(each, 20, warmup_t=12) for each in (changed, whole)]
    changed.add_model("c", net(), lr=RATES["c"], schedulers=schedulers[:1])
    changed.remove_model("a", schedulers=schedulers[:1])
    for scheduler in schedulers:
        scheduler.step(7)
    ours, expected = ([group["lr"] for group in each.param_groups] for each in (changed, whole))
    assert ours == pytest.approx(expected)


def test_an_optimizer_that_was_made_and_changed_in_inference_mode_trains():
    models, optimizers = [first := {name: net() for name in "abc"}, copy.deepcopy(first)], []
    for each, is_inference in zip(models, (True, False), strict=True):
        with torch.inference_mode(is_inference):
            optimizer = sweep({n: each[n] for n in "ab"}, backend="torch", clip_grad_norm=1.0)
        optimizers.append(optimizer)
    train(*optimizers)
    for optimizer, each, is_inference in zip(optimizers, models, (True, False), strict=True):
        with torch.inference_mode(is_inference):
            optimizer.add_model("c", each["c"])
            optimizer.remove_model("a")
    train(*optimizers)
    assert_same(*map(params_of, optimizers))


def test_no_model_takes_the_name_of_the_common_tensors():
    optimizer = sweep({"a": net()})
    with pytest.raises(ValueError, match="rename the model"):
        optimizer.add_model("(common)", net())
    with pytest.raises(ValueError, match="rename the model"):
        MultiModelOptimizer({"(common)": net()})
    assert list(optimizer.models) == ["a"]


class OwnScheduler(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.factors = [1.0] * len(optimizer.param_groups)
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * factor for rate, factor in zip(self.base_lrs, self.factors, strict=True)]


def test_a_scheduler_that_cannot_follow_is_refused():
    optimizer, other = (sweep({name: net() for name in "abc"}) for _ in range(2))
    scheduler, before = OwnScheduler(optimizer), snapshot(optimizer)
    for schedulers, message in [
        (None, r"pass schedulers=\[scheduler\]"),
        ([scheduler], "OwnScheduler.factors may have an entry for each group"),
        ([lr_scheduler.StepLR(other, 1)], "not a scheduler of this optimizer"),
    ]:
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            optimizer.remove_model("a", schedulers=schedulers)
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            optimizer.add_model("d", net(), schedulers=schedulers)
    assert_same(snapshot(optimizer), before)
    optimizer.remove_model("a", schedulers=[])


@pytest.mark.parametrize("copied", [False, True])
def test_mmopts_scheduler_need_not_be_listed(copied):
    scheduler = MultiModelScheduler(sweep({name: net() for name in "ab"}), 9, 0, min_lr_ratio=1)
    scheduler = copy.deepcopy(scheduler) if copied else scheduler
    scheduler.optimizer.remove_model("a")
    assert scheduler.base_lrs == scheduler.get_last_lr() == [RATES["b"]]


def test_a_copy_goes_into_the_targets_own_tensors():
    models = {name: net() for name in "abc"}
    optimizer = MultiModelOptimizer(models, sharing_ratio=0, ema_decay=0.9)
    for _ in range(2):
        give_grads([*models["a"].parameters(), *models["b"].parameters()])
        optimizer.step()

    def addresses():
        states = (optimizer.state[param].values() for param in models["b"].parameters())
        return [t.data_ptr() for each in (*states, models["b"].state_dict().values()) for t in each]

    before = addresses()
    for source in "ac":  # "c" has taken no step, so its copy starts afresh.
        optimizer.copy_model(source, "b")
        give_grads(*(list(models[name].parameters()) for name in (source, "b")))
        optimizer.step()
        assert_same(models[source].state_dict(), models["b"].state_dict())
        assert addresses() == before


def test_a_copy_between_rules_is_refused():
    models = {name: net() for name in "ab"}
    train(optimizer := MultiModelOptimizer(models, overrides={"a.*": {"rule": "lion"}}))
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="trained by lion in 'a', and by adamw in 'b'"):
        optimizer.copy_model("a", "b")
    assert_same(snapshot(optimizer), before)


def test_a_trunk_has_one_models_options_only_while_it_is_that_models():
    trunk = nn.Linear(3, 3)
    optimizer = sweep({name: nn.Sequential(trunk, net()) for name in "ab"}, lr=1.0)

    def rate():
        (group,) = (g for g in optimizer.param_groups if trunk.bias in set(g["params"]))
        return group["lr"]

    assert rate() == 1
    optimizer.remove_model("a")
    assert rate() == RATES["b"]
    optimizer.add_model("c", nn.Sequential(trunk, net()), lr=0.0)
    assert rate() == 1
    with pytest.raises(ValueError, match="globs that fit them all"):
        MultiModelOptimizer(optimizer.models, overrides={"b.0.*": {"lr": 0}})


def test_tensors_that_a_model_gained_later_stay_where_the_user_put_them():
    trunk = nn.Linear(3, 3)
    models = {name: nn.Sequential(trunk, net()) for name in "abc"}
    optimizer = sweep(models)
    models["a"].append(added := nn.Linear(4, 1, bias=False))
    models["b"].append(left_out := nn.Linear(4, 1, bias=False))
    optimizer.add_param_group({"params": [added.weight], "lr": 1.0})
    optimizer.remove_model("c")
    optimizer.add_model("d", nn.Sequential(trunk, net()))
    for layer, rates in ((added, [1.0]), (left_out, [])):
        assert [
            g["lr"] for g in optimizer.param_groups if layer.weight in set(g["params"])
        ] == rates


def test_each_model_may_have_its_own_clip_spikes():
    optimizer = MultiModelOptimizer([net(), net()], clip_spikes={"1": 2.0})
    train(optimizer)
    assert [group.get("clip_spikes") for group in optimizer.param_groups] == [None, 2.0]


def test_an_overflow_leaves_a_window_under_lookahead():
    model, scaler = nn.Linear(3, 1), torch.amp.GradScaler("cpu")
    optimizer = mmopt.Lookahead(MultiModelOptimizer([model], gradient_accumulation_steps=2))
    for value in (torch.inf, 1.0):  # There is no zero_grad(), since step() takes the gradients.
        scaler.scale(model(torch.full((3,), value))).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (optimizer.optimizer.step_count, scaler.get_scale()) == (1, 2**15)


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
    assert optimizer.clip_grad_norm == {"b": 2, "c": 3}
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
