"""SWATS."""

from typing import Annotated

import torch

from ..definition import Operands, Slot, rule
from ..parts import MOMENTS, PEAK
from ..ranges import DECAY, NOT_NEGATIVE
from .parts import Number, add_scaled, update_moments

_HOLDS_COPY = -torch.inf
"""In `exp_avg2`: `exp_avg` holds a copy of the SGD momentum. SGD has no other use for the two."""
_SLOTS = (*MOMENTS, PEAK, Slot("exp_avg2", shape=(1,)), Slot("momentum_buffer", deferred=True))


def _sgd_phase(x: Operands, grad: torch.Tensor, lr: Number, beta: float, nesterov: bool) -> None:
    """torch_optimizer scales the stored momentum along with the step, and so does this.

    A distributed checkpoint brings back only the keys that a first step makes, so the momentum is
    also kept under one of those.
    """
    if x.momentum_buffer is None and x.exp_avg2.item() == _HOLDS_COPY:
        x.momentum_buffer = x.exp_avg.clone()
    if x.momentum_buffer is None:
        x.momentum_buffer = grad.clone()
        add_scaled(x.param, grad, -lr * (1 if nesterov else 1 - beta))
    else:
        gain = (1 - beta) * (1 + beta if nesterov else 1)
        add_scaled(x.param, x.momentum_buffer.mul_(beta * gain).add_(grad, alpha=gain), -lr)
    x.exp_avg.copy_(x.momentum_buffer)
    x.exp_avg2.fill_(_HOLDS_COPY)


@rule(whole=lambda shape, group: _SLOTS, waits=True, extras={"phase": "ADAM"})
def swats(
    x: Operands,
    lr: Annotated[Number, NOT_NEGATIVE] = 1e-3,
    betas: Annotated[tuple[float, float], DECAY] = (0.9, 0.999),
    eps: Annotated[float, NOT_NEGATIVE] = 1e-3,
    weight_decay: Annotated[float, NOT_NEGATIVE] = 0,
    amsgrad: bool = False,
    nesterov: bool = False,
) -> None:
    """SWATS (arXiv:1712.07628): Adam, until the SGD rate that would match its steps settles.

    The first tensor to settle switches its whole group, and sets the group's `lr`.
    """
    grad = x.grad.add(x.param, alpha=weight_decay) if weight_decay else x.grad
    if x.group["phase"] == "SGD":
        _sgd_phase(x, grad, lr, betas[0], nesterov)
        return
    update_moments(x, grad, betas)
    square = x.exp_avg_sq
    if amsgrad:
        square = torch.maximum(x.max_exp_avg_sq, square, out=x.max_exp_avg_sq)
    divisor = square.sqrt().add_(eps)
    update = torch.div(x.exp_avg, divisor, out=divisor)
    correction = 1 - betas[1] ** x.step
    rate = float(lr * correction**0.5 / (1 - betas[0] ** x.step))
    x.param.add_(update, alpha=-rate)

    if update.ndim != 1:
        update, grad = update.flatten(), grad.flatten()
    along = update.dot(grad).item()
    if rate and along:
        matching = rate * update.dot(update).item() / along
        average = betas[1] * x.exp_avg2.item() + (1 - betas[1]) * matching
        x.exp_avg2.fill_(average)
        estimate = average / correction
        if x.step > 1 and estimate > 0 and abs(estimate - matching) <= 1e-8 + 1e-6 * abs(matching):
            x.group.update(phase="SGD", lr=estimate / x.rate)
