"""Has Dynamo turn the members' forward passes into one graph, and later check that it holds."""

import itertools
import re
import threading
import types
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from .. import torch_private
from .calls import PLAIN, Call, Unbatchable, leaves, map_leaves
from .graph import Graph, Output
from .purity import name_of

LOCK = threading.RLock()
"""Held while members are examined, which changes settings of the whole process."""

_SIDE_EFFECTS = "While compiling, we found certain side effects"
# transformers and kernels set these on the way into a model, and put them back on the way out.
_HARMLESS = r""".*: \[("G\['\w+'\]\.(_active_collector|_ACTIVE_KERNEL_FUNCS)"(, )?)+\]$"""
_names = (f"stack_{number}" for number in itertools.count())
_thread = threading.local()


class Trace(NamedTuple):
    """What a member would do with a call. Nothing has been computed."""

    graph: Graph
    inputs: tuple[Any, ...]
    """The graph's, and then the weights and arguments that the member returns as they are."""
    result: Any
    """It has an `Output` in place of each value that the graph computes."""

    def filled(self, outputs: Sequence[Any]) -> Any:
        """The result, with a program's outputs in place of one member's values."""
        returned = iter(outputs[len(self.graph.outputs) :])

        def fill(leaf: Any) -> Any:
            if type(leaf) is Output:
                return outputs[leaf.index]
            return next(returned) if isinstance(leaf, Tensor) else leaf

        return map_leaves(fill, self.result)


@torch.compiler.assume_constant_result
def is_being_captured() -> bool:
    return getattr(_thread, "is_capturing", False)


def _forward(member: nn.Module, args: Any, kwargs: Any) -> Any:
    # This runs as plain Python only when the guards of no graph hold.
    return member(*args, **kwargs) if torch.compiler.is_dynamo_compiling() else None


def _backend(module: fx.GraphModule, _inputs: Sequence[Any]) -> Graph:
    return Graph(module.graph)


class Capture:
    """Dynamo keeps graphs with a code object, so each capture has a copy of `_forward`."""

    def __init__(self, name: str) -> None:
        self._forward = types.FunctionType(_forward.__code__.replace(co_name=name), globals())
        self._run_guards = torch_private.without_compiling(self._forward)

    def recall(self, member: nn.Module, call: Call) -> Trace | None:
        """The graph whose guards this member and call pass, if there is one."""
        return _trace(self._run_guards(member, call.args, call.kwargs))

    def trace(self, member: nn.Module, call: Call) -> Trace:
        if found := self.recall(member, call):
            return found
        try:
            with torch_private.strict_dynamo(), warnings.catch_warnings():
                warnings.filterwarnings("error", _SIDE_EFFECTS)
                warnings.filterwarnings("ignore", _HARMLESS)
                _thread.is_capturing = True
                compiled = torch.compile(self._forward, backend=_backend, fullgraph=True)
                result = compiled(member, call.args, call.kwargs)
        except Exception as error:
            raise _explained(error, member) from error
        finally:
            _thread.is_capturing = False
        if found := _trace(result):
            return found
        raise Unbatchable("forward() returns nothing that it computes, or Dynamo is turned off")


class Captures:
    """The first member's capture, and one for each member that passes the guards of no other."""

    def __init__(self) -> None:
        self._name = next(_names)
        """Captures of one name share what Dynamo learns about the sizes and numbers that vary."""
        self.first, self._others = Capture(self._name), dict[str, Capture]()

    def trace_all(self, members: dict[str, Any], call: Call) -> list[tuple[Capture, Trace]]:
        """Raises unless the graphs differ at most in their constants.

        Dynamo makes an input of a size or a float once it has seen that vary. Graphs from before
        and after it has learned so are unlike, which capturing them all again mends.
        """
        (first_name, first), *others = members.items()
        self._others = {name: own for name, own in self._others.items() if name in members}
        inputs = None
        while True:
            ours = self.first.trace(first, call)
            found, known = [(self.first, ours)], [self.first]
            for name, member in others:
                capture, theirs = self._trace(name, member, call, known)
                if difference := _difference(ours, theirs):
                    break
                found.append((capture, theirs))
            else:
                return found
            if inputs is not None and len(ours.inputs) in (inputs, len(theirs.inputs)):
                raise Unbatchable(
                    f"{first_name!r} and {name!r} differ in {difference}: give the members the "
                    "same layers, attributes, hooks and train() or eval() mode"
                )
            inputs = len(ours.inputs)
            self.first, self._others = Capture(self._name), {}

    def _trace(
        self, name: str, member: nn.Module, call: Call, known: list[Capture]
    ) -> tuple[Capture, Trace]:
        """A member that passes the guards of no known capture adds its own to them."""
        for capture in known:
            if trace := capture.recall(member, call):
                return capture, trace
        known.append(capture := self._others.setdefault(name, Capture(self._name)))
        return capture, capture.trace(member, call)


def _difference(ours: Trace, theirs: Trace) -> str | None:
    if ours.graph.outline != theirs.graph.outline:
        names = (map(name_of, trace.graph.operators) for trace in (ours, theirs))
        for one, other in itertools.zip_longest(*names, fillvalue="none"):
            if one != other:
                return f"an operator ({one} against {other})"
        return "the operands of an operator"

    def describe(leaf: Any) -> Any:
        if type(leaf) is Output:
            return Output, leaf.index
        return Tensor if isinstance(leaf, Tensor) else leaf

    results = [list(map(describe, leaves(trace.result))) for trace in (ours, theirs)]
    return None if results[0] == results[1] else "what they return"


def _trace(result: Any) -> Trace | None:
    output, returned = None, []
    for leaf in leaves(result):
        if type(leaf) is Output:
            output = leaf
        elif isinstance(leaf, Tensor):
            returned.append(leaf)
        elif not isinstance(leaf, PLAIN):
            raise Unbatchable(
                f"the result holds a {type(leaf).__name__}, which has no rows: return tensors (for "
                "a transformers model, pass use_cache=False)"
            )
    return Trace(output.graph, (*output.inputs, *returned), result) if output else None


def _explained(error: Exception, member: nn.Module) -> Unbatchable:
    if isinstance(inner := getattr(error, "inner_exception", None), Unbatchable):
        return Unbatchable(str(inner))
    text, place = str(error).strip().partition("\n")[0], f"{type(member).__name__}.forward()"
    if _SIDE_EFFECTS in text:
        changed = text.partition("double check: ")[2].replace("L['member']", "self")
        return Unbatchable(f"{place} changes {changed}: keep that state outside the members")
    if reason := re.search(r"Reason: (.+?)\.?(\. |$)", str(error), re.MULTILINE):
        text = reason[1]  # The first line then says only that a call is not supported.
    if frames := getattr(error, "real_stack", None):
        place += f", at `{frames[-1].line}` in {Path(frames[-1].filename).name},"
    return Unbatchable(
        f"{place} is not one graph ({text}): change it so that torch.compile(fullgraph=True) "
        "accepts it"
    )
