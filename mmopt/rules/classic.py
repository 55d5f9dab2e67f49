"""The other per-element rules of torch.optim, with its state keys and its order of operations."""

from typing import Annotated

from .definition import Operands, Scalar, Slot, rule
from .language import Pair, Value, maximum, minimum, mix, sign, sqrt, where
from .parts import MOMENTS, corrections, decay, oriented, penalised, update_moments
from .ranges import POSITIVE, Betas, Finite, Fraction, NotNegative


@rule(
    Slot("square_avg", positive=True),
    Slot("acc_delta", positive=True, wide=True),
    narrow_count=True,
)
def adadelta(
    x: Operands,
    lr: NotNegative = 1.0,
    rho: Fraction = 0.9,
    eps: NotNegative = 1e-6,
    weight_decay: NotNegative = 0,
    *,
    maximize: Value = False,
) -> None:
    """Adadelta (arXiv:1212.5701), as `torch.optim.Adadelta`: g rms(past steps) / rms(g)."""
    grad = penalised(oriented(x.grad, maximize), x.param, weight_decay)
    x.square_avg = mix(x.square_avg, grad * grad, rho)
    delta = sqrt((x.acc_delta + eps) / (x.square_avg + eps)) * grad
    x.acc_delta = mix(x.acc_delta, delta * delta, rho)
    x.param -= lr * delta


@rule(
    Slot("sum", start="initial_accumulator_value", positive=True, wide=True),
    narrow_count=True,
    sparse=lambda group: not group["weight_decay"],
)
def adagrad(
    x: Operands,
    lr: NotNegative = 1e-2,
    lr_decay: NotNegative = 0,
    weight_decay: NotNegative = 0,
    initial_accumulator_value: NotNegative = 0,
    eps: NotNegative = 1e-10,
    *,
    maximize: Value = False,
) -> None:
    """Adagrad (Duchi, Hazan and Singer), as `torch.optim.Adagrad`: g / sqrt(the sum of g^2)."""
    grad = penalised(oriented(x.grad, maximize), x.param, weight_decay)
    x.sum += grad * grad
    x.param -= lr / (1 + (x.step - 1) * lr_decay) * (grad / (sqrt(x.sum) + eps))


# With no square root, the divisor's codes reach far below the smallest that the average rounds to.
@rule(Slot("exp_avg", wide=True), Slot("exp_inf", positive=True), narrow_count=True)
def adamax(
    x: Operands,
    lr: NotNegative = 2e-3,
    betas: Betas = (0.9, 0.999),
    eps: NotNegative = 1e-8,
    weight_decay: NotNegative = 0,
    *,
    maximize: Value = False,
) -> None:
    """Adamax (arXiv:1412.6980), as `torch.optim.Adamax`: Adam, over a decaying peak of |g|."""
    grad = penalised(oriented(x.grad, maximize), x.param, weight_decay)
    x.exp_avg = mix(x.exp_avg, grad, betas[0])
    x.exp_inf = maximum(betas[1] * x.exp_inf, abs(grad) + eps)
    x.param -= lr / (1 - betas[0] ** x.step) * (x.exp_avg / x.exp_inf)


@rule(Slot("ax", wide=True), Scalar("eta"), Scalar("mu", start=1), narrow_count=True)
def asgd(
    x: Operands,
    lr: NotNegative = 1e-2,
    lambd: Finite = 1e-4,
    alpha: Finite = 0.75,
    t0: Value = 1e6,
    weight_decay: NotNegative = 0,
    *,
    maximize: Value = False,
) -> None:
    """Averaged SGD (Polyak and Juditsky), as `torch.optim.ASGD`. `ax` is the mean after `t0`.

    As in torch, each step takes the rate `eta` that the one before it worked out.
    """
    grad = penalised(oriented(x.grad, maximize), x.param, weight_decay)
    eta = where((x.step == 1) | (lr == 0), lr, x.eta)
    x.param = x.param * (1 - lambd * eta) - eta * grad
    x.ax = where(x.mu == 1, x.param, x.ax + x.mu * (x.param - x.ax))
    x.eta = lr / (1 + lambd * lr * x.step) ** alpha
    x.mu = 1 / maximum(x.step - t0, 1)


