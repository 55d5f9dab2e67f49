"""Runs traced graphs as torch operators. `rules.evaluate` has already decided what numbers can."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..rules.evaluate import NUMBERS, evaluate
from ..rules.language import CONDITIONS, Node, as_node, in_order, rewriter, use_counts
from ..rules.trace import Program

_TAKE_A_NUMBER: dict[str, Callable[..., Tensor]] = {
    **{op: getattr(torch, op) for op in ("add", "sub", "mul", "div", "lt", "le", "eq", "ne")},
    "add_scaled": lambda a, b, factor, out: torch.add(a, b, alpha=factor, out=out),
    "addcmul": lambda a, b, c, factor, out: torch.addcmul(a, b, c, value=factor, out=out),
    "addcdiv": lambda a, b, c, factor, out: torch.addcdiv(a, b, c, value=factor, out=out),
}
"""As their last argument. The other operators take only tensors."""
_RENAMED = {"max": "maximum", "min": "minimum", "and": "logical_and", "or": "logical_or"}


def apply(like: Tensor, op: str, *args: Any, out: Tensor | None = None) -> Tensor:
    """One operation. Numbers that must be tensors get the dtype and device of `like`."""
    operator = _TAKE_A_NUMBER.get(op)
    tensors, last = (args[:-1], args[-1:]) if operator else (args, ())
    if not NUMBERS.isdisjoint(map(type, tensors)):
        args = *(like.new_full((), a) if type(a) in NUMBERS else a for a in tensors), *last
    return (operator or getattr(torch, _RENAMED.get(op, op)))(*args, out=out)


def run_elements(
    program: Program,
    loaded: Sequence[Any],
    coefs: Sequence[Any],
    measures: bool = False,
    in_place: bool = False,
) -> list[Any]:
    """The terms of a rule's sums if it `measures`; else the new value of each of `loaded`.

    Those are the weight, the gradient and the slots, with None for any that is absent. With
    `in_place`, the weight and the slots may be overwritten.
    """
    if records := torch.is_grad_enabled():  # Autograd keeps operands, which stores would overwrite.
        loaded = [None if value is None else value.clone() for value in loaded]
    pattern: Any = tuple([c if type(c) in NUMBERS and c in (0, 1) else type(c) for c in coefs])
    present = tuple([value is not None for value in loaded[2:]])
    roots, steps = _schedule(program, measures, pattern, present, in_place)
    inputs = {"param": loaded, "grad": loaded[1:], "slot": loaded[2:], "coef": coefs}
    like = loaded[1] if loaded[0] is None else loaded[0]
    values: dict[Node, Any] = {}
    for node, spare in steps:
        if node.args:
            args = list(map(values.__getitem__, node.args))
            if node.value:
                args[-1] *= node.value
            out = None if records or spare is None else values[spare]
            values[node] = apply(like, node.op, *args, out=out)
        else:
            values[node] = node.value if node.op == "const" else inputs[node.op][int(node.value)]
    results = [values[root] for root in roots]
    if measures:
        return results
    # A result that lies in another's memory would be lost when that one is stored.
    homes = {id(value) for value in loaded if value is not None}
    pairs = zip(results, loaded, strict=True)
    return [new.clone() if new is not old and id(new) in homes else new for new, old in pairs]


@cache
def _schedule(
    program: Program,
    measures: bool,
    coefs: tuple[Any, ...],
    slots: tuple[bool, ...],
    in_place: bool,
) -> tuple[list[Node], list[tuple[Node, Node | None]]]:
    """The results, and each operation with the argument that it may overwrite.

    A coefficient is given as 0, 1 or its type. This makes about as few passes as handwritten code.
    """

    def leaf(node: Node) -> Any:
        if node.op == "coef" and type(coefs[int(node.value)]) in NUMBERS:
            return coefs[int(node.value)]
        return 0.0 if node.op == "slot" and not slots[int(node.value)] else node

    stored = zip(program.outputs, (True, True, *slots), strict=True)
    wanted = program.sums if measures else [new if kept else as_node(0) for new, kept in stored]
    graph = list(map(as_node, evaluate(wanted, leaf)))
    roots = _fused(
        graph, lambda n: n.op == "const" or (n.op == "coef" and coefs[int(n.value)] in NUMBERS)
    )

    # An input may be overwritten along the chain of first arguments that ends in its new value.
    chains: set[Node] = set()
    homes = [("param", 0), None, *(("slot", index) for index in range(len(slots)))]
    for node, home in zip(roots, homes, strict=True) if in_place else ():
        chain = [node]
        while chain[-1].args:
            chain.append(chain[-1].args[0])
        if (chain[-1].op, chain[-1].value) == home and len(chain) > 1:
            chains.add(chain[-2])

    steps, uses = [], use_counts(roots)
    for node in in_order(roots):
        uses.subtract(node.args)
        spares = [a for a in node.args if a.args and not a.uniform and a.op not in CONDITIONS]
        spares = [node.args[0], *spares] if node in chains else spares
        dead = (arg for arg in spares if not uses[arg] and node.op not in CONDITIONS)
        steps.append((node, next(dead, None)))
    return roots, steps


def _fused(roots: Sequence[Node], is_number: Callable[[Node], bool]) -> list[Node]:
    """Makes one operation of each a + b * c, a + k * (b * c) and a + k * (b / c), for a number k.

    Such a node's `value` is the sign of its last argument.
    """
    uses = use_counts(roots)

    @rewriter
    def fused(node: Node) -> Node:
        if node.op == "mul" and node.args[0].uniform:
            return Node("mul", *node.args[::-1])  # The result can overwrite only a tensor.
        if node.op not in ("add", "sub") or (term := node.args[1]).op != "mul" or uses[term] > 1:
            return node
        base, sign = node.args[0], 1 if node.op == "add" else -1
        scaled, factor = term.args[::-1] if term.args[0].uniform else term.args
        if not is_number(factor):
            return Node("addcmul", base, scaled, factor, 1, value=sign)
        if scaled.op in ("mul", "div") and uses[scaled] == 1:
            return Node(f"addc{scaled.op}", base, *scaled.args, factor, value=sign)
        return Node("add_scaled", base, scaled, factor, value=sign)

    return list(map(fused, roots))
