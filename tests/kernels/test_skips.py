"""Steps that are skipped: they move nothing, are counted, and do not pass unseen."""

import copy
import warnings

import pytest
import torch
from helpers import (
    copies,
    give_grads,
    make_params,
    multi,
    named,
    params_of,
    shapes_for,
    through_disk,
)
from reference import assert_same, snapshot

import mmopt
from mmopt.rules.policy import MOST_SKIPS

pytestmark = pytest.mark.filterwarnings("ignore:the gradient norm .*is not finite")
LOOKAHEADS = {
    "wrapper": lambda params, target: mmopt.create(
        "lookahead", params, k=2, clip_grad_norm=1, ema_decay=0.5, backend=target.backend
    ),
    "rule": lambda params, target: multi(
        [params], target, rule="lookahead", k=2, clip_grad_norm=1, ema_decay=0.5
    ),
}


def step(optimizer, *poisoned, poison=torch.nan):
    give_grads(params_of(optimizer))
    for param in poisoned:
        param.grad.view(-1)[-1] = poison
    optimizer.step()


def tensors_of(optimizer):
    saved = snapshot(optimizer)
    return saved["params"], saved["state"]


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(warning.message) for warning in caught]


def on_host(target):
    if target.device != "cpu":
        pytest.skip("a GPU's news comes some steps later")


def clipped_sgd(target):
    params = make_params([(3,)], target.device)
    return params, mmopt.SGD(params, lr=0.1, clip_grad_norm=1, backend=target.backend)


def clipped_population(target, **options):
    models = [make_params([(3,)], target.device) for _ in "abc"]
    return [param for (param,) in models], multi(models, target, clip_grad_norm=1, **options)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("name", mmopt.available())
def test_every_class_skips_counts_and_saves(name, backend):
    params = make_params(shapes_for(name, [(4, 3), (5,)]))
    optimizer = mmopt.create(name, params, clip_grad_norm=1, backend=backend)
    getattr(optimizer, "train", lambda: None)()
    step(optimizer)
    assert optimizer.skipped_steps == 0
    before = tensors_of(optimizer)
    for poison in (torch.nan, -torch.inf):
        step(optimizer, params[1], poison=poison)
    assert_same(tensors_of(optimizer), before)
    resumed = mmopt.create(name, copies(params), backend=backend)
    resumed.load_state_dict(through_disk(optimizer.state_dict()))
    counts = [each.skipped_steps for each in (optimizer, resumed, copy.deepcopy(optimizer))]
    assert counts == [2, 2, 2]


def test_loading_replaces_the_count(target):
    params, optimizer = clipped_sgd(target)
    saved = through_disk(optimizer.state_dict())
    step(optimizer, *params)
    optimizer.load_state_dict(saved)
    assert optimizer.skipped_steps == 0
    step(optimizer, *params)
    assert optimizer.skipped_steps == 1


def test_counts_outlive_plans_members_and_checkpoints(target):
    (a, b, c), optimizer = clipped_population(target)
    step(optimizer, b, c)
    step(optimizer, c)
    optimizer.add_param_group({"params": (extra := make_params([(2,)], target.device))})
    step(optimizer, *extra, a)
    assert optimizer.skipped_steps == {"a": 1, "b": 1, "c": 2, "(common)": 1}
    optimizer.remove_model("a")
    optimizer.add_model("a", named([a]))
    step(optimizer, c)
    expected = {"b": 1, "c": 3, "a": 0, "(common)": 1}
    assert optimizer.skipped_steps == expected
    resumed = multi([copies([param]) for param in (a, b, c)], target)
    resumed.add_param_group({"params": copies(extra)})
    resumed.load_state_dict(through_disk(optimizer.state_dict()))
    assert resumed.skipped_steps == expected
    assert resumed.metrics()["updates_sat_out/c"] == 3


def test_a_skipped_model_is_neither_written_nor_read(target):
    options = {"sync_frequency": 1, "ema_decay": 0.5}
    (a, b, c), optimizer = clipped_population(target, **options)
    step(optimizer)
    before = copy.deepcopy([c, optimizer.state[c]])
    without = copy.deepcopy(optimizer)
    without.models["c"][0][1].data.fill_(100)
    give_grads([a, b, c], params_of(without))
    c.grad[0] = params_of(without)[2].grad[1] = torch.inf
    optimizer.step()
    without.step()
    assert_same([c, optimizer.state[c]], before)
    assert_same([a, b], params_of(without)[:2])


@pytest.mark.parametrize("good_steps", [1, 2], ids=["fast step", "slow step"])
@pytest.mark.parametrize("form", LOOKAHEADS)
def test_lookahead_does_not_pull_back_on_a_skip(target, form, good_steps):
    optimizer = LOOKAHEADS[form](params := make_params([(5,)], target.device), target)
    for _ in range(good_steps):
        step(optimizer)
    before = tensors_of(optimizer)
    step(optimizer, *params)
    assert_same(tensors_of(optimizer), before)
    assert optimizer.skipped_steps in (1, {"a": 1})


