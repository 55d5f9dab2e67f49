"""A step as a list of launches, with torch calls between them. All is planned before any runs."""

import operator
from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any

import torch

from ..backend.interface import Launch, Live
from ..backend.torch.partition import TorchPartition
from ..backend.workspace import Workspace
from .interrupts import Uninterrupted

Commit = Sequence[Callable[[], object]]
"""What the host does along with the launches. Each must be a built-in, or a partial of one."""


class Program:
    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self.spaces: list[Workspace | None] = []
        """Of each launch; None for one that is the host's."""
        self.workspaces: dict[torch.device, Workspace] = {}
        self.torch_partitions: list[TorchPartition] = []
        self.all_native = True
        self.on_cuda = False
        self.waits: str | None = None
        """Why a CUDA graph cannot hold it."""
        self.is_stale: Callable[[], bool] | None = None
        """If it was built for some options' values: whether those have changed."""

    def add(self, workspace: Workspace, launches: Sequence[Launch]) -> None:
        self.launches += launches
        self.spaces += [workspace] * len(launches)

    def add_host(self, call: Callable[[], object]) -> None:
        self.all_native = False
        self.launches.append(lambda queue: call())
        self.spaces.append(None)

    def run(self, live: Live, held: list[Any], commit: Commit) -> None:
        if self.all_native and len(self.workspaces) == 1:
            (space,) = self.workspaces.values()
            if not space.is_cuda:
                return self._run_natively(space.begin(live.on_device, held), commit)
            with torch.cuda.device(space.device.index):
                return self._run_natively(space.begin(live.on_device, held), commit)
        # The host comes last, since it reads the arguments where they are written.
        ordered = sorted(self.workspaces.values(), key=lambda space: space.on_host)
        queues = {space: space.begin(live.on_device, held) for space in ordered}
        with Uninterrupted():
            try:
                for partition in self.torch_partitions:
                    partition.begin(live)
                for where, launch in zip(self.spaces, self.launches, strict=True):
                    if where is not None and where.is_cuda:
                        with torch.cuda.device(where.device.index):
                            launch(queues[where])
                    else:
                        launch(0 if where is None else queues[where])
            finally:
                for partition in self.torch_partitions:
                    partition.end()
            deque(map(operator.call, commit), 0)
        return None

    def _run_natively(self, queue: int, commit: Commit) -> None:
        """No bytecode runs between the calls, so no signal's handler does."""
        deque(
            chain(map(operator.call, self.launches, repeat(queue)), map(operator.call, commit)), 0
        )
