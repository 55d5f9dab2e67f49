"""A rule of one's own gives the same right numbers on every backend, or is refused."""

import math
import operator
import random
from types import SimpleNamespace
from typing import Annotated, Literal

import numpy as np
import pytest
import torch
from helpers import give_grads, make_params
from reference import assert_near, assert_same, wide

import mmopt
from mmopt import rules
from mmopt.rules import Range, Scalar, Slot, minimum, rule, where


def optimizer_for(formula, params, *state, traits=None, **options):
    made = rule(*state, **traits or {})(formula)
    return type("Own", (mmopt.RuleOptimizer,), {"rule": made})(params, **options)


@pytest.fixture
def backend(target):
    if target.backend not in ("torch", "triton"):
        pytest.skip("the C++ kernels hold only the built-in rules")
    return target.backend


def assigning(expression):
    def formula(x, lr=0.5, flag=True, other=True, k=3, mode="l2"):
        x.param = eval(expression, vars(rules) | {"math": math, "np": np}, locals())

    return formula


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("(x.grad > 0) + (x.grad > 1)", [0, 1, 2]),
        ("(x.grad > 0) - (x.grad < 0)", [-1, 1, 1]),
        ("x.grad > 1", [0, 0, 1]),
        ("-(k > 1) + (lr > 0) * (x.grad > 0) + (mode == 'l2') / 2", [-0.5, 0.5, 0.5]),
        ("(x.grad > 0) == (x.grad > 1)", [1, 0, 1]),
        ("where(lr != x.grad, x.grad, 0)", [-1, 0, 2]),
        ("total(x.grad > 0) + total(lr) + total(where(flag, 1, x.grad))", [6.5] * 3),
        ("np.float32(2) * x.grad", [-2, 1, 4]),
        ("where(x.grad > 1, math.nan, minimum(x.grad, math.inf))", [-1, 0.5, math.nan]),
        ("x.grad * (lr - 1) ** 0.5", [math.nan] * 3),
    ],
)
def test_expressions(target, backend, expression, expected):
    (param,) = make_params([(3,)], target.device)
    param.grad = param.new_tensor([-1, 0.5, 2])
    optimizer_for(assigning(expression), [param], backend=backend).step()
    torch.testing.assert_close(param.detach(), param.new_tensor(expected), equal_nan=True)


def test_assigning_to_the_gradient_is_local(target, backend):
    def penalised(x, lr=0.5):
        x.grad += x.param
        moved = x.param
        moved -= lr * x.grad
        x.previous = x.param
        x.param = moved

    give_grads(params := make_params([(3,)], target.device))
    grad, start = params[0].grad.clone(), wide(params[0])
    optimizer_for(penalised, params, "previous", backend=backend).step()
    assert_near(params[0], (start - wide(grad)) / 2)
    assert_same(params[0].grad, grad)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("x.grad if flag else 0", "cannot branch"),
        ("x.grad * (2 if flag is True else 1)", "when given .*'flag': True"),
        ("x.grad * (2 if flag is False and other is False else 1)", "when given .*False"),
        ("x.grad * (2 if isinstance(k, float) else 1)", "when given .*'k'"),
        ("x.grad * (2 if k in {3, 4} else 1)", "when given .*'k'"),
        ("x.grad * np.random.rand()", "random numbers"),
        ("x.grad * (2 if mode in {'l2'} else 1)", "only compare the string mode"),
        ("x.grad if mode else 0", "only compare the string mode"),
        ("x.grad.abs()", "in place of a tensor's methods"),
        ("x.grad * divides(2, x.grad)", "per tensor"),
        ("x.param", "never assigns to x.param"),
    ],
)
def test_expressions_that_are_refused(expression, message):
    with pytest.raises(TypeError, match=message):
        optimizer_for(assigning(expression), make_params([(1,)]))


def optional_cap(x, lr=0.1, cap=None):
    x.param -= lr * (x.grad if cap is None else minimum(x.grad, cap))


def through_an_alias(x, lr=0.1):
    velocity = x.m
    velocity *= 0.9
    velocity += x.grad
    x.param -= lr * velocity


def counts_for_itself(x, lr=0.1):
    x.step += 1


def misspells_a_slot(x, lr=0.1):
    x.n = x.grad


def by_step(x, lr=0.1):
    x.param -= lr / x.step * x.grad


@pytest.mark.parametrize(
    ("formula", "state", "traits", "message"),
    [
        (optional_cap, "m", {}, "cap=None"),
        (through_an_alias, "m", {}, r"changes x\.m in place"),
        (counts_for_itself, "m", {}, r"assigns to x\.step"),
        (misspells_a_slot, "m", {}, r"x\.n: declare it"),
        (lambda x, lr=0.1: x.param - lr * x.grad, "m", {}, "returns a value"),
        (lambda x, rate=0.1: None, "m", {}, "needs the option lr"),
        (lambda x, lr=0.1, **rest: None, "m", {}, "each option by its name"),
        (by_step, "step", {}, "a second 'step'"),
        (by_step, Slot("m", when="momentum"), {}, "no option 'momentum'"),
        (by_step, "m", {"counts": False}, "cannot have counts=False"),
    ],
)
def test_rules_that_are_refused(formula, state, traits, message):
    with pytest.raises(TypeError, match=message):
        optimizer_for(formula, make_params([(1,)]), state, traits=traits)


