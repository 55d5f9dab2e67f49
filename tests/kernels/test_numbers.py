"""Where float32 arithmetic goes wrong unless care is taken."""

import copy

import pytest
import torch
from helpers import (
    ADAM,
    copies,
    give_grads,
    make_params,
    multi,
    params_of,
    population,
    run_beside_reference,
)
from reference import Reference, assert_near, assert_same, snapshot, wide

import mmopt


def test_norm_of_many_small_values(target, request):
    size = 10**5 if target.emulated or request.config.getoption("--checked") else 10**8
    param = torch.empty(size, device=target.device)
    param.grad = torch.full_like(param, 1.1e-4)
    norm = mmopt.clip_grad_norm_([param], 10, backend=target.backend)
    assert norm.item() == pytest.approx(param.grad[0].item() * size**0.5, rel=1e-6)


def test_norm_whose_square_overflows_float16(target):
    (param,) = make_params([(100,)], target.device, torch.float16)
    param.grad = torch.full_like(param, 500)
    (optimizer := mmopt.AdamW([param], clip_grad_norm=1, backend=target.backend)).step()
    assert optimizer.grad_norm.item() == pytest.approx(5000, rel=1e-6)


@pytest.mark.parametrize("name", ["AdamW", "RAdam"])
def test_corrections_are_formed_in_double(target, name):
    ours = [torch.zeros(40, device=target.device, requires_grad=True)]
    theirs = copies(ours, torch.float64)
    options = {"lr": 1.0, "betas": (0.9, 0.9999)}
    optimizers = (
        getattr(mmopt, name)(ours, **options, backend=target.backend),
        getattr(torch.optim, name)(theirs, **options),
    )
    for _ in range(8):
        give_grads(ours, theirs)
        for optimizer, params in zip(optimizers, (ours, theirs), strict=True):
            params[0].data.zero_()  # so that each step is seen at its own scale
            optimizer.step()
        assert_near(ours[0], wide(theirs[0]))


def test_float64_keeps_its_precision(target):
    _, optimizer = population(
        target, [(50,)], dtype=torch.float64, clip_grad_norm=1, sync_frequency=1
    )
    reference = run_beside_reference(optimizer)
    for name, param, _ in reference.tensors():
        torch.testing.assert_close(wide(param), reference.weights[name], rtol=0, atol=1e-14)


def test_zero_gradients_and_weights_stay_zero(target):
    for name in ("adamw", "radam", "lamb", "fusedlamb", "novograd", "sgd"):
        param = torch.zeros(9, device=target.device, requires_grad=True)
        param.grad = torch.zeros_like(param)
        (optimizer := mmopt.create(name, [param], clip_grad_norm=1, backend=target.backend)).step()
        assert not param.any()
        assert all(value.isfinite().all() for value in optimizer.state[param].values())


def test_float16_with_tiny_gradients_stays_finite(target):
    param = torch.ones(9, device=target.device, dtype=torch.float16, requires_grad=True)
    param.grad = torch.full_like(param, 1e-5)
    mmopt.AdamW([param], lr=0.125, eps=1e-8, weight_decay=0, backend=target.backend).step()
    assert_near(param, torch.full((9,), 0.875).double())


def test_groups_equal_separate_optimizers(target):
    together = make_params([(9,), (7,)], target.device)
    apart = copies(together)
    options = [{"lr": 0.1, "betas": (0.5, 0.7)}, {"lr": 0.001, "amsgrad": True}]
    groups = [{"params": [param], **each} for param, each in zip(together, options, strict=True)]
    optimizers = [mmopt.AdamW(groups, backend=target.backend)]
    optimizers += [
        mmopt.AdamW([p], **o, backend=target.backend) for p, o in zip(apart, options, strict=True)
    ]
    for _ in range(3):
        give_grads(together, apart)
        for optimizer in optimizers:
            optimizer.step()
    assert_same(together, apart)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "options",
    [
        {"name": "adamw"},
        {"name": "sgd", "momentum": 0.9, "dampening": 0.5},
        {"name": "qhadam"},
        {"name": "adamp"},
    ],
    ids=lambda options: options["name"],
)
def test_an_overflow_on_the_first_step_leaves_no_trace(target, options, dtype):
    lucky = make_params([(3, 3)], target.device, dtype)
    unlucky = copies(lucky)
    optimizers = [
        mmopt.create(params=p, **options, backend=target.backend) for p in (lucky, unlucky)
    ]
    unlucky[0].grad = torch.full_like(unlucky[0], torch.inf)
    optimizers[1].found_inf = torch.ones(1, device=target.device)
    optimizers[1].step()
    optimizers[1].found_inf = 0
    for _ in range(2):
        give_grads(lucky, unlucky)
        for optimizer in optimizers:
            optimizer.step()
    assert [optimizer.skipped_steps for optimizer in optimizers] == [0, 1]
    assert_same(*((each["params"], each["state"]) for each in map(snapshot, optimizers)))


