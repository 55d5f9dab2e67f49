"""Straight-line code from an expression graph, in any language with infix arithmetic."""

from collections.abc import Callable, Mapping, Sequence

from ..rules.language import Node, in_order, rewriter, use_counts

INFIX = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "param": "param",
    "grad": "grad",
    "lr": "lr",
    "step": "step",
    "norm": "norm",
    "slot": "slots[{value}]",
    "coef": "coefs[{value}]",
    "option": "options[{value}]",
    "scalar": "scalars[{value}]",
    "sum": "sums[{value}]",
}


def assignments(
    roots: Sequence[Node], spelling: Mapping[str, str], literal: Callable[[float], str] = repr
) -> tuple[list[str], list[str]]:
    """The statements that compute `roots`, and the variable of each root."""
    names: dict[Node, str] = {}
    lines = []
    for node in in_order(roots):
        names[node] = f"v{len(names)}"
        expression = spelling[node.op].format(*map(names.get, node.args), value=literal(node.value))
        lines.append(f"{names[node]} = {expression}")
    return lines, [names[root] for root in roots]


def with_multiply_adds(roots: Sequence[Node]) -> list[Node]:
    """Joins each product that is used once to the sum or difference that uses it."""
    uses = use_counts(roots)

    @rewriter
    def joined(node: Node) -> Node:
        for side in {"add": (1, 0), "sub": (1,)}.get(node.op, ()):
            if (product := node.args[side]).op == "mul" and uses[product] == 1:
                op = "multiply_add" if node.op == "add" else "multiply_subtract"
                return Node(op, *product.args, node.args[1 - side])
        return node

    return list(map(joined, roots))