def test_lookahead_around_a_population_holds_only_the_skipped_model(target):
    (a, b, _), inner = clipped_population(target)
    optimizer = mmopt.Lookahead(inner, k=1, backend=target.backend)
    step(optimizer)
    before = a.detach().clone()
    step(optimizer, a)
    assert torch.equal(a, before)
    assert torch.equal(b, optimizer.state[b]["slow_param"])


@pytest.mark.parametrize("form", LOOKAHEADS)
def test_bad_slow_weights_raise_before_any_write(target, form):
    optimizer = LOOKAHEADS[form](params := make_params([(5,), (4,)], target.device), target)
    for _ in range(2):
        step(optimizer)
    slow = optimizer.state[params[1]]["slow_param"]
    before = snapshot(optimizer)
    optimizer.state[params[1]]["slow_param"] = slow[:2].clone()
    with pytest.raises(ValueError, match=r"'slow_param' .* has shape"):
        step(optimizer)
    optimizer.state[params[1]]["slow_param"] = slow
    assert_same(snapshot(optimizer), before)


def test_each_model_is_named_in_one_warning(target):
    on_host(target)
    (a, b, _), optimizer = clipped_population(target)
    heard = [warnings_of(lambda bad=bad: step(optimizer, *bad)) for bad in ([], [b], [b], [a, b])]
    assert list(map(len, heard)) == [0, 1, 0, 1]
    assert "norm of 'b' is not finite" in heard[1][0]
    assert "norm of 'a' is not finite" in heard[3][0]
    params, optimizer = clipped_sgd(target)
    assert [len(warnings_of(lambda: step(optimizer, *params))) for _ in range(2)] == [1, 0]


def test_a_scalers_overflows_are_counted_but_are_no_fault(target):
    (param,), optimizer = clipped_sgd(target)
    scaler = torch.amp.GradScaler(target.device, init_scale=2.0**100)
    count = 3 if target.emulated else MOST_SKIPS + 1

    def overflow():
        for _ in range(count):
            param.grad = scaler.scale(torch.full_like(param, torch.inf))
            scaler.step(optimizer)
            scaler.update()

    assert not warnings_of(overflow)
    assert optimizer.skipped_steps == count


def test_a_run_that_has_stopped_raises(target):
    on_host(target)
    if target.emulated:
        pytest.skip("takes hundreds of steps")
    params, optimizer = clipped_population(target)
    for _ in range(MOST_SKIPS - 1):
        step(optimizer, *params)
    step(optimizer, *params[1:])  # one model trains, which ends the streak
    for _ in range(MOST_SKIPS - 1):
        step(optimizer, *params)
    before = tensors_of(optimizer)
    with pytest.raises(RuntimeError, match="100 steps in a row"):
        step(optimizer, *params)
    assert_same(tensors_of(optimizer), before)
    step(optimizer)
    assert optimizer.skipped_steps == {"a": 199, "b": 200, "c": 200}

    params, optimizer = clipped_sgd(target)
    with pytest.raises(RuntimeError, match="100 steps in a row"):
        for _ in range(MOST_SKIPS):
            step(optimizer, *params)
    assert optimizer.skipped_steps == MOST_SKIPS


FIRST_UPDATES = {
    "one model": lambda params: mmopt.AdamW(params),
    "population": lambda params: multi([params]),
    "window": lambda params: multi([params], gradient_accumulation_steps=2),
    "lookahead": lambda params: mmopt.create("lookahead", params),
}


@pytest.mark.parametrize("kind", FIRST_UPDATES)
def test_only_a_first_update_with_no_gradient_at_all_warns(kind):
    for gradients in (0, 1):
        optimizer = FIRST_UPDATES[kind](params := make_params([(3,), (2,)]))
        give_grads(params[:gradients])
        heard = warnings_of(lambda o=optimizer: [(o.step(), o.zero_grad()) for _ in range(4)])
        assert ["found no gradient" in message for message in heard] == [True] * (not gradients)


@pytest.mark.parametrize("with_closure", [False, True])
def test_a_clip_skips_a_nan_in_lookahead_around_another_librarys_optimizer(with_closure):
    def made():
        return mmopt.Lookahead(torch.optim.AdamW(params), k=2, clip_grad_norm=1.0)

    def backward():
        give_grads(params, scale=torch.nan)
        return 7

    params = make_params([(5,)])
    step(optimizer := made()), step(optimizer)
    before = tensors_of(optimizer)
    with pytest.warns(RuntimeWarning, match="not finite"):
        if with_closure:
            assert optimizer.step(backward) == 7
        else:
            step(optimizer, *params)
    assert_same(tensors_of(optimizer), before)
    (resumed := made()).load_state_dict(optimizer.state_dict())
    assert optimizer.skipped_steps == resumed.skipped_steps == 1
