"""What a population looks like: warnings, the summary table and metrics."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from ..plan.survey import Peers
from ..plan.tensors import parameters_of
from .merging import Weights

if TYPE_CHECKING:
    from .optimizer import MultiModelOptimizer

RELATED = 0.5
"""Models fine-tuned from one checkpoint correlate above 0.9, and unrelated ones near 0."""


def weights_of(optimizer: MultiModelOptimizer) -> Weights:
    return Weights(optimizer.param_groups, optimizer.state, optimizer.process_group)


def _peers(optimizer: MultiModelOptimizer) -> list[Peers]:
    return [peers for peers, _ in optimizer._roster.buckets(optimizer.param_groups)]


def warn_of_loners(optimizer: MultiModelOptimizer) -> None:
    coupled = {model for bucket in optimizer.buckets() for model, _ in bucket}
    if loners := [name for name in optimizer.models if name not in coupled]:
        warnings.warn(
            f"the models {loners} are in no bucket, so they train as if alone: none of their "
            "parameters has the key and shape of another. See the `match` option.",
            stacklevel=4,
        )


def warn_of_harmful_sync(optimizer: MultiModelOptimizer, by_role: bool) -> None:
    if by_role:
        problem = "match='role' averages unlike layers"
    else:
        alike = weights_of(optimizer).correlations(_peers(optimizer))
        if not (strangers := [name for name, value in alike.items() if value < RELATED]):
            return
        problem = f"the weights of {strangers} are uncorrelated with their peers'"
    warnings.warn(
        f"sync is on, and {problem}. That erases what pretrained models know; sync suits models "
        "that start from one checkpoint, or from scratch.",
        stacklevel=4,
    )


def rate_of(optimizer: MultiModelOptimizer, model: str) -> float:
    """The learning rate in effect for the model's largest group; NaN for a rule that has none."""
    groups = optimizer.model_param_groups[model]
    group = max(groups, key=lambda g: sum(p.numel() for p in g["params"]), default=None)
    if group is None or group["lr"] is None:
        return float("nan")
    return float(group["lr"] * group["lr_scale"] * optimizer.get_lr_multiplier())


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def summary(optimizer: MultiModelOptimizer) -> str:
    groups, buckets = optimizer.param_groups, _peers(optimizer)
    owners = [group["model_name"] for group in groups for _ in group["params"]]
    in_buckets = {position for peers in buckets for position in peers.positions}
    sizes: Counter[str] = Counter()
    coupled: Counter[str] = Counter()
    for position, param in enumerate(parameters_of(groups)):
        sizes[owners[position]] += param.numel()
        coupled[owners[position]] += param.numel() * (position in in_buckets)
    alike = weights_of(optimizer).correlations(buckets)
    rows = [["model", "parameters", "in buckets", "correlation", "weight", "rate", "backend"]]
    for name in optimizer.models:
        rows.append(
            [
                name,
                f"{sizes[name]:,}",
                f"{coupled[name] / max(1, sizes[name]):.1%}",
                f"{alike[name]:.3f}" if name in alike else "-",
                f"{optimizer.model_weights[name]:.3f}",
                f"{rate_of(optimizer, name):.3g}",
                "+".join(optimizer._passes.backends_of(groups, name)),
            ]
        )
    sharing = f"{optimizer.sharing_ratio:g} every {optimizer.grad_sync_frequency}"
    sync = f"{optimizer.sync_ratio:g} every {optimizer.sync_frequency}"
    heading = f"{optimizer.rule.name}, {len(buckets)} buckets; sharing {sharing}; "
    heading += f"sync {sync}" if optimizer.sync_frequency else "no sync"
    if common := sizes[None]:  # type: ignore[index]
        heading += f"; {common:,} parameters belong to no one model"
    return f"{heading}\n{_table(rows)}"


def metrics(optimizer: MultiModelOptimizer) -> dict[str, float]:
    norms = optimizer.grad_norms
    if optimizer.clip_grad_norm is None:
        for name, groups in optimizer.model_param_groups.items():
            if grads := [p.grad for p in parameters_of(groups) if p.grad is not None]:
                norms[name] = torch.nn.utils.get_total_norm([grad.to_dense() for grad in grads])
    distances = weights_of(optimizer).distances(_peers(optimizer), optimizer.model_weights)
    columns = {
        "loss": optimizer._losses.means(),
        "lr": {name: rate_of(optimizer, name) for name in optimizer.models},
        "grad_norm": norms,
        "updates_sat_out": optimizer._passes.updates_sat_out(),
        "distance": dict.fromkeys(optimizer.models, 0.0) | distances,
    }
    return {
        f"{column}/{name}": float(values[name])  # type: ignore[index]
        for column, values in columns.items()
        for name in optimizer.models
        if name in values  # type: ignore[operator]
    }
