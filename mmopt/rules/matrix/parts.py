"""Pieces that several whole-tensor rules have in common."""

from typing import TypeAlias

from torch import Tensor

from ..definition import Operands

Number: TypeAlias = Tensor | float


def add_scaled(target: Tensor, value: Tensor, factor: Number) -> Tensor:
    """`target += factor * value`, in one pass."""
    if isinstance(factor, float | int):
        return target.add_(value, alpha=factor)
    return target.addcmul_(value, factor.to(target))


def per_tensor(values: Tensor, like: Tensor) -> Tensor:
    """Adds axes, so that `values` broadcast over the remaining ones of `like`."""
    return values.view(values.shape + (1,) * (like.ndim - values.ndim))


def update_moments(x: Operands, grad: Tensor, betas: tuple[float, float]) -> None:
    x.exp_avg.lerp_(grad, 1 - betas[0])
    x.exp_avg_sq.mul_(betas[1]).addcmul_(grad, grad, value=1 - betas[1])
