"""Signals and threads: a step is applied whole or not at all."""

import contextlib
import copy
import faulthandler
import signal
import threading
import weakref

import pytest
import torch
from helpers import ADAM, give_grads, make_params, multi, params_of
from reference import assert_same
from signals import signal_at

import mmopt
from mmopt.engine.launch_list import LaunchList
from mmopt.engine.signals import deferred_signals

COUPLED = {"clip_grad_norm": 1.0, "sync_frequency": 1}
KINDS = {
    "one model": lambda models, target: mmopt.AdamW(
        models[0], **ADAM, clip_grad_norm=1, backend=target.backend
    ),
    "population": lambda models, target: multi(models, target, **COUPLED),
    "window": lambda models, target: multi(
        models, target, **COUPLED, gradient_accumulation_steps=2
    ),
    "lookahead": lambda models, target: mmopt.Lookahead(
        mmopt.AdamW(models[0], **ADAM, backend=target.backend), k=1, backend=target.backend
    ),
}


@pytest.fixture(autouse=True)
def on_the_host(request):
    if "target" in request.fixturenames:
        target = request.getfixturevalue("target")
        if target.name not in ("cpu", "torch"):
            pytest.skip("the host's part is the same for all kernels")


def run(kind, target, steps):
    """An optimizer after so many steps, with the gradients of the next."""
    torch.manual_seed(0)
    optimizer = KINDS[kind]([make_params([(5,), (3,)]) for _ in "ab"], target)
    give_grads(params_of(optimizer))
    for _ in range(steps):
        optimizer.step()
        give_grads(params_of(optimizer))
    return optimizer


def progress(optimizer):
    """All that a checkpoint would resume from. State that has not been stepped counts as none."""
    saved = copy.deepcopy(optimizer.state_dict())
    states = saved["state"].items()
    begun = {key: each for key, each in states if each.get("step") or each.get("grad_count")}
    return [p.detach().clone() for p in params_of(optimizer)], begun, saved["param_groups"]


def is_same(a, b):
    with contextlib.suppress(AssertionError):
        assert_same(a, b)
        return True
    return False