def test_ranges_belong_to_a_signature_and_not_to_a_name():
    def sgd(
        x,
        lr=0.1,
        alpha=5.0,
        power: Annotated[float, Range("from 1 to 4", 1, 4)] = 2,
        mode: Literal["a", "b"] = "a",
    ):
        x.param -= lr * alpha**power * where(mode == "a", x.grad, 0)

    params = make_params([(1,)])
    assert optimizer_for(sgd, params, alpha=-7).defaults["alpha"] == -7
    for options, message in [({"power": 5}, "from 1 to 4"), ({"mode": "c"}, "one of")]:
        with pytest.raises(ValueError, match=message):
            optimizer_for(sgd, params, **options)


def test_a_slot_that_hangs_on_a_function_of_the_group():
    def formula(x, lr=1.0, mode="plain"):
        x.m += x.grad
        x.param -= lr * x.m

    (param,) = make_params([(1,)])
    param.grad, start = torch.ones(1), wide(param)
    optimizer = optimizer_for(formula, [param], Slot("m", when=lambda g: g["mode"] == "sum"))
    for mode in ("plain", "plain", "sum", "sum"):
        optimizer.param_groups[0]["mode"] = mode
        optimizer.step()
        assert ("m" in optimizer.state[param]) == (mode == "sum")
    assert_near(param, start - (1 + 1 + 1 + 2))


# Random rules. Their values are small multiples of powers of two, on which float32 is exact, so no
# comparison can fall the other way on one backend. Only the last step takes roots and the like.

NUMPY = SimpleNamespace(
    **{
        name: getattr(np, name)
        for name in ("where", "maximum", "minimum", "sign", "sqrt", "exp", "log")
    },
    total=lambda value: np.broadcast_to(value, 37).sum(),
    divides=lambda divisor, count: count % divisor == 0,
    number=lambda condition: 1.0 * condition,
)
LANGUAGE = SimpleNamespace(**vars(rules), number=lambda condition: condition)
COMPARISONS = operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne


def random_update(seed, lib, x, lr, a, off, on):
    """The same draws on symbols and on arrays."""
    draw = random.Random(seed)
    per_tensor = [lr, a, off, on, x.step, x.s]
    per_element = [x.grad, x.m, x.maybe]

    def condition(depth, leaves):
        left = draw.choice(leaves)
        simple = draw.choice(COMPARISONS)(left, value(depth, leaves))
        combine = draw.choice([None, None, operator.and_, operator.or_])
        return combine(simple, lib.divides(2, x.step)) if combine else simple

    def value(depth, leaves):
        if not depth:
            return draw.choice([*leaves, draw.choice([0.0, 1.0, -0.5])])
        left, right = (value(draw.randrange(depth), leaves) for _ in "lr")
        return draw.choice(
            [
                lambda: left + right,
                lambda: left - right,
                lambda: left + draw.choice(leaves) * right,
                lambda: left / a - abs(right),
                lambda: lib.maximum(left, right),
                lambda: lib.minimum(left, -right),
                lambda: lib.sign(left) * right,
                lambda: lib.where(condition(depth - 1, leaves), left, right),
                lambda: lib.where(draw.choice(leaves), left, right),
                lambda: lib.number(condition(0, leaves)) - lib.number(condition(0, leaves)),
                lambda: lib.number(condition(depth - 1, leaves)),
            ]
        )()

    def tamed(value):
        return lib.sign(value) + 0.5 * lib.number(abs(value) > a)

    leaves = per_tensor + 2 * per_element
    x.s = tamed(lib.total(value(2, leaves)) + value(2, per_tensor))
    leaves.append(x.s)
    x.m, x.maybe = tamed(value(3, leaves) + x.grad), draw.choice(leaves)
    x.kept = draw.choice([x.param, x.grad, value(2, leaves)])
    size = 1 + abs(value(2, leaves))
    smooth = draw.choice([lib.sqrt, lib.log, lambda v: lib.exp(-v)])(size)
    x.param = x.param * draw.choice([on, a]) - lr * (value(3, leaves) + smooth / size)


def test_random_rules(target, backend):
    for seed in range(4 if target.emulated else 100):
        check_random_rule(seed, target.device, backend)


def check_random_rule(seed, device, backend):
    def formula(x, lr=0.25, a=0.5, off=0.0, on=1.0):
        random_update(seed, LANGUAGE, x, lr, a, off, on)

    (param,) = make_params([(37,)], device)
    state = "m", "kept", Slot("maybe", when="off"), Scalar("s", start=1)
    optimizer = optimizer_for(formula, [param], *state, backend=backend)
    x = SimpleNamespace(param=wide(param).numpy(), m=np.zeros(37), s=1.0)
    for x.step in (1, 2, 3):
        param.grad = (torch.randint(-4, 5, (37,)) / 2).to(device)
        x.grad, x.maybe = wide(param.grad).numpy(), 0.0
        random_update(seed, NUMPY, x, 0.25, 0.5, 0.0, 1.0)
        optimizer.step()
    for key in ("param", "m", "kept", "s"):
        found = param if key == "param" else optimizer.state[param][key]
        expected = torch.tensor(np.broadcast_to(getattr(x, key), found.shape), dtype=torch.float64)
        assert_near(found.float(), expected, f"{key} of rule {seed}")
