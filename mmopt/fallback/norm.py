"""Sums that neither lose digits nor overflow, and whose bits do not depend on the thread count."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ..plan.tensors import flat, is_dense, is_plain, is_plain_type, working_dtype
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


def cheapest_parts(grads: Sequence[Tensor]) -> Sequence[Tensor]:
    """Tensors with the same total norm as these, which lie on one device.

    On a CPU a call costs more than a small copy, so small tensors of one shape are stacked.
    """
    if not grads[0].is_cpu:
        return grads
    alike, parts = defaultdict(list), list[Tensor]()
    for grad in grads:
        alike[grad.shape, grad.dtype, type(grad)].append(grad)
    for (shape, _, kind), same in alike.items():
        most = _SERIAL // max(1, shape.numel())
        if most == 0:
            parts += map(_partial_norms, same)
        elif most == 1 or len(same) == 1 or not is_plain_type(kind):
            parts += same
        else:
            parts += [torch.stack(same[at : at + most]) for at in range(0, len(same), most)]
    return parts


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
