"""Finds the slots of a rule that 8-bit storage would ruin, by reading its traced formula.

A signed code has three bits of mantissa, and an absolute error of up to 2^-17 of its block's
largest value. A positive code is never below 2^-31 of the largest. So a signed slot may be divided
by the square root of a positive one, which is at least 2^-15.5, and by nothing smaller. Where a
block trades precision for reach, its signed slots follow its positive ones, and this still holds.
"""

import math
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from .definition import Group, Rule
from .evaluate import NUMBERS, evaluate
from .language import Node, as_node, in_order
from .trace import Option, Program, trace

MAX_MOMENTUM = 0.99
"""Rounding noise accumulates for as long as a slot remembers. Here it is a fifth of the update."""
_SETTLING_STEPS = 500
"""Enough for a momentum that warms up through a `Scalar`, as QHAdam's does, to pass the limit."""


def coded_slots(rule: Rule, group: Group) -> frozenset[str]:
    """The keys of the slots that can be kept in 8 bits under this group's options."""
    allowed = {i for i, s in enumerate(rule.slots) if s.exists(group) and not s.is_wide(group)}
    if not allowed:
        return frozenset()
    group = {**group, **{scalar.key: 1.0 for scalar in rule.model_scalars}}  # They only scale.
    options = tuple(_number(group, option) for option in trace(rule).options)
    return frozenset(rule.slots[i].key for i in _safe_slots(rule, frozenset(allowed), options))


@cache
def undeclared_divisors(rule: Rule) -> list[str]:
    """The slots that a rule divides by, if it was written with no thought of 8 bits."""
    if any(slot.positive for slot in rule.slots):
        return []
    divisors = [node.args[1] for node in in_order(trace(rule).outputs) if node.op == "div"]
    slots = (rule.slots[int(node.value)] for node in in_order(divisors) if node.op == "slot")
    return sorted({slot.key for slot in slots if not (slot.wide or slot.start == "param")})


def _number(group: Group, option: Option) -> float:
    """NaN where the host cannot read the option, which errs toward wide state."""
    value: Any = group.get(str(option.key))
    if option.choice is not None:
        return float(value == option.choice)
    if option.key == "weight_decay":
        return 0.0  # An L2 penalty does not make a moment a copy of the weights.
    try:
        value = value if option.item < 0 else value[option.item]
        readable = getattr(value, "is_cpu", True) and not getattr(value, "requires_grad", False)
        return float(value) if readable else math.nan
    except (TypeError, ValueError, IndexError):  # Malformed options are refused elsewhere.
        return math.nan if option.missing is None else option.missing


@lru_cache(256)
def _safe_slots(rule: Rule, allowed: frozenset[int], options: tuple[float, ...]) -> set[int]:
    program = trace(rule)
    outputs = _specialised(program, options)
    new_values = dict(enumerate(outputs[2:]))
    positive = {index for index, slot in enumerate(rule.slots) if slot.positive}
    safe = {
        index
        for index in allowed
        if not any(node.op == "param" for node in in_order([new_values[index]]))
        and (index in positive or _momentum(rule, index, options) <= MAX_MOMENTUM + 1e-6)
    }

    order = in_order(outputs)
    powers: dict[Node, dict[int, float]] = {}  # To which each slot enters each node.
    for node in order:
        stored = [index for index in positive if new_values[index] is node]
        powers[node] = dict.fromkeys(stored, 1.0) or _powers(node, powers)
        if node.op in ("div", "sqrt", "log") and powers[node.args[-1]].keys() - positive:
            safe -= powers[node.args[-1]].keys()  # Rounding could make this 0, or negative.
    return safe - _magnified(order, powers, safe)


def _magnified(
    order: list[Node], powers: dict[Node, dict[int, float]], coded: set[int]
) -> set[int]:
    """The slots that are divided by something other than the root of an 8-bit slot."""
    found: set[int] = set()
    unbounded: set[Node] = set()
    for node in order:
        if node.op in ("div", "log") and not node.uniform:
            divisor = powers[node.args[-1]]
            if not (divisor and divisor.keys() <= coded and max(divisor.values()) <= 0.5):
                unbounded.add(node)
                found |= powers[node.args[0]].keys() - divisor.keys()
        elif not unbounded.isdisjoint(node.args):
            unbounded.add(node)
            if node.op == "mul":
                factor, other = node.args if node.args[0] in unbounded else node.args[::-1]
                found |= powers[other].keys() - powers[factor].keys()
    return found


def _powers(node: Node, known: dict[Node, dict[int, float]]) -> dict[int, float]:
    if node.op == "slot":
        return {int(node.value): 1.0}
    if node.op in ("exp", "sign"):  # A small absolute error stays small in these.
        return {}
    args = [known[arg] for arg in (node.args[1:] if node.op == "where" else node.args)]
    combine: Callable[..., float] = sum if node.op in ("mul", "div") else max
    root = 0.5 if node.op == "sqrt" else 1.0
    return {i: root * combine(arg.get(i, 0) for arg in args) for each in args for i in each}


def _specialised(program: Program, options: tuple[float, ...]) -> list[Node]:
    """The rule's outputs, without the branches and terms that these options turn off."""

    def apply(op: str, *args: Any) -> Any:
        vanishes = op == "mul" and type(args[1]) in NUMBERS and args[1] == 0
        return 0.0 if vanishes else Node(op, *args)

    coefs = evaluate(
        program.coefs, lambda node: options[int(node.value)] if node.op == "option" else node, apply
    )
    outputs = evaluate(
        program.outputs, lambda node: coefs[int(node.value)] if node.op == "coef" else node, apply
    )
    return list(map(as_node, outputs))


def _momentum(rule: Rule, index: int, options: tuple[float, ...]) -> float:
    """The share of a slot that is left after a step with no gradient, late in a run."""
    program, scalars = trace(rule), [1.0] * len(rule.scalars)

    def per_tensor(node: Node) -> float:
        if node.op in ("option", "scalar"):
            return (options if node.op == "option" else scalars)[int(node.value)]
        return {"step": 1e6 + 3, "lr": 1e-3}.get(node.op, 1.0)

    for _ in range(_SETTLING_STEPS if len(scalars) > len(rule.model_scalars) else 0):
        scalars = evaluate(program.scalars, per_tensor)
    coefs = evaluate(program.coefs, per_tensor)

    def after(before: float) -> float:
        slots = [before if other == index else 1.0 for other in range(len(rule.slots))]
        inputs = {"coef": coefs, "slot": slots, "param": [0.0], "grad": [0.0]}
        return evaluate([program.slots[index]], lambda node: inputs[node.op][int(node.value)])[0]

    return abs(after(2**-10) - after(0.0)) * 2**10
