"""Pieces that several rules have in common."""

from .definition import Operands, Slot
from .language import Node, Pair, Value, as_node, maximum, mix, sign, sqrt, where

MOMENTS = (Slot("exp_avg"), Slot("exp_avg_sq", positive=True))
PEAK = Slot("max_exp_avg_sq", when="amsgrad", positive=True)


def oriented(grad: Value, maximize: Value) -> Node:
    return grad * where(maximize, -1, 1)


def penalised(grad: Value, param: Value, weight_decay: Value) -> Node:
    """The gradient of the loss plus an L2 penalty. At zero decay an infinite weight adds no NaN."""
    return where(weight_decay, grad + weight_decay * param, grad)


def decay(x: Operands, grad: Value, weight_decay: Value, rate: Value, decoupled: Value) -> Node:
    """Shrinks the weight if `decoupled`, else penalises the gradient. Returns the gradient."""
    grad = penalised(grad, x.param, where(decoupled, 0, weight_decay))
    x.param = x.param * where(decoupled, 1 - rate * weight_decay, 1)
    return grad


def decayed(param: Value, factor: Value, direction: Value, cautious: Value) -> Node:
    """The weight times `factor`. If `cautious` (arXiv:2510.12402), only where a step against
    `direction` moves it toward 0."""
    return param * where(cautious, where(sign(direction) * param > 0, factor, 1), factor)


def update_moments(x: Operands, grad: Value, betas: Pair) -> None:
    x.exp_avg = mix(x.exp_avg, grad, betas[0])
    x.exp_avg_sq = mix(x.exp_avg_sq, grad * grad, betas[1])


def corrections(x: Operands, betas: Pair) -> tuple[Node, Node]:
    """The total weight that each moving average has gathered since its start at zero."""
    return 1 - betas[0] ** x.step, 1 - betas[1] ** x.step


def corrected_rate(x: Operands, lr: Value, betas: Pair) -> Node:
    """Both bias corrections folded into the rate, which leaves `eps` uncorrected."""
    first, second = corrections(x, betas)
    return lr * sqrt(second) / first


def peak_if(amsgrad: Value, x: Operands) -> Node:
    """The second moment, or under AMSGrad the largest that it has been."""
    x.max_exp_avg_sq = maximum(x.max_exp_avg_sq, x.exp_avg_sq)
    return where(amsgrad, x.max_exp_avg_sq, x.exp_avg_sq)


def average_lengths(x: Operands, beta2: Value) -> tuple[Node, Node]:
    """RAdam's rho: how many samples the second moment spans now, and in the limit."""
    limit = as_node(2 / (1 - beta2) - 1)
    remaining = beta2**x.step
    return limit - 2 * x.step * remaining / (1 - remaining), limit


def rectifier(rho: Value, limit: Value) -> Node:
    return sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))


def rectified_step(x: Operands, rate: Value, adaptive: Node, gain: Value, eps: Value) -> None:
    """Plain momentum until the second moment is `adaptive` enough to divide by."""
    divisor = where(adaptive, sqrt(x.exp_avg_sq) + eps, 1)
    x.param -= rate * where(adaptive, gain, 1) * (x.exp_avg / divisor)


def damped(x: Operands, buffer: Value, grad: Value, momentum: Value, dampening: Value) -> Node:
    """Heavy-ball momentum that takes its first gradient whole. The buffer starts at zero."""
    weight = where((x.step == 1) | (momentum == 0), 1, 1 - dampening)
    return momentum * buffer + weight * grad
