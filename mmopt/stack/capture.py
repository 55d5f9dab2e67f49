"""Has Dynamo turn one member's forward pass into a graph, and later vouch that it still is."""

import itertools
import re
import threading
import types
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.distributions import Distribution

from .. import torch_private
from .calls import PLAIN, Call, Unbatchable, leaves
from .graph import Graph, Output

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


@torch.compiler.assume_constant_result
def is_being_captured() -> bool:
    return getattr(_thread, "is_capturing", False)


def _forward(member: nn.Module, args: Any, kwargs: Any) -> Any:
    # This runs as plain Python only when the guards of no graph hold.
    return member(*args, **kwargs) if torch.compiler.is_dynamo_compiling() else None


def _backend(module: fx.GraphModule, _inputs: Sequence[Any]) -> Graph:
    return Graph(module.graph)


@contextmanager
def without_validation() -> Iterator[None]:
    """Distributions check their arguments by branching on values, which no graph can do."""
    validates = torch_private.distributions_validate()
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(validates)


def new_name() -> str:
    """Captures of one name share what Dynamo learns about the sizes and numbers that vary."""
    return next(_names)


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
            result = self._compile(member, call)
        except Exception as error:
            raise _explained(error, member) from error
        if found := _trace(result):
            return found
        raise Unbatchable("forward() returns nothing that it computes, or Dynamo is turned off")

    def _compile(self, member: nn.Module, call: Call) -> Any:
        with torch_private.strict_dynamo(), warnings.catch_warnings():
            warnings.filterwarnings("error", _SIDE_EFFECTS)
            warnings.filterwarnings("ignore", _HARMLESS)
            _thread.is_capturing = True
            try:
                compiled = torch.compile(self._forward, backend=_backend, fullgraph=True)
                return compiled(member, call.args, call.kwargs)
            finally:
                _thread.is_capturing = False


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
