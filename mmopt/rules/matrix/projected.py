"""AdamP and SGDP (arXiv:2006.08217), which keep scale-invariant weights from growing."""

import math
from typing import Annotated, Any

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm

from ..definition import Operands, Slot, rule
from ..parts import MOMENTS
from ..ranges import DECAY, FINITE, NOT_NEGATIVE
from .parts import Number, add_scaled, per_tensor, update_moments

_MOMENTUM = (Slot("momentum"),)


def _project(x: Operands, update: Tensor, delta: float, wd_ratio: float, eps: float) -> Number:
    """Removes, in place, the part of `update` along the weight, and returns the factor on decay.

    That happens if the gradient is nearly orthogonal to the weight: in every row, or else over the
    whole tensor. The whole tensor's norms and dot product come from those of its rows.
    """
    if x.param.ndim < 2 + x.batched or not x.param.numel():
        return 1.0
    on_host = isinstance(x.step, float)
    weight, grad = x.param.flatten(1 + x.batched), x.grad.flatten(1 + x.batched)
    rows, columns = weight.shape[-2:]
    found: list[Any] = [
        vecdot(weight, grad),
        vector_norm(weight, dim=-1),
        vector_norm(grad, dim=-1),
    ]
    # On such short vectors a NumPy call costs a third of a torch call.
    dots, lengths, sizes = (each.cpu().numpy() for each in found) if on_host else found
    length, size = ((each * each).sum(-1) ** 0.5 + eps for each in (lengths, sizes))
    by_row = (abs(dots) < delta / math.sqrt(columns) * (lengths + eps) * (sizes + eps)).all(-1)
    by_layer = abs(dots.sum(-1)) < delta / math.sqrt(rows * columns) * length * size
    if on_host and not (by_row | by_layer).any():
        return 1.0
    by_row, by_layer, length = (
        torch.as_tensor(each, device=weight.device)[..., None]
        for each in (by_row, by_layer, length)
    )
    along = vecdot(weight, update.flatten(1 + x.batched))
    whole = torch.where(by_layer, along.sum(-1, keepdim=True) / length.to(along) ** 2, 0)
    along = torch.where(by_row, along / (found[1] + eps) ** 2, whole)
    update.addcmul_(x.param, per_tensor(along, update), value=-1)
    return per_tensor(1 + (by_row | by_layer).to(weight.dtype) * (wd_ratio - 1), update)


@rule(whole=lambda shape, group: MOMENTS)
def adamp(
    x: Operands,
    lr: Annotated[Number, NOT_NEGATIVE] = 1e-3,
    betas: Annotated[tuple[float, float], DECAY] = (0.9, 0.999),
    eps: Annotated[float, NOT_NEGATIVE] = 1e-8,
    weight_decay: Annotated[float, NOT_NEGATIVE] = 0,
    delta: Annotated[float, NOT_NEGATIVE] = 0.1,
    wd_ratio: Annotated[float, NOT_NEGATIVE] = 0.1,
    nesterov: bool = False,
) -> None:
    """AdamP (arXiv:2006.08217): AdamW, less the part of a step that only lengthens a weight."""
    update_moments(x, x.grad, betas)
    correction = (1 - betas[1] ** x.step) ** 0.5
    divisor = x.exp_avg_sq.sqrt().add_(eps * correction)
    momentum = x.exp_avg.lerp(x.grad, 1 - betas[0]) if nesterov else x.exp_avg
    update = torch.div(momentum, divisor, out=divisor)
    factor = _project(x, update, delta, wd_ratio, eps)
    if weight_decay:
        x.param.mul_(1 - lr * weight_decay * factor)
    add_scaled(x.param, update, -lr * correction / (1 - betas[0] ** x.step))


@rule(
    whole=lambda shape, group: _MOMENTUM,
    counts=False,
    refuses={"momentum must not be 1": lambda g: g["weight_decay"] and g["momentum"] == 1},
)
def sgdp(
    x: Operands,
    lr: Annotated[Number, NOT_NEGATIVE] = 1e-3,
    momentum: Annotated[float, NOT_NEGATIVE] = 0,
    dampening: Annotated[float, FINITE] = 0,
    eps: Annotated[float, NOT_NEGATIVE] = 1e-8,
    weight_decay: Annotated[float, NOT_NEGATIVE] = 0,
    delta: Annotated[float, NOT_NEGATIVE] = 0.1,
    wd_ratio: Annotated[float, NOT_NEGATIVE] = 0.1,
    nesterov: bool = False,
) -> None:
    """SGDP (arXiv:2006.08217): SGD, less the part of a step that only lengthens a weight.

    As in torch_optimizer, without `nesterov` the stored momentum is projected too.
    """
    if dampening:
        x.momentum.mul_(momentum).add_(x.grad, alpha=1 - dampening)
    else:
        torch.add(x.grad, x.momentum, alpha=momentum, out=x.momentum)
    update = x.grad.add(x.momentum, alpha=momentum) if nesterov else x.momentum
    factor = _project(x, update, delta, wd_ratio, eps)
    if weight_decay:
        x.param.mul_(1 - lr * weight_decay * factor / (1 - momentum))
    add_scaled(x.param, update, -lr)