def moments_of(optimizer):
    """Takes a step. Returns moments from all over it, and more from near its end."""
    with signal_at(None) as passed:
        optimizer.step()
    (last,) = passed
    return [*range(1, last, 1 + last // 12), *range(max(1, last - 40), last, 5)]


@pytest.mark.parametrize("steps", [0, 3], ids=["while planning", "later"])
@pytest.mark.parametrize("kind", KINDS)
def test_ctrl_c_leaves_a_whole_step_or_none(target, kind, steps):
    before, after = (progress(run(kind, target, steps + more)) for more in (0, 1))
    outcomes = set()
    for moment in moments_of(run(kind, target, steps)):
        optimizer = run(kind, target, steps)
        with pytest.raises(KeyboardInterrupt), signal_at(moment):
            optimizer.step()
        outcomes.add(untouched := is_same(progress(optimizer), before))
        if untouched:
            optimizer.step()
        assert_same(progress(optimizer), after, f"moment {moment}")
    assert outcomes == {False, True}


@pytest.mark.parametrize("kind", KINDS)
def test_a_handler_saves_a_whole_step_or_none(target, kind):
    before, after = (progress(run(kind, target, steps)) for steps in (3, 4))
    for moment in moments_of(run(kind, target, 3)):
        optimizer, saved = run(kind, target, 3), []

        def save(*_, optimizer=optimizer, saved=saved):
            saved.append(progress(optimizer))

        with signal_at(moment, signal.SIGTERM, save):
            optimizer.step()
        assert [is_same(each, before) or is_same(each, after) for each in saved] == [True], moment
        assert_same(progress(optimizer), after)


def test_no_signal_is_lost_after_an_interrupt_between_handlers():
    def block():
        with deferred_signals():
            pass

    heard = []
    before = signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
    try:
        with signal_at(None) as passed:
            block()
        for moment in range(1, passed[0] + 1):
            with pytest.raises(KeyboardInterrupt), signal_at(moment):
                block()
            signal.raise_signal(signal.SIGTERM)
            assert len(heard) == moment
    finally:
        signal.signal(signal.SIGTERM, before)


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_leaves_a_native_handler_in_place(target, kind, tmp_path):
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    with open(tmp_path / "log", "w") as log:
        faulthandler.register(signal.SIGTERM, log, chain=True)
        try:
            run(kind, target, 2)
            signal.raise_signal(signal.SIGTERM)
        finally:
            faulthandler.unregister(signal.SIGTERM)
            signal.signal(signal.SIGTERM, before)
    assert "test_interrupts.py" in (tmp_path / "log").read_text()


def test_a_closure_can_be_interrupted(target):
    def closure():
        signal.raise_signal(signal.SIGINT)
        pytest.fail("the signal was held back")

    for kind in KINDS:
        before = progress(optimizer := run(kind, target, 1))
        with pytest.raises(KeyboardInterrupt), signal_at(None):
            optimizer.step(closure)
        assert_same(progress(optimizer), before)


def test_what_kernels_use_stays_alive_while_they_run(target, monkeypatch):
    """As when another thread calls zero_grad(), or clears the state."""
    optimizer = run("one model", target, 1)
    param, alive = params_of(optimizer)[0], []
    used = [weakref.ref(tensor) for tensor in (param.grad, *optimizer.state[param].values())]
    run_program = LaunchList.run

    def drop_all_first(*arguments):
        if target.backend == "cpu":  # torch's operators hold what they use
            optimizer.zero_grad()
            optimizer.state.clear()
        run_program(*arguments)
        alive.extend(tensor() is not None for tensor in used)

    monkeypatch.setattr(LaunchList, "run", drop_all_first)
    optimizer.step()
    assert alive == [True] * 4
    optimizer.zero_grad()
    optimizer.state.clear()
    assert [tensor() for tensor in used] == [None] * 4


def in_threads(work, count=3):
    errors = []

    def guarded():
        try:
            work()
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=guarded) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not errors


@pytest.mark.parametrize("is_population", [False, True])
def test_threads_that_share_an_optimizer_take_turns(target, is_population):
    param = torch.zeros(200_000, requires_grad=True)
    param.grad = torch.ones_like(param)
    if is_population:
        optimizer = multi([[param]], target, rule="sgd", lr=1.0)
    else:
        optimizer = mmopt.SGD([param], lr=1, backend=target.backend)
    in_threads(lambda: [optimizer.step() for _ in range(30)])
    assert param.unique().tolist() == [-90]
    assert not is_population or optimizer.step_count == 90


@pytest.mark.filterwarnings("ignore:the first step")
def test_threads_with_an_optimizer_each_may_drop_each_others_gradients(target):
    param, lock = torch.zeros(1_000_000, requires_grad=True), threading.Lock()

    def work():
        optimizer = mmopt.SGD([param], lr=1, clip_grad_norm=1e9, backend=target.backend)
        for _ in range(30):
            fresh = torch.ones_like(param)
            with lock:  # torch's own setter can crash if it frees a gradient among threads
                dropped, param.grad = param.grad, fresh
            del dropped, fresh
            optimizer.step()

    in_threads(work)
    assert -90 <= param.min() <= param.max() < 0
    assert torch.equal(param, param.round())


@pytest.mark.parametrize("swap", ["eval", "train", "ema_weights"])
def test_ctrl_c_while_weights_are_swapped_leaves_one_set_or_the_other(swap):
    def made():
        torch.manual_seed(0)
        optimizer = mmopt.AdamWScheduleFree(make_params([(5,), (3,)]), 0.1, ema_decay=0.5)
        for _ in range(3):
            give_grads(params_of(optimizer))
            optimizer.step()
        getattr(optimizer, "eval" if swap == "train" else "train")()
        return optimizer

    def call(optimizer):
        with getattr(optimizer, swap)() or contextlib.nullcontext():
            pass

    before, after = made(), made()
    with signal_at(None) as passed:
        call(after)
    for moment in range(1, passed[0], 3):
        optimizer = made()
        with pytest.raises(KeyboardInterrupt), signal_at(moment):
            call(optimizer)
        assert any(is_same(progress(optimizer), progress(each)) for each in (before, after)), moment
