"""Checks that a captured graph has only vetted operators, and takes its writes out of it."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from .. import torch_private
from . import vetted
from .calls import Unbatchable, leaves
from .rules import RULES

_KNOWN = {*vetted.POINTWISE, *vetted.MAPPED, *vetted.ROW_BY_ROW, *vetted.FACTORIES, *RULES}
_KNOWN |= vetted.NOISE | vetted.FILLS | vetted.QUESTIONS
_FIELDS = ("shape", "T", "mT", "values", "indices")
_NORMS = {functional.batch_norm: "training", functional.instance_norm: "use_input_stats"}
_DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d)


@dataclass(frozen=True)
class Modes:
    """The `no_grad` and `autocast` blocks of forward() that an operator is in."""

    grad: bool | None = None
    autocasts: tuple[tuple[Any, ...], ...] = ()


def example(node: Any) -> Any:
    """A node's value for one member, with fake tensors."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def tensors_of(node: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(example(node)) if isinstance(leaf, Tensor)]


def refusal(node: fx.Node, what: str, way_out: str) -> Unbatchable:
    modules = list(node.meta.get("nn_module_stack", {}).values())
    place = f"{modules[-1][1].__name__}.forward()" if modules else "forward()"
    return Unbatchable(f"{place} {what}: {way_out}")


def name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def purify(graph: fx.Graph) -> None:
    """Notes in each node's `meta` its modes, and the buffers that it updates."""
    _note_modes(graph)
    order = {node: index for index, node in enumerate(graph.nodes)}
    memory: dict[fx.Node, set[Any]] = {}
    for node in order:
        memory[node] = {tensor.untyped_storage() for tensor in _dense(node)}
        if node.op == "placeholder" and node.name.startswith("random_value"):
            raise refusal(node, "draws random numbers from Python", "draw them with torch")
        if node.op in ("placeholder", "output"):
            continue
        if node.op == "get_attr":
            what = "has a custom autograd.Function, activation checkpointing or another subgraph"
            raise refusal(node, what, "write it with plain operators, or put it around the stack")
        if getattr(node.target, "__module__", None) == functional.__name__:
            _name_arguments(node)
        if node.target in _DROPOUTS:  # which may return the tensor that they are given
            memory[node] |= memory[node.all_input_nodes[0]]
        if _is_counter(node):
            node.meta["updates"] = node.all_input_nodes
        elif node.target in vetted.OUT_OF_PLACE or node.kwargs.get("inplace"):
            _make_out_of_place(node, order, memory)
        else:
            _check_operator(node)


def _dense(node: fx.Node) -> list[Tensor]:
    tensors = tensors_of(node)
    if any(tensor.layout is not torch.strided or tensor.is_nested for tensor in tensors):
        raise refusal(node, "uses a sparse or nested tensor", "only dense ones are batched")
    return tensors


def _note_modes(graph: fx.Graph) -> None:
    """Blocks become notes on their operators, so that an exception cannot leave one open."""
    modes, switches, kinds = Modes(), [], torch_private.graph_switches()
    for node in graph.nodes:
        kind = kinds.get(node.target)
        if kind == "grad":
            is_outermost = node.args[0] == torch.is_grad_enabled()
            modes = Modes(None if is_outermost else node.args[0], modes.autocasts)
        elif kind == "enter autocast":
            modes = Modes(modes.grad, (*modes.autocasts, tuple(node.args)))
        elif kind == "exit autocast":
            modes = Modes(modes.grad, modes.autocasts[:-1])
        node.meta["modes"] = modes
        if kind:
            switches.append(node)
    for node in reversed(switches):
        graph.erase_node(node)
    if modes != Modes():
        raise Unbatchable("forward() leaves grad mode or autocast changed: use a `with` block")


def _name_arguments(node: Any) -> None:
    """Leaves one positional argument, so that the others can be looked up."""
    signature = inspect.signature(node.target)
    if "kwargs" in signature.parameters:  # it only picks one of two functions
        return
    bound = signature.bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    (_, first), *rest = bound.arguments.items()
    node.args, node.kwargs = (first,), dict(rest)


def _is_counter(node: Any) -> bool:
    """BatchNorm's count of batches, which nothing else reads."""
    if node.target != "add_" or node.users or node.all_input_nodes != [node.args[0]]:
        return False
    count = node.args[0]
    return count.op == "placeholder" and len(count.users) == 1 and "batches_tracked" in count.name


def _check_operator(node: Any) -> None:
    inputs, named = node.all_input_nodes, node.kwargs
    if node.target == "item" and inputs[0].op == "placeholder" and is_float_input(inputs[0]):
        return
    if example(node) is not None and not any(map(tensors_of, (node, *inputs))):
        return  # arithmetic on sizes and numbers
    is_known = node.target in _KNOWN or (node.target is getattr and node.args[1] in _FIELDS)
    if not is_known or named.get("out") is not None or named.get("generator") is not None:
        way_out = "write it with other operators, or apply it to the stack's result"
        raise refusal(node, f"uses {name_of(node)}, which is not known to batch", way_out)
    if node.target is functional.embedding and (named["max_norm"] is not None or named["sparse"]):
        raise refusal(node, "has a sparse embedding, or one with a max_norm", "turn that off")
    if node.target in _NORMS and named[_NORMS[node.target]]:
        node.meta["updates"] = [named[k] for k in ("running_mean", "running_var") if named[k]]
        for found in node.meta["updates"]:
            if found.op != "placeholder" or any(user.target not in _NORMS for user in found.users):
                way_out = "give each norm whole buffers that nothing else reads"
                raise refusal(node, "updates statistics that it also slices or reads", way_out)


def is_float_input(node: fx.Node) -> bool:
    """Dynamo passes a Python float that has changed as a tensor, which the graph unpacks."""
    return getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)


def _make_out_of_place(node: Any, order: dict[fx.Node, int], memory: dict[Any, set[Any]]) -> None:
    """This is right if the target is an intermediate, and no alias of it is looked at again."""
    target, now = node.args[0], order[node]
    if tensors_of(target):
        aliases = [
            other for other in memory if other is not node and memory[other] & memory[target]
        ]
        is_seen = any(
            other.op == "placeholder"
            or (other is not target and any(order[user] > now for user in other.users))
            for other in aliases
        )
        if is_seen or (node.meta["modes"].grad is False and example(target).requires_grad):
            what = f"changes a weight, a buffer, an input or a view in place, with {name_of(node)}"
            raise refusal(node, what, "compute a new tensor instead")
        target.replace_all_uses_with(node, lambda user: order[user] > now)
        node.meta["example_value"], memory[node] = example(target), memory[target]
    if node.kwargs.get("inplace"):
        node.update_kwarg("inplace", False)
    node.target = vetted.OUT_OF_PLACE.get(node.target, node.target)
    _check_operator(node)
