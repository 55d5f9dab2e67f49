"""Turns one member's graph into a program for all members."""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from . import vetted
from .graph import Graph, is_constant
from .purity import Modes, example, name_of, refusal, tensors_of
from .rows import Numbers, Rows, mapped, padded, row_by_row, rows_of
from .rules import RULES


def _on_a_copy(write: Callable[..., Any], target: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    write(target := target.clone(), *args, **kwargs)
    return target


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    operator.setitem: partial(_on_a_copy, operator.setitem),
    **{name: partial(_on_a_copy, getattr(Tensor, name)) for name in vetted.FILLS},
    # The members' strides may not be those for which a view was possible.
    "view": Tensor.reshape,
    "view_as": Tensor.reshape_as,
}
_RATES = {functional.dropout: "p", functional.multi_head_attention_forward: "dropout_p"}


def draws(node: Any) -> bool:
    """Whether an operator draws random numbers, so that each member needs a result of its own."""
    if node.target is functional.scaled_dot_product_attention:
        return (*node.args[4:5], node.kwargs.get("dropout_p", 0))[0] != 0
    if node.target in _RATES:
        return bool(node.kwargs["training"]) and node.kwargs[_RATES[node.target]] != 0
    return node.target in vetted.NOISE or node.target in vetted.FILLS


def rewritten(
    graph: Graph, size: int, differ: Sequence[bool], constants: Iterable[int]
) -> fx.GraphModule:
    """`differ` says which inputs differ between members, and `constants` which constants do.

    The program takes the trace's inputs, and then `Numbers` for each of those constants. It returns
    the graph's outputs, and then the inputs that the member returns as they are.
    """
    rewriter, positions = _Rewriter(size), count()
    inputs = [rewriter.input(own, i in graph.float_inputs) for i, own in enumerate(differ)]
    lifted = {position: rewriter.input(differs=True, is_number=True) for position in constants}
    twins = rewriter.twins
    for node, new in zip(graph.inputs, inputs, strict=False):
        twins[node], new.meta["example_value"] = new, example(node)

    def twin(value: Any) -> Any:
        if is_constant(value):
            return lifted.get(next(positions), value)
        return twins[value] if isinstance(value, fx.Node) else value

    for node in graph.operators:
        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), twin)
        twins[node] = new = rewriter.batch(node, args, kwargs)
        new.meta.update(example_value=example(node), operator=name_of(node))
        new.meta["has_rows"] = new in rewriter.rowed
    given = {tensor.untyped_storage() for node in graph.inputs for tensor in tensors_of(node)}
    ends = [
        (twins[end], any(tensor.untyped_storage() in given for tensor in tensors_of(end)))
        for end in graph.outputs
    ]
    ends += [(node, True) for node in inputs[len(graph.inputs) :]]
    program = rewriter.graph
    program.output([program.call_function(_result, (size, rewriter.marked(n), c)) for n, c in ends])
    return fx.GraphModule(nn.Module(), program)


def _result(size: int, value: Any, is_given: bool) -> Any:
    """In contiguous memory of its own, as a loop's is."""
    if not isinstance(value, (Rows, Tensor)):
        return list(value.all) if isinstance(value, Numbers) else value
    rows = rows_of(size, value)
    return rows.clone(memory_format=torch.contiguous_format) if is_given else rows.contiguous()


