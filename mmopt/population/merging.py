"""Compares and averages the models' weights, across ranks too."""

import copy
import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import swa_utils

from ..plan.layout import POOL_LIMIT
from ..plan.state import join_master
from ..plan.storage import MASTER_KEYS
from ..plan.structure import Peers
from ..plan.tensors import converted, local, parameters_of, placement, real, sharding, widest_dtype
from .members import WRAPPERS, check_same_architecture, listed
from .ranks import failing_together, gather

_PIECE = 1 << 20
"""Elements that are summed at a time, which bounds the float64 temporaries."""
_SAMPLED_BUCKETS, _SAMPLED_ELEMENTS = 64, 4096
_FEWEST_ELEMENTS = 64
"""The correlation of fewer is mostly chance."""
_RELATED = 0.5
"""Models fine-tuned from one checkpoint correlate above 0.9, and unrelated ones near 0."""
_PARALLEL = nn.DataParallel, nn.parallel.DistributedDataParallel
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


class _Row(NamedTuple):
    """Corresponding tensors of this rank's models, each with its model's name."""

    tensors: list[tuple[str, Tensor]]
    shape: Sequence[int]
    spans_ranks: bool

    def pieces(self, size: int = _PIECE) -> Iterator[slice]:
        count = math.prod(self.shape)
        return (slice(start, min(count, start + size)) for start in range(0, count or 1, size))


