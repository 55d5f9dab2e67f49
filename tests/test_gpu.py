"""Streams, devices and GradScaler."""

import copy

import pytest
import torch
from helpers import (
    ADAM,
    ROOT,
    copies,
    give_grads,
    make_params,
    multi,
    params_of,
    population,
    run_beside_reference,
    run_python,
    through_disk,
)
from reference import assert_near, assert_same, wide
from torch.utils._python_dispatch import TorchDispatchMode

import mmopt

pytestmark = pytest.mark.gpu
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def stall():
    """Lets the host run about a second ahead of the current stream."""
    torch.cuda._sleep(2 * 10**9)


def descending(target, companions=0):
    """A parameter that is minus the sum of the rates so far, after a step on the default stream."""
    param = torch.zeros(5000, device="cuda")
    param.grad, idle = torch.ones_like(param), torch.zeros(companions, 1, device="cuda").unbind()
    (optimizer := mmopt.SGD([param, *idle], lr=1, backend=target.backend)).step()
    torch.cuda.synchronize()
    return param, optimizer


@pytest.mark.parametrize("on_side", [False, True], ids=["default", "side"])
@pytest.mark.parametrize("companions", [0, 2000])  # whose arguments go through pinned memory
def test_queued_steps_keep_their_own_options_and_gradients(target, on_side, companions):
    param, optimizer = descending(target, companions)
    grads = [torch.full_like(param, value) for value in (1, 2)]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if on_side else None):
        stall()
        param.zero_()  # a step on another stream would come before this, and be lost
        for lr in range(1, 41):
            param.grad, optimizer.param_groups[0]["lr"] = grads[lr % 2], lr
            optimizer.step()
    torch.cuda.synchronize()
    assert (param == -sum(lr * (1 + lr % 2) for lr in range(1, 41))).all()


