"""Runs an expression graph as torch operations."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from ..rules.language import CONDITIONS, Node
from ..rules.trace import Program, in_order

_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{
        name: getattr(torch, name)
        for name in "add sub mul div pow abs sqrt exp log floor sign lt le eq ne where".split()  # noqa: SIM905
    },
    "max": torch.maximum,
    "min": torch.minimum,
    "and": torch.logical_and,
    "or": torch.logical_or,
}


def _is_number(node: Node) -> bool:
    return node.op in ("coef", "const")


def _specialise(
    roots: Sequence[Node], known: Sequence[int | None], has: Sequence[bool]
) -> list[Node]:
    """Drops the branches not taken, and multiplication by 1."""
    simpler: dict[Node, Node] = {}

    def value_of(node: Node) -> float | None:
        if node.op == "coef":
            return known[int(node.value)]
        return node.value if node.op == "const" else None

    def decided(condition: Node) -> bool | None:
        left, right = map(value_of, condition.args)
        return left != right if condition.op == "ne" and None not in (left, right) else None

    for node in in_order(roots):
        args = [simpler[arg] for arg in node.args]
        if node.op == "mul" and _is_number(args[0]):
            args.reverse()  # the tensor first, where the result can overwrite it
        if node.op == "slot" and not has[int(node.value)]:
            simpler[node] = Node("const", value=0.0)
        elif node.op in ("mul", "div") and value_of(args[1]) == 1:
            simpler[node] = args[0]
        elif node.op == "where" and (taken := decided(args[0])) is not None:
            simpler[node] = args[1] if taken else args[2]
        else:
            simpler[node] = Node(node.op, *args, value=node.value)
    return [simpler[root] for root in roots]


def _fuse(roots: Sequence[Node]) -> list[Node]:
    """Turns a + c * b, a + c * (b * d) and a + c * (b / d) into one operation each."""
    uses = Counter([*roots, *(arg for node in in_order(roots) for arg in node.args)])
    fused: dict[Node, Node] = {}
    for node in in_order(roots):
        op, args, value = node.op, node.args, node.value
        term = args[-1] if op in ("add", "sub") else node
        if term is not node and term.op == "mul" and uses[term] == 1 and _is_number(term.args[1]):
            scaled, factor = term.args
            value = 1 if op == "add" else -1
            if scaled.op in ("mul", "div") and uses[scaled] == 1:
                op, args = f"addc{scaled.op}", (args[0], *scaled.args, factor)
            else:
                op, args = "scaled_add", (args[0], scaled, factor)
        fused[node] = Node(op, *(fused[arg] for arg in args), value=value)
    return [fused[root] for root in roots]


def _input_name(node: Node) -> str:
    return f"slots[{node.value}]" if node.op == "slot" else node.op


def _expression(node: Node, names: dict[Node, str]) -> str:
    args = [names[arg] for arg in node.args]
    if node.op in _OPERATIONS:
        return f"operations[{node.op!r}]({', '.join(args)}"
    factor = node.args[-1]
    number = f"{node.value} * " + (
        f"coefs[{factor.value}]" if factor.op == "coef" else f"{factor.value}"
    )
    call, keyword = ("add", "alpha") if node.op == "scaled_add" else (node.op, "value")
    return f"torch.{call}({', '.join(args[:-1])}, {keyword}={number}"


@cache
def schedule(
    program: Program, measures: bool, known: tuple[int | None, ...], has: tuple[bool, ...]
) -> Callable[..., list[Tensor | None]]:
    """A function for a rule's outputs, or its sums, when the coefficients are on the host.

    `known` is each coefficient that is 0 or 1, and `has` says which slots exist. The function takes
    `(param, grad, slots, coefs, number)`, where `number` makes a 0-d tensor. It makes about as few
    passes as handwritten code, and unless it `measures` it may overwrite `param` and `slots`.
    """
    homes = ["param", "grad", *(f"slots[{i}]" for i in range(len(has)))]
    stored = [True] * len(program.sums) if measures else [True, True, *has]
    outputs = program.sums if measures else program.outputs
    roots = _fuse(_specialise([o for o, s in zip(outputs, stored, strict=True) if s], known, has))
    homes = [""] * len(roots) if measures else [h for h, s in zip(homes, stored, strict=True) if s]

    # An input may be overwritten along the chain of first operands that ends in its new value.
    may_overwrite: dict[Node, str] = {}
    for node, home in zip(roots, homes, strict=True):
        while node.args and home != "grad":
            may_overwrite.setdefault(node, home)
            node = node.args[0]

    order = in_order(roots)
    uses = Counter([*roots, *(arg for node in order for arg in node.args)])
    names: dict[Node, str] = {}
    temporaries: set[str] = set()
    lines = []
    for node in order:
        if _is_number(node):
            names[node] = f"number({f'coefs[{node.value}]' if node.op == 'coef' else node.value})"
        elif not node.args:
            names[node] = _input_name(node)
        else:
            uses.subtract(node.args)
            first = names[node.args[0]]
            spare = uses[node.args[0]] == 0 and node.op not in CONDITIONS
            if spare and (first in temporaries or first == may_overwrite.get(node)):
                names[node] = first
                lines.append(f"{_expression(node, names)}, out={first})")
            else:
                names[node] = f"v{len(lines)}"
                lines.append(f"{names[node]} = {_expression(node, names)})")
                if not node.uniform and node.op not in CONDITIONS:
                    temporaries.add(names[node])
    if measures:  # a term that is the same for all elements still counts once for each
        names |= {root: f"{names[root]}.to(grad).expand_as(grad)" for root in roots if root.uniform}
    # A result that lies in another's home would be lost when that one is stored.
    results = iter(
        f"{names[root]}.clone()" if names[root] in homes and names[root] != home else names[root]
        for root, home in zip(roots, homes, strict=True)
    )
    lines.append(f"return [{', '.join(next(results) if s else 'None' for s in stored)}]")
    scope: dict[str, Any] = {"torch": torch, "operations": _OPERATIONS, "inf": inf, "nan": nan}
    exec("\n    ".join(["def run(param, grad, slots, coefs, number):", *lines]), scope)
    return scope["run"]
