"""What a steady step asks of the GPU: few calls, and no wait."""

from contextlib import contextmanager, nullcontext

import pytest
import standin
import torch
from helpers import give_grads, make_params, params_of, population, shapes_for
from torch.utils._python_dispatch import _disable_current_modes

import mmopt

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Synchronization debug mode")]
SHAPES = [(50, 100), (3,)]
STORAGE = {"plain": {}, "all": {"master_weights": True, "state_dtype": "int8", "ema_decay": 0.9}}
if standin.ACTIVE:
    from standin.library import counting


@contextmanager
def no_waiting():
    """torch notices only some waits. The stand-in sees them all, and keeps the GPU busy."""
    torch.cuda._sleep(10**6)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with counting() if standin.ACTIVE else nullcontext() as calls:
            yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not (calls and calls.waits)
    torch.cuda.synchronize()


def attach_scaler(optimizer):
    """As `GradScaler.step` does. Its own search for infinities is no part of the step."""
    optimizer.grad_scale = torch.full((), 4.0, device="cuda")
    optimizer.found_inf = torch.zeros((), device="cuda")


@pytest.mark.parametrize("name", [n for n in mmopt.available() if n not in ("shampoo", "swats")])
def test_every_class_steps_without_waiting(target, name):
    give_grads(params := make_params(shapes_for(name, SHAPES), "cuda"))
    optimizer = mmopt.create(name, params, clip_grad_norm=1.0, backend=target.backend)
    optimizer.step()
    with no_waiting():
        for _ in range(6):  # as far as Lookahead's and the Rangers' slow step
            optimizer.step()


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_population_never_waits(target, accumulation):
    options = {"sync_frequency": 2, "gradient_accumulation_steps": accumulation, "warmup_steps": 3}
    _, optimizer = population(target, SHAPES, clip_grad_norm=1.0, **options)
    params, loss = params_of(optimizer), torch.ones((), device="cuda")
    if accumulation == 1:  # else it asks the scaler whether a batch counts
        attach_scaler(optimizer)
    with no_waiting():
        for _ in range(4):
            for param in params:
                param.grad = torch.ones_like(param)
            optimizer.step()
            optimizer.log_metrics({"a": loss})
    assert optimizer.model_losses["a"] == [1] * 4


@pytest.mark.parametrize("options", STORAGE.values(), ids=STORAGE)
def test_no_way_of_storing_waits(target, options):
    give_grads(params := make_params(SHAPES, "cuda", torch.bfloat16))
    optimizer = mmopt.AdamW(params, clip_grad_norm=1.0, backend=target.backend, **options)
    with no_waiting():
        for _ in range(2):
            optimizer.step()


def test_a_skipped_step_is_reported_later_and_not_waited_for(target):
    (param,) = make_params([(3,)], "cuda")
    optimizer, before = mmopt.AdamW([param], clip_grad_norm=1.0, backend=target.backend), param + 0
    param.grad = torch.full_like(param, torch.nan)
    with pytest.warns(RuntimeWarning, match="not finite"):
        with no_waiting():
            optimizer.step()
        optimizer.step()
    assert optimizer.skipped_steps == 2
    assert torch.equal(param, before)


def test_clipping_alone_never_waits():
    give_grads(params := make_params(SHAPES, "cuda"))
    with no_waiting():
        norms = [mmopt.clip_grad_norm_(params, 2.0) for _ in range(2)]
    assert norms[1].item() == pytest.approx(2)


def calls_of_a_steady_step(optimizer):
    for _ in range(2):
        optimizer.step()
    for param in params_of(optimizer):
        param.grad = torch.ones_like(param)  # elsewhere, as after zero_grad()
    with counting() as calls:
        optimizer.step()
    assert calls.waits == 0
    return calls.kernels + calls.copies


@pytest.mark.standin
@pytest.mark.parametrize("extras", ["", "scaler", "rate", "scaler and rate"])
def test_a_clipped_adamw_step_is_at_most_five_calls(target, extras):
    if target.backend == "torch":
        pytest.skip("has no kernels")
    give_grads(params := make_params(SHAPES * 20, "cuda"))
    rate = torch.tensor(0.1, device="cuda") if "rate" in extras else 0.1
    optimizer = mmopt.AdamW(params, rate, clip_grad_norm=1.0, backend=target.backend)
    if "scaler" in extras:
        attach_scaler(optimizer)
    assert 0 < calls_of_a_steady_step(optimizer) <= 5


@pytest.mark.standin
@pytest.mark.parametrize(
    ("name", "options"), [("AdamW", {}), ("Adam", {}), ("SGD", {"momentum": 0.9})]
)
def test_the_torch_backend_makes_at_most_four_times_torchs_calls(name, options):
    width = 768
    layers = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    block = [*layers, *(shape[:1] for shape in layers), *[(width,)] * 4]
    gpt2 = [(50257, width), (1024, width), *block * 12, (width,), (width,)]
    with _disable_current_modes():  # so that no value is worked out
        params = [torch.empty(shape, device="cuda") for shape in gpt2]
        for param in params:
            param.grad = torch.empty_like(param)
        ours = calls_of_a_steady_step(mmopt.get(name)(params, **options, backend="torch"))
        theirs = calls_of_a_steady_step(getattr(torch.optim, name)(params, **options))
    assert 0 < ours <= 4 * theirs
