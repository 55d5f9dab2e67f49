"""Runs a formula on symbols, and splits what it computes into per-tensor and per-element work."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, NoReturn

from .definition import Rule
from .language import CONDITIONS, Node, in_order, rewriter, where
from .muon import muon, muon_update
from .ranges import ABSENT, OrNone, UpTo
from .symbolic import agree, plain_values, run_formula


class Option(NamedTuple):
    """One number read from a parameter group at every step."""

    key: str | None
    item: int = -1
    """The position in a tuple, or -1."""
    choice: str | None = None
    """For a string option: the number is 1 if it equals this, else 0."""
    missing: float | None = None
    """This stands in for None, a missing item or a `key` of None. Otherwise they are errors."""


@dataclass(frozen=True, eq=False)
class Program:
    """A traced rule. Element expressions reach uniform ones only through `coef` leaves."""

    options: tuple[Option, ...]
    coefs: tuple[Node, ...]
    scalars: tuple[Node, ...]
    sums: tuple[Node, ...]
    param: Node | None
    grad: Node | None
    """None unless the rule `stores_grad`: to any other, `x.grad` is a local variable."""
    slots: tuple[Node, ...]

    @property
    def outputs(self) -> list[Node]:
        """The new parameter, gradient and slots; a leaf stands for one that is not stored."""
        param = Node("param") if self.param is None else self.param
        grad = Node("grad") if self.grad is None else self.grad
        return [param, grad, *self.slots]

    @property
    def needs_norm(self) -> bool:
        return any(node.op == "norm" for node in in_order(self.coefs + self.scalars))

    def reads_scalar(self, index: int) -> bool:
        nodes = in_order(self.coefs + self.scalars)
        return any(node.op == "scalar" and node.value == index for node in nodes)


class _Choice:
    """A string option, which a formula can only compare."""

    def __init__(self, key: str, read: Callable[[Option], Node]) -> None:
        self._key, self._read = key, read

    def __eq__(self, choice: Any) -> Any:
        return self._read(Option(self._key, choice=choice)) != 0

    def __ne__(self, choice: Any) -> Any:
        return self._read(Option(self._key, choice=choice)) == 0

    def __bool__(self) -> NoReturn:
        raise TypeError(f"a rule can only compare the string {self._key}, with == or !=")

    __hash__ = __str__ = __bool__


def _symbol(rule: Rule, key: str, default: Any, read: Callable[[Option], Node]) -> Any:
    """What the formula is given for an option."""
    if key == "lr":
        return Node("lr")
    if key in rule.choices:
        return _Choice(key, read)
    if isinstance(default, tuple | list):
        most = rule.annotation(key, UpTo)
        items, missing = (most.items, ABSENT) if most else (len(default), None)
        return tuple(read(Option(key, i, missing=missing)) for i in range(items))
    if rule.annotation(key, OrNone):
        return read(Option(key, missing=ABSENT))
    return read(Option(key, missing=None if key in rule.saved_options else default))


def _split(rule: Rule, options: tuple[Option, ...], results: Mapping[str, Node]) -> Program:
    """Takes the work per tensor out of the elements' expressions, and the sums out of that."""
    coefs: list[Node] = []
    sums: list[Node] = []

    @rewriter
    def per_tensor(node: Node) -> Node:
        if not node.uniform:
            raise TypeError("a Scalar holds one value per tensor: reduce elements with total()")
        if node.op != "total":
            return node
        if any(inner.op == "total" for inner in in_order(node.args)):
            raise TypeError("a rule has one pass of sums: total() cannot use total()")
        sums.append(per_element(node.args[0]))
        return Node("sum", value=len(sums) - 1)

    @rewriter
    def per_element(node: Node) -> Node:
        if not node.uniform or node.op == "const":
            return node
        if node.op in CONDITIONS:
            return where(node, 1, 0) != 0  # A coefficient is a number.
        coefs.append(per_tensor(node))
        return Node("coef", value=len(coefs) - 1)

    param = None if results["param"].op == "param" else per_element(results["param"])
    grad = per_element(results["grad"]) if rule.stores_grad else None
    slots = tuple(per_element(results[slot.key]) for slot in rule.slots)
    scalars = tuple(per_tensor(results[slot.key]) for slot in rule.scalars)
    return Program(options, tuple(coefs), scalars, tuple(sums), param, grad, slots)


@cache
def trace(rule: Rule) -> Program:
    """The program of a rule. That of a whole-tensor rule is empty."""
    if rule.whole:
        return Program((), (), (), (), Node("param"), None, ())
    indices: dict[Option, int] = {}

    def read(option: Option) -> Node:
        return Node("option", value=indices.setdefault(option, len(indices)))

    # Muon's second pass reads the same table of numbers, so its options come first.
    options = muon_update.options | rule.options if rule is muon else rule.options
    symbols = {key: _symbol(rule, key, default, read) for key, default in options.items()}
    from_group = {scalar.key: read(Option(scalar.key)) for scalar in rule.model_scalars}
    results = run_formula(rule, symbols, from_group)
    if rule.counts is False and any(node.op == "step" for node in in_order(results.values())):
        raise TypeError(f"rule {rule.name} reads x.step, so it cannot have counts=False")

    # Python answers `is`, `isinstance` and `in {...}` without asking a symbol, so only a second
    # call can show that a formula took a branch on one.
    for plain in plain_values(rule):
        leaves = {("lr", 0): plain["lr"]} if "lr" in plain else {}
        for (key, _, choice, _), index in indices.items():
            if key in plain:
                leaves["option", index] = plain[key] if choice is None else plain[key] == choice
        try:
            others = run_formula(rule, symbols | plain, from_group)
        except (ArithmeticError, TypeError):  # Python's numbers refuse some of what a graph allows.
            continue
        if not agree(results.values(), others.values(), leaves):
            raise TypeError(
                f"rule {rule.name} computes one thing on symbols and another when given {plain}. "
                "It must not depend on `is`, `isinstance`, `in`, random numbers or Python state: "
                "choose with where(condition, a, b)"
            )
    return _split(rule, tuple(indices), results)
