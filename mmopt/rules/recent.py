"""Lion, AdEMAMix and schedule-free AdamW."""

from typing import Annotated

from .definition import Operands, Scalar, Slot, rule
from .language import Node, Pair, Value, exp, log, maximum, minimum, mix, sign, sqrt, truth, where
from .parts import decayed, penalised
from .ranges import DECAY, FRACTION, NOT_NEGATIVE, Betas, Finite, NotNegative


def _progress(x: Operands, steps: Value) -> Node:
    """From 0 to 1 over that many steps."""
    return where(x.step < steps, x.step / steps, 1)


@rule("exp_avg", counts=False)
def lion(
    x: Operands,
    lr: NotNegative = 1e-4,
    betas: Annotated[Pair, FRACTION] = (0.9, 0.99),
    weight_decay: NotNegative = 0.0,
    decoupled_weight_decay: Value = False,
    *,
    cautious_decay: Value = False,
    base_lr: Annotated[Value | None, NOT_NEGATIVE] = None,
) -> None:
    """Lion (arXiv:2302.06675), as `lion_pytorch.Lion`.

    p -= lr (sign(b1 m + (1 - b1) g) + decay p);  m = b2 m + (1 - b2) g
    `decoupled_weight_decay` divides the decay by `base_lr`, the rate given to the constructor.
    With `cautious_decay` an element decays only where its update already moves it toward 0.
    """
    assert base_lr is not None
    factor = 1 - lr * weight_decay / where(truth(base_lr) & decoupled_weight_decay, base_lr, 1)
    direction = mix(x.exp_avg, x.grad, betas[0])
    x.param = decayed(x.param, factor, direction, cautious_decay) - lr * sign(direction)
    x.exp_avg = mix(x.exp_avg, x.grad, betas[1])


@rule("exp_avg_fast", Slot("exp_avg_slow", wide=True), Slot("exp_avg_sq", positive=True))
def ademamix(
    x: Operands,
    lr: NotNegative = 1e-3,
    betas: Annotated[tuple[Value, Value, Value], DECAY] = (0.9, 0.999, 0.9999),
    alpha: NotNegative = 5.0,
    beta3_warmup: NotNegative = 0,
    alpha_warmup: NotNegative = 0,
    eps: NotNegative = 1e-8,
    weight_decay: NotNegative = 0,
) -> None:
    """AdEMAMix (arXiv:2409.03137): AdamW, with a second, very slow average of gradients.

    p -= lr ((m1 / (1 - b1^t) + alpha m2) / (sqrt(v / (1 - b2^t)) + eps) + decay p)
    Over their warm-ups, in steps, alpha grows from 0, and m2's half-life from m1's, both linearly.
    """
    beta1, beta2, beta3 = betas
    grown = _progress(x, beta3_warmup)
    beta3 = minimum(where(grown < 1, exp(1 / mix(1 / log(beta3), 1 / log(beta1), grown)), 1), beta3)
    x.exp_avg_fast = mix(x.exp_avg_fast, x.grad, beta1)
    x.exp_avg_slow = mix(x.exp_avg_slow, x.grad, beta3)
    x.exp_avg_sq = mix(x.exp_avg_sq, x.grad * x.grad, beta2)
    mixture = x.exp_avg_fast / (1 - beta1**x.step)
    mixture += alpha * _progress(x, alpha_warmup) * x.exp_avg_slow
    x.param *= 1 - lr * weight_decay
    x.param -= lr * (mixture / (sqrt(x.exp_avg_sq / (1 - beta2**x.step)) + eps))


@rule(
    Slot("z", start="param", wide=True),
    Slot("exp_avg_sq", positive=True),
    Scalar("lr_max"),
    Scalar("weight_sum"),
    extras={"train_mode": True},
    refuses={"betas[0] must be above 0, as eval() divides by it": lambda g: not g["betas"][0]},
)
def adamwschedulefree(
    x: Operands,
    lr: NotNegative = 0.0025,
    betas: Betas = (0.9, 0.999),
    eps: NotNegative = 1e-8,
    weight_decay: NotNegative = 0,
    warmup_steps: NotNegative = 0,
    r: Finite = 0.0,
    weight_lr_power: Finite = 2.0,
) -> None:
    """Schedule-free AdamW (arXiv:2405.15682), as `schedulefree.AdamWScheduleFree`.

    z takes the steps, and the model to keep is a weighted mean of all z so far. The parameter is
    b1 mean + (1 - b1) z while it trains: call `eval()` before you evaluate or save the model, and
    `train()` before the next step.
    """
    rate = lr * _progress(x, warmup_steps)
    x.lr_max = maximum(x.lr_max, rate)
    weight = where(lr, x.step**r * x.lr_max**weight_lr_power, 0)
    x.weight_sum += weight
    share = where(x.weight_sum, weight / x.weight_sum, 0)
    x.exp_avg_sq = mix(x.exp_avg_sq, x.grad * x.grad, betas[1])
    update = x.grad / (sqrt(x.exp_avg_sq / (1 - betas[1] ** x.step)) + eps)
    update = penalised(update, x.param, weight_decay)
    x.param += share * (x.z - x.param) - rate * (1 - betas[0] * (1 - share)) * update
    x.z -= rate * update
