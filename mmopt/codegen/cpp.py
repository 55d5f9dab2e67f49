"""Prints the table layouts, the policy, and each rule as a struct of three functions, in C++."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from functools import cache

from ..plan import layout
from ..rules.definition import Rule
from ..rules.language import Node
from ..rules.muon import muon_update
from ..rules.policy import traced_policy
from ..rules.trace import trace
from ..rules.tuned import TUNED
from .expressions import INFIX, assignments, with_multiply_adds
from .traits import traits_of

CUDA_PARTS = 8
"""Sources for the rules' CUDA kernels, the first for the tuned. CMakeLists.txt lists them."""

_COMMON = INFIX | {"max": "maximum({}, {})", "min": "minimum({}, {})", "sign": "sign({})"}
_UNIFORM = _COMMON | {
    "const": "{value}",
    "where": "{} ? {} : {}",
    "abs": "::fabs({})",
    "pow": "::pow({}, {})",
    **{name: f"::{name}({{}})" for name in ("sqrt", "exp", "log", "floor", "cos")},
}
_ELEMENT = _COMMON | {
    "const": "splat(float({value}))",
    "where": "select({}, {}, {})",
    "abs": "magnitude({})",
    "exp": "exponential({})",
    "log": "logarithm({})",
    "sqrt": "square_root<kRough>({})",
    "div": "divide<kRough>({}, {})",
    "multiply_add": "multiply_add<kRough>({}, {}, {})",
    "multiply_subtract": "multiply_subtract<kRough>({}, {}, {})",
}
_ROWS: dict[type[IntEnum], str] = {
    **dict.fromkeys((layout.Header, layout.ModelArgs, layout.ModelRow, layout.Status), "double"),
    **dict.fromkeys((layout.TensorRow, layout.Launch, layout.MemberRow, layout.TaskRow), "int64_t"),
    layout.TileRow: "int32_t",
    layout.Factors: "float",
}
_CONSTANTS = (
    *(layout.Scaling, layout.Rates, layout.Format, layout.Variant, layout.NoGrad, layout.Role),
    *(layout.Phase, layout.TensorFlags, layout.Noise, layout.Codes),
    *(layout.Need, layout.Size, layout.Unplaced),
)
_NUMBERS = ("TILE", "CHUNK", "BLOCK", "SAMPLES", "FORMAT_SHIFT", "POOL_LIMIT", "PRESCALE")
_NOT_FINITE = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}


def _constant_name(name: str) -> str:
    return "k" + name.title().replace("_", "")


def _literal(value: float) -> str:
    return repr(value) if math.isfinite(value) else f"double({_NOT_FINITE[repr(value)]})"


def _header(namespace: str, lines: Iterable[str]) -> str:
    return "\n".join(
        ["#pragma once", "#include <cstdint>", f"namespace {namespace} {{", *lines, "}\n"]
    )


@cache
def _layout() -> str:
    lines = [f"constexpr auto {_constant_name(n)} = {getattr(layout, n)!r};" for n in _NUMBERS]
    lines.append("struct Number { double value; int64_t operand; };")
    for row, scalar in _ROWS.items():
        fields = ", ".join(column.name.lower() for column in row)
        lines.append(f"struct {row.__name__} {{ {scalar} {fields}; }};")
    for constants in _CONSTANTS:
        scalar = "uint32_t" if constants is layout.Noise else "int"
        values = ", ".join(f"{_constant_name(item.name)} = {item.value}" for item in constants)
        lines.append(f"struct {constants.__name__} {{ static constexpr {scalar} {values}; }};")
    return _header("mmopt", lines)


def _function(signature: str, stores: Mapping[str, Node], spelling: Mapping[str, str]) -> list[str]:
    """`stores` gives the expression to assign to each place."""
    lines, results = assignments(list(stores.values()), spelling, _literal)
    return [
        f"  static MMOPT_INLINE void {signature} {{",
        *(f"    const auto {line};" for line in lines),
        *(f"    {place} = {name};" for place, name in zip(stores, results, strict=True)),
        "  }",
    ]


