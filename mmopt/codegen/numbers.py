"""Works out an expression graph on a mix of numbers and tensors.

What depends on numbers alone is done on the host, and a branch that they rule out is never entered.
So a GPU is called only for what the host does not know.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..rules.language import Node

_INFIX = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "pow", "abs")},
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne")},
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
}
_NAMES = {"max": "maximum", "min": "minimum"}


def evaluate(
    roots: Sequence[Node], leaf: Callable[[Node], Any], dtype: torch.dtype = torch.float64
) -> list[Any]:
    """Out of place, and with no look at any tensor's value, so it suits autograd and a GPU."""
    values: dict[Node, Any] = {}

    def tensors(args: Sequence[Any], like: Tensor) -> list[Tensor]:
        return [a if isinstance(a, Tensor) else like.new_full((), a, dtype=dtype) for a in args]

    def work_out(node: Node) -> Any:
        op = node.op
        if not node.args:
            found = node.value if op == "const" else leaf(node)
            return found if isinstance(found, Tensor) else np.float64(found)
        first = value(node.args[0])
        if not isinstance(first, Tensor):
            if op == "where":
                return value(node.args[1 if first else 2])
            if op in ("and", "or"):
                return value(node.args[1]) if bool(first) == (op == "and") else first
        args = [first, *map(value, node.args[1:])]
        if op == "where":
            return torch.where(first, *tensors(args[1:], first))
        if (like := next((arg for arg in args if isinstance(arg, Tensor)), None)) is None:
            return (_INFIX.get(op) or getattr(np, _NAMES.get(op, op)))(*args)
        if op in _INFIX:
            return _INFIX[op](*(arg if isinstance(arg, Tensor) else arg.item() for arg in args))
        return getattr(torch, _NAMES.get(op, op))(*tensors(args, like))

    def value(node: Node) -> Any:
        if node not in values:
            values[node] = work_out(node)
        return values[node]

    with np.errstate(all="ignore"):
        results = [
            found if isinstance(found := value(root), Tensor) else float(found) for root in roots
        ]
    values.clear()  # the two functions form a cycle, which would keep every temporary alive
    return results
