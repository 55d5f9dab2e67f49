"""Finds all members' operands for the first member's graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from .calls import Call, Unbatchable
from .capture import Capture, Trace
from .columns import Column, Columns, ids_of, is_dense, requires_grad
from .purity import example
from .rewrite import draws, rewritten
from .rows import Numbers


class Binding:
    """Holds for one graph of the first member, until a member is edited."""

    def __init__(
        self,
        members: Sequence[nn.Module],
        traces: list[tuple[Capture, Trace]],
        columns: Columns,
        held: dict[int, Tensor],
    ) -> None:
        """`held` has the tensors whose replacement would count as an edit."""
        self.graph = graph = traces[0][1].graph
        self._size = len(members)
        self.columns: dict[int, Column] = {}
        self._scattered: dict[int, tuple[tuple[Tensor, ...], bool]] = {}
        """Tensors that are in no column, and whether they are aliases of one."""
        self._floats: dict[int, Numbers] = {}
        for index, found in enumerate(zip(*(trace.inputs for _, trace in traces), strict=True)):
            if column := columns.get(ids_of(found)):
                self.columns[index] = column
            elif index in graph.float_inputs:
                if len(set(values := [float(value) for value in found])) > 1:
                    self._floats[index] = Numbers(values)
            elif not isinstance(found[0], Tensor):
                if len(set(found)) > 1:
                    raise Unbatchable("the members differ in a size or an integer: make them equal")
            elif not all(is_dense(t) and t.shape == found[0].shape for t in found):
                raise Unbatchable(
                    "forward() reads a tensor that is sharded, quantized, of a subclass or of "
                    "another shape in each member: use plain tensors of one shape"
                )
            elif any(tensor is not found[0] for tensor in found):
                self._scattered[index] = found, all(map(found[0].is_set_to, found))
                if index in graph.updated or not held.keys() >= set(map(id, found)):
                    raise Unbatchable(
                        "forward() reads a tensor that its member does not hold, or updates a "
                        "buffer that is not stacked: register it, and call stack.to(device)"
                    )
        constants = zip(*(trace.graph.constants for _, trace in traces), strict=True)
        self._constants = {i: Numbers(own) for i, own in enumerate(constants) if len(set(own)) > 1}
        # What other guards read outside the members is not watched, so they run at every call.
        rows = {t.graph: row for row, (_, t) in enumerate(traces) if t.graph is not graph}
        self._apart = [(traces[row][0], members[row], row, own) for own, row in rows.items()]

    def holds(self, first: Trace, call: Call) -> bool:
        for capture, member, row, graph in self._apart:
            trace = capture.recall(member, call)
            if trace is None or trace.graph is not graph or not self._has_floats(trace, row, first):
                return False
        return self._has_floats(first, 0, first)

    def _has_floats(self, trace: Trace, row: int, first: Trace) -> bool:
        return all(
            float(trace.inputs[i])
            == (self._floats[i].all[row] if i in self._floats else first.inputs[i])
            for i in self.graph.float_inputs
        )

    def program(
        self, first: Trace, wholes: dict[int, Tensor]
    ) -> tuple[Callable[..., Any], list[Any]]:
        """`wholes` has the arguments that have rows, by the id of the first member's row."""
        own: dict[int, Any] = {index: column.operand() for index, column in self.columns.items()}
        own |= self._floats
        for index, (tensors, are_aliases) in self._scattered.items():
            if not are_aliases or any(map(requires_grad, tensors)):
                own[index] = torch.stack(tensors)
        if wholes:
            own |= {i: wholes[id(row)] for i, row in enumerate(first.inputs) if id(row) in wholes}
        inputs = [own.get(index, value) for index, value in enumerate(first.inputs)]
        key = self._size, len(inputs), tuple(own), tuple(self._constants)
        inputs += self._constants.values()
        if key not in self.graph.programs:
            differ = [index in own for index in range(len(first.inputs))]
            program = rewritten(self.graph, self._size, differ, self._constants)
            _Rehearsal(program).rehearse(inputs, self.graph.updated)
            self.graph.programs[key] = program.forward
        return self.graph.programs[key], inputs

    def draws(self) -> bool:
        return bool(self._constants) or any(map(draws, self.graph.operators))


class _Rehearsal(fx.Interpreter):
    """A program's first run, which leaves no trace. Each value must have one member's form."""

    def rehearse(self, inputs: list[Any], updated: list[int]) -> None:
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        self.extra_traceback = False
        try:
            with torch.no_grad(), torch.random.fork_rng({t.device for t in tensors if t.is_cuda}):
                self.run(*(v.clone() if i in updated else v for i, v in enumerate(inputs)))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            text = str(error).strip().partition("\n")[0]
            raise Unbatchable(
                f"{self._operator} cannot be batched with these operands ({text}): write it with "
                "other operators, or apply it to the stack's result"
            ) from error

    def run_node(self, n: fx.Node) -> Any:
        self._operator = n.meta.get("operator", "an operator")
        found, one = super().run_node(n), example(n)
        if isinstance(found, Tensor) and isinstance(one, Tensor) and "operator" in n.meta:
            sizes = zip(found.shape[n.meta["has_rows"] :], one.shape, strict=True)
            if found.dtype != one.dtype or any(type(b) is int and a != b for a, b in sizes):
                raise TypeError(f"it gives {found.dtype} of shape {tuple(found.shape)}")
        return found
