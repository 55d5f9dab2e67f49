"""Calls a formula on symbols, and refuses one whose Python does not mean what its graph says."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

from .definition import Operands, Rule
from .evaluate import evaluate
from .language import Node, as_node, as_number


def run_formula(
    rule: Rule, options: Mapping[str, Any], from_group: dict[str, Node]
) -> dict[str, Node]:
    """What the formula leaves in `param`, `grad` and each state key: a leaf, if it is unchanged.

    `from_group` has the leaves of the scalars that kernels read as options.
    """
    assigned: set[Node] = set()

    class Recording(Operands):
        def __setattr__(self, name: str, value: Any) -> None:
            if name in ("step", "grad_norm"):
                raise TypeError(f"rule {rule.name} assigns to x.{name}, which mmopt keeps for it")
            if name not in vars(self):
                raise TypeError(f"rule {rule.name} assigns to x.{name}: declare it in @rule(...)")
            assigned.add(value := as_node(value))
            super().__setattr__(name, as_number(value))

    def is_lost(edit: Node) -> bool:
        return edit not in assigned and (not edit.edits or any(map(is_lost, edit.edits)))

    inputs = {name: Node(name) for name in ("param", "grad")}
    inputs |= {slot.key: Node("slot", value=i) for i, slot in enumerate(rule.slots)}
    inputs |= {slot.key: Node("scalar", value=i) for i, slot in enumerate(rule.scalars)}
    x = Recording(**inputs | from_group, step=Node("step"), grad_norm=Node("norm"))
    try:
        returned = rule.formula(x, **options)
    except AttributeError as error:
        raise TypeError(
            f"rule {rule.name}: {error}. A rule has the state that @rule(...) declares, and uses "
            "the functions of mmopt.rules in place of a tensor's methods"
        ) from error
    if returned is not None:
        raise TypeError(f"rule {rule.name} returns a value: assign the new weight to x.param")
    results: dict[str, Node] = {name: getattr(x, name) for name in inputs}
    for name, value in results.items():
        if name != "grad" and any(map(is_lost, value.edits)):
            raise TypeError(
                f"rule {rule.name} changes x.{name} in place through another name, which stores "
                f"nothing: write `x.{name} += ...` to store it, or `a = a + ...` not to"
            )
    return results


def plain_values(rule: Rule) -> Iterator[dict[str, Any]]:
    """Options to give a formula as they are: each alone, and then all flags together."""
    flags = [key for key, default in rule.options.items() if isinstance(default, bool)]
    for key, default in rule.options.items():
        if key in flags:
            yield {key: not default}
        if isinstance(default, int | float | str):
            yield {key: default if isinstance(default, bool | str) else float(default)}
    yield from (dict.fromkeys(flags, value) for value in (False, True))


def _leaves(step: int, fixed: Mapping[Any, float]) -> Callable[[Node], float]:
    """Arbitrary values, but for the `fixed` ones, by a leaf's operation and index."""
    draw = partial(random.Random(step).uniform, 0.1, 0.9)
    drawn = defaultdict(draw, {("step", 0): step, **fixed})
    return lambda node: drawn[node.op, node.value]


def agree(first: Collection[Node], second: Collection[Node], fixed: Mapping[Any, float]) -> bool:
    """Whether two graphs give the same results for a tensor of three equal elements."""
    for step in (1, 6, 100_000):
        # `total` is the only operation that numbers leave undecided.
        sample = partial(evaluate, leaf=_leaves(step, fixed), apply=lambda total, term: 3 * term)
        for a, b in zip(sample(first), sample(second), strict=True):
            if math.isfinite(a + b) and not math.isclose(a, b, abs_tol=1e-12):
                return False
    return True
