"""A2Grad (arXiv:1810.00553). Its three forms differ in how they average the gradient's variance."""

from typing import Annotated

from .definition import Operands, Scalar, Slot, rule
from .language import Node, Value, maximum, mix, sqrt, total, where
from .ranges import NOT_NEGATIVE, Fraction, NotNegative

_STATE = (
    Slot("avg_grad", wide=True),
    Slot("x_k", start="param", wide=True),
    Scalar("alpha_k", start=1, plain=True),
    Scalar("v_k", plain=True),
)


def _deviation(x: Operands) -> Node:
    """Updates the mean gradient, and returns this gradient's squared distance from it."""
    x.avg_grad = mix(x.grad, x.avg_grad, 1 / x.step)
    return total((x.grad - x.avg_grad) ** 2)


def _accelerate(x: Operands, variance: Node, beta: Value, lips: Value) -> None:
    rate = 1 / (2 * lips / x.step + beta * sqrt(variance))
    alpha = 2 / (x.step + 2)
    x.x_k -= rate * x.grad
    x.param -= x.alpha_k * rate * x.grad
    x.param += alpha * (x.x_k - x.param)  # unlike `mix`, exact where the two are equal
    x.alpha_k = alpha


@rule(*_STATE, rateless=True)
def a2graduni(
    x: Operands,
    lr: Annotated[Value | None, NOT_NEGATIVE] = None,
    beta: NotNegative = 10,
    lips: NotNegative = 10,
) -> None:
    """A2Grad (arXiv:1810.00553), weighting all past deviations equally."""
    x.v_k += _deviation(x)
    _accelerate(x, x.v_k, beta, lips)


@rule(*_STATE, rateless=True)
def a2gradinc(
    x: Operands,
    lr: Annotated[Value | None, NOT_NEGATIVE] = None,
    beta: NotNegative = 10,
    lips: NotNegative = 10,
) -> None:
    """A2Grad (arXiv:1810.00553), weighting past deviations by the square of their step."""
    x.v_k = x.v_k * (1 - 1 / x.step) ** 2 + _deviation(x)
    _accelerate(x, x.v_k, beta, lips)


@rule(*_STATE, Scalar("v_kk", plain=True), rateless=True)
def a2gradexp(
    x: Operands,
    lr: Annotated[Value | None, NOT_NEGATIVE] = None,
    beta: NotNegative = 10,
    lips: NotNegative = 10,
    rho: Fraction = 0.5,
) -> None:
    """A2Grad (arXiv:1810.00553), with the peak of a moving average of deviations."""
    x.v_kk = mix(x.v_kk, _deviation(x), where(x.step == 1, 0, rho))
    x.v_k = maximum(x.v_k, x.v_kk)
    _accelerate(x, x.step * x.v_k, beta, lips)
