"""What a Stack batches, what makes it loop, and what either costs."""

import copy
import functools
import gc
import logging
import subprocess
import sys
import warnings
import weakref
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from test_stack import Custom, check_pass, cnn, custom, images, in_loop, mlp, twins, vectors
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import mmopt
from mmopt.stack import capture

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:this Stack runs")
GAINS = {}


def plain():
    return Custom(lambda m, x: m.net(x), net=mlp())


def twins_of(models):
    return twins(iter(models).__next__, len(models))


@pytest.fixture
def captures(monkeypatch):
    """A list with the graph of each capture."""
    made, backend = [], capture._backend
    monkeypatch.setattr(capture, "_backend", lambda *a: made.append(backend(*a)) or made[-1])
    return made


def test_importing_mmopt_does_not_import_the_stack():
    code = "import sys, mmopt; assert 'mmopt.stack' not in sys.modules; mmopt.Stack"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_third_batch_size_and_a_change_of_mode_capture_nothing(captures):
    stack, looped = twins(custom(lambda m, x: m.net(x).view(len(x), -1) / x.shape[0]))
    for rows in (2, 3, 4, 9):
        check_pass(stack.train(rows % 2 == 0), looped, torch.randn(rows, 4))
    assert (len(captures), stack.fallback) == (2, None)


def test_a_perceptron_needs_no_capture(captures):
    check_pass(*twins(mlp), vectors())
    assert not captures


@pytest.mark.parametrize("gains", [(0.5, 2.0, 0.5, 3.0), (1, 2, 3, 2)], ids=["floats", "ints"])
def test_members_may_differ_in_a_number(gains):
    def run(module, x):
        return functional.leaky_relu(module.net(x) * (module.gain / 4), module.gain / 8)

    stack, looped = twins_of([Custom(run, net=mlp(), gain=gain) for gain in gains])
    for _ in range(2):
        check_pass(stack, looped, vectors())
        assert stack.fallback is None
        stack[1].gain = looped["1"].gain = gains[1] * 5


def test_a_number_that_changes_at_every_call_is_captured_twice(captures):
    stack, looped = twins(custom(lambda m, x, heat: m.net(x) / heat))
    for heat in (1.0, 0.9, 0.8, 0.7):
        batch = vectors()
        assert_close(stack(batch, heat), torch.stack([m(batch, heat) for m in looped.values()]))
    assert (len(captures), stack.fallback) == (2, None)


def test_a_global_that_only_one_member_reads_is_followed():
    GAINS.update(a=1.0, b=1.0)
    models = [Custom(lambda m, x: m.net(x) * GAINS[m.key], net=mlp(), key=key) for key in "ab"]
    stack, looped = twins_of(models)
    check_pass(stack, looped, vectors())
    assert stack.fallback is None
    GAINS["b"] = 2.0
    check_pass(stack, looped, vectors())


@pytest.mark.parametrize(
    "wrap", [nn.Sequential, lambda *layers: nn.Sequential(nn.Sequential(*layers))]
)
def test_members_may_differ_in_their_dropout_rate(wrap):
    rates, linear = (0.0, 0.25, 0.75, 1.0), nn.Linear(1, 100)
    stack = mmopt.Stack([wrap(copy.deepcopy(linear), nn.Dropout(rate)) for rate in rates])
    batch = torch.ones(100, 1)
    for row, rate in zip(stack(batch), rates, strict=True):
        assert (row == 0).float().mean().item() == pytest.approx(rate, abs=0.02)
        assert_close(row[row != 0] * (1 - rate), linear(batch)[row != 0])
    assert stack.fallback is None
    assert_close(stack.eval()(batch), linear(batch).expand(4, -1, -1))


def test_attention_layers_may_differ_in_their_dropout_rate():
    stack, looped = twins_of([nn.TransformerEncoderLayer(4, 2, 8, rate) for rate in (0.0, 0.5)])
    batch = torch.randn(5, 3, 4)
    ours, theirs = stack(batch), in_loop(looped.eval(), batch)
    assert stack.fallback is None
    assert_close(ours[0], theirs[0])
    assert not torch.allclose(ours[1], theirs[1])


@pytest.mark.parametrize(
    "draw",
    [
        lambda y: torch.distributions.Normal(y, 1.0).rsample() - y,
        lambda y: torch.randn_like(y),
        lambda y: torch.randn(y.shape),
        lambda y: torch.normal(torch.zeros(y.shape), 1.0),
        lambda y: torch.randn_like(torch.ones(y.shape)),
        lambda y: y.new_empty(y.shape).normal_(),
        lambda y: 2 * torch.ones(y.shape).bernoulli_(0.5) - 1,
    ],
)
def test_each_member_draws_its_own_noise(draw):
    stack, _ = twins(custom(lambda m, x: draw(m.net(x))), count=2)
    first, second = stack(torch.randn(2000, 4)).flatten(1)
    assert stack.fallback is None
    assert first.std().item() == pytest.approx(1, abs=0.1)
    assert abs((first * second).mean()) < 0.1


