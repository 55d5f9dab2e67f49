"""The Rangers (Less Wright): an Adam variant with Lookahead (arXiv:1907.08610) built in."""

from typing import Annotated, Literal

from .adam import QH_STATE, qhadam
from .definition import Operands, Slot, rule
from .language import Pair, Value, divides, exp, log, mix, sqrt, where
from .parts import (
    MOMENTS,
    PEAK,
    average_lengths,
    corrected_rate,
    corrections,
    peak_if,
    rectified_step,
    rectifier,
    update_moments,
)
from .ranges import FINITE, Betas, Count, Finite, Fraction, NotNegative, Positive

_SLOW = Slot("slow_buffer", start="param", wide=True)


def _look_ahead(x: Operands, k: Value, alpha: Value) -> None:
    due = divides(k, x.step)
    x.slow_buffer = where(due, x.slow_buffer + alpha * (x.param - x.slow_buffer), x.slow_buffer)
    x.param = where(due, x.slow_buffer, x.param)


@rule(*MOMENTS, _SLOW, extras={"step_counter": 0})
def ranger(
    x: Operands,
    lr: NotNegative = 1e-3,
    alpha: Fraction = 0.5,
    k: Count = 6,
    N_sma_threshhold: Finite = 5,
    betas: Betas = (0.95, 0.999),
    eps: NotNegative = 1e-5,
    weight_decay: NotNegative = 0,
) -> None:
    """RAdam (arXiv:1908.03265) with Lookahead (arXiv:1907.08610)."""
    update_moments(x, x.grad, betas)
    x.param *= 1 - lr * weight_decay
    first, second = corrections(x, betas)
    rho, limit = average_lengths(x, betas[1])
    rectified_step(x, lr / first, rho > N_sma_threshhold, sqrt(second) * rectifier(rho, limit), eps)
    _look_ahead(x, k, alpha)


@rule(*QH_STATE, _SLOW)
def rangerqh(
    x: Operands,
    lr: NotNegative = 1e-3,
    betas: Betas = (0.9, 0.999),
    nus: Annotated[Pair, FINITE] = (0.7, 1.0),
    weight_decay: NotNegative = 0.0,
    k: Count = 6,
    alpha: Fraction = 0.5,
    decouple_weight_decay: Value = False,
    eps: NotNegative = 1e-8,
) -> None:
    """Quasi-hyperbolic Adam (arXiv:1810.06801) with Lookahead (arXiv:1907.08610)."""
    # torch_optimizer starts the slow weights after the first decay.
    x.slow_buffer *= where((x.step == 1) & decouple_weight_decay, 1 - lr * weight_decay, 1)
    qhadam.formula(x, lr, betas, nus, weight_decay, decouple_weight_decay, eps)
    _look_ahead(x, k, alpha)


@rule(*MOMENTS, PEAK, _SLOW, extras={"step_counter": 0})
def rangerva(
    x: Operands,
    lr: NotNegative = 1e-3,
    alpha: Fraction = 0.5,
    k: Count = 6,
    n_sma_threshhold: Finite = 5,
    betas: Betas = (0.95, 0.999),
    eps: NotNegative = 1e-5,
    weight_decay: NotNegative = 0,
    amsgrad: Value = True,
    transformer: str = "softplus",
    smooth: Positive = 50,
    grad_transformer: Literal["square", "abs"] = "square",
) -> None:
    """Adam with a softplus in place of `eps`, and Lookahead (arXiv:1907.08610).

    As in torch_optimizer, v is averaged twice per step, nothing is rectified, and any other
    `transformer` applies the rate twice.
    """
    squared, softened = grad_transformer == "square", transformer == "softplus"
    update_moments(x, x.grad, betas)
    x.exp_avg_sq = mix(x.exp_avg_sq, where(squared, x.grad * x.grad, abs(x.grad)), betas[1])
    peak = peak_if(amsgrad, x)
    root = sqrt(where(softened, peak, x.exp_avg_sq))
    size = where(squared, root, peak)
    softplus = size + log(1 + exp(-smooth * size)) / smooth
    rate = corrected_rate(x, lr, betas) * where(softened, 1, lr)
    x.param *= 1 - lr * weight_decay
    x.param -= rate * (x.exp_avg / where(softened, softplus, root + eps))
    _look_ahead(x, k, alpha)
