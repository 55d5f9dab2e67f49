"""Recent losses of each model, recorded without waiting for a GPU."""

from collections import deque
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

KEPT = 1000
"""Losses per model."""
AVERAGED = 100


class Losses:
    def __init__(self, models: Iterable[str]) -> None:
        self._values: dict[str, list[float]] = {name: [] for name in models}
        self._under_way: deque[tuple[str, Any, torch.cuda.Event | None]] = deque()

    def keep_for(self, models: Iterable[str]) -> None:
        """Forgets the losses of other models, and starts a list for each new one."""
        known = self.values()
        self._values = {name: known.get(name, []) for name in models}

    def record(self, losses: Mapping[str, Tensor | float]) -> None:
        for name, loss in losses.items():
            if name not in self._values:
                raise ValueError(f"losses names {name!r}, but the models are {list(self._values)}")
            if not (loss.numel() == 1 if isinstance(loss, Tensor) else isinstance(loss, Real)):
                raise TypeError(f"losses[{name!r}] must be one number, not {loss!r:.60}")
        for name, loss in losses.items():
            loss = loss.detach() if isinstance(loss, Tensor) else loss
            if isinstance(loss, Tensor) and loss.is_cuda:
                copy = loss.to("cpu", non_blocking=True)
                arrived = torch.cuda.current_stream(loss.device).record_event()
                self._under_way.append((name, copy, arrived))
            else:
                self._under_way.append((name, float(loss), None))
        self.values(wait=False)

    def values(self, wait: bool = True) -> dict[str, list[float]]:
        while self._under_way:
            name, loss, arrived = self._under_way[0]
            if arrived is not None and not arrived.query():
                if not wait:
                    break
                arrived.synchronize()
            self._under_way.popleft()
            self._values[name].append(float(loss))
            del self._values[name][:-KEPT]
        return self._values

    def means(self, wait: bool = True) -> dict[str, float]:
        found = self.values(wait).items()
        return {
            name: sum(recent) / len(recent)
            for name, values in found
            if (recent := values[-AVERAGED:])
        }

    def __getstate__(self) -> dict[str, Any]:
        return {"_values": self.values(), "_under_way": deque()}
