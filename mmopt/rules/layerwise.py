"""Rules that scale a step by sums over each tensor."""

from typing import Annotated

from .definition import Operands, Scalar, Slot, rule
from .language import Node, Value, maximum, minimum, mix, sqrt, total, where
from .parts import MOMENTS, corrected_rate, corrections, peak_if, penalised, update_moments
from .ranges import NOT_NEGATIVE, Betas, Decay, Limit, NotNegative, Range


def _norm(value: Node) -> Node:
    return sqrt(total(value * value))


def _trust_ratio(weight_norm: Node, update_norm: Node) -> Node:
    return where((weight_norm == 0) | (update_norm == 0), 1, weight_norm / update_norm)


@rule(*MOMENTS, Scalar("weight_norm"), Scalar("adam_norm"), Scalar("trust_ratio"))
def lamb(
    x: Operands,
    lr: NotNegative = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: NotNegative = 1e-6,
    weight_decay: NotNegative = 0,
    clamp_value: Annotated[Value, Range("a number that is not negative", 0, excludes=())] = 10,
    adam: Value = False,
    debias: Value = False,
) -> None:
    """LAMB (arXiv:1904.00962), as in torch_optimizer: Adam's step, scaled by |p| / |step|.

    Unlike the paper it has no bias correction unless `debias`, and caps |p| at `clamp_value`.
    """
    update_moments(x, x.grad, betas)
    update = penalised(x.exp_avg / (sqrt(x.exp_avg_sq) + eps), x.param, weight_decay)
    x.weight_norm = minimum(_norm(x.param), clamp_value)
    x.adam_norm = _norm(update)
    x.trust_ratio = _trust_ratio(x.weight_norm, x.adam_norm)
    rate = where(debias, corrected_rate(x, lr, betas), lr)
    x.param -= rate * where(adam, 1, x.trust_ratio) * update


@rule(*MOMENTS, refuses={"amsgrad=True: FusedLAMB has no AMSGrad variant": lambda g: g["amsgrad"]})
def fusedlamb(
    x: Operands,
    lr: NotNegative = 1e-3,
    bias_correction: Value = True,
    betas: Betas = (0.9, 0.999),
    eps: NotNegative = 1e-6,
    weight_decay: NotNegative = 0.01,
    amsgrad: Value = False,
    adam_w_mode: Value = True,
    grad_averaging: Value = True,
    set_grad_none: Value = True,
    max_grad_norm: Limit = 1.0,
    use_nvlamb: Value = False,
) -> None:
    """LAMB (arXiv:1904.00962), as `apex.optimizers.FusedLAMB`.

    All gradients are clipped together to `max_grad_norm`, and a tensor without weight decay takes
    no trust ratio unless `use_nvlamb`.
    """
    clip = where(x.grad_norm > max_grad_norm, max_grad_norm / x.grad_norm, 1)
    first_part = where(clip < 2.0**-100, 2.0**-100, 1)  # or float32 could not hold the factor
    grad = x.grad * first_part * (clip / first_part)
    grad = penalised(grad, x.param, where(adam_w_mode, 0, weight_decay))
    x.exp_avg = betas[0] * x.exp_avg + where(grad_averaging, 1 - betas[0], 1) * grad
    x.exp_avg_sq = mix(x.exp_avg_sq, grad * grad, betas[1])
    first, second = (where(bias_correction, weight, 1) for weight in corrections(x, betas))
    update = x.exp_avg / first / (sqrt(x.exp_avg_sq / second) + eps)
    update = penalised(update, x.param, where(adam_w_mode, weight_decay, 0))
    trust = _trust_ratio(_norm(x.param), _norm(update))
    x.param -= lr * where(where(use_nvlamb, 1, weight_decay), trust, 1) * update


@rule("exp_avg", Scalar("exp_avg_sq"), Scalar("max_exp_avg_sq", when="amsgrad"))
def novograd(
    x: Operands,
    lr: NotNegative = 1e-3,
    betas: Betas = (0.95, 0),
    eps: NotNegative = 1e-8,
    weight_decay: NotNegative = 0,
    grad_averaging: Value = False,
    amsgrad: Value = False,
) -> None:
    """NovoGrad (arXiv:1905.11286): momentum over gradients divided by their tensor's norm."""
    square = total(x.grad * x.grad)
    x.exp_avg_sq = where(x.exp_avg_sq == 0, square, mix(x.exp_avg_sq, square, betas[1]))
    grad = penalised(x.grad / (sqrt(peak_if(amsgrad, x)) + eps), x.param, weight_decay)
    x.exp_avg = betas[0] * x.exp_avg + where(grad_averaging, 1 - betas[0], 1) * grad
    x.param -= lr * x.exp_avg


# The Hessian is a growing sum of small differences between the other two.
@rule(*(Slot(key, wide=True) for key in ("exp_avg_grad", "approx_hessian", "update")))
def apollo(
    x: Operands,
    lr: NotNegative = 1e-2,
    beta: Decay = 0.9,
    eps: NotNegative = 1e-4,
    warmup: NotNegative = 0,
    init_lr: NotNegative = 0.01,
    weight_decay: NotNegative = 0,
    *,
    base_lr: Annotated[Value | None, NOT_NEGATIVE] = None,
) -> None:
    """Apollo (arXiv:2009.13586): a quasi-Newton step with a diagonal Hessian B.

    With d the last direction, s = |d|_4 + eps and y the change in the mean gradient:
    B -= (y.d + B.d^2) d^2 / s^4. Dividing by s last lets one pass take all three sums.
    """
    assert base_lr is not None
    surprise = penalised(x.grad, x.param, weight_decay) - x.exp_avg_grad
    change = (1 - beta) / (1 - beta**x.step) * surprise
    x.exp_avg_grad += change
    square = x.update * x.update
    size = sqrt(_norm(square)) + eps
    misfit = total(change * x.update + x.approx_hessian * square)
    x.approx_hessian -= misfit / size**2 * (square / size**2)
    x.update = x.exp_avg_grad / maximum(abs(x.approx_hessian), 1)
    done = x.step - 1
    x.param -= where(done < warmup, init_lr + (base_lr - init_lr) * done / warmup, lr) * x.update