class ExactWeights:
    """Reads each weight from its master, where it has one. All ranks make the same calls."""

    def __init__(self, optimizer: Any) -> None:
        groups = optimizer.param_groups
        self._owners = [group["model_name"] for group in groups for _ in group["params"]]
        self._params, self._state = parameters_of(groups), optimizer.state
        self._process_group = optimizer.process_group
        self._device = self._params[0].device

    def _read(self, tensor: Tensor, piece: slice) -> Tensor:
        value = real(tensor).detach().reshape(-1)[piece]
        for key in self._state.get(tensor, {}).keys() & MASTER_KEYS:
            value = join_master(value, local(self._state[tensor][key]).reshape(-1)[piece])
        return converted(value, self._device, widest_dtype(self._device))

    def _sum(self, row: _Row, piece: slice, weights: Mapping[str, float], screens: bool) -> Tensor:
        """The weighted sum and the sum of the weights. Screening leaves out what sync does."""
        size, device = piece.stop - piece.start, self._device
        sums = torch.zeros(2, size, dtype=widest_dtype(device), device=device)
        for model, tensor in row.tensors:
            if weights[model]:
                value = self._read(tensor, piece)
                counts = (value.abs() < POOL_LIMIT) | (not screens)
                sums[0].add_(value.where(counts, 0), alpha=weights[model])
                sums[1].add_(counts, alpha=weights[model])
        if row.spans_ranks:
            torch.distributed.all_reduce(sums, group=self._process_group)
        return sums

    def _rows(self, buckets: Iterable[Peers]) -> Iterator[_Row]:
        for positions, remote in buckets:
            tensors = [(self._owners[position], self._params[position]) for position in positions]
            if not any(t.is_meta or placement(t) != placement(tensors[0][1]) for _, t in tensors):
                yield _Row(tensors, (remote or real(tensors[0][1])).shape, remote is not None)

    def distances(self, buckets: Iterable[Peers], weights: Mapping[str, float]) -> dict[str, float]:
        """The 2-norm of each model's difference from the weighted mean, over its buckets."""
        parts = defaultdict(list)
        for row in self._rows(buckets):
            for piece in row.pieces():
                total, weight = self._sum(row, piece, weights, screens=True)
                for model, tensor in row.tensors:
                    gap = (self._read(tensor, piece) - total / weight).where(weight > 0, 0)
                    parts[model, sharding(tensor)].append(gap.square().sum())
        squares: dict[str, float] = defaultdict(float)
        for (model, shards), values in parts.items():
            total = torch.stack(values).sum()
            if shards:
                shards.all_reduce(total)
            squares[model] += total.item()
        return {model: math.sqrt(square) for model, square in squares.items()}

    def correlations(self, buckets: Iterable[Peers]) -> dict[str, float]:
        """Between each model's weight matrices and the sum of its peers', from a sample."""
        return self._correlations(self._rows(buckets))

    def _correlations(self, rows: Iterable[_Row]) -> dict[str, float]:
        # Vectors are left out, since norms' scales and biases look alike in unrelated models.
        matrices = [row for row in rows if len(row.shape) > 1]
        found = defaultdict(list)
        for spans_ranks in (False, True):  # Apart, so that all ranks take the same sample.
            kind = [row for row in matrices if row.spans_ranks == spans_ranks]
            for row in kind[:: 1 + len(kind) // _SAMPLED_BUCKETS]:
                piece = next(row.pieces(_SAMPLED_ELEMENTS))
                total, _ = self._sum(row, piece, defaultdict(lambda: 1.0), screens=True)
                for model, tensor in row.tensors:
                    own = self._read(tensor, piece)
                    own, others = (values - values.mean() for values in (own, total - own))
                    value = (own.dot(others) / (own.norm() * others.norm())).item()
                    if math.isfinite(value):
                        found[model].append((value, math.prod(row.shape)))
        return {
            model: sum(value * size for value, size in pairs) / sum(size for _, size in pairs)
            for model, pairs in found.items()
        }

    def averaged(
        self, models: Mapping[str, Any], weights: Mapping[str, float], update_bn: Any
    ) -> dict[str, Any]:
        """The mean `state_dict`."""
        dicts = {name: _unwrapped_state_dict(model) for name, model in models.items()}
        first_name, first = next(iter(dicts.items()))
        forms = {name: {k: _form(v) for k, v in d.items()} for name, d in dicts.items()}
        others = {
            k: v.cpu() if isinstance(v, Tensor) else v for k, v in first.items() if not _is_float(v)
        }
        ranks = gather((forms, others), self._process_group)
        forms = {name: form for theirs, _ in ranks for name, form in theirs.items()}
        check_same_architecture(forms, "averaged")

        merged, rows = {}, []
        for key in next(iter(forms.values())):  # All ranks take the first model's order.
            if not _is_float(like := first[key]):
                value = ranks[0][1][key]
                merged[key] = value.to(like.device, copy=True) if torch.is_tensor(value) else value
                continue
            merged[key] = torch.empty_like(like, requires_grad=False)
            out = real(merged[key])
            tensors = [(name, each[key]) for name, each in dicts.items() if weights[name]]
            rows.append(row := _Row(tensors, out.shape, len(ranks) > 1))
            sums = (self._sum(row, piece, weights, screens=False) for piece in row.pieces())
            out.copy_(torch.cat([(total / n).to(out.dtype) for total, n in sums]).view(out.shape))

        with failing_together(self._process_group):
            if update_bn is None:
                counted = [(models[name], dicts[name]) for name in models if weights[name]]
                _refuse_mixed_statistics(counted, merged)
            elif update_bn is not False:
                _recompute_statistics(models[first_name], merged, update_bn, self._device)
        large = (row for row in rows if math.prod(row.shape) >= _FEWEST_ELEMENTS)
        if strangers := [n for n, value in self._correlations(large).items() if value < _RELATED]:
            warnings.warn(
                f"the weights of {listed(strangers)} are uncorrelated with the other models', so "
                "their mean is likely to score at chance. Start the models from one set of "
                "weights, or train them with sync; otherwise average their outputs.",
                stacklevel=3,
            )
        return merged


def _statistics(model: Any, entries: Mapping[str, Any]) -> list[str]:
    """The keys of its BatchNorm layers' buffers."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    buffers = {id(b) for m in modules if isinstance(m, _BATCH_NORMS) for b in m.buffers()}
    return [key for key, value in entries.items() if id(value) in buffers]


def _refuse_mixed_statistics(models: Iterable[tuple[Any, Any]], merged: Any) -> None:
    """Those of frozen layers are the same in all models, and stay right."""
    found = (
        (key, entries[key]) for model, entries in models for key in _statistics(model, entries)
    )
    for key, value in found:
        if _is_float(value) and not torch.allclose(value.to(merged[key]), merged[key]):
            raise ValueError(
                f"the models differ in {key!r}, and the mean of BatchNorm statistics does not suit "
                "the mean of the weights. Pass update_bn=batches to recompute them, or "
                "update_bn=False if you will do that yourself."
            )


@torch.no_grad()
def _recompute_statistics(model: Any, merged: dict[str, Any], batches: Any, device: Any) -> None:
    if not isinstance(model, nn.Module) or not isinstance(batches, Iterable):
        raise TypeError("update_bn takes batches of inputs, and needs models that are modules")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    entries = _unwrapped_state_dict(model := copy.deepcopy(model))
    for key, value in entries.items():
        if isinstance(value, Tensor):
            value.copy_(merged[key])
    if not (first := list(islice(batches := iter(batches), 1))):
        raise ValueError("update_bn has no batches: an iterator may have been used up")
    swa_utils.update_bn(chain(first, batches), model, device)
    merged.update({key: entries[key] for key in _statistics(model, entries)})


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _form(value: Any) -> str:
    if not isinstance(value, Tensor):
        return "not a tensor"
    kind = "complex" if value.is_complex() else "float" if _is_float(value) else "integer"
    sharded = f", {shards[1]}" if (shards := placement(value)) else ""
    return f"{kind} of shape {tuple(value.shape)}{sharded}"


def _unwrapped_state_dict(model: Any) -> dict[str, Any]:
    """With the keys that it would have without DDP, DataParallel and `torch.compile`."""
    is_module = isinstance(model, nn.Module)
    entries = model.state_dict(keep_vars=True) if is_module else dict(model)
    inner = {m.module for m in model.modules() if isinstance(m, _PARALLEL)} if is_module else set()
    found = {_unwrapped_key(key, model, inner): value for key, value in entries.items()}
    # Names alone cannot tell a wrapper from a submodule called "module", unless it holds them all.
    if not is_module and all(key.startswith("module.") for key in found):
        return {key.removeprefix("module."): value for key, value in found.items()}
    return found


def _unwrapped_key(key: str, found: Any, inner: set[nn.Module]) -> str:
    """`found` starts as the model. `inner` are the modules that DDP or DataParallel wraps."""
    kept = []
    for part in key.split("."):
        found = getattr(found, part, None)
        if part not in WRAPPERS or (part == "module" and found not in inner):
            kept.append(part)
    return ".".join(kept)
