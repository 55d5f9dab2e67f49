"""`clip_spikes`, against its formula in plain Python."""

import math

import pytest
import torch
from helpers import ADAM, copies, give_grads, make_params, multi, params_of, through_disk
from reference import assert_near, assert_same, snapshot, wide

import mmopt

SHAPES = [(50, 100), (3, 2)]
SCALES = [0, 1, 1, 100, 1, 0, 0, 30, 30, 30, 30, 30, 1]


class History:
    def __init__(self, limit):
        self.limit, self.usual, self.run = limit, 0, 0

    def clip(self, grad):
        if norm := grad.double().norm().item():
            most = self.limit * (usual := self.usual or norm)
            self.run = self.run + 1 if norm > most else 0
            keep = 0 if self.run >= 3 else 0.98
            self.usual = keep * usual + (1 - keep) * min(norm, most)
            grad.mul_(min(1, most / norm))


def run_beside_clipped_twin(optimizer, twin, limit, scales=SCALES):
    histories = [History(limit) for _ in params_of(twin)]
    for scale in scales:
        give_grads(params_of(optimizer), params_of(twin), scale=scale)
        for history, param in zip(histories, params_of(twin), strict=True):
            history.clip(param.grad)
        optimizer.step(), twin.step()
    for param, expected in zip(params_of(optimizer), params_of(twin), strict=True):
        assert_near(param, wide(expected))


@pytest.mark.parametrize("name", ["sgd", "adamw", "lamb", "muon"])
def test_each_tensor_is_clipped_against_its_own_history(target, name):
    params, options = make_params(SHAPES, target.device), {"lr": 1e-3, "backend": target.backend}
    optimizer = mmopt.create(name, params, clip_spikes=1.5, **options)
    run_beside_clipped_twin(optimizer, mmopt.create(name, copies(params), **options), 1.5)


def test_peers_share_the_clipped_gradients(target):
    models = [make_params(SHAPES, target.device) for _ in "ab"]
    options = {"rule": "sgd", "lr": 1e-2, "reduction": "sum", "sync_frequency": 2}
    twin = multi([copies(model) for model in models], target, **options)
    run_beside_clipped_twin(multi(models, target, clip_spikes=2.0, **options), twin, 2)


def test_only_the_groups_that_ask_are_clipped(target):
    a, b = params = [torch.zeros(4, device=target.device, requires_grad=True) for _ in "ab"]
    groups = [{"params": [a], "clip_spikes": 2}, {"params": [b]}]
    optimizer = mmopt.SGD(groups, lr=1, backend=target.backend)
    for size in (1, 10):
        for param in params:
            param.grad = torch.full_like(param, size)
        optimizer.step()
    assert (a.tolist(), b.tolist()) == ([-3] * 4, [-11] * 4)
    assert "clip_spikes" not in optimizer.param_groups[1]


@pytest.mark.parametrize("name", ["adamw", "muon"])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_tensor_that_is_not_finite_is_skipped_counted_and_named(target, name, bad):
    params, options = make_params(SHAPES, target.device), {"backend": target.backend}
    optimizer = mmopt.create(name, params, clip_spikes=2, **options)
    twin = mmopt.create(name, twins := copies(params), clip_spikes=2, **options)
    with pytest.warns(RuntimeWarning, match="parameter 1 of group 0 is not finite"):
        for step in range(4):
            give_grads(params, twins)
            if step == 1:
                params[1].grad[0], twins[1].grad = bad, None
            optimizer.step(), twin.step()
    assert_same(params, twins)
    assert optimizer.skipped_steps == 1


@pytest.mark.filterwarnings("ignore:the gradient of")
def test_a_gradient_that_stays_nan_raises():
    (param,) = make_params([(3,)])
    optimizer, param.grad = mmopt.AdamW([param], clip_spikes=2), torch.full_like(param, math.nan)
    with pytest.raises(RuntimeError, match="not been finite for 100 steps"):
        for _ in range(130):
            optimizer.step()
    assert param.isfinite().all()


def test_the_history_is_of_unscaled_gradients_and_resumes(target):
    params = make_params(SHAPES, target.device, torch.bfloat16)
    options = ADAM | {"clip_spikes": 2, "state_dtype": "int8", "backend": target.backend}
    optimizer, scaled = (mmopt.AdamW(each, **options) for each in (params, copies(params)))
    for step, size in enumerate(SCALES[:5]):
        give_grads(params, params_of(scaled), scale=size)
        scaled.grad_scale = torch.full((), 4.0**step, device=target.device)
        for param in params_of(scaled):
            param.grad *= 4.0**step
        optimizer.step(), scaled.step()
        saved, scaled = scaled.state_dict(), mmopt.AdamW(params_of(scaled), **options)
        scaled.load_state_dict(through_disk(saved))
    assert_same(snapshot(scaled), snapshot(optimizer))


@pytest.mark.parametrize(
    ("name", "limit"), [("adamw", 1), ("adamw", 0), ("adamw", "on"), ("fusedlamb", 2), ("adamp", 2)]
)
def test_what_cannot_be_clipped_so_is_refused(name, limit):
    with pytest.raises((ValueError, TypeError), match="clip_spikes"):
        mmopt.create(name, make_params([(3,)]), clip_spikes=limit)
