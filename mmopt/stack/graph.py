"""One member's forward pass, as a pure graph."""

from collections.abc import Callable
from typing import Any

from torch import fx

from .purity import is_float_input, purify, tensors_of


class Output:
    """Stands for a value that a graph would compute from some inputs."""

    __slots__ = ("graph", "index", "inputs")

    def __init__(self, graph: "Graph", inputs: tuple[Any, ...], index: int) -> None:
        self.graph, self.inputs, self.index = graph, inputs, index


class Graph:
    """Dynamo calls this in place of the compiled graph, so a call computes nothing."""

    def __init__(self, graph: fx.Graph) -> None:
        purify(graph)
        *nodes, output = graph.nodes
        self.inputs = [node for node in nodes if node.op == "placeholder"]
        self.operators = [node for node in nodes if node.op != "placeholder"]
        self.outputs = output.args[0]
        self.float_inputs = {i for i, node in enumerate(self.inputs) if is_float_input(node)}
        updated = {found for node in self.operators for found in node.meta.get("updates", ())}
        self.updated = [index for index, node in enumerate(self.inputs) if node in updated]
        self.constants: list[Any] = []
        """The numbers in the operators' arguments, in order."""
        self._order = {node: index for index, node in enumerate(nodes)}
        self.outline = list(map(self._describe, graph.nodes))
        """It is equal for graphs that differ at most in their constants."""
        self.programs: dict[Any, Callable[..., Any]] = {}

    def _describe(self, node: fx.Node) -> tuple[Any, ...]:
        def describe(value: Any) -> Any:
            if is_constant(value):
                self.constants.append(value)
                return "number"
            return self._order[value] if isinstance(value, fx.Node) else repr(value)

        arguments = fx.node.map_aggregate((node.args, node.kwargs), describe)
        # Sizes that vary have other symbols in each capture.
        forms = [
            (tensor.dtype, tensor.device, [n if type(n) is int else None for n in tensor.shape])
            for tensor in tensors_of(node)
        ]
        return node.op == "placeholder" or node.target, arguments, forms, node.meta["modes"]

    def __call__(self, *inputs: Any) -> list[Output]:
        return [Output(self, inputs, index) for index in range(len(self.outputs))]


def is_constant(value: Any) -> bool:
    return type(value) in (int, float)
