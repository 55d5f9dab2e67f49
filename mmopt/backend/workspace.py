"""The memory that a list of launches has on one device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..plan.args import StepArgs
from ..plan.layout import FORMAT_SHIFT, Format
from ..plan.tensors import converted

CPU = torch.device("cpu")
_STAGED_BY_DRIVER = 65536
"""Bytes. The driver copies this much out of pageable memory at once, and waits for nothing."""
_replayed: list[Tensor] = []
"""Never freed: if that came during a later capture, torch would leave one of its events in it."""


def is_host(device: torch.device) -> bool:
    """Whether the host can read and write its memory without waiting."""
    return device.type == "cpu"


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def current_stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)


class Workspace:
    """Holds the tables that kernels reach by address, and a GPU's copy of the step's arguments."""

    models: Tensor
    """This device's copy of the policy's table."""

    def __init__(self, device: torch.device, args: StepArgs) -> None:
        self.device, self.on_host, self.is_cuda = device, is_host(device), device.type == "cuda"
        self._host_args, self._streams = args, set[int]()
        self.tables: list[Tensor] = []
        self.args = args.host if self.on_host else self.scratch(len(args.host), torch.int64)

    def scratch(self, size: int, dtype: torch.dtype = torch.float64) -> Tensor:
        return self.keep(torch.empty(size, dtype=dtype, device=self.device))

    def upload(self, array: Any) -> Tensor:
        """A copy on the device, made without waiting for the work queued there."""
        table = torch.from_numpy(np.ascontiguousarray(array))
        if self.is_cuda:
            table = self._staged(table).to(self.device, non_blocking=True)
        return self.keep(table)

    def keep(self, table: Tensor) -> Tensor:
        self.tables.append(table)
        return table

    def _staged(self, source: Tensor) -> Tensor:
        if is_capturing():  # each replay reads this memory again
            _replayed.append(source.pin_memory())
            return _replayed[-1]
        return source if source.nbytes <= _STAGED_BY_DRIVER else source.pin_memory()

    def begin(self, on_device: Sequence[tuple[int, Tensor]], held: list[Any]) -> int:
        """Sends the step's arguments. Returns the queue: a stream, or a number of threads.

        `on_device` are the options that are tensors. A GPU's kernels read them where they lie.
        """
        args = self._host_args
        for index, option in on_device:
            if self.on_host:
                args.values[index], args.operands[index] = option.item(), 0
                continue
            if option.device != self.device or option.dtype not in (torch.float32, torch.float64):
                held.append(option := converted(option.detach(), self.device, torch.float64))
            form = Format.FLOAT64 if option.itemsize == 8 else Format.FLOAT32
            args.operands[index] = option.data_ptr() | form << FORMAT_SHIFT
        if not self.on_host:
            self.args.copy_(
                self._staged(args.host) if self.is_cuda else args.host, non_blocking=True
            )
        if not self.is_cuda:
            return torch.get_num_threads()
        if (stream := current_stream(self.device)) not in self._streams and not is_capturing():
            # Or a table that is freed could be reused while this stream has still to read it.
            self._streams.add(stream)
            for table in self.tables:
                table.record_stream(torch.cuda.current_stream(self.device))
        return stream
