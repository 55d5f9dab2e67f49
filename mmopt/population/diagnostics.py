"""Reports on a population: the summary table and metrics."""

from collections import Counter
from collections.abc import Sequence

import torch

from ..engine.choice import assign
from ..plan.tensors import parameters_of
from .base import Population


def rate_of(optimizer: Population, model: str) -> float:
    """The learning rate in effect for the model's largest group; NaN for a rule that has none."""
    groups = [group for group in optimizer.param_groups if group["model_name"] == model]
    group = max(groups, key=lambda g: sum(p.numel() for p in g["params"]), default=None)
    if group is None or group["lr"] is None:
        return float("nan")
    return float(group["lr"] * group["lr_factor"] * optimizer.get_lr_multiplier())


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def _backends_of(optimizer: Population, model: str) -> list[str]:
    """Those that have run the model's tensors, or before any step those that would."""
    groups = {n: g for n, g in enumerate(optimizer.param_groups) if g["model_name"] == model}
    if (plan := optimizer._engine.plan) and (found := plan.backends([model])):
        return sorted(found)
    pairs = {(optimizer.rule_of(g), param.device) for g in groups.values() for param in g["params"]}
    types = {device.type for _, device in pairs}
    return sorted(
        {"torch" if r.whole else assign(optimizer.backend, types, r, d) for r, d in pairs}
    )


def summary(optimizer: Population) -> str:
    groups, buckets = optimizer.param_groups, optimizer._peers()
    owners = [group["model_name"] for group in groups for _ in group["params"]]
    in_buckets = {position for peers in buckets for position in peers.positions}
    sizes: Counter[str] = Counter()
    coupled: Counter[str] = Counter()
    for position, param in enumerate(parameters_of(groups)):
        sizes[owners[position]] += param.numel()
        coupled[owners[position]] += param.numel() * (position in in_buckets)
    alike = optimizer._exact_weights().correlations(buckets)
    rows = [["model", "parameters", "in buckets", "correlation", "weight", "rate", "backend"]]
    for name in optimizer.models:
        rows.append(
            [
                name,
                f"{sizes[name]:,}",
                f"{coupled[name] / max(1, sizes[name]):.1%}",
                f"{alike[name]:.3f}" if name in alike else "-",
                f"{optimizer._weights[name]:.3f}",
                f"{rate_of(optimizer, name):.3g}",
                "+".join(_backends_of(optimizer, name)),
            ]
        )
    sharing = f"{optimizer.sharing_ratio:g} every {optimizer.grad_sync_frequency}"
    sync = f"{optimizer.sync_ratio:g} every {optimizer.sync_frequency}"
    heading = f"{optimizer.rule.name}, {len(buckets)} buckets; sharing {sharing}; "
    heading += f"sync {sync}" if optimizer.sync_frequency else "no sync"
    if common := sizes[None]:  # type: ignore[index]
        heading += f"; {common:,} parameters belong to no one model"
    return f"{heading}\n{_table(rows)}"


def metrics(optimizer: Population) -> dict[str, float]:
    norms = optimizer.grad_norms
    if optimizer.clip_grad_norm is None:
        norms = {}  # not those of an update from before clipping was turned off
        for name, groups in optimizer.model_param_groups.items():
            if grads := [p.grad for p in parameters_of(groups) if p.grad is not None]:
                norms[name] = torch.nn.utils.get_total_norm([grad.to_dense() for grad in grads])
    distances = optimizer._exact_weights().distances(optimizer._peers(), optimizer._weights)
    columns = {
        "loss": optimizer._losses.means(),
        "lr": {name: rate_of(optimizer, name) for name in optimizer.models},
        "grad_norm": norms,
        "updates_sat_out": optimizer.skipped_steps,
        "distance": dict.fromkeys(optimizer.models, 0.0) | distances,
    }
    return {
        f"{column}/{name}": float(values[name])  # type: ignore[index]
        for column, values in columns.items()
        for name in optimizer.models
        if name in values  # type: ignore[operator]
    }
