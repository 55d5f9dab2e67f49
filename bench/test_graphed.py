"""A whole training step of 64 small MLPs under `mmopt.graphed`, against other ways to take it."""

import copy
import os
from functools import partial
from importlib.util import find_spec
from unittest import mock

import pytest
import standin
import torch
from tensors import DEVICE
from test_stack import ADAMW, CLIP, looped, mlp, multi_model, stacked, total_loss, vmapped
from timing import assert_backend, in_turn

import mmopt

MEMBERS, CALLS, ROUNDS = (2, 3, 2) if standin.ACTIVE else (64, 20, 15)
"""A timing is of several calls in a row, so that the host runs ahead as it does in training."""
TARGETS = {"eager stack": 5, "loop": 50, "graphed vmap": 1, "JAX": 1}


def graphed(models, inputs, targets):
    stack = mmopt.Stack(models)
    optimizer = multi_model(stack)

    @mmopt.graphed(optimizer)
    def train(inputs, targets):
        optimizer.zero_grad()
        (loss := total_loss(stack(inputs), targets)).backward()
        optimizer.step()
        return loss

    def check():
        with mock.patch.object(torch.cuda.CUDAGraph, "replay") as replay:
            step()
        assert replay.call_count == 1
        assert stack.fallback is None
        assert_backend(optimizer)

    step = partial(train, inputs, targets)
    step.check = check
    return step


def graphed_vmap(models, inputs, targets):
    """Captured by hand. As `mmopt.graphed` does, it copies the batch in and the loss out."""
    static = inputs.clone(), targets.clone()
    eager, graph, side = vmapped(models, *static), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        first = [eager().detach()]
    with torch.cuda.graph(graph, stream=side):
        loss = eager().detach()

    def step():
        if first:
            return first.pop()
        static[0].copy_(inputs), static[1].copy_(targets)
        graph.replay()
        return loss.clone()

    step.keeps = eager
    return step


def jitted(models, inputs, targets):
    """`jit(vmap(...))` of one member's step, with the weights and moments donated."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax
    from jax import numpy as jnp

    def array(tensor):
        return jnp.asarray(tensor.detach().cpu().numpy())

    def loss_of(params, x, y):
        for weight, bias in zip(params[:-2:2], params[1:-2:2], strict=True):
            x = jax.nn.relu(x @ weight.T + bias)
        return jnp.mean((x @ params[-2].T + params[-1] - y) ** 2)

    def member(params, means, squares, count, x, y):
        loss, grads = jax.value_and_grad(loss_of)(params, x, y)
        scale = jnp.minimum(1, CLIP / (jnp.sqrt(sum(jnp.sum(g * g) for g in grads)) + 1e-6))
        means = [0.9 * m + 0.1 * scale * g for m, g in zip(means, grads, strict=True)]
        squares = [
            0.999 * v + 0.001 * (scale * g) ** 2 for v, g in zip(squares, grads, strict=True)
        ]
        lr, eps, decay = ADAMW["lr"], ADAMW["eps"], ADAMW["weight_decay"]
        params = [
            p * (1 - lr * decay)
            - lr * m / (1 - 0.9**count) / (jnp.sqrt(v / (1 - 0.999**count)) + eps)
            for p, m, v in zip(params, means, squares, strict=True)
        ]
        return loss, params, means, squares

    @partial(jax.jit, donate_argnums=0)
    def train(state, x, y):
        losses, *arrays = jax.vmap(member, (0, 0, 0, None, None, None))(*state, x, y)
        return losses.sum(), (*arrays, state[-1] + 1)

    columns = zip(*(model.parameters() for model in models), strict=True)
    params, batch = [array(torch.stack(c)) for c in columns], (array(inputs), array(targets))
    state = (params, *([jnp.zeros_like(p) for p in params] for _ in "mv"), jnp.ones(()))

    def step():
        nonlocal state
        loss, state = train(state, *batch)
        return loss

    step.is_on_gpu = jax.default_backend() == "gpu"
    return step


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_graphed(record, note):
    torch.manual_seed(0)
    made = [mlp((8, 32, 32, 1), 32) for _ in range(MEMBERS)]
    models, batch = [model.cuda() for model, _, _ in made], [t.cuda() for t in made[0][1:]]
    entrants = {"graphed": graphed, "eager stack": stacked, "loop": partial(looped, stock=True)}
    entrants |= {"graphed vmap": graphed_vmap} | ({"JAX": jitted} if find_spec("jax") else {})
    steps = {name: build(copy.deepcopy(models), *batch) for name, build in entrants.items()}

    gains = {}
    for name, step in steps.items():
        losses = [step().item() for _ in range(8)]
        gains[name] = losses[0] - losses[-1]
    assert gains["graphed"] > 0
    assert gains == pytest.approx(dict.fromkeys(gains, gains["graphed"]), rel=2e-2)
    if not ("JAX" in steps and steps["JAX"].is_on_gpu):
        steps.pop("JAX", None)
        note("JAX is not installed with CUDA, so `graphed` was not timed against it.")

    def several(step):
        return [step() for _ in range(CALLS)][-1].item()

    times = in_turn({name: partial(several, step) for name, step in steps.items()}, ROUNDS)
    steps["graphed"].check()
    times = {name: [time / CALLS for time in own] for name, own in times.items()}
    for peer in list(times)[1:]:
        pair = {name: times[name] for name in ("graphed", peer)}
        record(pair, (None, TARGETS[peer]), suffix=f" 64 MLPs against {peer}")
