"""mmopt.clip_grad_norm_ beside torch's."""

import random

import pytest
import torch
from helpers import copies, give_grads, make_params
from reference import assert_near, assert_same, wide

import mmopt


@pytest.mark.parametrize("norm_type", [2.0, 1, "inf"])
@pytest.mark.parametrize("max_norm", [0, 0.5, 1e3, float("inf")])
def test_agrees_with_torch(target, max_norm, norm_type):
    ours = make_params([(2100,), (3, 4), (0,), (2,)][: 4 if norm_type == 2 else 2], target.device)
    ours += make_params([(5,)], target.device, torch.float64)
    theirs = copies(ours, torch.float64)
    give_grads(ours, theirs)
    ours[1].grad = ours[1].grad.T.contiguous().T
    for params in (ours, theirs):
        params.append(torch.ones(2, device=target.device, requires_grad=True))
    norm = mmopt.clip_grad_norm_(iter(ours), max_norm, norm_type, backend=target.backend)
    assert_near(norm, wide(torch.nn.utils.clip_grad_norm_(theirs, max_norm, norm_type)))
    for param, expected in zip(ours[:-1], theirs, strict=False):
        assert_near(param.grad, wide(expected.grad))


def test_many_tensors_of_each_shape(target):
    shapes = [(40, 100)] * 9 + [(9000,), (17000,), (), (0,), (3, 2)] * 2
    give_grads(params := make_params(shapes, target.device))
    expected = torch.cat([wide(param.grad).flatten() for param in params]).norm()
    assert_near(mmopt.clip_grad_norm_(params, 1, backend=target.backend), expected)


def test_a_norm_that_is_not_finite(target):
    give_grads(params := make_params([(3,), (3,)], target.device))
    params[0].grad[0] = torch.nan
    before = [param.grad.clone() for param in params]
    with pytest.raises(RuntimeError, match="non-finite"):
        mmopt.clip_grad_norm_(params, 1, error_if_nonfinite=True, backend=target.backend)
    assert_same([param.grad for param in params], before)
    assert mmopt.clip_grad_norm_(params, 1, backend=target.backend).isnan()
    assert params[1].grad.isnan().all()


def test_each_call_has_its_own_result():
    (param,) = make_params([(4,)])
    assert mmopt.clip_grad_norm_(param, 1) == mmopt.clip_grad_norm_([], 1) == 0
    param.grad = torch.full((4,), 3.0)
    norms = [mmopt.clip_grad_norm_(param, 1) for _ in range(2)]
    param.grad = None
    norms.append(mmopt.clip_grad_norm_(param, 1))
    assert [norm.item() for norm in norms] == pytest.approx([6, 1, 0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [2.0**64, 2.0**100, 2.0**124])
def test_a_norm_whose_square_overflows_float32(target, size, dtype):
    (param,) = make_params([(64,)], target.device, dtype)
    param.grad = torch.full_like(param, size)
    assert mmopt.clip_grad_norm_(param, 2.0**-20, backend=target.backend).item() == 8 * size
    assert param.grad.unique().tolist() == [2.0**-23]


def test_lists_that_overlap_clip_only_their_own(target):
    ours = make_params([(size,) for size in range(1, 13)], target.device)
    theirs, chance = copies(ours, torch.float64), random.Random(0)
    for call in range(20):
        give_grads(ours, theirs)
        picks = chance.sample(range(12), chance.randrange(7, 11) if call else 12)
        norm = mmopt.clip_grad_norm_([ours[i] for i in picks], 0.1, backend=target.backend)
        assert_near(norm, wide(torch.nn.utils.clip_grad_norm_([theirs[i] for i in picks], 0.1)))
        for param, expected in zip(ours, theirs, strict=True):
            assert_near(param.grad, wide(expected.grad))


def test_lists_of_tensors_that_come_and_go(target):
    chance, kept = random.Random(0), []
    for _ in range(30):  # the ids of those that go are used again
        kept = chance.sample(kept, min(len(kept), 5))
        kept += make_params([(chance.randrange(1, 40),)] * chance.randrange(1, 3), target.device)
        give_grads(kept, theirs := copies(kept, torch.float64))
        norm = mmopt.clip_grad_norm_(kept, 0.1, backend=target.backend)
        assert_near(norm, wide(torch.nn.utils.clip_grad_norm_(theirs, 0.1)))
        for param, expected in zip(kept, theirs, strict=True):
            assert_near(param.grad, wide(expected.grad))
