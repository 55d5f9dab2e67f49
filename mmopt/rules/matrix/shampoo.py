"""Shampoo."""

import math
from functools import cache
from typing import Annotated

import torch
from torch import Tensor

from ..definition import Operands, Slot, rule
from ..ranges import COUNT, NOT_NEGATIVE
from .parts import Number, add_scaled


@cache
def _slots(shape: tuple[int, ...]) -> list[Slot]:
    squares = [
        Slot(f"{kind}_{axis}", shape=(size, size))
        for axis, size in enumerate(shape)
        for kind in ("precond", "inv_precond")
    ]
    return [Slot("momentum_buffer"), *squares]


def _power(matrix: Tensor, exponent: float, least: float, out: Tensor) -> Tensor:
    """Of a symmetric matrix whose eigenvalues, but for rounding, are at least `least`."""
    if not math.isfinite(matrix.max().item()):  # eigh would raise, with other tensors updated.
        return out.fill_(torch.nan)
    values, vectors = torch.linalg.eigh(matrix)
    return torch.mm(vectors * values.abs_().clamp_(min=least).pow_(exponent), vectors.T, out=out)


@rule(whole=lambda shape, group: _slots(shape), waits=True)
def shampoo(
    x: Operands,
    lr: Annotated[Number, NOT_NEGATIVE] = 1e-1,
    momentum: Annotated[float, NOT_NEGATIVE] = 0.0,
    weight_decay: Annotated[float, NOT_NEGATIVE] = 0.0,
    epsilon: Annotated[float, NOT_NEGATIVE] = 1e-4,
    update_freq: Annotated[int, COUNT] = 1,
) -> None:
    """Shampoo (arXiv:1802.09568): a full-matrix preconditioner along each axis.

    As in torch_optimizer, the root is -1/order where the paper has -1/(2 order), and each axis
    gathers its statistics from what the axes before it have made of the gradient.
    """
    grad = x.grad.lerp(x.momentum_buffer, momentum) if momentum and x.step > 1 else x.grad
    if weight_decay:
        grad = grad.add(x.param, alpha=weight_decay)
    for axis in range(grad.ndim if grad.numel() else 0):
        gathered, inverse = getattr(x, f"precond_{axis}"), getattr(x, f"inv_precond_{axis}")
        if x.step == 1:
            gathered.diagonal().add_(epsilon)
        moved = grad.movedim(axis, 0) if axis else grad
        rows = moved if moved.ndim == 2 else moved.reshape(moved.shape[0], -1)
        gathered.addmm_(rows, rows.T)
        if (x.step - 1) % update_freq == 0:
            _power(gathered, -1 / grad.ndim, epsilon, out=inverse)
        grad = inverse.mm(rows).view_as(moved)
        grad = grad.movedim(0, axis) if axis else grad
    x.momentum_buffer = grad
    add_scaled(x.param, grad, -lr)
