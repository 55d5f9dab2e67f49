"""The operations that a rule is written in.

Calling them builds an expression graph. A node that depends on a parameter, a gradient or a state
slot has a value per element. Any other is *uniform*: one value per tensor, which every backend
works out once, in double precision, before it touches an element.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NoReturn, TypeAlias

ELEMENT_INPUTS = frozenset({"param", "grad", "slot"})
CONDITIONS = frozenset({"lt", "le", "eq", "ne", "and", "or"})
_LEADING_CONDITIONS = {"and": 2, "or": 2, "where": 1}
"""How many of its first arguments are conditions. In any other place, one is the number 0 or 1."""


def _binary(op: str) -> Callable[[Node, Value], Node]:
    return lambda self, other: Node(op, self, other)


def _swapped(op: str) -> Callable[[Node, Value], Node]:
    return lambda self, other: Node(op, other, self)


def _in_place(operation: Callable[[Node, Value], Node]) -> Callable[[Node, Value], Node]:
    def method(self: Node, other: Value) -> Node:
        result = operation(self, other)
        self.edits += (result,)
        return result

    return method


class Node:
    """One operation. Leaves hold an index, or a constant, in `value`."""

    __slots__ = ("args", "edits", "op", "uniform", "value")
    __array_ufunc__ = None  # a NumPy number on the left then leaves the operation to the node

    def __init__(self, op: str, *args: Value, value: float = 0) -> None:
        self.op = op
        conditions = _LEADING_CONDITIONS.get(op, 0)
        self.args: tuple[Node, ...] = (
            *map(as_node, args[:conditions]),
            *map(as_number, args[conditions:]),
        )
        self.edits: tuple[Node, ...] = ()
        """What `+=` and its kin have made of it, so that one that was never stored can be found."""
        self.value = value
        self.uniform: bool = op == "total" or (
            op not in ELEMENT_INPUTS and all(arg.uniform for arg in self.args)
        )

    __add__, __radd__ = _binary("add"), _swapped("add")
    __sub__, __rsub__ = _binary("sub"), _swapped("sub")
    __mul__, __rmul__ = _binary("mul"), _swapped("mul")
    __lt__, __gt__ = _binary("lt"), _swapped("lt")
    __le__, __ge__ = _binary("le"), _swapped("le")
    __eq__, __ne__ = _binary("eq"), _binary("ne")  # type: ignore[assignment]
    __rtruediv__ = _swapped("div")

    def __truediv__(self, other: Value) -> Node:
        divisor = as_node(other)
        if divisor.uniform and not self.uniform:
            return self * (1 / divisor)  # one division per tensor, not one per element
        return Node("div", self, divisor)

    def __pow__(self, exponent: Value) -> Node:
        if isinstance(exponent, int | float) and exponent == 2:
            return self * self
        return _power(self, exponent)

    def __rpow__(self, base: float) -> Node:
        return _power(base, self)

    def __neg__(self) -> Node:
        return -1 * self

    def __abs__(self) -> Node:
        return Node("abs", self)

    def __and__(self, other: Value) -> Node:
        return Node("and", truth(self), truth(other))

    def __or__(self, other: Value) -> Node:
        return Node("or", truth(self), truth(other))

    __rand__, __ror__ = __and__, __or__
    __iadd__, __isub__, __imul__ = _in_place(__add__), _in_place(__sub__), _in_place(__mul__)
    __itruediv__, __ipow__ = _in_place(__truediv__), _in_place(__pow__)

    def __bool__(self) -> NoReturn:
        raise TypeError("a rule cannot branch on a value: use where(condition, a, b)")

    __hash__ = object.__hash__


Value: TypeAlias = Node | float
Pair: TypeAlias = tuple[Value, Value]


def as_node(value: Value) -> Node:
    return value if isinstance(value, Node) else Node("const", value=float(value))


def as_number(value: Value) -> Node:
    node = as_node(value)
    return Node("where", node, 1, 0) if node.op in CONDITIONS else node


def in_order(roots: Iterable[Node]) -> list[Node]:
    """Every node that `roots` depend on, each after its arguments."""
    seen: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in seen:
            for arg in node.args:
                visit(arg)
            seen[node] = None

    for root in roots:
        visit(root)
    return list(seen)


def use_counts(roots: Sequence[Node]) -> Counter[Node]:
    """How often each node is an argument or a root."""
    return Counter([*roots, *(arg for node in in_order(roots) for arg in node.args)])


def rewriter(replace: Callable[[Node], Node]) -> Callable[[Node], Node]:
    """A function that copies a graph from the root down, with `replace(node)` for each node.

    It goes on into the replacement's arguments. What was shared stays shared, also between calls.
    """

    @cache
    def copy(node: Node) -> Node:
        new = replace(node)
        return Node(new.op, *map(copy, new.args), value=new.value)

    return copy


def truth(value: Value) -> Node:
    """A condition as it is; a number as the condition that it is not zero."""
    node = as_node(value)
    return node if node.op in CONDITIONS else node != 0


def _power(base: Value, exponent: Value) -> Node:
    node = Node("pow", base, exponent)
    if not node.uniform:
        raise TypeError("per element, ** takes only the exponent 2: use sqrt, or exp and log")
    return node


def where(condition: Value, if_true: Value, if_false: Value) -> Node:
    if not isinstance(condition, Node) or condition.op == "const":
        # One rule may call another with an option fixed; that choice then costs nothing.
        return as_node(if_true if as_node(condition).value else if_false)
    return Node("where", truth(condition), if_true, if_false)


def sqrt(value: Value) -> Node:
    return Node("sqrt", value)


def exp(value: Value) -> Node:
    return Node("exp", value)


def log(value: Value) -> Node:
    return Node("log", value)


def maximum(a: Value, b: Value) -> Node:
    """The larger value, or NaN if either is, as in torch."""
    return Node("max", a, b)


def minimum(a: Value, b: Value) -> Node:
    """The smaller value, or NaN if either is, as in torch."""
    return Node("min", a, b)


def sign(value: Value) -> Node:
    return Node("sign", value)


def divides(divisor: Value, count: Value) -> Node:
    """Whether `count` is a multiple of `divisor`. Both are uniform."""
    quotient = Node("div", count, divisor)
    if not quotient.uniform:
        raise TypeError("divides() takes values per tensor, such as an option and x.step")
    return Node("floor", quotient) * divisor == count


def total(value: Value) -> Node:
    """The sum over the tensor's elements. A rule that takes any reads its tensors twice."""
    return Node("total", value)


def mix(old: Value, new: Value, keep: Value) -> Node:
    """`keep * old + (1 - keep) * new`: one step of a moving average."""
    return as_node(keep * old + (1 - keep) * new)
