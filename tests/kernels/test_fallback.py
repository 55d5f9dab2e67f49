"""The `torch` backend stacks small tensors and cuts large ones. Neither may show in a result."""

import pytest
import torch
from helpers import copies, give_grads, make_params, multi, params_of, run_beside_reference
from reference import assert_near, assert_same, wide

import mmopt
from mmopt.fallback import jobs
from mmopt.fallback.bundle import PIECE_SIZES

UNFUSED = [n for n in mmopt.available() if n != "lookahead" and mmopt.get(n).rule.whole]


@pytest.fixture
def on_torch(target):
    if target.backend != "torch":
        pytest.skip("only this backend runs torch's operators")
    return target


def trained(name, start, steps=3, **options):
    """One tensor misses the second step, so the counts come apart."""
    torch.manual_seed(1)
    optimizer = mmopt.create(name, params := copies(start), backend="torch", **options)
    for step in range(steps):
        give_grads(params)
        for index, param in enumerate(params):
            if param.ndim > 1 and index % 3:  # AdamP projects these, by row or as a whole.
                weight, axes = param.detach(), tuple(range(index % 3 - 1, param.ndim))
                along = (param.grad * weight).sum(axes, True) / weight.square().sum(axes, True)
                param.grad -= along * weight
        params[1].grad = None if step == 1 else params[1].grad
        optimizer.step()
    return params, optimizer.state_dict()["state"]


@pytest.mark.parametrize("name", [*UNFUSED, "radam", "lamb", "novograd", "nadam", "ranger", "pid"])
def test_stacked_tensors_step_as_each_would_alone(on_torch, monkeypatch, name):
    start = make_params([(4, 5)] * 4 + [(2, 3, 4)] * 3 + [(5,), ()] * 2, on_torch.device)
    options = {"clip_grad_norm": 3.0, "weight_decay": 0.1, "ema_decay": 0.5}
    stacked, stacked_state = trained(name, start, **options)
    monkeypatch.setattr(jobs, "_STACKED", 1 << 30)
    alone, state = trained(name, start, **options)
    for index, (param, expected) in enumerate(zip(stacked, alone, strict=True)):
        assert_near(param, wide(expected), index)
        for key, value in state[index].items():
            found, value = (torch.as_tensor(each) for each in (stacked_state[index][key], value))
            assert_near(found.float(), wide(value), (index, key))


@pytest.mark.parametrize("options", [{}, {"master_weights": True}])
def test_stacks_and_pieces_round_as_whole_tensors_do(on_torch, monkeypatch, options):
    start = make_params([(16, 48)] * 3, on_torch.device, torch.bfloat16)
    options = options | {"lr": 2**-9, "betas": (0.5, 0.5)}  # Lion's arithmetic is then exact.
    stacked = trained("lion", start, **options)
    for size in (1024, 256):
        monkeypatch.setitem(PIECE_SIZES, on_torch.device, size)
        assert_same(trained("lion", start, **options), stacked)


@pytest.mark.parametrize("piece", [256, 1 << 18])
def test_peers_with_options_and_histories_of_their_own(on_torch, monkeypatch, piece):
    monkeypatch.setitem(PIECE_SIZES, on_torch.device, piece)
    models = [make_params([(20, 30)] * 3 + [()] * 2, on_torch.device) for _ in range(4)]
    overrides = {"a.*": {"lr": 0.03}, "b.p1": {"betas": (0.5, 0.7)}, "d.p2": {"lr": 0}}
    options = {"clip_grad_norm": 42.0, "sharing_ratio": 0.5, "sync_frequency": 2, "sync_ratio": 0.3}
    weights = dict(zip("abcd", (1, 2, 3, 4), strict=True))
    optimizer = multi(models, on_torch, overrides=overrides, model_weights=weights, **options)

    def drop_a_gradient(step):
        models[2][step].grad = None

    run_beside_reference(optimizer, 4, drop_a_gradient)


@pytest.mark.parametrize("name", UNFUSED)
def test_a_parameter_with_no_axes_is_clipped_and_stepped(on_torch, name):
    start = make_params([(4, 3), ()])
    runs = [copies(start, device=on_torch.device), copies(start, torch.float64)]
    give_grads(*runs)
    mmopt.create(name, runs[0], clip_grad_norm=1.0).step()
    torch.nn.utils.clip_grad_norm_(runs[1], 1.0)
    mmopt.create(name, runs[1]).step()
    assert runs[0][1].item() != start[1].item()
    assert_near(runs[0][1], wide(runs[1][1]))


@pytest.mark.parametrize("name", [*UNFUSED, "lamb"])
def test_autocast_does_not_reach_a_step(on_torch, name):
    start = make_params([(8,), (12, 9)], on_torch.device)
    with torch.autocast(on_torch.device, torch.bfloat16):
        inside = trained(name, start)
    assert_same(inside, trained(name, start))


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_formulas_stand_in_for_operators_that_torch_lacks(on_torch, monkeypatch, name):
    start = make_params([(4, 3), (5,)], on_torch.device)
    expected, _ = trained(name, start)
    monkeypatch.delattr(torch, f"_fused_{name}_")
    for param, twin in zip(trained(name, start)[0], expected, strict=True):
        assert_near(param, wide(twin))


def test_stacked_weights_tell_autograd_that_they_changed():
    optimizer = mmopt.RAdam(make_params([(3,)] * 2), backend="torch")
    give_grads(params := params_of(optimizer))
    losses = [param.square().sum() for param in params]
    optimizer.step()
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