class _Rewriter:
    def __init__(self, size: int) -> None:
        self.size, self.graph = size, fx.Graph()
        self.twins: dict[fx.Node, fx.Node] = {}
        self.rowed: set[fx.Node] = set()
        """The new nodes that differ between members."""
        self.numbers: set[fx.Node] = set()
        """Those of them that are `Numbers`."""
        self._modes = Modes()

    def input(self, differs: bool, is_number: bool) -> fx.Node:
        node = self.graph.placeholder(f"input_{len(self.graph.nodes)}")
        if differs:
            self.rowed.add(node)
        if differs and is_number:
            self.numbers.add(node)
        return node

    def _call(self, target: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
        if self._modes != Modes() or target in _FUNCTIONS:
            target = _in_modes(self._modes, _function(target))
        kind = "call_method" if isinstance(target, str) else "call_function"
        return self.graph.create_node(kind, target, args, kwargs)

    def marked(self, node: fx.Node, dtype: torch.dtype | None = None) -> fx.Node:
        """A node as a rule takes it. A floating-point tensor is first cast to `dtype`."""
        value = node
        if dtype and _is_float(node) and example(node).dtype != dtype:
            value = self._call("to", node, dtype)
        has_rows = node in self.rowed and node not in self.numbers
        return self.graph.call_function(Rows, (value,)) if has_rows else value

    def batch(self, node: Any, args: Any, kwargs: Any) -> fx.Node:
        self._modes, target, operands = node.meta["modes"], node.target, list[fx.Node]()
        fx.map_arg((args, kwargs), operands.append)
        rowed = [operand for operand in operands if operand in self.rowed]
        has_numbers = not self.numbers.isdisjoint(rowed)
        if any(self.twins[buffer] not in self.rowed for buffer in node.meta.get("updates", ())):
            raise refusal(node, "updates a buffer that all members hold", "put it in eval() mode")
        if not (rowed or draws(node)):
            return self._call(target, *args, **kwargs)
        if target == "item":  # of a float input, for which the program is given `Numbers`
            return args[0]
        if target in vetted.QUESTIONS or (target is getattr and args[1] == "shape"):
            return self._call(target, self._call(operator.getitem, args[0], 0), *args[1:], **kwargs)
        pointwise = vetted.ARITHMETIC if has_numbers else vetted.POINTWISE
        picks_output = target is operator.getitem and not (has_numbers or _is_tensor(args[0]))
        if target == "add_" or picks_output:
            new = self._call(target, *args, **kwargs)
        elif target in pointwise and _is_tensor(node):
            new = self._pointwise(node, args, kwargs, operands)
        elif rowed == list(args[:1]) and not kwargs and (view := self._view(target, *args)):
            new = view
        else:
            new = self._general(node, args, kwargs, rowed)
        if has_numbers and not tensors_of(node):
            self.numbers.add(new)
        self.rowed.add(new)
        return new

    def _pointwise(self, node: Any, args: Any, kwargs: Any, operands: list[fx.Node]) -> fx.Node:
        result, rank = example(node), example(node).dim() + 1
        wide = [example(n).dtype for n in operands if _is_float(n) and example(n).dim()]
        compared_as = wide[0] if wide and result.dtype is torch.bool else None

        def lined_up(found: fx.Node) -> fx.Node:
            if found in self.numbers:
                return self._call(Numbers.tensor, found, rank, result.dtype, result.device)
            if found not in self.rowed or example(found).dim() == result.dim():
                return found
            # One member's scalar does not widen a comparison, but a row of scalars would.
            if compared_as and _is_float(found) and not example(found).dim():
                found = self._call("to", found, compared_as)
            return self._call(padded, found, rank)

        args, kwargs = fx.map_arg((args, kwargs), lined_up)
        new = self._call(node.target, *args, **kwargs)
        dtypes = {example(n).dtype for n in operands if _is_tensor(n)}
        is_uniform = dtypes == {result.dtype} and self.numbers.isdisjoint(operands)
        return new if is_uniform else self._call("to", new, result.dtype)

    def _view(self, target: Any, source: Any = None, *rest: Any) -> fx.Node | None:
        """The commonest views, which take less time than vmap would to start."""
        if not (rest and _is_tensor(source) and example(source).dim()):
            return None
        parts = rest[0] if len(rest) == 1 and isinstance(rest[0], (tuple, list)) else rest
        axes = [part + (part >= 0) for part in parts if type(part) is int]
        if target is operator.getitem and not isinstance(rest[0], list):
            is_basic = all(
                part is None or part is ... or type(part) in (int, slice) for part in parts
            )
            return self._call(target, source, (slice(None), *parts)) if is_basic else None
        are_sizes = all(type(part) is int or type(example(part)) is torch.SymInt for part in parts)
        if target in ("view", "reshape") and are_sizes:
            return self._call("reshape", source, self.size, *parts)
        if target == "unflatten" and type(rest[0]) is int:
            return self._call(target, source, axes[0], *rest[1:])
        if target in ("permute", "transpose", "flatten", "unsqueeze") and len(axes) == len(parts):
            return self._call(target, source, *([0] if target == "permute" else []), *axes)
        return None

    def _general(self, node: Any, args: Any, kwargs: Any, rowed: list[fx.Node]) -> fx.Node:
        target, size, function = node.target, self.size, _function(node.target)
        has_numbers, dtype = not self.numbers.isdisjoint(rowed), None
        # vmap takes the members' axis for a scalar's own in some operators, such as roll.
        has_scalars = any(_is_tensor(found) and not example(found).dim() for found in rowed)
        apply: Callable[..., Any] = mapped
        if target in RULES and (target is functional.dropout or not has_numbers):
            apply = partial(_by_rule, RULES[target])
        elif has_numbers or has_scalars or target in vetted.ROW_BY_ROW:
            apply = row_by_row
        elif draws(node) and args and _is_tensor(args[0]) and args[0] not in rowed:
            args = self._call(rows_of, size, args[0]), *args[1:]
            self.rowed.add(args[0])
        elif _is_float(node) and target not in vetted.CONVERSIONS:
            dtype = example(node).dtype  # what autocast and promotion chose is not left to vmap

        def operation(*args: Any, **kwargs: Any) -> Any:
            return apply(function, size, *args, **kwargs)

        args, kwargs = fx.map_arg((args, kwargs), cache(partial(self.marked, dtype=dtype)))
        return self._call(operation, *args, **kwargs)


def _is_tensor(node: Any) -> bool:
    return isinstance(example(node), Tensor)


def _is_float(node: Any) -> bool:
    return _is_tensor(node) and example(node).is_floating_point()


def _function(target: Any) -> Callable[..., Any]:
    return _FUNCTIONS.get(target) or (getattr(Tensor, target) if type(target) is str else target)


def _by_rule(rule: Any, function: Any, size: int, /, *args: Any, **kwargs: Any) -> Any:
    result = rule(size, *args, **kwargs)
    return row_by_row(function, size, *args, **kwargs) if result is None else result


def _in_modes(modes: Modes, function: Callable[..., Any]) -> Callable[..., Any]:
    blocks: list[Any] = [partial(torch.autocast, *args) for args in modes.autocasts]
    if modes.grad is not None:
        blocks.append(partial(torch.set_grad_enabled, modes.grad))

    def call(args: Any, kwargs: Any, depth: int) -> Any:
        if depth == len(blocks):
            return function(*args, **kwargs)
        with blocks[depth]():
            return call(args, kwargs, depth + 1)

    return lambda *args, **kwargs: call(args, kwargs, 0)
