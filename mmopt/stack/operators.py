"""Batched forms of operators for which torch's own are slow, wrong, or deaf to autocast.

A rule takes the number of members and then the operator's arguments, with `Rows` for each tensor
that differs between members. It returns the members' results along the first axis, or None to leave
the call to torch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from .linear import batched_linear


class Unbatchable(Exception):
    """The members have to run in a loop. The message says why."""


class Rows(NamedTuple):
    """The members' tensors, along the first axis."""

    all: Tensor


Operand: TypeAlias = Tensor | Rows


def _rows(size: int, operand: Operand) -> Tensor:
    return operand.all if isinstance(operand, Rows) else operand.expand(size, *operand.shape)


def _flat(size: int, operand: Operand | None) -> Any:
    """The members' tensors joined along their own first axis."""
    return None if operand is None else _rows(size, operand).flatten(0, 1)


def _differ(*operands: Any) -> bool:
    return Rows in map(type, operands)


def linear(size: int, input: Operand, weight: Any, bias: Any = None) -> Tensor | None:
    if not _differ(weight, bias):
        return functional.linear(input.all, weight, bias) if isinstance(input, Rows) else None
    inputs, weights = _rows(size, input), _rows(size, weight)
    biases = None if bias is None else _rows(size, bias)
    if weights.dim() != 3 or (biases is not None and biases.dim() != 2):
        return None
    return batched_linear(inputs, weights, biases)


def addmm(size: int, input: Operand, mat1: Operand, mat2: Operand, **scales: Any) -> Tensor | None:
    if not _differ(input, mat1, mat2):
        return None
    added = _padded(_rows(size, input), 3)
    return torch.baddbmm(added, _rows(size, mat1), _rows(size, mat2), **scales)


def _padded(rows: Tensor, rank: int) -> Tensor:
    """With axes of size 1 after the members', so that it broadcasts as a member's tensor does."""
    return rows.view(len(rows), *[1] * (rank - rows.dim()), *rows.shape[1:])


def _as_channels(size: int, images: Operand) -> Tensor:
    """Members x batch x channels becomes batch x (members channels)."""
    return _rows(size, images).transpose(0, 1).flatten(1, 2)


def _from_channels(size: int, images: Tensor) -> Tensor:
    return images.unflatten(1, (size, -1)).transpose(0, 1)


def convolution(
    convolve: Callable[..., Tensor],
    size: int,
    input: Operand,
    weight: Operand,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    if not _differ(input, weight, bias) or _rows(size, input).dim() != _rows(size, weight).dim():
        return None
    geometry = stride, padding, dilation
    if not _differ(weight, bias):
        outputs = convolve(_flat(size, input), weight, bias, *geometry, groups)
        return outputs.unflatten(0, (size, -1))
    if isinstance(input, Rows) or groups > 1:
        input, groups = _as_channels(size, input), size * groups
    filters = _flat(size, weight)
    # With channels last, those of all members fill the CPU's vectors, here and in the pooling that
    # follows. The filters are then converted too, which is worth it only while they are small.
    if input.is_cpu and input.dim() == 4 and filters.numel() <= 2 * input.numel():
        input = input.to(memory_format=torch.channels_last)
    return _from_channels(size, convolve(input, filters, _flat(size, bias), *geometry, groups))


def pooling(
    pool: Callable[..., Tensor], size: int, input: Operand, *rest: Any, **named: Any
) -> Tensor | None:
    if not isinstance(input, Rows) or input.all.dim() != 5 or input.all.is_contiguous():
        return None
    return _from_channels(size, pool(_as_channels(size, input), *rest, **named))


def batch_norm(
    size: int,
    input: Operand,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    statistics = running_mean, running_var
    if not _differ(input, *statistics, weight, bias):
        return None
    if training and any(isinstance(tensor, Tensor) for tensor in statistics):
        raise Unbatchable("each member updates the statistics of a BatchNorm that all of them hold")
    mean, var, scale, shift = (_flat(size, operand) for operand in (*statistics, weight, bias))
    outputs = functional.batch_norm(
        _as_channels(size, input), mean, var, scale, shift, training, momentum, eps
    )
    return _from_channels(size, outputs)


def group_norm(
    size: int,
    input: Operand,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Tensor | None:
    if not _differ(weight, bias):
        return None
    affine = _flat(size, weight), _flat(size, bias)
    outputs = functional.group_norm(_as_channels(size, input), size * num_groups, *affine, eps)
    return _from_channels(size, outputs)


def layer_norm(
    size: int,
    input: Operand,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Tensor | None:
    if weight is None or not _differ(weight, bias):
        return None
    normal = functional.layer_norm(_rows(size, input), normalized_shape, eps=eps)
    scale = _padded(_rows(size, weight), normal.dim())
    if bias is None:
        return (normal * scale).to(normal.dtype)
    return _padded(_rows(size, bias), normal.dim()).addcmul(normal, scale).to(normal.dtype)


def embedding(
    size: int,
    input: Operand,
    weight: Operand,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor | None:
    if max_norm is not None or sparse or (scale_grad_by_freq and not isinstance(weight, Rows)):
        raise Unbatchable("an embedding is sparse, has a max_norm, or counts its inputs")
    if not isinstance(weight, Rows):
        return None
    indices, entries = _rows(size, input), weight.all.shape[1]
    starts = _padded(torch.arange(0, size * entries, entries, device=indices.device), indices.dim())
    # An index that is out of range has to fail, and not read another member's table.
    joined = torch.where((indices >= 0) & (indices < entries), indices + starts, -1)
    found = functional.embedding(joined, _flat(size, weight), scale_grad_by_freq=scale_grad_by_freq)
    if padding_idx is None:
        return found
    return torch.where((indices == padding_idx % entries).unsqueeze(-1), found.detach(), found)


def attention(
    size: int,
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Any = None,
    *rest: Any,
    **named: Any,
) -> Tensor:
    """The members join the batch. Inputs that all share take this way too, for dropout's sake."""
    tensors = [_rows(size, operand) for operand in (query, key, value)]
    rank = max(4, *(tensor.dim() for tensor in tensors))
    own_rank = max(tensor.dim() for tensor in tensors)
    if isinstance(attn_mask, Rows) or (
        attn_mask is not None and attn_mask.dim() == rank - 1 and len(attn_mask) > 1
    ):
        tensors.append(_rows(size, attn_mask))
    tensors = [_padded(tensor, rank) for tensor in tensors]
    if rank > 4:
        batch = max(tensor.shape[1] for tensor in tensors)
        tensors = [t.expand(size, batch, *t.shape[2:]).flatten(0, 1) for t in tensors]
    mask = tensors[3] if len(tensors) > 3 else attn_mask
    mixed = functional.scaled_dot_product_attention(
        tensors[0], tensors[1], tensors[2], mask, *rest, **named
    )
    return (
        mixed.unflatten(0, (size, -1)) if rank > 4 else mixed.squeeze(1) if own_rank < 4 else mixed
    )


_POOLS = functional.max_pool2d, functional.avg_pool2d, functional.adaptive_avg_pool2d
RULES: dict[Any, Callable[..., Tensor | None]] = {
    functional.linear: linear,
    torch.addmm: addmm,
    **{f: partial(convolution, f) for f in (torch.conv1d, torch.conv2d, torch.conv3d)},
    **{f: partial(pooling, f) for f in _POOLS},
    functional.batch_norm: batch_norm,
    functional.group_norm: group_norm,
    functional.layer_norm: layer_norm,
    functional.embedding: embedding,
    functional.scaled_dot_product_attention: attention,
}
