"""Adam, and the rules that change how it scales a step."""

from dataclasses import replace
from typing import Annotated

from .definition import Operands, Scalar, Slot, rule
from .language import Node, Pair, Value, exp, maximum, minimum, mix, sign, sqrt, where
from .parts import (
    MOMENTS,
    PEAK,
    average_lengths,
    corrected_rate,
    corrections,
    decay,
    decayed,
    oriented,
    peak_if,
    penalised,
    rectified_step,
    rectifier,
    update_moments,
)
from .ranges import FINITE, NOT_NEGATIVE, Betas, Decay, NotNegative


def _corrected_step(x: Operands, square: Node, lr: Value, betas: Pair, eps: Value) -> None:
    first, second = corrections(x, betas)
    x.param -= lr / first * (x.exp_avg / (sqrt(square) / sqrt(second) + eps))


@rule(*MOMENTS, PEAK, narrow_count=True)
def adam(
    x: Operands,
    lr: NotNegative = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: NotNegative = 1e-8,
    weight_decay: NotNegative = 0,
    amsgrad: Value = False,
    *,
    maximize: Value = False,
    decoupled_weight_decay: Value = False,
) -> None:
    """Adam (Kingma and Ba), as `torch.optim.Adam`.

    m = b1 m + (1 - b1) g;  v = b2 v + (1 - b2) g^2
    p -= lr (m / (1 - b1^t)) / (sqrt(v / (1 - b2^t)) + eps)
    """
    grad = decay(x, oriented(x.grad, maximize), weight_decay, lr, decoupled_weight_decay)
    update_moments(x, grad, betas)
    _corrected_step(x, peak_if(amsgrad, x), lr, betas, eps)


@rule(*MOMENTS, PEAK, narrow_count=True, extras={"decoupled_weight_decay": True})
def adamw(
    x: Operands,
    lr: NotNegative = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: NotNegative = 1e-8,
    weight_decay: NotNegative = 1e-2,
    amsgrad: Value = False,
    *,
    maximize: Value = False,
    cautious_decay: Value = False,
) -> None:
    """Adam with decoupled weight decay (arXiv:1711.05101), as `torch.optim.AdamW`.

    With `cautious_decay` an element decays only where its update already moves it toward 0.
    """
    update_moments(x, oriented(x.grad, maximize), betas)
    x.param = decayed(x.param, 1 - lr * weight_decay, x.exp_avg, cautious_decay)
    _corrected_step(x, peak_if(amsgrad, x), lr, betas, eps)


@rule(*MOMENTS, narrow_count=True)
def radam(
    x: Operands,
    lr: NotNegative = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: NotNegative = 1e-8,
    weight_decay: NotNegative = 0,
    decoupled_weight_decay: Value = False,
    *,
    maximize: Value = False,
) -> None:
    """Rectified Adam (arXiv:1908.03265), as `torch.optim.RAdam`."""
    grad = decay(x, oriented(x.grad, maximize), weight_decay, lr, decoupled_weight_decay)
    update_moments(x, grad, betas)
    first, second = corrections(x, betas)
    rho, limit = average_lengths(x, betas[1])
    rectified_step(x, lr / first, rho > 5, rectifier(rho, limit) * sqrt(second), eps)


@rule(
    "exp_avg",
    Slot("exp_avg_var", positive=True),
    Slot("max_exp_avg_var", when="amsgrad", positive=True),
    Scalar("rho_inf", plain=True),
    Scalar("rho_t", when="rectify", plain=True),
)
def adabelief(
    x: Operands,
    lr: NotNegative = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: NotNegative = 1e-8,
    weight_decay: NotNegative = 0,
    amsgrad: Value = False,
    weight_decouple: Value = False,
    fixed_decay: Value = False,
    rectify: Value = False,
) -> None:
    """AdaBelief (arXiv:2010.07468): Adam with the variance of g about m in place of v.

    `eps` is added to the stored variance at every step, and again to the divisor.
    """
    grad = decay(x, x.grad, weight_decay, where(fixed_decay, 1, lr), weight_decouple)
    x.exp_avg = mix(x.exp_avg, grad, betas[0])
    variance = mix(x.exp_avg_var, (grad - x.exp_avg) ** 2, betas[1])
    x.max_exp_avg_var = maximum(x.max_exp_avg_var, variance) + eps
    x.exp_avg_var = where(amsgrad, variance, variance + eps)
    first, second = corrections(x, betas)
    divisor = sqrt(where(amsgrad, x.max_exp_avg_var, x.exp_avg_var)) / sqrt(second) + eps
    x.rho_t, x.rho_inf = average_lengths(x, betas[1])
    warming_up = (x.rho_t <= 4) & rectify
    gain = where(warming_up, 1, where(rectify, rectifier(x.rho_t, x.rho_inf), 1) / first)
    x.param -= lr * gain * (x.exp_avg / where(warming_up, 1, divisor))


