"""Sums that neither lose digits nor overflow, and whose bits do not depend on the thread count."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ..plan.tensors import flat, is_dense, is_plain, widest_dtype, working_dtype
from .bundle import pieces

_SERIAL = 1 << 14
"""Elements. torch splits a longer sum between threads, but never a row of a matrix."""
_ROW = 256
"""Elements. A CPU's float32 norm adds in sequence, and over this many is off by under 4e-7."""


def stable_sum(values: Tensor) -> Tensor:
    """Over the last axis."""
    if values.shape[-1] <= _SERIAL or not values.is_cpu:
        return values.sum(-1)
    rows, rest = values.tensor_split([values.shape[-1] // 4096 * 4096], -1)
    return stable_sum(rows.unflatten(-1, (-1, 4096)).sum(-1)) + rest.sum(-1)


def norms(grads: Sequence[Tensor]) -> Tensor:
    """The norm of each of these tensors, which lie on one device."""
    on_cpu, dtype = grads[0].is_cpu, widest_dtype(grads[0].device)
    parts = [_partial_norms(grad) if on_cpu and grad.numel() > _SERIAL else grad for grad in grads]
    return torch.stack(torch._foreach_norm(parts, 2, dtype))


def _partial_norms(grad: Tensor) -> Tensor:
    """A short float64 vector with the same norm. Casting all of `grad` takes 14 times as long."""
    values = flat(grad) if is_plain(grad) and is_dense(grad) else grad.reshape(-1)
    parts = []
    for piece in (values[each] for each in pieces(0, len(values), grad.device)):
        rows, rest = piece.tensor_split([len(piece) // _ROW * _ROW])
        by_row = vector_norm(rows.view(-1, _ROW), dim=1, dtype=working_dtype(grad.dtype))
        norm = vector_norm(torch.cat([by_row, rest]), dtype=torch.float64)
        if not 2**-40 < norm.item() < torch.inf:  # Squares may have left the range of float32.
            norm = stable_sum(piece.double().square()).sqrt()
        parts.append(norm)
    return torch.stack(parts)