def test_unscaling_comes_before_clipping(target):
    plain = make_params([(9,)], target.device)
    scaled = copies(plain)
    give_grads(plain, scaled)
    scaled[0].grad *= 1024
    optimizers = [
        mmopt.SGD(p, 1, clip_grad_norm=0.5, backend=target.backend) for p in (plain, scaled)
    ]
    optimizers[1].grad_scale = torch.tensor(1024.0, device=target.device)
    for optimizer in optimizers:
        optimizer.step()
    assert_same([plain, optimizers[0].grad_norm], [scaled, optimizers[1].grad_norm])


def test_a_rate_on_the_device_is_read_at_each_step(target):
    ours = make_params([(9,)], target.device)
    theirs = copies(ours)
    rate = torch.tensor(0.5, device=target.device, requires_grad=True)  # the host never reads these
    optimizers = [
        mmopt.AdamW(p, lr, backend=target.backend) for p, lr in ((ours, rate), (theirs, 0.5))
    ]
    for lr in (0.25, 0.0, 0.125):
        rate.data.fill_(lr)
        optimizers[1].param_groups[0]["lr"] = lr
        give_grads(ours, theirs)
        for optimizer in optimizers:
            optimizer.step()
    assert_same(ours, theirs)


def test_bits_do_not_depend_on_the_thread_count(target):
    if target.name not in ("cpu", "torch"):
        pytest.skip("only CPU backends deal work out to threads")
    results, threads = [], torch.get_num_threads()
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            torch.manual_seed(1)
            _, optimizer = population(
                target, [(70001,), (33,)], rule="lamb", clip_grad_norm=1, sync_frequency=1
            )
            give_grads(params_of(optimizer))
            optimizer.step()
            results.append(snapshot(optimizer))
    finally:
        torch.set_num_threads(threads)
    assert_same(results[1:], [results[0]] * 2)


def test_subnormal_moments_are_flushed_and_the_mode_is_restored():
    (param,) = make_params([(100_000,)])
    param.grad = torch.zeros_like(param)
    (optimizer := mmopt.AdamW([param], backend="cpu")).step()
    moment = optimizer.state[param]["exp_avg"].fill_(1.2e-38)
    optimizer.step()
    assert not moment.view(torch.int32).any()
    assert (torch.full((100_000,), 1e-38) * 0.5).view(torch.int32).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_kernel_backends_agree_to_the_bit(target, dtype):
    """Sums are left out, since each backend adds in its own order. So is sync in 16 bits, before
    which only a CPU rounds, and bfloat16 under stochastic rounding, where a GPU approximates."""
    if target.name not in ("cuda", "triton"):
        pytest.skip("compares a GPU backend with the CPU's")
    ours = [make_params([(2100,), (5,)], target.device, dtype) for _ in "ab"]
    theirs = [copies(model, device="cpu") for model in ours]
    options = {**ADAM, "betas": (0.5, 0.75), "stochastic_rounding": dtype != torch.bfloat16}
    options |= {"sync_frequency": 1} if dtype == torch.float32 else {"sync_ratio": 0}
    optimizers = (
        multi(ours, target, **options),
        multi(theirs, target._replace(backend="cpu"), **options),
    )
    for _ in range(2):
        give_grads(*map(params_of, optimizers))
        for optimizer in optimizers:
            optimizer.step()
    assert_same(copies(params_of(optimizers[0]), device="cpu"), params_of(optimizers[1]))


def scaled_step(optimizer, exponent, device):
    """Multiplies the gradients by 2^exponent, and steps as the documented loop does."""
    scaler = torch.amp.GradScaler(device, init_scale=2.0**exponent)
    for param in params_of(optimizer):
        param.grad.copy_(scaler.scale(param.grad.float()))
    if device == "cpu" or param.dtype != torch.bfloat16:
        scaler.step(optimizer)
    else:  # which torch's scaler does not take on a GPU
        optimizer.grad_scale = torch.tensor(scaler.get_scale(), device=device)
        optimizer.step()


