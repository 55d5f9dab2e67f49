"""SGD, and the rules that change its momentum."""

from typing import Literal

from .definition import Operands, Slot, rule
from .language import Value, mix, where
from .parts import damped, decay, oriented, penalised
from .ranges import Finite, NotNegative, Positive

_BUFFER = Slot("momentum_buffer", when="momentum")
_NESTEROV = {
    "Nesterov momentum requires a momentum and zero dampening": lambda g: (
        g["nesterov"] and (not g["momentum"] or g["dampening"])
    )
}


@rule(
    _BUFFER,
    counts=("momentum", "dampening"),
    refuses=_NESTEROV,
    sparse=lambda group: not (group["momentum"] or group["weight_decay"]),
)
def sgd(
    x: Operands,
    lr: NotNegative = 1e-3,
    momentum: NotNegative = 0,
    dampening: Finite = 0,
    weight_decay: NotNegative = 0,
    nesterov: Value = False,
    *,
    maximize: Value = False,
) -> None:
    """Gradient descent with heavy-ball or Nesterov momentum, as `torch.optim.SGD`."""
    grad = penalised(oriented(x.grad, maximize), x.param, weight_decay)
    x.momentum_buffer = damped(x, x.momentum_buffer, grad, momentum, dampening)
    direction = where(nesterov, grad + momentum * x.momentum_buffer, x.momentum_buffer)
    x.param -= lr * where(momentum, direction, grad)


@rule(_BUFFER, counts=("momentum", "dampening"), refuses=_NESTEROV)
def sgdw(
    x: Operands,
    lr: NotNegative = 1e-3,
    momentum: NotNegative = 0.0,
    dampening: Finite = 0.0,
    weight_decay: NotNegative = 0.0,
    nesterov: Value = False,
) -> None:
    """SGD with decoupled weight decay (arXiv:1711.05101).

    The weight decays as in the paper; torch_optimizer subtracts a constant from it instead.
    """
    x.param *= 1 - lr * weight_decay
    sgd.formula(x, lr, momentum, dampening, 0, nesterov)


@rule("momentum_buffer", counts=False)
def qhm(
    x: Operands,
    lr: NotNegative = 1e-3,
    momentum: NotNegative = 0.0,
    nu: Finite = 0.7,
    weight_decay: NotNegative = 0.0,
    weight_decay_type: Literal["grad", "direct"] = "grad",
) -> None:
    """Quasi-hyperbolic momentum (arXiv:1810.06801): a mix of the momentum and the gradient."""
    grad = decay(x, x.grad, weight_decay, lr, weight_decay_type == "direct")
    x.momentum_buffer = mix(x.momentum_buffer, grad, momentum)
    x.param -= lr * mix(x.momentum_buffer, grad, nu)


@rule(
    *(Slot(key, when="momentum") for key in ("i_buffer", "grad_buffer", "d_buffer")),
    counts=("momentum",),
)
def pid(
    x: Operands,
    lr: NotNegative = 1e-3,
    momentum: NotNegative = 0.0,
    dampening: Finite = 0,
    weight_decay: NotNegative = 0.0,
    integral: NotNegative = 5.0,
    derivative: NotNegative = 10.0,
) -> None:
    """PID ("A PID Controller Approach for Stochastic Optimization of Deep Networks").

    As in torch_optimizer, the derivative term takes the first gradient to be zero.
    """
    grad = penalised(x.grad, x.param, weight_decay)
    x.i_buffer = damped(x, x.i_buffer, grad, momentum, dampening)
    latest = where(x.step == 1, 0, grad)
    x.d_buffer = mix(x.d_buffer, latest - x.grad_buffer, momentum)
    x.grad_buffer = latest
    x.param -= lr * where(momentum, grad + integral * x.i_buffer + derivative * x.d_buffer, grad)


@rule(Slot("momentum_buffer", start="param", wide=True), counts=False)
def accsgd(
    x: Operands,
    lr: NotNegative = 1e-3,
    kappa: Positive = 1000.0,
    xi: NotNegative = 10.0,
    small_const: Positive = 0.7,
    weight_decay: NotNegative = 0,
) -> None:
    """Accelerated SGD (arXiv:1803.05591): a short step, mixed with an average of long ones."""
    grad = penalised(x.grad, x.param, weight_decay)
    beta = small_const * small_const * xi / kappa
    x.momentum_buffer = mix(x.param - lr * kappa / small_const * grad, x.momentum_buffer, beta)
    x.param = mix(x.param - lr * grad, x.momentum_buffer, small_const / (small_const + beta))
