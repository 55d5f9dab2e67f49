"""The memory that a list of launches has on one device."""

import weakref
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .args import StepArgs
from .guard import GuardResult
from .layout import FORMAT_SHIFT, Format
from .tensors import converted

CPU = torch.device("cpu")
_STAGED_BY_DRIVER = 65536
"""Bytes. The driver copies this much out of pageable memory at once, and waits for nothing."""
_spare_snapshots: dict[int, list[Tensor]] = defaultdict(list)
"""By size: pinned memory that no graph reads any longer. torch never frees what a capture has used,
so later captures use it again."""


def is_host(device: torch.device) -> bool:
    """Whether the host can read and write its memory without waiting."""
    return device.type == "cpu"


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _recycle(snapshots: dict[bytes, Tensor]) -> None:
    for snapshot in snapshots.values():
        _spare_snapshots[len(snapshot)].append(snapshot)
    snapshots.clear()


class Workspace:
    """Holds the tables that kernels reach by address, and a GPU's copy of the step's arguments."""

    models: Tensor
    """This device's copy of the policy's table."""
    status: Tensor
    sends_args = True
    """False during a capture whose owner calls `send_args` before each replay."""

    def __init__(self, device: torch.device, args: StepArgs) -> None:
        self.device, self.on_host, self.is_cuda = device, is_host(device), device.type == "cuda"
        self._host_args, self._streams = args, set[int]()
        self._snapshots: dict[bytes, Tensor] = {}
        """By content: what captured graphs copy to the device at each replay."""
        self.tables: list[Tensor] = []
        self.args = args.host if self.on_host else self.scratch(len(args.host), torch.int64)
        if self.is_cuda:
            weakref.finalize(self, _recycle, self._snapshots)

    def scratch(self, size: int, dtype: torch.dtype = torch.float64) -> Tensor:
        return self.keep(torch.empty(size, dtype=dtype, device=self.device))

    def upload(self, array: Any) -> Tensor:
        """A copy on the device, made without waiting for the work that is queued there."""
        table = torch.from_numpy(np.ascontiguousarray(array))
        if self.is_cuda:
            table = self._staged(table).to(self.device, non_blocking=True)
        return self.keep(table)

    def keep(self, table: Tensor) -> Tensor:
        self.tables.append(table)
        return table

    def release_captures(self) -> None:
        _recycle(self._snapshots)

    def _staged(self, source: Tensor) -> Tensor:
        if not is_capturing() or not source.numel():
            return source if source.nbytes <= _STAGED_BY_DRIVER else source.pin_memory()
        if (content := source.numpy().tobytes()) not in self._snapshots:
            raw, spare = source.view(-1).view(torch.uint8), _spare_snapshots[source.nbytes]
            self._snapshots[content] = spare.pop().copy_(raw) if spare else raw.pin_memory()
        return self._snapshots[content].view(source.dtype).view(source.shape)

    def send_args(self) -> None:
        host = self._host_args.host
        self.args.copy_(self._staged(host) if self.is_cuda else host, non_blocking=True)

    def begin(self, found: GuardResult) -> int:
        """Sends the step's arguments. Returns the queue: a stream, or a number of threads.

        A GPU's kernels read the options that are tensors where those lie.
        """
        args = self._host_args
        for index, option in found.on_device:
            if self.on_host:
                args.values[index], args.operands[index] = option.item(), 0
                continue
            if option.device != self.device or option.dtype not in (torch.float32, torch.float64):
                option = converted(option.detach(), self.device, torch.float64)
                found.state_tensors.append(option)
            form = Format.FLOAT64 if option.itemsize == 8 else Format.FLOAT32
            args.operands[index] = option.data_ptr() | form << FORMAT_SHIFT
        if self.sends_args and not self.on_host:
            self.send_args()
        if not self.is_cuda:
            return torch.get_num_threads()
        stream = torch.cuda.current_stream(self.device.index)
        if stream.cuda_stream not in self._streams and not is_capturing():
            # Otherwise a table that is freed could be reused before this stream reads it.
            self._streams.add(stream.cuda_stream)
            for table in self.tables:
                table.record_stream(stream)
        return stream.cuda_stream
