"""A step as a list of launches, with torch calls between them. All is planned before any runs."""

import operator
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import chain, repeat

import torch

from ..fallback.partition import TorchPartition
from ..plan.guard import GuardResult
from ..plan.interface import Launch
from ..plan.structure import StepInputs
from ..plan.workspace import Workspace
from .signals import call_at_once, deferred_signals

Commit = Sequence[Callable[[], object]]
"""What the host does along with the launches. Each must be a built-in, or a partial of one."""


class LaunchList:
    def __init__(self) -> None:
        self.workspaces: dict[torch.device, Workspace] = {}
        self.torch_partitions: list[TorchPartition] = []
        self.all_native = True
        self.on_cuda = False
        self.waits: str | None = None
        """Why a CUDA graph cannot hold these launches."""
        self.is_stale: Callable[[], bool] | None = None
        """If they were built for the values of some options, this says whether those changed."""
        self.finish: Callable[[StepInputs, GuardResult], None] | None = None
        """What the host does with the step's inputs after the last launch."""
        self._launches: list[Launch] = []
        self._spaces: list[Workspace | None] = []

    def add(self, workspace: Workspace, launches: Sequence[Launch]) -> None:
        self._launches += launches
        self._spaces += [workspace] * len(launches)

    def add_host(self, call: Callable[[], object]) -> None:
        self.all_native = False
        self._launches.append(lambda queue: call())
        self._spaces.append(None)

    def release_captures(self) -> None:
        for space in self.workspaces.values():
            space.release_captures()

    def run(self, inputs: StepInputs, found: GuardResult, commit: Commit) -> None:
        if not self.all_native or len(self.workspaces) > 1:
            with deferred_signals():
                self._run_with_python(inputs, found)
                call_at_once(commit)
            return
        (space,) = self.workspaces.values()
        if space.is_cuda:
            with torch.cuda.device(space.device.index):
                self._run_natively(space.begin(found), commit)
        else:
            self._run_natively(space.begin(found), commit)

    def _run_natively(self, queue: int, commit: Commit) -> None:
        """No bytecode runs between the calls, so no signal's handler does."""
        launches = map(operator.call, self._launches, repeat(queue))
        deque(chain(launches, map(operator.call, commit)), 0)

    def _run_with_python(self, inputs: StepInputs, found: GuardResult) -> None:
        # The host comes last, since it reads the arguments where they are written.
        ordered = sorted(self.workspaces.values(), key=lambda space: space.on_host)
        queues = {space: space.begin(found) for space in ordered}
        if self.torch_partitions:
            has_rows = inputs.grad_rows is not None and any(g is not None for g in found.grads)
            inputs = inputs.unstacked() if has_rows else inputs._replace(grads=found.grads)
        with ExitStack() as stack:
            for kind in _autocast_devices():
                stack.enter_context(torch.autocast(kind, enabled=False))
            for partition in self.torch_partitions:
                stack.callback(partition.end)
                partition.begin(inputs, found.on_device)
            for space, launch in zip(self._spaces, self._launches, strict=True):
                if space is not None and space.is_cuda:
                    with torch.cuda.device(space.device.index):
                        launch(queues[space])
                else:
                    launch(0 if space is None else queues[space])
            if self.finish:
                self.finish(inputs, found)


def _autocast_devices() -> list[str]:
    """The kinds of device on which autocast is now on."""
    return [kind for kind in ("cpu", "cuda", "xpu", "mps") if torch.is_autocast_enabled(kind)]
