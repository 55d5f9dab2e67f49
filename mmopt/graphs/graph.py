"""One capture of a function, and its replays."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..engine import Action, Engine, StepConfig, StepInputs
from ..engine.launch_list import Commit
from ..engine.signals import call_at_once, deferred_signals
from ..optim.base import FusedOptimizer
from ..plan.workspace import is_capturing
from ..stack.calls import PLAIN, leaves, map_leaves
from ..torch_private import version_of
from .gradients import Gradients
from .steps import CapturedStep, as_in_a_graph
from .watch import Watch

_side_stream = cache(torch.cuda.Stream)


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


@contextmanager
def on_side_stream() -> Iterator[None]:
    """The default stream cannot capture, and autograd and cuBLAS remember a warm-up's stream."""
    current, side = torch.cuda.current_stream(), _side_stream(torch.cuda.current_device())
    side.wait_stream(current)
    torch.clear_autocast_cache()  # A cast that is cached would be missing from the graph.
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        torch.clear_autocast_cache()
        current.wait_stream(side)


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # The graph's own pool cannot use what the warm-up has cached.
    with on_side_stream():
        # Other threads, such as a DataLoader's, may go on using CUDA.
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            yield
            graph.capture_end()
        except BaseException:
            _abandon(graph)
            raise


def _abandon(graph: torch.cuda.CUDAGraph) -> None:
    with warnings.catch_warnings(action="ignore"):  # torch warns of an empty graph.
        try:
            graph.capture_end()
        except RuntimeError:
            # On torch 2.11 the GPU's generator refuses to draw until a capture has ended well.
            (empty := torch.cuda.CUDAGraph()).capture_begin(capture_error_mode="thread_local")
            empty.capture_end()


class Graph:
    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Any,
        optimizers: Sequence[FusedOptimizer],
        watch: Watch,
    ) -> None:
        """Runs the function's Python code, and nothing on the GPU."""
        self._optimizers, self._graph = optimizers, torch.cuda.CUDAGraph()
        self._steps: list[CapturedStep] = []
        args, kwargs = static = map_tensors(torch.empty_like, arguments)
        self._inputs = [leaf for leaf in leaves(static) if isinstance(leaf, Tensor)]
        versions = list(map(version_of, self._inputs))
        self._gradients = Gradients(optimizers, watch.tensors.values())
        try:
            with (
                register_optimizer_step_pre_hook(self._refuse_unlisted),
                as_in_a_graph(optimizers, self._capture_step),
                _capturing(self._graph),
            ):
                self._result = map_tensors(Tensor.detach, function(*args, **kwargs))
                self._gradients.read()  # A Stack adds its rows to `.grad` only when that is read.
        except BaseException:
            for scaler in watch.scalers:
                with suppress(AssertionError):  # It has never been used.
                    scaler.update(scaler.get_scale())  # It forgets the half of a step that it saw.
            raise
        finally:
            self._gradients.end_capture([grad for step in self._steps for grad in step.grads])
        if list(map(version_of, self._inputs)) != versions:
            raise RuntimeError("it changes an argument in place: change a clone, and return that")
        for leaf in leaves(self._result):
            if not (leaf.is_cuda if isinstance(leaf, Tensor) else isinstance(leaf, PLAIN)):
                raise RuntimeError(
                    f"it returns a {type(leaf).__name__} that lies on the host: return GPU "
                    "tensors, in tuples, lists, dicts or dataclasses"
                )

    def _refuse_unlisted(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if is_capturing() and optimizer not in self._optimizers:
            raise RuntimeError(
                f"it steps a {type(optimizer).__name__} that graphed() was not given: pass every "
                "optimizer, and use mmopt's in place of torch's"
            )

    def _capture_step(
        self, engine: Engine, inputs: StepInputs, config: StepConfig, commit: Commit
    ) -> None:
        if config.action not in (Action.UPDATE, Action.CLIP):
            raise RuntimeError("it shares or syncs by hand: do that between calls")
        if any(step.engine is engine for step in self._steps):
            raise RuntimeError("it steps or clips the same tensors twice: graph one step")
        owner = next((each for each in self._optimizers if each._engine is engine), None)
        self._steps.append(CapturedStep(owner, engine, inputs, config))

    def prepare(self) -> str | None:
        """Gets a replay ready, or else names what has changed so that there can be none."""
        if not all(step.send_args() for step in self._steps):
            return "an optimizer's tensors or options"
        return None if self._gradients.load() else "the set of gradients that are None"

    def replay(self, tensors: Sequence[Tensor]) -> Any:
        for static, tensor in zip(self._inputs, tensors, strict=True):
            static.copy_(tensor)
        with deferred_signals():
            self._graph.replay()
            call_at_once(call for step in self._steps for call in step.commit)
            self._gradients.store()
        for step in self._steps:
            step.report()
        return map_tensors(Tensor.clone, self._result)
