"""Reports on a population: recent losses, metrics, and the summary table.

They read only the public members of the MultiModelOptimizer that they are given.
"""

import logging
import math
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ..engine.choice import assign
from ..plan.plan import Plan
from ..plan.structure import Peers
from ..plan.tensors import Groups, parameters_of
from ..plan.workspace import is_capturing
from .merging import ExactWeights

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
        if not isinstance(losses, Mapping):
            shape = tuple(losses.shape) if isinstance(losses, Tensor) else (len(losses),)
            if shape != (len(order),):
                raise ValueError(
                    f"losses must have one number for each of the {len(order)} models, "
                    f"not the shape {shape}"
                )
            if isinstance(losses, Tensor):
                return self._enqueue(order, losses)
            losses = dict(zip(order, losses, strict=True))
        for name, loss in losses.items():
            if name not in self._values:
                raise ValueError(f"losses names {name!r}, but the models are {list(order)}")
            if not (loss.numel() == 1 if isinstance(loss, Tensor) else isinstance(loss, Real)):
                raise TypeError(f"losses[{name!r}] must be one number, not {loss!r:.60}")
        for name, loss in losses.items():
            self._enqueue([name], loss)
        return None

    def _enqueue(self, names: Sequence[str], losses: Any) -> None:
        arrived = None
        if not isinstance(losses, Tensor):
            losses = [losses]
        elif not losses.is_cuda:
            losses = losses.detach().flatten().tolist()
        elif is_capturing():
            raise RuntimeError("a CUDA graph cannot log: call log_metrics() after the replay")
        else:
            stream = torch.cuda.current_stream(losses.device)
            losses = losses.detach().flatten().to("cpu", non_blocking=True)
            arrived = stream.record_event()
        self._pending.append((names, losses, arrived))
        self.values(wait=False)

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

    def log_if_due(self, optimizer: Any) -> None:
        if not logger.isEnabledFor(logging.INFO):
            return
        if (update := optimizer.step_count) // _LOG_INTERVAL > self._last_logged // _LOG_INTERVAL:
            self._last_logged, rates = update, _rates(optimizer)
            for name, mean in self.means(wait=False).items():
                logger.info("update %d, %s: loss %.4f, lr %.3g", update, name, mean, rates[name])


def _rates(optimizer: Any) -> dict[str, float]:
    """The learning rate in effect for each model's largest group; NaN for a rule that has none."""
    multiplier, rates = optimizer.get_lr_multiplier(), dict.fromkeys(optimizer.models, math.nan)
    for name, groups in optimizer.model_param_groups.items():
        group = max(groups, key=lambda g: sum(p.numel() for p in g["params"]), default=None)
        if group is not None and group["lr"] is not None:
            rates[name] = float(group["lr"] * group["lr_factor"] * multiplier)
    return rates


def metrics(optimizer: Any, buckets: Sequence[Peers], losses: Losses) -> dict[str, float]:
    by_model, norms = optimizer.model_param_groups, optimizer.grad_norms
    if optimizer.clip_grad_norm is None:  # Then no step has measured them.
        norms = {
            name: torch.nn.utils.get_total_norm(grads)
            for name, groups in by_model.items()
            if (grads := [p.grad.to_dense() for p in parameters_of(groups) if p.grad is not None])
        }
    distances = ExactWeights(optimizer).distances(buckets, optimizer.model_weights)
    columns: dict[str, Mapping[str, Any]] = {
        "loss": losses.means(),
        "lr": _rates(optimizer),
        "grad_norm": norms,
        "updates_sat_out": optimizer.skipped_steps,
        "distance": dict.fromkeys(by_model, 0.0) | distances,
    }
    return {
        f"{column}/{name}": float(values[name])
        for column, values in columns.items()
        for name in by_model
        if name in values
    }


def _backends(optimizer: Any, groups: Groups) -> set[str]:
    """Those that a first step would choose."""
    pairs = {(optimizer.rule_of(group), p.device) for group in groups for p in group["params"]}
    types = {device.type for _, device in pairs}
    return {"torch" if r.whole else assign(optimizer.backend, types, r, d) for r, d in pairs}


def summary(optimizer: Any, buckets: Sequence[Peers], plan: Plan | None) -> str:
    owned = [(g["model_name"], p.numel()) for g in optimizer.param_groups for p in g["params"]]
    in_buckets = {position for peers in buckets for position in peers.positions}
    sizes, coupled = Counter[Any](), Counter[Any]()
    for position, (name, size) in enumerate(owned):
        sizes[name] += size
        coupled[name] += size * (position in in_buckets)
    correlations = ExactWeights(optimizer).correlations(buckets)
    weights, rates = optimizer.model_weights, _rates(optimizer)
    rows = [["model", "parameters", "in buckets", "correlation", "weight", "rate", "backend"]]
    rows += [
        [
            name + " (paused)" * (name in optimizer.paused),
            f"{sizes[name]:,}",
            f"{coupled[name] / max(1, sizes[name]):.1%}",
            f"{correlations[name]:.3f}" if name in correlations else "-",
            f"{weights[name]:.3f}",
            f"{rates[name]:.3g}",
            "+".join(sorted((plan and plan.backends([name])) or _backends(optimizer, groups))),
        ]
        for name, groups in optimizer.model_param_groups.items()
    ]
    sync = f"sync {optimizer.sync_ratio:g} every {optimizer.sync_frequency}"
    heading = [
        f"{optimizer.rule.name}, {len(buckets)} buckets",
        f"sharing {optimizer.sharing_ratio:g} every {optimizer.grad_sync_frequency}",
        sync if optimizer.sync_frequency else "no sync",
    ]
    if sizes[None]:
        heading.append(f"{sizes[None]:,} parameters belong to no one model")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])] for name, *rest in rows)
    return "\n".join(["; ".join(heading), *map("  ".join, lines)])
