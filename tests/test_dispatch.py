"""Older instruction sets, rules of one's own, and the order of imports."""

import ast

import pytest
import torch
from helpers import ROOT, backends_used, give_grads, make_params, run_python
from reference import assert_near, wide

import mmopt
from mmopt.rules import Scalar, exp, log, maximum, minimum, rule, sign, sqrt, total, where
from mmopt.rules.trace import trace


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


def test_all_instruction_sets_give_the_same_bits():
    """Norms and a rule's sums included, so that replicas on unlike hosts stay equal."""
    program = ROOT / "tests/programs/digest_of_runs.py"
    printed = [run_python(program, MMOPT_CPU_ISA=name) for name in (None, "avx2", "baseline")]
    (best, *expected), *older = (result.stdout.split() for result in printed)
    if best == "baseline":
        pytest.skip("only one instruction set runs here")
    assert older[-1][0] == "baseline"
    assert [digests for _, *digests in older] == [expected] * 2


def test_tritons_interpreter_runs_a_population_as_it_is_shipped():
    pytest.importorskip("triton")
    program, hidden = ROOT / "tests/programs/shipped_interpreter.py", {"CUDA_VISIBLE_DEVICES": ""}
    assert run_python(program, TRITON_INTERPRET="1", **hidden).stdout.split() == ["ok"] * 4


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
        ("declare it", lambda x: setattr(x, "velocity", x.grad)),
        ("one pass of sums", lambda x: setattr(x, "param", total(x.grad * total(x.param)))),
        ("only the exponent 2", lambda x: x.grad**3),
    ],
)
def test_mistakes_in_a_rule_are_named(message, formula):
    with pytest.raises(TypeError, match=message):
        trace(rule()(formula))


def test_imports_point_one_way():
    order = "torch_private rules plan codegen fallback engine optim stack population graphs cli"
    order = order.split()
    for path in (ROOT / "mmopt").glob("*/**/*.py"):
        package = path.relative_to(ROOT / "mmopt").parts[:-1]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(package) + 1:
                for name in [node.module] if node.module else [n.name for n in node.names]:
                    assert order.index(name.partition(".")[0]) < order.index(package[0]), path
