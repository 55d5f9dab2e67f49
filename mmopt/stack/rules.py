"""Batched forms of operators for which torch's own are slow, wrong, or deaf to autocast.

A rule takes the number of members and then the operator's arguments, with `Rows` for each tensor
that differs between members. It returns the members' results along the first axis, or None to have
the operator run once for each member.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .attention import attention, multi_head_attention
from .linear import linear
from .rows import Operand, Rows, dropout, padded, rows_of


def _flat(size: int, operand: Operand | None) -> Any:
    """The members' tensors joined along their own first axis."""
    return None if operand is None else rows_of(size, operand).flatten(0, 1)


def _differ(*operands: Any) -> bool:
    return Rows in map(type, operands)


def _as_channels(size: int, images: Operand) -> Tensor:
    """Members x batch x channels becomes batch x (members channels)."""
    return rows_of(size, images).transpose(0, 1).flatten(1, 2)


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
    if rows_of(size, input).dim() != rows_of(size, weight).dim():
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
    is_worth_it = input.is_cpu and input.dim() == 4 and filters.numel() <= 2 * input.numel()
    if is_worth_it and not torch.compiler.is_compiling():  # a compiler chooses for itself
        input = input.to(memory_format=torch.channels_last)
    return _from_channels(size, convolve(input, filters, _flat(size, bias), *geometry, groups))


def pooling(
    pool: Callable[..., Tensor], size: int, input: Rows, *rest: Any, **named: Any
) -> Tensor | None:
    if named.get("return_indices") or rest[5:] == (True,):
        return None
    if input.all.dim() != 5 or input.all.is_contiguous():
        return pool(_flat(size, input), *rest, **named).unflatten(0, (size, -1))
    return _from_channels(size, pool(_as_channels(size, input), *rest, **named))


def batch_norm(
    size: int,
    input: Operand,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    **options: Any,
) -> Tensor | None:
    statistics = running_mean, running_var
    mean, var, scale, shift = (_flat(size, operand) for operand in (*statistics, weight, bias))
    outputs = functional.batch_norm(_as_channels(size, input), mean, var, scale, shift, **options)
    return _from_channels(size, outputs)


def group_norm(
    size: int, input: Operand, num_groups: int, weight: Any, bias: Any, eps: float
) -> Any:
    affine = _flat(size, weight), _flat(size, bias)
    outputs = functional.group_norm(_as_channels(size, input), size * num_groups, *affine, eps)
    return _from_channels(size, outputs)


def layer_norm(
    size: int, input: Operand, normalized_shape: Any, weight: Any, bias: Any, eps: float
) -> Tensor | None:
    if not _differ(weight, bias):
        return functional.layer_norm(rows_of(size, input), normalized_shape, weight, bias, eps)
    if weight is None:
        return None
    normal = functional.layer_norm(rows_of(size, input), normalized_shape, eps=eps)
    scale = padded(rows_of(size, weight), normal.dim())
    if bias is None:
        return (normal * scale).to(normal.dtype)
    return padded(rows_of(size, bias), normal.dim()).addcmul(normal, scale).to(normal.dtype)


def embedding(
    size: int,
    input: Operand,
    weight: Operand,
    padding_idx: int | None,
    scale_grad_by_freq: bool,
    **_: Any,
) -> Tensor | None:
    if scale_grad_by_freq:
        return None
    if not isinstance(weight, Rows):
        return functional.embedding(rows_of(size, input), weight, padding_idx)
    indices, entries = rows_of(size, input), weight.all.shape[1]
    starts = padded(torch.arange(0, size * entries, entries, device=indices.device), indices.dim())
    # An index that is out of range has to fail, and not read another member's table.
    joined = torch.where((indices >= 0) & (indices < entries), indices + starts, -1)
    found = functional.embedding(joined, _flat(size, weight))
    if padding_idx is None:
        return found
    return torch.where((indices == padding_idx % entries).unsqueeze(-1), found.detach(), found)


_POOLS = functional.max_pool2d, functional.avg_pool2d, functional.adaptive_avg_pool2d
RULES: dict[Any, Callable[..., Any]] = {
    functional.linear: linear,
    **{f: partial(convolution, f) for f in (torch.conv1d, torch.conv2d, torch.conv3d)},
    **{f: partial(pooling, f) for f in _POOLS},
    functional.batch_norm: batch_norm,
    functional.group_norm: group_norm,
    functional.layer_norm: layer_norm,
    functional.embedding: embedding,
    functional.dropout: dropout,
    functional.scaled_dot_product_attention: attention,
    functional.multi_head_attention_forward: multi_head_attention,
}