def test_a_capture_leaves_the_generator_and_the_checks_of_distributions_alone(monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    stack, _ = twins(custom(lambda m, x: functional.dropout(m.net(x))))
    batch, found = vectors(), []
    for _ in range(2):
        torch.manual_seed(1)
        found.append(stack(batch))
    assert torch.equal(*found)
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0.0, -1.0)


def drop_and_hook(module, x):
    y = functional.dropout(module.net(x))
    if y.requires_grad:
        y.register_hook(torch.clone)
    return y


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("run", [lambda m, x: functional.dropout(m.net(x)), drop_and_hook])
def test_a_recomputed_pass_draws_the_same_masks(run, reentrant):
    """The output is linear in the input, so the gradient times the input is the loss."""
    stack, _ = twins(lambda: Custom(run, net=nn.Linear(4, 16, bias=False)))
    batch = vectors().requires_grad_()
    outputs = checkpoint(stack, batch, use_reentrant=reentrant)
    outputs.backward(outputs.detach())
    assert_close((batch.grad * batch).sum(), outputs.square().sum())


def write_to_an_alias(module, x):
    y = module.net(x)
    functional.dropout(y, training=False).mul_(2)
    return y


def clamp_without_gradient(module, x):
    y = module.net(x) + 1
    with torch.no_grad():
        y.clamp_(max=1)
    return y


def narrow_norm(module, x):
    statistics = module.norm.running_mean[:2], module.norm.running_var[:2]
    return functional.batch_norm(module.net(x), *statistics, training=True)


@functools.cache
def cached_bias(module):
    return module.net[2].bias.detach() + 1


HAZARDS = {
    "an alias": custom(write_to_an_alias),
    "no gradient": custom(clamp_without_gradient),
    "sliced statistics": custom(narrow_norm, norm=nn.BatchNorm1d(4)),
    "a count": custom(lambda m, x: m.net(x) * m.seen.add_(1).clone(), seen=torch.zeros(())),
    "a cache": custom(lambda m, x: m.net(x) + cached_bias(m)),
    "a seed": custom(
        lambda m, x: m.net(x) + torch.rand(2, generator=torch.Generator().manual_seed(7))
    ),
    "a wide scalar": custom(
        lambda m, x: m.net(x).clamp(max=m.limit) * (torch.full((2,), 0.1) > m.limit),
        limit=nn.Buffer(torch.tensor(0.1, dtype=torch.float64)),
    ),
    "a sparse buffer": custom(lambda m, x: m.edges @ m.net(x), edges=torch.eye(5).to_sparse()),
    "a mask": custom(lambda m, x: m.net(x)[m.net(x) > -9]),
}


@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
@pytest.mark.parametrize("name", HAZARDS)
def test_code_that_vmap_gets_wrong(name):
    stack, looped = twins(HAZARDS[name])
    for _ in range(2):
        check_pass(stack, looped, vectors())


def test_each_member_appends_to_a_list_that_it_is_given():
    stack, _ = twins(custom(lambda m, x, found: found.append(m.net(x)) or x))
    stack.each(vectors(3), found := [])
    assert len(found) == 3


def test_each_takes_rows_in_any_container_or_raises():
    stack, looped = twins(custom(lambda m, batch: m.net(batch["x"])))
    batch = vectors(3)
    assert_close(stack.each(UserDict(x=batch))[2], looped["2"]({"x": batch[2]}))
    with pytest.raises(TypeError, match="SimpleNamespace"):
        stack.each(SimpleNamespace(x=batch))


def test_each_is_seen_by_the_stacks_hooks():
    stack, _ = twins(mlp)
    stack.register_forward_hook(lambda *_: "hooked")
    assert stack.each(vectors(3)) == "hooked"


def test_a_stack_warns_once_for_each_reason():
    stack, _ = twins(lambda: nn.Sequential(mlp(), Custom(lambda m, x: x.cummax(0)[0])))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            stack(vectors())
            torch.func.vmap(stack)(vectors(2))
    first, second = (str(warning.message) for warning in caught)
    assert "Custom.forward() uses cummax" in first
    assert "apply it to the stack's result" in first
    assert "torch.func" in second


def test_a_forward_pass_that_always_edits_its_module_is_not_captured_again(monkeypatch):
    def run(module, x):
        module.last = x
        return module.net(x)

    stack, looped = twins(custom(run))
    for _ in range(4):
        check_pass(stack, looped, vectors())
    monkeypatch.delattr(capture.Capture, "trace")
    check_pass(stack, looped, vectors())


