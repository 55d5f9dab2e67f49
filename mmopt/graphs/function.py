"""Decides for each call of a graphed function whether it runs eagerly, is captured, or replays."""

import pickle
import random
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..engine import Engine
from ..engine.engine import NeedsWarmUp
from ..optim.base import FusedOptimizer
from ..plan.tensors import parameters_of
from ..plan.workspace import is_capturing
from ..stack.calls import leaves, parts_of
from ..torch_private import step_hooks
from .graph import Graph, map_tensors, on_side_stream
from .steps import as_in_a_graph
from .watch import Watch, is_same

P = ParamSpec("P")
R = TypeVar("R")

MOST_SIGNATURES = 8
_WARM_UP = 2
"""Eager calls before a capture. The first makes state, and the second shows what each call does."""
_PAYS_OFF, _MOST_RESTARTS = 10, 10
"""Replays that make a capture worth its time, and how often in a row they may fail to come."""
_REST = 100
"""Plain calls before the next attempt, once that has happened."""
_EDIT = "it changes {} on the host, which no replay would: do that between calls"


def graphed(*optimizers: torch.optim.Optimizer) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Makes a training step that uses these optimizers run as one CUDA graph.

    Each call is one step. The first two calls of a signature run eagerly. Later ones copy the
    tensor arguments in, replay the graph, and return copies of the results. Options that change
    between calls take effect. If the parameters are not on CUDA, it just calls the function.
    """
    fused = [each for each in optimizers if isinstance(each, FusedOptimizer)]
    if not optimizers or len(fused) < len(optimizers):
        given = ", ".join(type(each).__name__ for each in optimizers) or "nothing"
        raise TypeError(
            f"graphed() takes one or more of mmopt's fused optimizers, and got {given}: write "
            "@mmopt.graphed(optimizer), with no wrapper around the optimizer"
        )

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        signatures: dict[Any, _Signature] = {}

        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            if (device := _gpu_of(fused)) is None or is_capturing():
                return function(*args, **kwargs)
            for optimizer in fused:
                _refuse_host_decisions(optimizer)
            tensors: list[Tensor] = []
            autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
            key = _key((args, kwargs), device, tensors), device, autocast, torch.is_grad_enabled()
            if (signature := signatures.get(key)) is None:
                if len(signatures) == MOST_SIGNATURES:
                    warnings.warn(
                        f"a graphed function has had {MOST_SIGNATURES} signatures, so new ones run "
                        "eagerly: pad batches, and pass a number that changes as a GPU tensor",
                        stacklevel=2,
                    )
                    return map_tensors(Tensor.detach, function(*args, **kwargs))
                signature = signatures[key] = _Signature(function, fused)
            with torch.cuda.device(device.index):
                return signature.call((args, kwargs), tensors)

        return call

    return decorate


def _gpu_of(optimizers: Sequence[FusedOptimizer]) -> torch.device | None:
    for optimizer in optimizers:
        params = (param for group in optimizer.param_groups for param in group["params"])
        if (first := next(params, None)) is not None and (device := first.device).type == "cuda":
            return device
    return None


def _refuse_host_decisions(optimizer: Any) -> None:
    if getattr(optimizer, "step_in_backward", False):
        cause = "step_in_backward"
    elif optimizer._is_population and optimizer.process_group is not None:
        cause = "a process_group"
    elif optimizer._is_population and optimizer._updater.accumulates:
        cause = "gradient_accumulation_steps"
    else:
        return
    raise RuntimeError(f"with {cause} the host decides what a step does: do without graphed()")


def _key(tree: Any, device: torch.device, tensors: list[Tensor]) -> Any:
    """Equal for arguments that can share a graph. Their tensors are added to `tensors`."""
    if isinstance(tree, Tensor):
        if tree.device != device:
            raise ValueError(
                f"a graphed function got a tensor on {tree.device}: move it to {device} first"
            )
        if tree.requires_grad:
            raise ValueError("a graphed function got a tensor that requires grad: detach it")
        tensors.append(tree)
        return tree.shape, tree.stride(), tree.dtype
    if (parts := parts_of(tree)) is not None:
        return type(tree), *((name, _key(part, device, tensors)) for name, part in parts.items())
    if type(tree).__hash__ is None:
        raise TypeError(f"a graphed function got a {type(tree).__name__}: pass a tensor instead")
    return type(tree), tree


def _host_state(optimizers: Sequence[FusedOptimizer]) -> dict[str, Any]:
    """What may change between calls, but not during one."""
    found: dict[str, Any] = {
        "torch's CPU generator": torch.get_rng_state().numpy().tobytes(),
        "the generator of `random`": hash(random.getstate()),
        "NumPy's generator": pickle.dumps(np.random.get_state()),
    }
    for which, optimizer in enumerate(optimizers):
        for number, group in enumerate(optimizer.param_groups):
            # The step itself passes a cycled momentum on from one of these to the other.
            for key in group.keys() - ({"betas", "momentum"} if "max_momentum" in group else set()):
                found[f"the {key} of group {number} in optimizer {which}"] = group[key]
    return found


class _Signature:
    """The calls that have one kind of arguments."""

    def __init__(self, function: Callable[..., Any], optimizers: Sequence[FusedOptimizer]) -> None:
        self._function, self._optimizers = function, optimizers
        self._watch: Watch | None = None
        self._graph: Graph | None = None
        self._calls = self._restarts = self._rest = 0
        self._edits: list[str] = []
        """What the latest calls have changed on the host, if each of them has changed something."""

    def call(self, arguments: Any, tensors: Sequence[Tensor]) -> Any:
        if self._rest:
            self._rest -= 1
            return map_tensors(Tensor.detach, self._function(*arguments[0], **arguments[1]))
        if self._watch and (change := self._watch.change()):
            self._restart(change)
        if len(self._edits) > 1:
            raise self._refusal(_EDIT.format(self._edits[-1]))
        if self._graph is None and self._calls >= _WARM_UP and not self._edits:
            try:
                self._graph, self._calls = self._capture(arguments), 0
            except NeedsWarmUp:  # An optimizer has been changed since the last eager call.
                self._restart("an optimizer's tensors or options")
        if self._graph is not None:
            if not (change := self._graph.prepare()):
                self._calls += 1
                return self._graph.replay(tensors)
            self._restart(change)
        return self._run_eagerly(arguments)

    def _restart(self, change: str) -> None:
        has_paid_off = self._graph is not None and self._calls >= _PAYS_OFF
        self._restarts = 0 if has_paid_off else self._restarts + 1
        self._watch, self._graph, self._calls, self._edits = None, None, 0, []
        self._rest = _REST if self._restarts >= _MOST_RESTARTS else 0
        if self._restarts == _MOST_RESTARTS:
            warnings.warn(
                f"a graphed function runs eagerly, because {change} keeps changing between calls: "
                "pass what changes as a tensor argument",
                stacklevel=4,
            )

    def _run_eagerly(self, arguments: Any) -> Any:
        (args, kwargs), before = arguments, _host_state(self._optimizers)
        with on_side_stream(), as_in_a_graph(self._optimizers, Engine.run):
            result = map_tensors(Tensor.detach, self._function(*args, **kwargs))
        self._calls += 1
        edit = self._find_edit(before)
        self._edits = [*self._edits, edit] if edit else []
        if edit or self._watch is None:
            self._watch = self._new_watch(arguments)
        return result

    def _capture(self, arguments: Any) -> Graph:
        assert self._watch is not None
        if self._new_watch(arguments).tensors.keys() - self._watch.tensors.keys():
            raise NeedsWarmUp  # The capture would leave garbage in the new tensors' `.grad`.
        before = _host_state(self._optimizers)
        try:
            graph = Graph(self._function, arguments, self._optimizers, self._watch)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError | NeedsWarmUp):
                raise
            cause = str(error).splitlines()[0]
            if "stream is capturing" in cause or "between CPU and CUDA" in cause:
                cause = "it waits for the GPU or copies to it: pass GPU tensors in and out"
            raise self._refusal(cause) from error
        if edit := self._find_edit(before):
            raise self._refusal(_EDIT.format(edit))
        return graph

    def _find_edit(self, before: dict[str, Any]) -> str | None:
        if self._watch is None:
            return None
        after = _host_state(self._optimizers)
        edits = (label for label in after if not is_same(after[label], before.get(label)))
        return self._watch.change() or next(edits, None)

    def _new_watch(self, arguments: Any) -> Watch:
        others = [("an argument", x) for x in leaves(arguments) if not isinstance(x, Tensor)]
        for optimizer in self._optimizers:
            others.append(("a parameter", tuple(parameters_of(optimizer.param_groups))))
            others += [("a step hook", hooks) for hooks in step_hooks(optimizer)]
            others += getattr(optimizer, "models", {}).items()
        return Watch(self._function, others)

    def _refusal(self, cause: str) -> RuntimeError:
        name = getattr(self._function, "__name__", "the function")
        return RuntimeError(f"{name} cannot be captured in a CUDA graph, because {cause}")
