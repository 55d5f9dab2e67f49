"""Long runs, huge inputs, threads and processes."""

import gc
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import copies, give_grads, make_params, multi, params_of, through_disk
from reference import assert_same, snapshot

import mmopt


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_nothing_is_kept_alive(backend):
    gc.disable()
    try:
        params = make_params([(9,), (9,)])
        models = {name: [("w", param)] for name, param in zip("ab", params, strict=True)}
        for kind, argument in ((mmopt.AdamW, params), (mmopt.MultiModelOptimizer, models)):
            give_grads(params)
            (optimizer := kind(argument, backend=backend)).step()
            mmopt.clip_grad_norm_(params, 1, backend=backend)
            state = optimizer.state[params[0]]
            grad, offloaded, kept = map(
                weakref.ref, (params[0].grad, state["exp_avg"], state["exp_avg_sq"])
            )
            optimizer.zero_grad()
            state["exp_avg"] = state["exp_avg"].clone()
            assert grad() is offloaded() is None
            del optimizer, state
            assert kept() is None
    finally:
        gc.enable()


def run(params, steps=200):
    optimizer = mmopt.Lamb(params, clip_grad_norm=1)
    for _ in range(steps):
        for param in params:
            param.grad = param.detach().sin()
        mmopt.clip_grad_norm_(params, 50)
        optimizer.step()
    return params


def test_two_optimizers_in_two_threads():
    models = [make_params([(40_000,), (7,)]) for _ in range(2)]
    expected = [run(copies(model)) for model in models]
    with ThreadPoolExecutor(2) as threads:
        assert_same(list(threads.map(run, models)), expected)


class StepsInItsWorker(torch.utils.data.Dataset):
    def __init__(self, params):
        self.params = params

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return run(copies(self.params), 1)[0].detach()


def test_workers_forked_after_a_step():
    params, threads = make_params([(100_000,)]), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = run(copies(params), 1)[0].detach()
        loader = torch.utils.data.DataLoader(
            StepsInItsWorker(params),
            None,
            num_workers=2,
            timeout=60,
            multiprocessing_context="fork",
        )
        assert_same(list(loader), [expected] * 2)
    finally:
        torch.set_num_threads(threads)


def test_ctrl_c_between_steps_loses_nothing():
    def interrupt():
        raise KeyboardInterrupt

    models = [make_params([(9,)]) for _ in "ab"]
    steady, interrupted = (
        multi([copies(m) for m in models], gradient_accumulation_steps=2, sync_frequency=2)
        for _ in range(2)
    )
    for _ in range(5):
        give_grads(params_of(steady), params_of(interrupted))
        steady.step()
        with pytest.raises(KeyboardInterrupt):
            interrupted.step(interrupt)
        interrupted.load_state_dict(through_disk(interrupted.state_dict()))
        interrupted.step()
    assert_same(snapshot(interrupted), snapshot(steady))


@pytest.mark.parametrize("name", ["adamw", "muon", "lamb"])
def test_a_fused_step_allocates_no_tensor_once_it_is_planned(name):
    """So it cannot run out of memory after it has written."""
    give_grads(params := make_params([(8, 8), (160, 400)]))
    (optimizer := mmopt.create(name, params, clip_grad_norm=1.0, backend="cpu")).step()
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    assert max(event.cpu_memory_usage for event in profile.events()) < 160 * 160


def test_a_first_step_in_inference_mode_makes_usable_state():
    give_grads(params := make_params([(3,)]))
    optimizer = mmopt.AdamW(params, backend="torch")
    with torch.inference_mode():
        optimizer.step()
    optimizer.step()
    assert optimizer.state[params[0]]["step"] == 2


@pytest.mark.parametrize("steps", [3000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_long_run_keeps_its_plan_and_its_memory(steps):
    optimizer = multi([make_params([(9,)] * 3) for _ in "ab"], clip_grad_norm=1, sync_frequency=3)
    give_grads(params_of(optimizer))

    def advance(count):
        for _ in range(count):
            optimizer.step()
            optimizer.log_metrics({"a": torch.ones(()), "b": 1.0})
        return tracemalloc.get_traced_memory()[0], optimizer._engine.plan

    tracemalloc.start()
    try:  # The first steps fill Python's free lists, which keep 2,000 tuples of each size.
        (early, first_plan), (late, last_plan) = advance(2500), advance(steps)
    finally:
        tracemalloc.stop()
    assert last_plan is first_plan
    assert late - early < 20_000


@pytest.mark.slow
def test_more_than_2_to_the_31_elements(target):
    if target.device == "cpu" and target.name not in ("cpu", "torch"):
        pytest.skip("too slow to emulate")
    size = 2**31 + 2049
    param = torch.zeros(size, dtype=torch.bfloat16, device=target.device)
    param.grad = torch.full_like(param, 2)
    optimizer = mmopt.SGD(
        [param], 1, 0.5, clip_grad_norm=size**0.5, stochastic_rounding=False, backend=target.backend
    )
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(2 * size**0.5, rel=1e-6)
    for tensor, value in ((param, -1), (optimizer.state[param]["momentum_buffer"], 1)):
        assert [bound.item() for bound in tensor.aminmax()] == [value, value]


@pytest.mark.slow
def test_100_000_tensors():
    ours = make_params([(3,)] * 100_000)
    whole = [torch.cat(ours).detach().double()]
    optimizers = mmopt.AdamW(ours, eps=1e-3, clip_grad_norm=1e4), torch.optim.AdamW(whole, eps=1e-3)
    for _ in range(2):
        give_grads(ours)
        whole[0].grad = torch.cat([param.grad for param in ours]).double()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(torch.cat(ours), whole[0].float())
