"""Rules for attention. rules.py says what a rule is."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .linear import linear
from .rows import Operand, Rows, dropout, padded, rows_of

_LARGEST_GRID = 65_535
"""CUDA's attention kernels have a block for each sample and head, along axes with this limit."""


def attention(
    size: int,
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Any = None,
    *rest: Any,
    **named: Any,
) -> Tensor | None:
    """The members join the batch. Inputs that all share take this way too, for dropout's sake."""
    tensors = [rows_of(size, operand) for operand in (query, key, value)]
    own_rank = max(tensor.dim() for tensor in tensors)
    rank = max(5, own_rank)  # members x batch x heads x length x width
    if isinstance(attn_mask, Rows) or (
        attn_mask is not None and attn_mask.dim() == rank - 1 and len(attn_mask) > 1
    ):
        tensors.append(rows_of(size, attn_mask))
    tensors = [padded(tensor, rank) for tensor in tensors]
    batch = max(tensor.shape[1] for tensor in tensors)
    tensors = [t.expand(size, batch, *t.shape[2:]).flatten(0, 1) for t in tensors]
    if tensors[0].is_cuda and max(max(t.shape[:2]) for t in tensors) > _LARGEST_GRID:
        return None
    q, k, v, mask = tensors if len(tensors) == 4 else (*tensors, attn_mask)
    mixed = functional.scaled_dot_product_attention(q, k, v, mask, *rest, **named)
    return mixed.unflatten(0, (size, -1)).flatten(0, rank - own_rank)


def multi_head_attention(size: int, query: Operand, **named: Any) -> Any:
    """`functional.multi_head_attention_forward`, whose inputs are length x batch x width."""
    is_unusual = any(named[key] is not None for key in ("bias_k", "static_k", "static_v"))
    if is_unusual or named["add_zero_attn"] or named["use_separate_proj_weight"]:
        return None
    inputs = [rows_of(size, operand) for operand in (query, named["key"], named["value"])]
    batch, heads = inputs[0].shape[2] if inputs[0].dim() == 4 else 1, named["num_heads"]
    if inputs[0].is_cuda and size * batch > _LARGEST_GRID:
        return None
    weight, bias = named["in_proj_weight"], named["in_proj_bias"]
    if query is named["key"] is named["value"]:
        projected = list(linear(size, query, weight, bias).chunk(3, -1))
    else:
        weights = map(Rows, rows_of(size, weight).chunk(3, 1))
        biases = [None] * 3 if bias is None else map(Rows, rows_of(size, bias).chunk(3, 1))
        parts = zip(inputs, weights, biases, strict=True)
        projected = [linear(size, Rows(rows), *affine) for rows, *affine in parts]
    # Each becomes members x batch x heads x length x width.
    q, k, v = (
        rows.reshape(size, rows.shape[1], batch, heads, -1).permute(0, 2, 3, 1, 4)
        for rows in projected
    )
    padding, mask = named["key_padding_mask"], named["attn_mask"]
    is_causal = named["is_causal"] and padding is None and not named["need_weights"]
    added = None if mask is None or is_causal else _additive(rows_of(size, mask), q.dtype)
    if added is not None:
        added = padded(added, 5) if added.dim() == 3 else added.unflatten(1, (batch, heads))
    if padding is not None:
        padding = _additive(rows_of(size, padding), q.dtype).reshape(size, batch, 1, 1, -1)
        added = padding if added is None else added + padding

    rate, attended = named["dropout_p"] if named["training"] else 0.0, None
    if named["need_weights"]:
        scores = (q * q.shape[-1] ** -0.5) @ k.mT
        attended = (scores if added is None else scores + added).softmax(-1)
        attended = dropout(size, Rows(attended), rate, True)
        mixed = attended @ v
        attended = attended.mean(2) if named["average_attn_weights"] else attended
        attended = attended if inputs[0].dim() == 4 else attended.squeeze(1)
    else:
        mask = None if added is None else Rows(added)
        mixed = attention(size, Rows(q), Rows(k), Rows(v), mask, rate, is_causal)
    mixed = mixed.permute(0, 3, 1, 2, 4).reshape(inputs[0].shape)
    return linear(size, Rows(mixed), named["out_proj_weight"], named["out_proj_bias"]), attended


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.is_floating_point():
        return mask.to(dtype)
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -torch.inf)
