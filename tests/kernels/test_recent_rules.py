"""AdEMAMix beside its paper, schedule-free AdamW beside schedulefree, AggMo, cautious decay."""

import copy
import math

import pytest
import torch
from helpers import backends_used, copies, give_grads, make_params, through_disk
from reference import assert_near, assert_same, wide

import mmopt

SHAPES = [(4, 5), (7,)]
FREE = {"lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1, "warmup_steps": 3}


@pytest.mark.parametrize("warmups", [(0, 0), (3, 5)])
def test_ademamix_follows_its_paper(target, warmups):
    lr, (b1, b2, b3), alpha, eps, decay = 0.02, (0.6, 0.9, 0.99), 4.0, 1e-3, 0.1
    (param,) = params = make_params([(9,)], target.device)
    optimizer = mmopt.AdEMAMix(
        params, lr, (b1, b2, b3), alpha, *warmups, eps, decay, backend=target.backend
    )
    theta, m1, m2, v = wide(param), 0, 0, 0
    for t in range(1, 7):
        give_grads(params)
        optimizer.step()
        g = wide(param.grad)
        f, alpha_share = (min(t / steps, 1) if steps else 1 for steps in warmups)
        start, end = math.log(b1), math.log(b3)
        b3_t = math.exp(start * end / ((1 - f) * end + f * start))
        m1, m2, v = b1 * m1 + (1 - b1) * g, b3_t * m2 + (1 - b3_t) * g, b2 * v + (1 - b2) * g * g
        update = (m1 / (1 - b1**t) + alpha_share * alpha * m2) / ((v / (1 - b2**t)).sqrt() + eps)
        theta = theta - lr * (update + decay * theta)
    assert_near(param, theta)
    assert_near(optimizer.state[param]["exp_avg_slow"], m2)
    assert backends_used(optimizer) == {target.backend}


@pytest.mark.parametrize("name", ["adamw", "lion", "muon"])
def test_cautious_decay_shrinks_only_what_the_update_moves_toward_zero(target, name):
    (param,), (twin,) = params, twins = [make_params([(6, 9)], target.device) for _ in range(2)]
    options = {"lr": 0.1, "backend": target.backend}
    optimizer = mmopt.create(name, params, weight_decay=0.5, cautious_decay=True, **options)
    undecayed = mmopt.create(name, twins, weight_decay=0, **options)
    for cautious in (True, False, True):
        optimizer.param_groups[0]["cautious_decay"] = cautious
        give_grads(params, twins)
        param.grad[0] = twin.grad[0] = 0
        before = wide(twin.detach().copy_(param))
        optimizer.step(), undecayed.step()
        decays = (wide(twin) - before) * before < 0 if cautious else 1
        assert_near(param, wide(twin) - 0.05 * before * decays)
    assert backends_used(optimizer) == {target.backend}


@pytest.mark.parametrize("name", ["adamw", "lion", "muon"])
def test_a_checkpoint_without_cautious_decay_leaves_it_as_it_was(name):
    give_grads(params := make_params([(3, 4)]))
    (source := mmopt.create(name, params)).step()
    saved = through_disk(source.state_dict())
    assert "cautious_decay" not in saved["param_groups"][0]
    saved["state"][0]["of_a_wrapper"] = 1
    for cautious in (False, True):
        (resumed := mmopt.create(name, params, cautious_decay=cautious)).load_state_dict(saved)
        assert resumed.param_groups[0].get("cautious_decay", False) is cautious
        assert_same(resumed.state_dict()["state"], saved["state"])


def train(optimizers, twins, steps):
    for optimizer in optimizers:
        optimizer.train()
    for _ in range(steps):
        give_grads(*twins)
        for optimizer in optimizers:
            optimizer.step()


def original(params, **options):
    return pytest.importorskip("schedulefree").AdamWScheduleFree(params, **options)


@pytest.mark.parametrize("options", [{}, {**FREE, "r": 0.5, "weight_lr_power": 1.0}])
def test_schedule_free_in_both_modes(target, options):
    ours = make_params(SHAPES, target.device)
    theirs = copies(ours, torch.float64, "cpu")
    optimizers = [mmopt.AdamWScheduleFree(ours, **options, backend=target.backend)]
    optimizers.append(original(theirs, **options))
    for _ in range(2):
        train(optimizers, (ours, theirs), 3)
        assert_near(ours[0], wide(theirs[0]))
        for optimizer in optimizers * 2:
            optimizer.eval()
            optimizer.param_groups[0]["lr"] *= 0.7
        assert_near(ours[0], wide(theirs[0]))
    with pytest.raises(RuntimeError, match=r"call its train\(\)"):
        optimizers[0].step()


def test_a_schedule_free_run_moves_to_the_original_and_back():
    moving = make_params(SHAPES)
    staying = copies(moving, torch.float64)
    oracle, saved = original(staying, **FREE), None
    for kind in (original, mmopt.AdamWScheduleFree, mmopt.AdamWScheduleFree) * 2:
        optimizer = kind(moving, **FREE)
        if saved:
            optimizer.load_state_dict(saved)
        train([optimizer, oracle], (moving, staying), 2)
        optimizer.eval()
        saved = through_disk(optimizer.state_dict())
    oracle.eval()
    assert_near(moving[0], wide(staying[0]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("masters", [False, True])
def test_evaluating_leaves_a_16_bit_run_as_it_was(dtype, masters):
    ours = make_params([(200,)], dtype=dtype)
    full = copies(ours, torch.float32)
    optimizer = mmopt.AdamWScheduleFree(ours, **FREE, master_weights=masters)
    oracle = mmopt.AdamWScheduleFree(full, **FREE)
    train([optimizer, oracle], (ours, full), 6)
    before = copies(ours)
    optimizer.eval()
    oracle.eval()
    if masters:
        assert_same(ours[0].detach(), full[0].detach().to(dtype))
    assert not torch.equal(ours[0], before[0])
    optimizer.load_state_dict(through_disk(optimizer.state_dict()))
    edited = copy.deepcopy(optimizer)
    optimizer.train()
    assert_same(ours, before)

    (param,) = edited.param_groups[0]["params"]
    param.detach().fill_(64)
    edited.train()
    assert_same(param.detach(), (64 + 0.2 * (edited.state[param]["z"].float() - 64)).to(dtype))


def test_lookahead_passes_the_modes_on():
    optimizer = mmopt.Lookahead(mmopt.AdamWScheduleFree(params := make_params(SHAPES)))
    train([optimizer], [params], 2)
    optimizer.eval()
    assert not optimizer.param_groups[0]["train_mode"]
    assert not hasattr(mmopt.Lookahead(mmopt.AdamW(params)), "eval")


def test_schedule_free_is_refused_where_it_would_have_no_modes():
    with pytest.raises(ValueError, match=r"train\(\) and eval\(\)"):
        mmopt.MultiModelOptimizer({"a": torch.nn.Linear(1, 1)}, rule="adamwschedulefree")
    with pytest.raises(ValueError, match=r"train\(\) and eval\(\)"):
        mmopt.create("lookahead", make_params(SHAPES), base="adamwschedulefree")


def test_aggmo_keeps_its_momenta_while_a_schedule_moves_its_betas(target):
    (param,) = params = make_params([(5,)], target.device)
    optimizer = mmopt.AggMo(params, 0.1, (0.1, 0.9), backend=target.backend)
    expected, velocities = wide(param), [0, 0]
    for betas in ((0.5, 0.9), (0.9, 0.9), (0.7, 0.9)):
        optimizer.param_groups[0]["betas"] = betas
        optimizer.load_state_dict(through_disk(optimizer.state_dict()))
        give_grads(params)
        optimizer.step()
        velocities = [b * v + wide(param.grad) for b, v in zip(betas, velocities, strict=True)]
        expected = expected - 0.1 * sum(velocities) / 2
    assert_near(param, expected)
    buffers = optimizer.state[param]["momentum_buffer"]
    assert list(buffers) == [0.7, 0.9]
    assert_near(buffers[0.7], velocities[0])
    optimizer.param_groups[0]["betas"] = (0.1, 0.2, 0.3, 0.4, 0.5)
    with pytest.raises(ValueError, match="holds 4 betas"):
        optimizer.step()


def test_ademamix_takes_none_for_no_warm_up():
    off = {"alpha_warmup": None, "beta3_warmup": None}
    params = make_params(SHAPES)
    lists = [copies(params) for _ in range(3)]
    optimizers = [mmopt.AdEMAMix(params), mmopt.AdEMAMix(lists[0], **off)]
    optimizers.append(mmopt.AdEMAMix([{"params": lists[1], **off}], alpha_warmup=9))
    optimizers.append(mmopt.AdEMAMix(lists[2], alpha_warmup=9))
    saved = optimizers[0].state_dict()
    saved["param_groups"][0].update(off)
    optimizers[-1].load_state_dict(saved)
    give_grads(params, *lists)
    for optimizer in optimizers:
        optimizer.step()
    assert_same(lists, [params] * 3)


def test_schedule_free_follows_the_float32_run_in_bfloat16_by_default():
    full = copies(narrow := make_params([(200,)], dtype=torch.bfloat16), torch.float32)
    train(optimizers := [mmopt.AdamWScheduleFree(p) for p in (narrow, full)], (narrow, full), 50)
    for optimizer in optimizers:
        optimizer.eval()
    assert_same(narrow[0].detach(), full[0].detach().bfloat16())
