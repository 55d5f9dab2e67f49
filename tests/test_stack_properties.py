"""Random modules, edits and histories: a Stack always does what a loop does."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_stack import Custom, check_pass, grads, in_loop, twins
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:this Stack runs")
TOLERANCE = {"atol": 1e-8, "rtol": 1e-8}


def overwrite(module, x):
    y = x * module.gain
    y[..., 1:3] = module.weight[:2]
    return y


def write_to_a_view(module, x):
    y = x + module.weight
    y[0].mul_(2)
    return y


def count(module, x):
    module.gain += 0.125
    return x * module.gain


def formula(run):
    return lambda: Custom(run, weight=nn.Parameter(torch.randn(4)), gain=0.5)


# Each takes a batch of vectors of width 4 to another.
LAYERS = {
    "linear": lambda: nn.Linear(4, 4),
    "tanh": nn.Tanh,
    "elu": nn.ELU,
    "layer norm": lambda: nn.LayerNorm(4),
    "batch norm": lambda: nn.BatchNorm1d(4),
    "convolution": lambda: nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Conv1d(2, 2, 1), nn.Flatten()),
    "encoder": lambda: nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0),
    "scaled": formula(lambda m, x: m.gain * x + m.weight),
    "softmax": formula(lambda m, x: (x * m.weight).softmax(0)),
    "gram": formula(lambda m, x: x @ x.T @ (x / len(x) - m.weight).sin()),
    "halves": formula(lambda m, x: torch.cat((x * m.weight).chunk(2, -1)[::-1], 1)),
    "in place": formula(lambda m, x: functional.relu(x - m.weight, inplace=True) + x),
    "gated": formula(lambda m, x: torch.where(x > m.weight[0], x, m.weight.mean())),
    "overwrite": formula(overwrite),
    "view": formula(write_to_a_view),
    "branch": formula(lambda m, x: x * m.weight if m.weight.sum() > 0 else -x),
    "count": formula(count),
}


def first_weight(member):
    return next(member.parameters())


def set_gains(member):
    for module in member.modules():
        if hasattr(module, "gain"):
            module.gain += 0.25


EDITS = {
    "scale": lambda m: first_weight(m).detach().mul_(0.5),
    "new data": lambda m: setattr(first_weight(m), "data", first_weight(m).data + 0.1),
    "assign": lambda m: m.load_state_dict(copy.deepcopy(m.state_dict()), assign=True),
    "freeze": lambda m: m[0].requires_grad_(not first_weight(m).requires_grad),
    "mode": lambda m: m.train(not m.training),
    "numbers": set_gains,
    "hook": lambda m: m.register_forward_hook(lambda _m, _x, y: y / 2),
    "append": lambda m: m.append(nn.Sigmoid()),
    "clear": lambda m: m.zero_grad(),
    "alone": lambda m: m(torch.eye(4, dtype=torch.float64, requires_grad=True)).sum().backward(),
    "step": lambda m: torch.optim.SGD(m.parameters(), lr=1e-3).step(),
}
layers = st.lists(st.sampled_from(sorted(LAYERS)), max_size=4)
edits = st.tuples(st.sampled_from(sorted(EDITS)), st.sampled_from(["0", "1", "2", "012"]))
rounds = st.tuples(st.lists(edits, max_size=2), st.integers(3, 5), st.booleans())


def check_history(names, history):
    torch.manual_seed(0)
    stack, looped = twins(
        lambda: nn.Sequential(*(LAYERS[n]() for n in ["linear", *names])).double()
    )
    for changes, rows, each in [([], 3, False), *history]:
        for edit, members in changes:
            for models in (stack, looped):
                for name in members:
                    EDITS[edit](models[name])
        batch = torch.randn(*[3] * each, rows, 4, dtype=torch.float64, requires_grad=True)
        check_pass(stack, looped, batch, each, **TOLERANCE)
    with torch.no_grad():
        assert_close(
            stack(batch[0] if each else batch), in_loop(looped, batch[0] if each else batch)
        )
    stack.zero_grad()
    assert set(grads(stack).values()) == {None}


@settings(max_examples=12, deadline=None, derandomize=True)
@given(layers, st.lists(rounds, min_size=1, max_size=3))
def test_some_histories(names, history):
    check_history(names, history)


@pytest.mark.slow
@settings(max_examples=120, deadline=None, derandomize=True)
@given(layers, st.lists(rounds, min_size=1, max_size=5))
def test_many_histories(names, history):
    check_history(names, history)
