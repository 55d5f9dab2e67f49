"""Compares and averages the models' weights, piece by piece and across ranks."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..fallback.member import piece_size
from ..fallback.pool import Pool
from ..plan.state import join_master
from ..plan.storage import MASTERS
from ..plan.structure import Peers
from ..plan.tensors import (
    Groups,
    State,
    converted,
    local,
    parameters_of,
    placement,
    real,
    sharding,
    widest_dtype,
)
from .across_ranks import across_ranks
from .models import unwrapped_state_dict
from .pieces import Piece, pieces
from .ranks import gather

_SAMPLED_BUCKETS, _SAMPLED_ELEMENTS = 64, 4096
_LEAST_TELLING = 64
"""Elements. The correlation of fewer is mostly chance."""


class _Row(NamedTuple):
    """Corresponding tensors of this rank's models."""

    models: Sequence[str]
    tensors: Sequence[Tensor]
    shape: Sequence[int]
    spans_ranks: bool


class Weights:
    """The exact weights of a population."""

    def __init__(self, groups: Groups, state: State, process_group: Any) -> None:
        self._groups, self._state, self._process_group = groups, state, process_group
        self._params = parameters_of(groups)
        self._device = self._params[0].device

    def _exact(self, tensor: Tensor, piece: Piece) -> Tensor:
        value = piece.of(real(tensor).detach())
        master = self._state.get(tensor, {}).get(MASTERS.get(tensor.dtype, ("",))[0])
        if master is not None:
            value = join_master(value, piece.of(local(master)))
        return converted(value, self._device, widest_dtype(self._device))

    def _pools(
        self,
        rows: Sequence[_Row],
        weights: Mapping[str, float],
        screens: bool,
        sampled: bool = False,
    ) -> Iterator[tuple[tuple[_Row, Piece], Pool]]:
        def jobs(spans_ranks: bool) -> Iterator[tuple[_Row, Piece]]:
            size = _SAMPLED_ELEMENTS if sampled else piece_size(self._device)
            for row in rows:
                if row.spans_ranks == spans_ranks:
                    yield from (
                        (row, p) for p in islice(pieces(row.shape, size), 1 if sampled else None)
                    )

        def pool_of(job: tuple[_Row, Piece]) -> Pool:
            row, piece = job
            pairs = zip(row.models, row.tensors, strict=True)
            terms = ((self._exact(t, piece), weights[m], True) for m, t in pairs if weights[m])
            zeros = self._exact(torch.zeros(piece.shape), Piece((), 0, piece.shape))
            return Pool.of(terms, zeros, screens)

        yield from ((job, pool_of(job)) for job in jobs(False))
        yield from across_ranks(jobs(True), pool_of, self._process_group)

    def _rows(self, buckets: Iterable[Peers]) -> list[_Row]:
        owners = [group["model_name"] for group in self._groups for _ in group["params"]]
        rows = []
        for positions, remote in buckets:
            tensors = [self._params[position] for position in positions]
            shape = remote.shape if remote else real(tensors[0]).shape
            if not any(t.is_meta or placement(t) != placement(tensors[0]) for t in tensors):
                rows.append(_Row([owners[p] for p in positions], tensors, shape, bool(remote)))
        return rows

    def distances(self, buckets: Iterable[Peers], weights: Mapping[str, float]) -> dict[str, float]:
        """The 2-norm of each model's difference from the weighted mean, over its buckets."""
        parts = defaultdict(list)
        for (row, piece), pool in self._pools(self._rows(buckets), weights, screens=True):
            for model, tensor in zip(row.models, row.tensors, strict=True):
                gap = self._exact(tensor, piece) - pool.total / pool.weight
                parts[model, sharding(tensor)].append(gap.where(pool.weight > 0, 0).square().sum())
        squares: dict[str, float] = defaultdict(float)
        for (model, split), values in parts.items():
            total = torch.stack(values).sum()
            if split:
                split.all_reduce(total)
            squares[model] += total.item()
        return {model: math.sqrt(square) for model, square in squares.items()}

    def correlations(self, buckets: Iterable[Peers]) -> dict[str, float]:
        """Between each model's weight matrices and the sum of its peers', from a sample.

        Vectors are left out: norm scales and biases look alike in unrelated models.
        """
        return self._correlations(self._rows(buckets))

    def _correlations(self, rows: Sequence[_Row]) -> dict[str, float]:
        rows = [row for row in rows if len(row.shape) > 1]
        kinds = [[row for row in rows if row.spans_ranks == spans] for spans in (False, True)]
        sample = [row for kind in kinds for row in kind[:: 1 + len(kind) // _SAMPLED_BUCKETS]]
        found = defaultdict(list)
        for (row, piece), pool in self._pools(sample, defaultdict(lambda: 1.0), True, sampled=True):
            for model, tensor in zip(row.models, row.tensors, strict=True):
                own = self._exact(tensor, piece).flatten()
                own, others = (x - x.mean() for x in (own, pool.total.flatten() - own))
                value = (own.dot(others) / (own.norm() * others.norm())).item()
                if math.isfinite(value):
                    found[model].append((value, math.prod(row.shape)))
        return {
            model: sum(value * size for value, size in pairs) / sum(size for _, size in pairs)
            for model, pairs in found.items()
        }

    def averaged(
        self, models: Mapping[str, Any], weights: Mapping[str, float]
    ) -> tuple[dict[str, Any], dict[str, float]]:
        """The mean `state_dict`, and the `correlations` of the models that count in it."""
        dicts = {name: unwrapped_state_dict(model) for name, model in models.items()}
        first = next(iter(dicts.values()))
        outlines = {name: {k: _outline(v) for k, v in d.items()} for name, d in dicts.items()}
        others = {
            k: v.cpu() if isinstance(v, Tensor) else v for k, v in first.items() if not _averages(v)
        }
        ranks = gather(lambda: (outlines, others), self._process_group)
        everyone = {name: outline for theirs, _ in ranks for name, outline in theirs.items()}
        _check_alike(everyone)

        counted = [name for name in dicts if weights[name]]
        merged, rows, outputs = {}, [], {}
        for key in next(iter(everyone.values())):
            if not _averages(mine := first[key]):
                value = ranks[0][1][key]
                merged[key] = (
                    value.to(mine.device, copy=True) if isinstance(value, Tensor) else value
                )
                continue
            merged[key] = torch.empty_like(mine, requires_grad=False)
            tensors = [dicts[name][key] for name in counted]
            rows.append(_Row(counted, tensors, real(mine).shape, len(ranks) > 1))
            outputs[id(rows[-1])] = real(merged[key])
        for (row, piece), pool in self._pools(rows, weights, screens=False):
            piece.of(outputs[id(row)]).copy_(pool.total / pool.weight)
        telling = [row for row in rows if math.prod(row.shape) >= _LEAST_TELLING]
        return merged, self._correlations(telling)


def _averages(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _outline(value: Any) -> str:
    if not isinstance(value, Tensor):
        return "not a tensor"
    kind = "complex" if value.is_complex() else "float" if _averages(value) else "integer"
    return f"{kind} of shape {tuple(value.shape)}" + (
        f", {p[1]}" if (p := placement(value)) else ""
    )


def _check_alike(outlines: Mapping[str, Mapping[str, str]]) -> None:
    (first, expected), *rest = outlines.items()
    for name, outline in rest:
        for key in {**expected, **outline}:
            if (a := expected.get(key, "absent")) != (b := outline.get(key, "absent")):
                raise ValueError(
                    f"only models of one architecture can be averaged: {key!r} is {a} in "
                    f"{first!r}, and {b} in {name!r}"
                )