@rule(*MOMENTS, Slot("max_exp_avg_sq", when="amsbound", positive=True))
def adabound(
    x: Operands,
    lr: NotNegative = 1e-3,
    betas: Betas = (0.9, 0.999),
    final_lr: NotNegative = 0.1,
    gamma: Decay = 1e-3,
    eps: NotNegative = 1e-8,
    weight_decay: NotNegative = 0,
    amsbound: Value = False,
    *,
    base_lr: Annotated[Value | None, NOT_NEGATIVE] = None,
) -> None:
    """AdaBound (arXiv:1902.09843): Adam's rates, held in bounds that close on `final_lr`.

    The bounds follow a scheduler by `lr / base_lr`; `base_lr` is the group's first rate.
    """
    assert base_lr is not None
    update_moments(x, penalised(x.grad, x.param, weight_decay), betas)
    rate = corrected_rate(x, lr, betas) / (sqrt(peak_if(amsbound, x)) + eps)
    target = final_lr * where(base_lr, lr / base_lr, 1)
    lower, upper = target * (1 - 1 / (gamma * x.step + 1)), target * (1 + 1 / (gamma * x.step))
    x.param -= minimum(maximum(rate, lower), upper) * x.exp_avg


@rule(*MOMENTS, Slot("exp_avg_lr", positive=True, wide=True))
def adamod(
    x: Operands,
    lr: NotNegative = 1e-3,
    betas: Betas = (0.9, 0.999),
    beta3: Decay = 0.999,
    eps: NotNegative = 1e-8,
    weight_decay: NotNegative = 0,
) -> None:
    """AdaMod (arXiv:1910.12249): each of Adam's rates is capped by its own moving average."""
    update_moments(x, x.grad, betas)
    rate = corrected_rate(x, lr, betas) / (sqrt(x.exp_avg_sq) + eps)
    x.exp_avg_lr = mix(x.exp_avg_lr, rate, beta3)
    x.param = x.param * (1 - lr * weight_decay) - minimum(rate, x.exp_avg_lr) * x.exp_avg


@rule(*MOMENTS, "previous_grad")
def diffgrad(
    x: Operands,
    lr: NotNegative = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: NotNegative = 1e-8,
    weight_decay: NotNegative = 0.0,
) -> None:
    """diffGrad (arXiv:1909.11015): Adam, slowed by sigmoid(|change in g|)."""
    grad = penalised(x.grad, x.param, weight_decay)
    update_moments(x, grad, betas)
    friction = 1 + exp(-abs(x.previous_grad - grad))
    x.previous_grad = grad
    x.param -= corrected_rate(x, lr, betas) * (x.exp_avg / (friction * (sqrt(x.exp_avg_sq) + eps)))


@rule(*(replace(slot, start="initial_accumulator") for slot in MOMENTS))
def yogi(
    x: Operands,
    lr: NotNegative = 1e-2,
    betas: Betas = (0.9, 0.999),
    eps: NotNegative = 1e-3,
    initial_accumulator: NotNegative = 1e-6,
    weight_decay: NotNegative = 0,
) -> None:
    """Yogi ("Adaptive Methods for Nonconvex Optimization"): v moves toward g^2 additively."""
    grad = penalised(x.grad, x.param, weight_decay)
    square = grad * grad
    x.exp_avg = mix(x.exp_avg, grad, betas[0])
    x.exp_avg_sq -= (1 - betas[1]) * (sign(x.exp_avg_sq - square) * square)
    _corrected_step(x, x.exp_avg_sq, lr, betas, eps)


QH_STATE = (*MOMENTS, Scalar("beta1_weight", plain=True), Scalar("beta2_weight", plain=True))


@rule(*QH_STATE, counts=False)
def qhadam(
    x: Operands,
    lr: NotNegative = 1e-3,
    betas: Betas = (0.9, 0.999),
    nus: Annotated[Pair, FINITE] = (1.0, 1.0),
    weight_decay: NotNegative = 0.0,
    decouple_weight_decay: Value = False,
    eps: NotNegative = 1e-8,
) -> None:
    """Quasi-hyperbolic Adam (arXiv:1810.06801): each moment is mixed with the latest gradient."""
    grad = decay(x, x.grad, weight_decay, lr, decouple_weight_decay)
    x.beta1_weight = 1 + betas[0] * x.beta1_weight
    x.beta2_weight = 1 + betas[1] * x.beta2_weight
    update_moments(x, grad, (1 - 1 / x.beta1_weight, 1 - 1 / x.beta2_weight))
    divisor = sqrt(mix(x.exp_avg_sq, grad * grad, nus[1])) + eps
    x.param -= lr * (mix(x.exp_avg, grad, nus[0]) / divisor)
