"""Prints a rule, or the policy, as Triton functions, which the generic kernels inline."""

from collections.abc import Mapping, Sequence
from functools import cache

from ..plan.layout import Header, ModelArgs, ModelRow
from ..rules.definition import Rule
from ..rules.language import Node
from ..rules.policy import traced_policy
from ..rules.trace import trace
from .expressions import INFIX, assignments

POLICY_INPUTS = (Header, ModelArgs, ModelRow, "grad_scale", "found_inf", "squares")
"""A pointer to a row of each table, then three values."""

_IMPORTS = """import triton
import triton.language as tl
from mmopt.triton_kernels.instructions import rough_reciprocal
"""
# tl.maximum treats NaN one way in the interpreter and another on a GPU.
_COMMON = INFIX | {
    "max": "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "min": "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "sign": "({0} > 0).to({0}.dtype) - ({0} < 0).to({0}.dtype)",
    "where": "tl.where({}, {}, {})",
    **{name: f"tl.{name}({{}})" for name in ("abs", "exp", "log", "floor", "cos", "sqrt")},
}
_UNIFORM = _COMMON | {
    # A negative base has a sign if the exponent is odd, and no result if it is a fraction.
    "pow": "tl.where(({0} < 0) & (tl.floor({1} * 0.5) * 2 != {1}),"
    " tl.where(tl.floor({1}) == {1}, -1.0, tl.where({0} * 0 == 0, float('nan'), 1.0)), 1.0)"
    " * tl.where(({1} == 0) | ({0} == 1) | (({0} == -1) & (tl.abs({1}) > 1e300)), 1.0,"
    " tl.exp({1} * tl.log(tl.abs({0}))))",
    "const": "tl.full(x[0].shape, float('{value}'), tl.float64)",
    "lr": "x[0]",
    "norm": "x[1]",
    "option": "x[2 + {value}]",
    "sum": "tl.load(sums + {value})",
    "scalar": "scalars[1 + {value}]",
    "step": "scalars[0]",
}
_ROUGH = _COMMON | {
    "const": "tl.full(x[0].shape, float('{value}'), tl.float32)",
    "coef": "tl.broadcast_to(tl.load(coefs + {value}), x[0].shape)",
    "param": "x[0]",
    "grad": "x[1]",
    "slot": "x[2 + {value}]",
    "div": "{} * rough_reciprocal({})",
}
# In float32, plain `/` and tl.sqrt compile to approximations. The exact ones would take a zero, as
# from an unused embedding row, down their slow path.
_EXACT = _ROUGH | {
    "div": "tl.where({0} == 0, {0}, 1.0) * tl.div_rn(tl.where({0} == 0, 1.0, {0}), {1})",
    "sqrt": "tl.where({0} == 0, {0}, tl.sqrt_rn(tl.where({0} == 0, 1.0, {0})))",
}


def _function(signature: str, lines: Sequence[str]) -> str:
    return "\n    ".join([f"@triton.jit\ndef {signature}:", *lines]) + "\n"


def _returning(signature: str, roots: Sequence[Node], spelling: Mapping[str, str]) -> str:
    lines, results = assignments(roots, spelling)
    values = "".join(f"{result}, " for result in results)
    return _function(signature, [*lines, f"return ({values})" if roots else "return x"])


@cache
def rule_source(rule: Rule, rough: bool) -> str:
    """`scalars` starts with the count. `x` has the rate, the norm and the options for `prepare`,
    and otherwise the parameter, the gradient and the slots."""
    program, spelling = trace(rule), _ROUGH if rough else _EXACT
    lines, results = assignments(program.coefs + program.scalars, _UNIFORM)
    coefs, scalars = results[: len(program.coefs)], results[len(program.coefs) :]
    lines += [f"tl.store(coefs + {i}, {name}.to(tl.float32), live)" for i, name in enumerate(coefs)]
    lines.append(f"return (scalars[0], {', '.join(scalars)})")
    return "\n".join(
        [
            _IMPORTS,
            _function("prepare(x, sums, scalars, coefs, live)", lines),
            _returning("measure(x, coefs)", program.sums, spelling),
            _returning("update(x, coefs)", program.outputs, spelling),
        ]
    )


@cache
def policy_source() -> str:
    policy = traced_policy()
    spelling = _UNIFORM | {"sum": "tl.load(sums + {value} + tl.zeros(live.shape, tl.int32))"}
    for index, table in enumerate(POLICY_INPUTS):
        if isinstance(table, str):
            spelling[table] = f"x[{index}]"
        else:
            spelling |= {c.name.lower(): f"tl.load(x[{index}] + {c.value})" for c in table}
    lines, results = assignments(list(policy.outputs.values()), spelling)
    for name, result in zip(policy.outputs, results, strict=True):
        lines.append(f"tl.store(x[2] + {ModelRow[name.upper()].value}, {result}, live)")
    terms = _returning("terms(x)", policy.terms, spelling)
    return "\n".join([_IMPORTS, terms, _function("decide(x, sums, live)", lines)])