@pytest.mark.parametrize(
    ("rule", "exponent", "dtype"),
    [
        *(("adamw", exponent, torch.float32) for exponent in (-100, 63, 127)),
        *(("adamw", exponent, torch.bfloat16) for exponent in (-70, 100)),
        ("fusedlamb", 127, torch.float32),
    ],
)
def test_a_loss_scale_changes_nothing(target, rule, exponent, dtype):
    _, plain = population(target, [(70,), (3,)], 2, dtype, rule=rule, clip_grad_norm=0.1)
    scaled = copy.deepcopy(plain)
    give_grads(params_of(plain), params_of(scaled), scale=0.25)
    plain.step()
    scaled_step(scaled, exponent, target.device)
    assert scaled.skipped_steps == {"a": 0, "b": 0}
    for name, norm in plain.grad_norms.items():
        assert scaled.grad_norms[name].item() == pytest.approx(norm.item(), rel=1e-6)
    for param, expected in zip(params_of(scaled), params_of(plain), strict=True):
        assert_near(param, wide(expected))
        assert_near(scaled.state[param]["exp_avg"], wide(plain.state[expected]["exp_avg"]))


@pytest.mark.parametrize("exponent", [-100, 0, 127])
@pytest.mark.parametrize("size", [1e19, 1e30, 3e38])
def test_a_huge_finite_gradient_is_clipped(target, size, exponent):
    """The last norm is beyond float32, though no element is."""
    large, small = params = [torch.zeros(n, device=target.device) for n in (100, 3)]
    size *= 2.0 ** min(exponent, 0)
    large.grad, small.grad = torch.full_like(large, size), torch.full_like(small, 1e-19 * size)
    optimizer = mmopt.SGD(params, lr=1, clip_grad_norm=1e-3, backend=target.backend)
    optimizer.grad_scale = torch.tensor(2.0**exponent, device=target.device)
    optimizer.step()
    norm = 10 * size / 2.0**exponent
    clip = min(1, 1e-3 / (norm + 1e-6))
    assert optimizer.skipped_steps == 0
    assert_near(large, torch.full((100,), -norm / 10 * clip, dtype=torch.float64))


@pytest.mark.parametrize("exponent", [-100, 16, 127])
@pytest.mark.parametrize("kind", ["one model", "population"])
def test_gradients_are_unscaled_after_a_scalers_step(target, kind, exponent):
    a, b = (make_params([(2, 3), (5,)], target.device) for _ in "ab")
    if kind == "population":
        optimizer = multi([a, b], target, fused=True)
    else:
        optimizer = mmopt.AdamW(a + b, **ADAM, fused=True, backend=target.backend)
    for _ in range(2):
        give_grads(a + b, scale=0.25)
        a[0].grad = a[0].grad.T.contiguous().T
        unscaled, reference = [wide(param.grad) for param in a + b], Reference(optimizer)
        reference.step()
        scaled_step(optimizer, exponent, target.device)
        reference.check()
        assert_same([wide(param.grad) for param in a + b], unscaled)


def step_beside_the_cpu(target, param, grad, **options):
    """The weight and the moments after a step on `target`, each paired with the CPU's."""
    if target.name not in ("cuda", "triton"):
        pytest.skip("compares a GPU backend with the CPU's")
    results = []
    for backend, device in ((target.backend, target.device), ("cpu", "cpu")):
        weight = param.to(device, copy=True).requires_grad_()
        weight.grad = grad.to(device)
        optimizer = mmopt.Adam([weight], backend=backend, betas=(0.5, 0.75), **options)
        optimizer.step()
        moments = (optimizer.state[weight][key] for key in ("exp_avg", "exp_avg_sq"))
        results.append([tensor.detach().cpu() for tensor in (weight, *moments)])
    return zip(*results, strict=True)


def test_a_gpus_roots_and_quotients_are_exact_at_every_size(target):
    grad = (1 + torch.rand(120, 64)) * 2.0 ** torch.arange(-60, 60)[:, None]
    grad[:, ::2] *= -1
    grad[:, ::9] = 0
    for ours, theirs in step_beside_the_cpu(target, torch.zeros_like(grad), grad, lr=1, eps=1e-25):
        assert torch.equal(ours, theirs)


def test_a_gpus_approximations_seldom_change_a_bfloat16(target):
    """They are 2^14 times finer than its spacing, and the noise is the same."""
    param, grad = torch.randn(2, 8192).bfloat16()
    for ours, theirs in step_beside_the_cpu(target, param, grad, lr=0.01):
        assert (ours != theirs).sum() <= 4
        torch.testing.assert_close(ours, theirs, rtol=2**-7, atol=1e-8)
