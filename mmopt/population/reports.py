"""Reports on a population: recent losses, rates, and the summary table."""

import logging
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ..plan.structure import Peers
from ..plan.tensors import Groups, parameters_of

logger = logging.getLogger("mmopt")

_KEPT, _AVERAGED = 1000, 100
"""Losses of each model."""
_LOG_INTERVAL = 100


class Losses:
    """Recent losses of each model, recorded without waiting for a GPU."""

    def __init__(self, models: Iterable[str]) -> None:
        self._pending: deque[tuple[Sequence[str], Any, torch.cuda.Event | None]] = deque()
        self._last_logged = 0
        self._values: dict[str, list[float]] = {name: [] for name in models}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_values": self.values(), "_pending": deque()}

    def keep_models(self, models: Iterable[str]) -> None:
        known = self.values()
        self._values = {name: known.get(name, []) for name in models}

    def restore(self, values: Mapping[str, list[float]], update: int) -> None:
        self._values = {name: values.get(name, []) for name in self.values()}
        self._last_logged = update

    def record(self, losses: Any, order: Sequence[str]) -> None:
        """`losses` maps names to numbers, or is a vector with a loss for each model in `order`."""
        if isinstance(losses, Tensor):
            if losses.shape != (len(order),):
                raise ValueError(
                    f"losses must have one number for each of the {len(order)} models, "
                    f"not the shape {tuple(losses.shape)}"
                )
            self._enqueue(order, losses)
        else:
            if not isinstance(losses, Mapping):
                if len(losses) != len(order):
                    raise ValueError(f"losses must have one number for each of {len(order)} models")
                losses = dict(zip(order, losses, strict=True))
            for name, loss in losses.items():
                if name not in self._values:
                    raise ValueError(f"losses names {name!r}, but the models are {list(order)}")
                if not (loss.numel() == 1 if isinstance(loss, Tensor) else isinstance(loss, Real)):
                    raise TypeError(f"losses[{name!r}] must be one number, not {loss!r:.60}")
            for name, loss in losses.items():
                self._enqueue([name], loss)
        self.values(wait=False)

    def _enqueue(self, names: Sequence[str], losses: Any) -> None:
        if not isinstance(losses, Tensor):
            self._pending.append((names, [losses], None))
        elif losses.is_cuda:
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError("a CUDA graph cannot log: call log_metrics() after the replay")
            copy = losses.detach().reshape(-1).to("cpu", non_blocking=True)
            arrived = torch.cuda.current_stream(losses.device).record_event()
            self._pending.append((names, copy, arrived))
        else:
            self._pending.append(
                (names, [losses.item()] if len(names) == 1 else losses.tolist(), None)
            )

    def values(self, wait: bool = True) -> dict[str, list[float]]:
        while self._pending:
            names, losses, arrived = self._pending[0]
            if arrived is not None:
                if not (wait or arrived.query()):
                    break
                arrived.synchronize()
                losses = losses.tolist()
            self._pending.popleft()
            for name, loss in zip(names, losses, strict=True):
                self._values[name].append(float(loss))
                del self._values[name][:-_KEPT]
        return self._values

    def means(self, wait: bool = True) -> dict[str, float]:
        recent = {name: values[-_AVERAGED:] for name, values in self.values(wait).items()}
        return {name: sum(values) / len(values) for name, values in recent.items() if values}

    def is_due(self, update: int) -> bool:
        """True once in every `_LOG_INTERVAL` updates."""
        if due := update // _LOG_INTERVAL > self._last_logged // _LOG_INTERVAL:
            self._last_logged = update
        return due


def rate_of(groups: Groups, multiplier: float) -> float:
    """The learning rate in effect for the largest group; NaN for a rule that has none."""
    group = max(groups, key=lambda g: sum(p.numel() for p in g["params"]), default=None)
    if group is None or group["lr"] is None:
        return float("nan")
    return float(group["lr"] * group["lr_factor"] * multiplier)


def gradient_norms(by_model: Mapping[str, Groups]) -> dict[str, Tensor]:
    return {
        name: torch.nn.utils.get_total_norm(grads)
        for name, groups in by_model.items()
        if (grads := [p.grad.to_dense() for p in parameters_of(groups) if p.grad is not None])
    }


def sizes(groups: Groups, buckets: Sequence[Peers]) -> tuple[Counter[Any], Counter[Any]]:
    """The elements of each model, and those of them that are in buckets."""
    owned = [(group["model_name"], p.numel()) for group in groups for p in group["params"]]
    total, coupled = Counter[Any](), Counter[Any]()
    for name, size in owned:
        total[name] += size
    for name, size in (owned[position] for peers in buckets for position in peers.positions):
        coupled[name] += size
    return total, coupled


def table(rows: Sequence[Mapping[str, str]]) -> str:
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for first, *rest in lines
    )
