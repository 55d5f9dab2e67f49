"""The one interpreter of expression graphs.

It computes whatever depends only on Python numbers, with IEEE results, and never enters a branch
that they rule out. Every other operation goes to the caller's `apply`. By default that builds a
node, so the result is a graph specialised to the numbers; the fallback passes torch's operators.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from .language import Node


def _power(base: float, exponent: float) -> float:
    try:
        return math.pow(base, exponent)
    except OverflowError:
        return -math.inf if base < 0 and exponent % 2 else math.inf
    except ValueError:
        return math.inf if base == 0 else math.nan


# Python raises where a kernel gives inf or NaN.
_ON_NUMBERS: dict[str, Callable[..., float]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "abs", "lt", "le", "eq", "ne")},
    "div": lambda a, b: a / b if b else a * math.copysign(math.inf, b),
    "pow": _power,
    "sqrt": lambda a: math.sqrt(a) if a >= 0 else math.nan,
    "exp": lambda a: math.inf if a > 709.78 else math.exp(a),
    "log": lambda a: math.log(a) if a > 0 else -math.inf if a == 0 else math.nan,
    "cos": lambda a: math.cos(a) if math.isfinite(a) else math.nan,
    "floor": lambda a: float(math.floor(a)) if math.isfinite(a) else a,
    "sign": lambda a: float((a > 0) - (a < 0)),
    "max": lambda a, b: a if a > b or a != a else b,
    "min": lambda a, b: a if a < b or a != a else b,
}
NUMBERS = frozenset({float, int, bool})
"""The types of the values that are known. A NumPy scalar is not among them."""


def evaluate(
    roots: Iterable[Node], leaf: Callable[[Node], Any], apply: Callable[..., Any] = Node
) -> list[Any]:
    """The value of each root. `apply(op, *args)` is called unless all arguments are numbers."""
    values: dict[Node, Any] = {}

    def value(node: Node) -> Any:
        if node not in values:
            if node.args:
                values[node] = compute(node.op, *node.args)
            else:
                values[node] = node.value if node.op == "const" else leaf(node)
        return values[node]

    def compute(op: str, head: Node, *rest: Node) -> Any:
        first = value(head)
        is_known = type(first) in NUMBERS
        if is_known and op == "where":
            return value(rest[0] if first else rest[1])
        if is_known and op in ("and", "or"):
            return value(rest[0]) if bool(first) == (op == "and") else first
        if not rest:
            return _ON_NUMBERS[op](first) if is_known and op != "total" else apply(op, first)
        second = value(rest[0])
        if op == "where":
            return apply(op, first, second, value(rest[1]))
        if type(second) in NUMBERS:
            if is_known:
                return _ON_NUMBERS[op](first, second)
            if op in ("and", "or"):
                return first if bool(second) == (op == "and") else second
            if op in ("mul", "div") and second == 1:
                return first
        elif op == "mul" and is_known:
            return second if first == 1 else apply(op, second, first)
        return apply(op, first, second)

    try:
        return [value(root) for root in roots]
    finally:
        values.clear()  # The closures form a cycle, which would keep every temporary alive.
