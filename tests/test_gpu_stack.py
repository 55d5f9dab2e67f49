"""A Stack on a GPU."""

import contextlib
import copy

import pytest
import standin
import torch
from test_stack import (
    BATCHED,
    BFLOAT16,
    Custom,
    check_pass,
    grads,
    in_loop,
    mlp,
    transformer,
    twins,
    vectors,
)
from test_stack_training import Runs
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import mmopt

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:sync is on")]


@pytest.mark.parametrize("kind", ["activations", "scalar"])
def test_a_whole_step_can_be_captured_in_a_graph(target, kind):
    make, inputs = BATCHED[kind]
    runs = Runs(
        lambda: make().cuda(),
        backend=target.backend,
        sharing_ratio=0.2,
        sync_frequency=2,
        warmup_steps=5,
    )
    (stack, optimizer), (looped, reference) = runs
    batch = inputs().cuda()

    def step():
        optimizer.zero_grad()
        stack(batch).square().sum().backward()
        optimizer.step()

    def step_the_loop():
        reference.zero_grad()
        in_loop(looped, batch).square().sum().backward()
        reference.step()

    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    step_the_loop()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    for _ in range(3):
        batch.copy_(inputs())
        graph.replay()
        step_the_loop()
    runs.check()


def test_a_captured_pass_follows_pauses_and_keeps_its_numbers():
    def make():
        layers = {"norm": nn.BatchNorm1d(4), "gain": next(gains)}
        return Custom(lambda m, x: m.norm(x) * m.gain, **layers).cuda()

    gains = iter([1.0, 2.0, 3.0])
    (stack, looped), batch = twins(make), vectors().cuda()
    with torch.no_grad():
        stack(batch), in_loop(looped, batch)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outputs = stack(batch)
        for paused in (set(), {"1"}, {"2"}):
            stack.set_paused(paused)
            graph.replay()
            assert_close(outputs, in_loop(copy.deepcopy(looped), batch))
            for name in looped.keys() - paused:
                looped[name](batch)
            assert_close(stack.state_dict(), looped.state_dict())
    assert stack.fallback is None


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", ["mlp", "cnn", "encoder", "with a loss"])
def test_models_stay_batched(monkeypatch, kind, autocast):
    make, inputs = BATCHED[kind]
    (stack, looped), batch = twins(lambda: make().cuda()), inputs().cuda()
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.autocast("cuda", torch.bfloat16, autocast):
        check_pass(stack, looped, batch, **BFLOAT16 if autocast else {"atol": 1e-4, "rtol": 1e-4})
    assert stack.fallback is None


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["Bert", "GPT2", "Llama"])
def test_models_of_transformers_stay_batched(name, autocast):
    stack, looped = twins(lambda: transformer(name).cuda().eval())
    batch, masks = torch.randint(9, (3, 3, 6)).cuda(), torch.ones(3, 3, 6).tril(2).long().cuda()
    with torch.autocast("cuda", torch.bfloat16, autocast):
        ours = stack.each(batch, attention_mask=masks).last_hidden_state
        theirs = looped["1"](batch[1], attention_mask=masks[1]).last_hidden_state
    assert stack.fallback is None
    assert_close(ours[1], theirs, **BFLOAT16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("width", [1, 4, 16])
def test_a_nan_does_not_cross_a_grouped_convolution(width, layout, dtype):
    """cuDNN may pad narrow groups with zeros, and zero times NaN is NaN."""

    def make():
        layers = [nn.Conv2d(width, width, 3, padding=1) for _ in range(3)]
        return nn.Sequential(*layers).to("cuda", dtype, memory_format=layout)

    stack, _ = twins(make, count=8)
    stack[3][1].weight.detach().fill_(torch.nan)
    outputs = stack(torch.randn(4, width, 8, 8).to("cuda", dtype, memory_format=layout))
    outputs.square().sum().backward()
    assert stack.fallback is None
    for row, member in enumerate(stack.values()):
        found = [outputs[row], *grads(member).values()]
        assert all(tensor.isfinite().all() for tensor in found) == (row != 3)


def test_attention_over_more_samples_than_a_grid_has_blocks():
    def attend(module, x):
        return functional.scaled_dot_product_attention(x * module.gain, x, x)

    stack, looped = twins(lambda: Custom(attend, gain=nn.Parameter(torch.randn(8))).cuda())
    batch = torch.randn(22_000, 1, 2, 8).cuda()
    assert_close(stack(batch), in_loop(looped, batch), atol=1e-4, rtol=1e-4)
    assert stack.fallback is None


def test_a_member_can_be_used_on_another_stream():
    stack, looped = twins(lambda: mlp().cuda())
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    stack[1][0].weight.record_stream(side)
    with torch.cuda.stream(side):
        doubled = 2 * stack[1][0].weight
    torch.cuda.current_stream().wait_stream(side)
    assert_close(doubled, 2 * looped["1"][0].weight)


def compare(found, expected):
    assert_close(found, expected, check_device=False)


@pytest.mark.skipif(standin.ACTIVE, reason="the stand-in has no memory that processes share")
def test_a_members_weights_reach_another_process_rightly_or_not_at_all():
    stack = mmopt.Stack([mlp().cuda() for _ in range(3)])

    def exit_code(weights):
        arguments = weights, {name: tensor.cpu() for name, tensor in weights.items()}
        child = torch.multiprocessing.get_context("spawn").Process(target=compare, args=arguments)
        child.start()
        child.join()
        return child.exitcode

    assert exit_code(copy.deepcopy(stack[1].state_dict())) == 0
    with contextlib.suppress(RuntimeError):  # torch may refuse to share part of an allocation
        assert exit_code(stack[1].state_dict()) == 0