@rule(*MOMENTS, Scalar("mu_product", start=1), narrow_count=True)
def nadam(
    x: Operands,
    lr: NotNegative = 2e-3,
    betas: Betas = (0.9, 0.999),
    eps: NotNegative = 1e-8,
    weight_decay: NotNegative = 0,
    momentum_decay: NotNegative = 4e-3,
    decoupled_weight_decay: Value = False,
    *,
    maximize: Value = False,
) -> None:
    """NAdam (Dozat), as `torch.optim.NAdam`: Adam with Nesterov's momentum, which warms up."""
    grad = decay(x, oriented(x.grad, maximize), weight_decay, lr, decoupled_weight_decay)
    update_moments(x, grad, betas)
    mu, next_mu = (betas[0] * (1 - 0.96 ** (t * momentum_decay) / 2) for t in (x.step, x.step + 1))
    x.mu_product *= mu
    ahead = (1 - mu) / (1 - x.mu_product) * grad
    ahead += next_mu / (1 - x.mu_product * next_mu) * x.exp_avg
    x.param -= lr * (ahead / (sqrt(x.exp_avg_sq / corrections(x, betas)[1]) + eps))


# The variance is the difference of two slots, and must not go negative.
@rule(
    Slot("square_avg", positive=True, wide="centered"),
    Slot("momentum_buffer", when="momentum"),
    Slot("grad_avg", when="centered", wide=True),
    narrow_count=True,
)
def rmsprop(
    x: Operands,
    lr: NotNegative = 1e-2,
    alpha: NotNegative = 0.99,
    eps: NotNegative = 1e-8,
    weight_decay: NotNegative = 0,
    momentum: NotNegative = 0,
    centered: Value = False,
    *,
    maximize: Value = False,
) -> None:
    """RMSprop (Hinton; centered, arXiv:1308.0850), as `torch.optim.RMSprop`: g / rms(g)."""
    grad = penalised(oriented(x.grad, maximize), x.param, weight_decay)
    x.square_avg = mix(x.square_avg, grad * grad, alpha)
    x.grad_avg = mix(x.grad_avg, grad, alpha)
    spread = sqrt(where(centered, x.square_avg - x.grad_avg * x.grad_avg, x.square_avg))
    update = grad / (spread + eps)
    x.momentum_buffer = momentum * x.momentum_buffer + update
    x.param -= lr * where(momentum, x.momentum_buffer, update)


@rule(
    Slot("prev", wide=True),  # only its sign counts, which rounding to 0 would lose
    Slot("step_size", start="lr", positive=True, wide=True),
    narrow_count=True,
    rateless=True,
    refuses={
        "etas must be one below 1 and one above": lambda g: not g["etas"][0] < 1 < g["etas"][1]
    },
)
def rprop(
    x: Operands,
    lr: NotNegative = 1e-2,
    etas: Annotated[Pair, POSITIVE] = (0.5, 1.2),
    step_sizes: Pair = (1e-6, 50),
    *,
    maximize: Value = False,
) -> None:
    """Rprop (Riedmiller and Braun), as `torch.optim.Rprop`. `lr` is only the first step size.

    Each weight's step grows while its gradient keeps its sign, and shrinks when it does not.
    """
    grad = oriented(x.grad, maximize)
    agreement = grad * x.prev
    turned = agreement < 0
    factor = where(turned, etas[0], where(agreement > 0, etas[1], 1))
    x.step_size = minimum(maximum(x.step_size * factor, step_sizes[0]), step_sizes[1])
    x.prev = where(turned, 0, grad)
    x.param -= sign(x.prev) * x.step_size