def _per_element(signature: str, stores: Mapping[str, Node]) -> list[str]:
    joined = dict(zip(stores, with_multiply_adds(list(stores.values())), strict=True))
    return ["  template <bool kRough>", *_function(signature, joined, _ELEMENT)]


def _indexed(array: str, nodes: Sequence[Node]) -> dict[str, Node]:
    return {f"{array}[{index}]": node for index, node in enumerate(nodes)}


@cache
def _policy() -> str:
    policy = traced_policy()
    tables = {"header": layout.Header, "args": layout.ModelArgs, "model": layout.ModelRow}
    homes = {c.name.lower(): f"{name}." for name, table in tables.items() for c in table}
    spelling = _UNIFORM | {name: f"x.{homes.get(name, '')}{name}" for name in policy.inputs}
    decided = {f"out.{name}": node for name, node in policy.outputs.items()}
    return _header(
        "mmopt::MMOPT_TARGET::policy",
        [
            f"constexpr int kTotals = {len(policy.terms)};",
            "struct Inputs {",
            *(f"  {table.__name__} {name};" for name, table in tables.items()),
            "  double grad_scale, found_inf, squares;\n};",
            *_function(
                "terms(const Inputs& x, double* out)", _indexed("out", policy.terms), spelling
            ),
            *_function(
                "decide(const Inputs& x, const double* sums, ModelRow& out)", decided, spelling
            ),
        ],
    )


def _members(rule: Rule) -> str:
    program = trace(rule)
    # Gradients that are stored, or read from a buffer, never take a kernel for 16-bit weights.
    buffered = rule.stores_grad or rule is muon_update
    traits = {**traits_of(rule)._asdict(), "tuned": rule in TUNED.values(), "buffered": buffered}
    param, grad, *slots = program.outputs
    updated = {"param": param, "grad": grad, **_indexed("slots", slots)}
    operands = "const Floats* coefs, Floats& param, Floats& grad, Floats* slots"
    return "\n".join(
        [
            *(f"  static constexpr int {_constant_name(k)} = {v:d};" for k, v in traits.items()),
            *_function(
                "prepare(double lr, double step, double norm, const double* options, "
                "const double* sums, double* scalars, float* coefs)",
                _indexed("coefs", program.coefs) | _indexed("scalars", program.scalars),
                _UNIFORM,
            ),
            *_per_element(f"measure({operands}, Floats* terms)", _indexed("terms", program.sums)),
            *_per_element(f"update({operands})", updated),
        ]
    )


@cache
def digest(rule: Rule) -> str:
    """Names a kernel by its formula, the policy and the tables, so that none is run for another."""
    return hashlib.sha256((_layout() + _policy() + _members(rule)).encode()).hexdigest()[:16]


def generated_files(rules: Sequence[Rule]) -> dict[str, str]:
    """By name. The includer of the rules and the policy provides their operations."""
    structs = [
        f'struct {rule.name} {{\n  static constexpr const char* kDigest = "{digest(rule)}";\n'
        f"{_members(rule)}\n}};"
        for rule in rules
    ]
    listed = " ".join(f"X({rule.name})" for rule in rules)
    files = {
        "layout.h": _layout(),
        "policy.h": _policy(),
        "rule_list.h": f"#pragma once\n#define MMOPT_FOR_EACH_RULE(X) {listed}\n",
        "rules.h": '#include "rule_list.h"\n' + _header("mmopt::MMOPT_TARGET::rules", structs),
    }
    tuned = [rule for rule in rules if rule in TUNED.values()]
    others = [rule for rule in rules if rule not in tuned]
    parts = [tuned, *(others[part :: CUDA_PARTS - 1] for part in range(CUDA_PARTS - 1))]
    for number, part in enumerate(parts):
        defined = "".join(f"MMOPT_DEFINE_KERNELS({rule.name})\n" for rule in part)
        source = f'#include "cuda/rule_kernels.cuh"\nnamespace mmopt::gpu {{\n{defined}}}\n'
        files[f"rules_{number}.cu"] = f"#define MMOPT_TUNED\n{source}" if part is tuned else source
    return files
