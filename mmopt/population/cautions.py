"""Warnings about coupling that is likely to do harm, or to do nothing."""

import math
import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..plan.tensors import local, parameters_of
from .base import Population

RELATED = 0.5
"""Models fine-tuned from one checkpoint correlate above 0.9, and unrelated ones near 0."""
_SAMPLED_MATRICES, _SAMPLED_ROWS, _SAMPLED_COLUMNS = 8, 128, 512
_BEYOND_CHANCE = 6
"""In standard deviations."""


def _listed(names: Sequence[str]) -> str:
    return f"{list(names[:3])}" + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def warn_of_coupling(optimizer: Population, checked: set[str]) -> None:
    """Makes each check as soon as it applies, and notes it in `checked` so as not to repeat it."""
    syncs = optimizer.sync_every_step and optimizer.sync_ratio > 0
    couples = len(optimizer._weights) > 1 and (syncs or optimizer.sharing_ratio > 0)
    for applies, find in ((couples, _loners), (syncs, _harmful_sync)):
        if applies and find.__name__ not in checked:
            checked.add(find.__name__)
            if message := find(optimizer):
                warnings.warn(message, stacklevel=3)


def _loners(optimizer: Population) -> str | None:
    coupled = {model for bucket in optimizer.buckets() for model, _ in bucket}
    if not (loners := [name for name in optimizer._models if name not in coupled]):
        return None
    return (
        f"the models {_listed(loners)} are in no bucket, so they train as if alone: none of their "
        "parameters has the key and shape of another. See the `match` option."
    )


def _harmful_sync(optimizer: Population) -> str | None:
    if optimizer._match.match == "role":
        problem = "match='role' averages unlike layers"
    else:
        groups = optimizer.model_param_groups
        strangers = _strangers(optimizer._exact_weights().correlations(optimizer._peers()))
        if not (trained := [n for n in strangers if _looks_trained(parameters_of(groups[n]))]):
            return None
        problem = f"the trained weights of {_listed(trained)} are uncorrelated with their peers'"
    return (
        f"sync is on, and {problem}. That erases what pretrained models know; sync suits models "
        "that start from one checkpoint, or from scratch."
    )


def warn_of_averaging_strangers(correlations: Mapping[str, float]) -> None:
    if strangers := _strangers(correlations):
        warnings.warn(
            f"the weights of {_listed(strangers)} are uncorrelated with the other models', so "
            "their mean is likely to score at chance. Start the models from one set of weights, "
            "or train them with sync; otherwise average their outputs.",
            stacklevel=3,
        )


def _strangers(correlations: Mapping[str, float]) -> list[str]:
    return [name for name, value in correlations.items() if value < RELATED]


def _looks_trained(params: Sequence[Tensor]) -> bool:
    """Whether a quarter of its largest matrices, by size, have rows that are related.

    Initialisers draw rows independently or make them orthogonal, and training aligns them.
    """
    matrices = [local(p).detach() for p in params if p.ndim > 1 and p.is_floating_point()]
    matrices = sorted(matrices, key=Tensor.numel, reverse=True)[:_SAMPLED_MATRICES]
    matrices = [matrix for matrix in matrices if matrix.numel() and not matrix.is_meta]
    aligned = sum(matrix.numel() for matrix in matrices if _alignment(matrix) > _BEYOND_CHANCE)
    return 4 * aligned > sum(matrix.numel() for matrix in matrices)


def _alignment(matrix: Tensor) -> float:
    """The squared cosines between rows, in standard deviations above those of random rows."""
    rows = matrix[:_SAMPLED_ROWS].flatten(1)[:, :_SAMPLED_COLUMNS].float()
    rows = rows - rows.mean()
    rows = torch.nn.functional.normalize(rows if len(rows) < rows.shape[1] else rows.T)
    count, length = rows.shape
    if not (pairs := count * (count - 1) // 2):
        return 0.0
    # Between random rows, length * cosine**2 has mean 1 and a variance of at most 2.
    total = length * (rows @ rows.T).triu(1).square().sum().item()
    return (total - pairs) / math.sqrt(2 * pairs)
