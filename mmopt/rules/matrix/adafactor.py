"""Adafactor, in torch_optimizer's form and in torch's."""

from functools import cache
from math import inf
from typing import Annotated

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ..definition import Operands, Scalar, Slot, rule
from ..ranges import DECAY, FINITE, LIMIT, NOT_NEGATIVE, Range
from .parts import Number, add_scaled, per_tensor


@cache
def _slots(shape: tuple[int, ...], has_momentum: bool) -> list[Slot]:
    slots = [Slot("exp_avg")] if has_momentum else []
    if len(shape) < 2:
        return [*slots, Slot("exp_avg_sq", positive=True)]
    rows, columns = shape[:-1], shape[:-2] + shape[-1:]
    return [*slots, Slot("exp_avg_sq_row", shape=rows), Slot("exp_avg_sq_col", shape=columns)]


def _rms(value: Tensor, x: Operands) -> Number:
    """Of each tensor. For a single one on the host it is a Python number, which is far cheaper."""
    if x.batched:
        rows = value.reshape(len(value), -1)
        return per_tensor(vector_norm(rows, dim=1), value) / rows.shape[1] ** 0.5
    norm = vector_norm(value)
    return (norm if isinstance(x.step, Tensor) else norm.item()) / max(1, value.numel()) ** 0.5


def _at_least(value: Number, floor: float) -> Number:
    return value.clamp(min=floor) if isinstance(value, Tensor) else max(value, floor)


@rule(
    Scalar("RMS"),
    whole=lambda shape, group: _slots(shape, group["beta1"] is not None),
    refuses={
        "lr must be given when relative_step is False": lambda g: (
            g["lr"] is None and not g["relative_step"]
        ),
        "this Adafactor, as torch_optimizer's, ignores lr while relative_step is True: pass "
        "relative_step=False to use it, or leave lr out. mmopt.optim.Adafactor is torch's": (
            lambda g: g["lr"] is not None and g["relative_step"]
        ),
    },
)
def adafactor(
    x: Operands,
    lr: Annotated[Number | None, NOT_NEGATIVE] = None,
    eps2: Annotated[tuple[float, float], NOT_NEGATIVE] = (1e-30, 1e-3),
    clip_threshold: Annotated[float, LIMIT] = 1.0,
    decay_rate: Annotated[float, FINITE] = -0.8,
    beta1: Annotated[float | None, DECAY] = None,
    weight_decay: Annotated[float, NOT_NEGATIVE] = 0.0,
    scale_parameter: bool = True,
    relative_step: bool = True,
    warmup_init: bool = False,
) -> None:
    """Adafactor (arXiv:1804.04235): a matrix's second moment is kept as row and column means.

    Tensors of more axes are batches of matrices; torch_optimizer fails on them.
    """
    x.RMS = _rms(x.param, x)
    if relative_step:
        lr = x.rate / _at_least(x.step**0.5, 1e2)
        if warmup_init:
            lr = x.rate / (1e6 / x.step * _at_least(x.step**1.5 * 1e-6, 1))
    assert lr is not None
    if scale_parameter:
        lr = lr * _at_least(x.RMS, eps2[1])

    fresh = x.step**decay_rate
    update = x.grad * x.grad
    if hasattr(x, "exp_avg_sq"):
        x.exp_avg_sq.lerp_(update.add_(eps2[0]), fresh)
        torch.rsqrt(x.exp_avg_sq, out=update).mul_(x.grad)
    else:
        rows = x.exp_avg_sq_row.lerp_(update.mean(-1).add_(eps2[0]), fresh)
        columns = x.exp_avg_sq_col.lerp_(update.mean(-2).add_(eps2[0]), fresh)
        torch.mul(x.grad, columns.rsqrt().unsqueeze(-2), out=update)
        update.mul_((rows / rows.mean(-1, keepdim=True)).rsqrt_().unsqueeze(-1))
    rate = lr / _at_least(_rms(update, x) / clip_threshold, 1)

    if weight_decay:
        x.param.mul_(1 - weight_decay * lr)
    if beta1 is None:
        add_scaled(x.param, update, -rate)
    else:
        x.param.sub_(add_scaled(x.exp_avg.mul_(beta1), update, (1 - beta1) * rate))


@cache
def _torch_slots(shape: tuple[int, ...]) -> list[Slot]:
    if len(shape) < 2:
        return [Slot("variance", positive=True)]
    rows, columns = (*shape[:-1], 1), (*shape[:-2], 1, shape[-1])
    return [Slot("row_var", shape=rows), Slot("col_var", shape=columns)]


@rule(whole=lambda shape, group: _torch_slots(shape), narrow_count=True)
def torchadafactor(
    x: Operands,
    lr: Annotated[Number, NOT_NEGATIVE] = 1e-2,
    beta2_decay: Annotated[float, Range("a finite number that is not positive", -inf, 0)] = -0.8,
    eps: Annotated[tuple[float | None, float], NOT_NEGATIVE] = (None, 1e-3),
    d: Annotated[float, Range("a number of 1 or more", 1, excludes=())] = 1.0,
    weight_decay: Annotated[float, NOT_NEGATIVE] = 0.0,
    maximize: bool = False,
) -> None:
    """Adafactor (arXiv:1804.04235), as `torch.optim.Adafactor`: `lr` caps the relative step."""
    least = torch.finfo(x.param.dtype).eps if eps[0] is None else eps[0]
    rate = _at_least(_rms(x.param, x), eps[1]) * lr / _at_least(lr * x.step**0.5, 1)
    fresh = x.step**beta2_decay
    update = x.grad * x.grad
    if hasattr(x, "variance"):
        torch.rsqrt(x.variance.lerp_(update, fresh), out=update)
    else:  # roots of the two factors, where torch takes one for every element
        rows = x.row_var.lerp_(update.mean(-1, keepdim=True), fresh)
        columns = x.col_var.lerp_(update.mean(-2, keepdim=True), fresh)
        by_row = rows.mean(-2, keepdim=True).clamp_(min=least).div(rows).sqrt_()
        torch.mul(by_row, columns.rsqrt(), out=update)
    if least:
        update.clamp_(max=min(1 / least, torch.finfo(update.dtype).max))
    update.mul_(x.grad)
    rate = rate / _at_least(_rms(update, x) / d, 1)
    if weight_decay:
        x.param.mul_(1 - lr * weight_decay)
    add_scaled(x.param, update, rate if maximize else -rate)
