"""What a steady step asks of the GPU: few calls, and no wait."""

from contextlib import contextmanager, nullcontext

import pytest
import standin
import torch
from helpers import give_grads, make_params

import mmopt

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Synchronization debug mode")]
SHAPES = [(50, 100), (3,)]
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
    give_grads(params := make_params(SHAPES, "cuda"))
    optimizer = mmopt.create(name, params, clip_grad_norm=1.0, backend=target.backend)
    optimizer.step()
    with no_waiting():
        for _ in range(6):  # as far as Lookahead's and the Rangers' slow step
            optimizer.step()


def test_clipping_alone_never_waits():
    give_grads(params := make_params(SHAPES, "cuda"))
    with no_waiting():
        norms = [mmopt.clip_grad_norm_(params, 2.0) for _ in range(2)]
    assert norms[1].item() == pytest.approx(2)
