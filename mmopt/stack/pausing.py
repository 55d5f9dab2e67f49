"""Keeps the buffers of paused members as they are."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..plan.workspace import is_capturing


class Pauses:
    """A flag for each member on each device. A captured CUDA graph reads them when it replays."""

    def __init__(self) -> None:
        self._flags: dict[torch.device, Tensor] = {}
        self._paused: dict[str, bool] = {}

    def set(self, paused: dict[str, bool], members: Iterable[nn.Module]) -> None:
        if len(paused) != len(self._paused):
            self._flags = {}
        self._paused = paused
        for device in {buffer.device for member in members for buffer in member.buffers()}:
            self._on(device).copy_(torch.tensor([*paused.values()], device="cpu"))

    def _on(self, device: torch.device) -> Tensor:
        if device not in self._flags:
            with torch.inference_mode(False):
                self._flags[device] = torch.tensor([*self._paused.values()], device=device)
        return self._flags[device]

    def remember(self, buffers: Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """The stacked buffers that a pass will write, with their values, if those may be needed."""
        may_pause = any(self._paused.values()) or is_capturing()
        return [(buffer, buffer.detach().clone()) for buffer in buffers] if may_pause else []

    def restore(self, remembered: list[tuple[Tensor, Tensor]], row: int | None = None) -> None:
        for buffer, before in remembered:
            flags = self._on(buffer.device)
            flags = flags.view(-1, *[1] * (buffer.dim() - 1)) if row is None else flags[row]
            # BatchNorm saves its statistics for the backward pass, so their version has to stay.
            torch.where(flags, before, buffer.data, out=buffer.data)

    @contextmanager
    def around(self, name: str, member: nn.Module) -> Iterator[None]:
        """For one member's turn in a loop, in which it may also assign new buffers."""
        # A member may be paused after a CUDA graph was captured. Dynamo cannot trace the question.
        may_pause_later = not torch.compiler.is_dynamo_compiling() and is_capturing()
        if name not in self._paused or not (self._paused[name] or may_pause_later):
            yield
            return
        registries = [(module._buffers, dict(module._buffers)) for module in member.modules()]
        dense = [b for b in member.buffers() if b.layout is torch.strided and 0 not in b.stride()]
        remembered = self.remember(dense)
        try:
            yield
        finally:
            self.restore(remembered, list(self._paused).index(name))
            if self._paused[name]:
                for registry, buffers in registries:
                    registry.update(buffers)
