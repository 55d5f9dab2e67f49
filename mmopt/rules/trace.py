"""Runs a formula on symbols, and splits what it computes into per-tensor and per-element work."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, NoReturn

from .definition import Rule
from .language import CONDITIONS, Node, in_order, where
from .muon import muon, muon_update
from .ranges import ABSENT, OrNone, UpTo
from .symbolic import agrees_on_plain_values, plain_values, run_formula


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
        unchanged = [Node("param"), Node("grad")]
        pairs = zip((self.param, self.grad), unchanged, strict=True)
        return [old if new is None else new for new, old in pairs] + list(self.slots)

    @property
    def needs_norm(self) -> bool:
        return any(node.op == "norm" for node in in_order(self.coefs + self.scalars))

    def reads_scalar(self, index: int) -> bool:
        nodes = in_order(self.coefs + self.scalars)
        return any(node.op == "scalar" and node.value == index for node in nodes)


class _Choice:
    """A string option, which a formula can only compare."""

    def __init__(self, tracer: _Tracer, key: str) -> None:
        self._tracer, self._key = tracer, key

    def __eq__(self, choice: Any) -> Any:
        return self._tracer.read(Option(self._key, choice=choice)) != 0

    def __ne__(self, choice: Any) -> Any:
        return self._tracer.read(Option(self._key, choice=choice)) == 0

    def __bool__(self) -> NoReturn:
        raise TypeError(f"a rule can only compare the string {self._key}, with == or !=")

    __hash__ = __str__ = __bool__


class _Tracer:
    def __init__(self) -> None:
        self.options: list[Option] = []
        self.coefs: list[Node] = []
        self.sums: list[Node] = []
        self._uniform: dict[Node, Node] = {}
        self._element: dict[Node, Node] = {}
        self._from_group: dict[float, Node] = {}

    def read(self, option: Option) -> Node:
        if option not in self.options:
            self.options.append(option)
        return Node("option", value=self.options.index(option))

    def symbol(self, rule: Rule, key: str, default: Any) -> Any:
        if key == "lr":
            return Node("lr")
        if key in rule.choices:
            return _Choice(self, key)
        if isinstance(default, tuple | list):
            most = rule.annotation(key, UpTo)
            items, missing = (most.items, ABSENT) if most else (len(default), None)
            return tuple(self.read(Option(key, i, missing=missing)) for i in range(items))
        if rule.annotation(key, OrNone):
            return self.read(Option(key, missing=ABSENT))
        return self.read(Option(key, missing=None if key in rule.saved_options else default))

    def read_from_group(self, scalar: int, key: str) -> None:
        """Makes that `Scalar` an option, as far as kernels can tell."""
        self._from_group[scalar] = self.read(Option(key))

    def leaves(self, plain: dict[str, Any]) -> dict[tuple[str, float], float]:
        """The values of the leaves that stand for these options."""
        found: dict[tuple[str, float], float] = {("lr", 0): plain["lr"]} if "lr" in plain else {}
        for index, (key, _, choice, _) in enumerate(self.options):
            if key in plain:
                found["option", index] = plain[key] if choice is None else plain[key] == choice
        return found

    def uniform(self, node: Node) -> Node:
        if not node.uniform:
            raise TypeError("a Scalar holds one value per tensor: reduce elements with total()")
        if node.op == "scalar" and node.value in self._from_group:
            return self._from_group[node.value]
        if node not in self._uniform:
            if node.op == "total":
                if any(inner.op == "total" for inner in in_order(node.args)):
                    raise TypeError("a rule has one pass of sums: total() cannot use total()")
                self.sums.append(self.element(node.args[0]))
                self._uniform[node] = Node("sum", value=len(self.sums) - 1)
            else:
                self._uniform[node] = Node(node.op, *map(self.uniform, node.args), value=node.value)
        return self._uniform[node]

    def element(self, node: Node) -> Node:
        if node not in self._element:
            if not node.uniform:
                lowered = Node(node.op, *map(self.element, node.args), value=node.value)
            elif node.op == "const":
                lowered = node
            elif node.op in CONDITIONS:
                lowered = self.element(where(node, 1, 0)) != 0
            else:
                self.coefs.append(self.uniform(node))
                lowered = Node("coef", value=len(self.coefs) - 1)
            self._element[node] = lowered
        return self._element[node]


@cache
def trace(rule: Rule) -> Program:
    """The program of a rule. That of a whole-tensor rule is empty."""
    if rule.whole:
        return Program((), (), (), (), Node("param"), None, ())
    tracer = _Tracer()
    # Muon's second pass reads the same table of numbers, so its options come first.
    options = muon_update.options | rule.options if rule is muon else rule.options
    symbols = {key: tracer.symbol(rule, key, default) for key, default in options.items()}
    for scalar in rule.model_scalars:
        tracer.read_from_group(rule.scalars.index(scalar), scalar.key)
    results = run_formula(rule, symbols)
    for plain in plain_values(rule):
        if not agrees_on_plain_values(rule, results, symbols | plain, tracer.leaves(plain)):
            raise TypeError(
                f"rule {rule.name} computes one thing on symbols and another when given {plain}. "
                "It must not depend on `is`, `isinstance`, `in`, random numbers or Python state: "
                "choose with where(condition, a, b)"
            )
    if rule.counts is False and any(node.op == "step" for node in in_order(results.values())):
        raise TypeError(f"rule {rule.name} reads x.step, so it cannot have counts=False")

    param = None if results["param"].op == "param" else tracer.element(results["param"])
    grad = tracer.element(results["grad"]) if rule.stores_grad else None
    slots = tuple(tracer.element(results[slot.key]) for slot in rule.slots)
    scalars = tuple(tracer.uniform(results[slot.key]) for slot in rule.scalars)
    return Program(
        tuple(tracer.options), tuple(tracer.coefs), scalars, tuple(tracer.sums), param, grad, slots
    )