def test_the_driver_copies_the_largest_pageable_arguments_before_the_next_step(target):
    """Up to 64 KB are sent from pageable memory, which the host overwrites at its next step."""
    sizes = [descending(target, count)[1]._engine.plan.args.host.nbytes for count in (0, 1)]
    param, optimizer = descending(target, (2**16 - sizes[0]) // (sizes[1] - sizes[0]))
    arguments = optimizer._engine.plan.args.host
    assert 2**16 - 1024 < arguments.nbytes <= 2**16
    assert not arguments.is_pinned()
    stall()
    for lr in range(2, 10):
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
    assert not torch.cuda.current_stream().query(), "a copy waited for the GPU"
    assert (param == -sum(range(1, 10))).all()


@pytest.mark.parametrize("how", ["replaced", "deleted"])
def test_tables_outlive_the_steps_that_another_stream_has_queued(target, how):
    param, optimizer = descending(target)
    give_grads(added := make_params([(3,)], "cuda"))
    torch.cuda.empty_cache()
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        optimizer.step()
        if how == "replaced":
            optimizer.add_param_group({"params": added})
            optimizer.step()
        del optimizer
    reserved, litter = torch.cuda.memory_reserved(), []
    while torch.cuda.memory_reserved() == reserved and len(litter) < 1000:
        litter.append(torch.zeros(128, device="cuda"))  # takes the smallest free block
    torch.cuda.synchronize()
    assert (param == (-3 if how == "replaced" else -2)).all()
    assert not torch.cat(litter).any()


@pytest.mark.parametrize("other", ["cpu", pytest.param("cuda:1", marks=two_gpus)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("frequency", [1, 2])
def test_models_on_different_devices(target, other, dtype, frequency):
    """Their first tensors are peers. Each has a tensor of its own on either device."""
    models = [
        make_params([(9,), (size,)], here, dtype) + make_params([(size,)], there, dtype)
        for size, here, there in ((3, "cuda:0", other), (4, other, "cuda:0"))
    ]
    due = {"sync_frequency": frequency, "grad_sync_frequency": frequency}
    run_beside_reference(multi(models, target, clip_grad_norm=1.0, **due))
    assert torch.cuda.current_device() == 0


@two_gpus
def test_a_norm_waits_for_the_slower_device(target):
    params = [*make_params([(9,)], "cuda:0"), *make_params([(4,)], "cuda:1")]
    optimizer = mmopt.AdamW(params, **ADAM, clip_grad_norm=1.0, backend=target.backend)

    slower = iter([0, 1, 0])

    def hold_back_one(*_):
        with torch.cuda.device(next(slower)):
            stall()

    optimizer.register_step_pre_hook(hold_back_one)
    run_beside_reference(optimizer)


@two_gpus
def test_only_the_parameters_gpu_gets_a_context():
    assert run_python(ROOT / "tests/programs/gpu_backends.py", "second_gpu").stdout == "[1]\n"


@pytest.mark.parametrize("rate_on", ["cpu", "cuda:0", pytest.param("cuda:1", marks=two_gpus)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_tensor_rate_is_read_in_stream_order(target, rate_on, dtype):
    param, optimizer = descending(target)
    rate = optimizer.param_groups[0]["lr"] = torch.ones((), dtype=dtype, device=rate_on)
    optimizer.step()
    stall()
    for _ in range(3):
        rate.mul_(2)
        optimizer.step()
    assert (param == -16).all()


class LikeMps(TorchDispatchMode):
    """Apple's GPUs cannot cast to float64 as they copy to the host."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator in (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default):
            source = args[operator is torch.ops.aten.copy_.default]
            if source.is_cuda and result.is_cpu:
                assert result.dtype != torch.float64 or source.dtype == torch.float64
        return result


def test_values_are_moved_to_the_host_before_they_are_widened():
    give_grads(params := make_params([(3,)], "cuda"))
    (on_gpu := mmopt.AdamW(params, backend="torch")).step()
    saved, rate = on_gpu.state_dict(), torch.tensor(0.25, device="cuda")
    give_grads(wider := copies(params, torch.float64, "cpu"), plain := copies(params, device="cpu"))
    expected = wide(plain[0]) - 0.25 * wide(plain[0].grad)
    with LikeMps():
        mmopt.SGD(plain, rate).step()
        (loaded := mmopt.AdamW(wider)).load_state_dict(saved)
    assert_near(plain[0], expected)
    assert_same(loaded.state[wider[0]]["exp_avg"], wide(on_gpu.state[params[0]]["exp_avg"]))


def test_a_run_moves_between_the_gpu_and_the_cpu(target):
    _, optimizer = population(target, [(9,)], 2, clip_grad_norm=1.0, sync_frequency=1)
    run_beside_reference(optimizer, steps=1)
    for device, backend in (("cpu", None), ("cuda", target)):
        models = [copies([param], device=device) for param in params_of(optimizer)]
        saved, optimizer = optimizer.state_dict(), multi(models, backend, clip_grad_norm=1.0)
        optimizer.load_state_dict(through_disk(saved))
        run_beside_reference(optimizer, steps=1)
    assert optimizer.step_count == 3


@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"clip_grad_norm": 0.5}], ids=str)
def test_a_grad_scaler_trains_as_with_torch(target, options, unscale_first):
    first = torch.nn.Linear(6, 3).cuda()
    models, batches = (first, copy.deepcopy(first)), torch.randn(5, 4, 6).cuda()
    batches[2, 0, 0] = torch.inf
    ours = mmopt.AdamW(models[0].parameters(), **ADAM, **options, backend=target.backend)
    theirs = torch.optim.AdamW(models[1].parameters(), **ADAM)
    scales = []
    for model, optimizer in zip(models, (ours, theirs), strict=True):
        scaler = torch.amp.GradScaler(init_scale=64, growth_interval=2)
        for batch in batches:
            optimizer.zero_grad()
            scaler.scale(model(batch).square().mean()).backward()
            if unscale_first or optimizer is theirs:
                scaler.unscale_(optimizer)
            if optimizer is theirs and "clip_grad_norm" in options:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
        scales.append(scaler.get_scale())
    assert scales == [128, 128]
    for param, expected in zip(params_of(ours), params_of(theirs), strict=True):
        assert_near(param, wide(expected))
        assert ours.state[param]["step"] == 4


@pytest.mark.parametrize("other", ["cuda:0", pytest.param("cuda:1", marks=two_gpus)])
def test_an_overflow_in_one_model_skips_the_population_though_the_host_runs_ahead(target, other):
    scaled = [make_params([(9,)], "cuda:0"), make_params([(4,)], other)]
    plain = [copies(model) for model in scaled]
    optimizers = [multi(m, target, clip_grad_norm=1.0, sharing_ratio=0) for m in (scaled, plain)]
    scaler = torch.amp.GradScaler(init_scale=64)
    for step, factor in enumerate((1, torch.inf, 2, 3)):
        for optimizer in optimizers:
            optimizer.zero_grad()
        if step:
            stall()
        for (param,), weight in zip(scaled, (1, factor), strict=True):
            scaler.scale(param.square().sum().to("cuda:0") * weight).backward()
        scaler.step(optimizers[0])
        scaler.update()
        if factor != torch.inf:
            for (param,), weight in zip(plain, (1, factor), strict=True):
                (param.square().sum() * weight).backward()
            optimizers[1].step()
    for param, expected in zip(*map(params_of, optimizers), strict=True):
        assert_near(param, wide(expected))