@pytest.mark.parametrize("make", [mlp, plain])
def test_a_weight_that_changed_since_the_forward_pass_raises(make):
    stack, _ = twins(make)
    outputs = stack(vectors()).add_(1)
    with torch.no_grad():
        list(stack[1].parameters())[2].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        outputs.sum().backward()


def test_memory_that_somebody_else_took_is_not_taken_back():
    stack, looped = twins(plain)
    flat = nn.utils.parameters_to_vector(stack.parameters()).detach()
    nn.utils.vector_to_parameters(flat, stack.parameters())
    check_pass(stack.float(), looped, vectors())
    flat.zero_()
    assert not stack(vectors()).any()
    assert stack.fallback is None


def test_a_capture_beside_transformers_logs_no_error(caplog, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(logging.getLogger("torch._dynamo"), "handlers", [caplog.handler])
    stack, _ = twins(plain)
    stack(vectors())
    assert stack.fallback is None
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


def test_members_keep_their_gradients_if_the_stack_is_collected_in_a_trace():
    stack, looped = twins(mlp)
    stack(batch := vectors()).sum().backward()
    in_loop(looped, batch).sum().backward()
    params = list(stack.parameters())
    with FakeTensorMode():
        del stack
    assert {type(param) for param in params} == {nn.Parameter}
    assert_close([param.grad for param in params], [param.grad for param in looped.parameters()])


def test_a_dropped_stack_is_freed_without_the_cycle_collector():
    stack, _ = twins(plain)
    gc.disable()
    try:
        stack(vectors()).sum().backward()
        weight = weakref.ref(stack[0].net[0].weight)
        del stack
        assert weight() is None
    finally:
        gc.enable()


def test_a_graph_outlives_its_stack():
    models, batch = [mlp(), mlp()], vectors()
    found = torch.autograd.grad(mmopt.Stack(models)(batch).sum(), models[1][0].weight)
    assert_close(found, torch.autograd.grad(models[1](batch).sum(), models[1][0].weight))


def test_freezing_at_every_step_leaves_nothing_behind():
    stack, _ = twins(mlp)

    def objects_after(steps):
        for _ in range(steps):
            values = stack(vectors())
            values.sum().backward()
            stack.requires_grad_(False)(vectors())
            stack.requires_grad_(True)
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(5)
    assert objects_after(200) < before + 100


def test_threads_can_share_a_stack():
    stack, looped = twins(plain)
    batches = vectors(40)
    with ThreadPoolExecutor(2) as pool:
        for found, batch in zip(pool.map(stack, batches), batches, strict=True):
            assert_close(found, in_loop(looped, batch))


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_and_forward_mode_loop():
    stack, looped = twins(mlp)
    batch = vectors()
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none.
        assert_close(torch.jit.trace(stack, batch)(2 * batch), in_loop(looped, 2 * batch))
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(batch, batch)
        found = [stack(dual), in_loop(looped, dual)]
        assert_close(*(torch.autograd.forward_ad.unpack_dual(y).tangent for y in found))


@pytest.mark.parametrize(("make", "inputs"), [(mlp, vectors), (cnn, images)])
def test_torch_compile_is_given_the_batched_graph(make, inputs):
    shapes = []

    def backend(module, examples):
        shapes.append([tuple(example.shape) for example in examples])
        return module.forward

    torch.compiler.reset()
    stack, looped = twins(make)
    stack.compile(backend=backend)
    for _ in range(2):
        check_pass(stack, looped, inputs())
    (found,) = shapes
    assert (3, *stack[0][0].weight.shape) in found


def assign_statistics(module, x):
    module.average = module.average + 1
    return module.net(x)


@pytest.mark.parametrize("loops", [False, True])
def test_a_paused_member_keeps_its_buffers(loops):
    def make():
        return (
            Custom(assign_statistics, net=cnn(), average=nn.Buffer(torch.zeros(1)))
            if loops
            else cnn()
        )

    stack, looped = twins(make)
    for paused in ({"1"}, {"0", "1"}, set()):
        stack.set_paused(paused)
        stack, batch = copy.deepcopy(stack) if len(paused) == 2 else stack, images()
        kept = {name: copy.deepcopy(looped[name].state_dict()) for name in paused}
        outputs = stack(batch)
        assert_close(outputs, in_loop(looped, batch))
        outputs.sum().backward()
        for name, state in kept.items():
            looped[name].load_state_dict(state)
        assert_close(stack.state_dict(), looped.state_dict())
        assert (stack.fallback is not None) == loops
    with pytest.raises(KeyError, match="no member '7'"):
        stack.set_paused({"7"})
