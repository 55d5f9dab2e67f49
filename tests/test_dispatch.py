"""Choosing backends, and the host's side of a GPU step, with the GPU mocked."""

import ast
import contextlib

import pytest
import torch
from conftest import pretend_to_be_a_gpu
from helpers import ROOT, backends_used, give_grads, make_params, run_python
from reference import assert_near, wide

import mmopt
from mmopt.dispatch import choice, engine, native, triton
from mmopt.rules import Scalar, exp, log, maximum, minimum, rule, sign, sqrt, total, where
from mmopt.rules.adam import adamw
from mmopt.rules.trace import trace


@pytest.mark.skipif(
    torch.cuda.is_available() or not native.load("cuda")[0],
    reason="needs the CUDA build, and no driver",
)
def test_auto_moves_on_from_a_gpu_that_the_build_cannot_run_on(monkeypatch):
    """The real module launches its empty kernel, and fails for want of a driver."""
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(native, "current_stream", lambda _: 0)
    monkeypatch.setattr(triton.load()[0], "INTERPRETED", False)
    monkeypatch.setattr(triton, "probe", lambda _: None)
    gpu, cpu = torch.device("cuda", 7), torch.device("cpu")
    assert choice.assign("auto", adamw, [gpu, cpu]) == {gpu: "triton", cpu: "cpu"}
    assert choice.assign("triton", adamw, [gpu, cpu]) == {gpu: "triton", cpu: "cpu"}
    with pytest.raises(RuntimeError, match="does not cover cuda:7 or its driver"):
        choice.assign("cuda", adamw, [gpu])
    with pytest.raises(RuntimeError, match="takes cpu tensors, and the parameters are on cuda:7"):
        choice.assign("cpu", adamw, [gpu])


def test_a_captured_step_keeps_its_block_and_its_plan(monkeypatch):
    pretend_to_be_a_gpu(monkeypatch)
    give_grads(params := make_params([(3,)]))
    optimizer = mmopt.SGD(params, lr=0.25, backend="cpu")

    def step(capturing):
        monkeypatch.setattr(engine, "is_capturing", lambda: capturing)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
        optimizer.step()

    with pytest.raises(RuntimeError, match="run one step"):
        step(True)
    step(False)
    step(True)
    plan = optimizer._engine.plan
    optimizer.param_groups[0]["lr"] = 0.5
    step(False)
    params[0].data = params[0].data.clone()
    step(False)
    (mirror,) = plan.block.mirrors.values()
    assert [block[plan.block.options_at].item() for block in mirror._captured] == [0.25]
    assert optimizer._engine.captured == {plan} != {optimizer._engine.plan}


@pytest.mark.parametrize("instruction_set", ["baseline", "avx2"])
def test_older_instruction_sets(instruction_set):
    tests = [
        ROOT / "tests/kernels" / name
        for name in ("test_16_bit.py", "test_step.py", "test_rules.py")
    ]
    chosen = "special or nearest or exactly or edges or (same_bits and (RangerVA or DiffGrad))"
    run_python("-m", "pytest", *tests, "--targets=cpu", "-k", chosen, MMOPT_CPU_ISA=instruction_set)
    built = run_python(
        "-c", "import mmopt._cpu as m; print(m.built_for)", MMOPT_CPU_ISA=instruction_set
    )
    assert built.stdout.strip() in (instruction_set, "baseline")


@rule("a", "b", Scalar("count_of_positives"))
def odd(x, lr=0.5, flag=True):
    """Swaps its slots, keeps an old weight, and mixes conditions of both kinds."""
    x.a, x.b = x.b + x.param, x.a
    x.count_of_positives += total(where(x.grad > 0, 1, 0))
    curve = log(1 + exp(x.grad)) + sqrt(abs(x.param)) * sign(x.grad) + 1 / (2 + x.grad**2)
    x.param = where((x.grad > 0) & flag, maximum(curve, 0.5), minimum(curve, lr)) + (-lr) ** x.step


def test_a_rule_of_ones_own(target):
    class Odd(mmopt.RuleOptimizer):
        rule = odd

    (param,) = make_params([(30,)], target.device)
    if target.backend in ("cpu", "cuda"):
        with pytest.raises(RuntimeError, match="not built with this form of the rule odd"):
            Odd([param], backend=target.backend)
        give_grads([param])
        (optimizer := Odd([param])).step()
        assert backends_used(optimizer) == {"torch" if target.device == "cpu" else "triton"}
        return
    optimizer = Odd([param], backend=target.backend)
    p, a, b, positives = wide(param), 0, 0, 0
    for t in (1, 2, 3):
        give_grads([param])
        optimizer.step()
        g = wide(param.grad)
        a, b, positives = b + p, a, positives + (g > 0).sum()
        curve = g.exp().log1p() + p.abs().sqrt() * g.sign() + 1 / (2 + g**2)
        p = torch.where(g > 0, curve.clamp(min=0.5), curve.clamp(max=0.5)) + (-0.5) ** t
    state = optimizer.state[param]
    assert state["count_of_positives"] == positives
    for found, expected in ((param, p), (state["a"], a), (state["b"], b)):
        assert_near(found, expected)


@pytest.mark.parametrize(
    ("message", "formula"),
    [
        ("cannot branch", lambda x: x.grad if x.step > 1 else None),
        ("declare them", lambda x: setattr(x, "velocity", x.grad)),
        ("one pass of sums", lambda x: setattr(x, "param", total(x.grad * total(x.param)))),
        ("only the exponent 2", lambda x: x.grad**3),
    ],
)
def test_mistakes_in_a_rule_are_named(message, formula):
    with pytest.raises(TypeError, match=message):
        trace(rule()(formula))


def test_imports_point_one_way():
    order = ["rules", "plan", "codegen", "dispatch", "optim", "population", "cli"]
    for path in (ROOT / "mmopt").glob("*/**/*.py"):
        package = path.relative_to(ROOT / "mmopt").parts[:-1]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(package) + 1:
                assert order.index(node.module.partition(".")[0]) < order.index(package[0]), path
