"""Prodigy: Adam with a step size that it estimates from how far the weights have come."""

import math
from typing import Annotated, Any

from .definition import Group, ModelScalar, Operands, Slot, rule
from .language import Node, Value, minimum, sqrt, total, where
from .parts import MOMENTS, penalised
from .ranges import ABSENT, DECAY, Betas, Limit, NotNegative, OrNone, Positive, Range

_EVERY_ELEMENT = Range("1, as the kernels sample nothing (state_dtype saves memory instead)", 1, 1)


def from_prodigyopt(saved: Group, group: Group) -> dict[str, Any]:
    """It keeps `s` and `p0` flat, one 0 for a `p0` of zeros, and no `exp_avg` if betas[0] is 0."""
    if group["slice_p"] != 1:
        raise ValueError("cannot load a checkpoint with slice_p: load only the model's weights")
    entries = dict(saved)
    s, p0, like = (entries.get(key, ...) for key in ("s", "p0", "exp_avg_sq"))
    if not (hasattr(s, "shape") and hasattr(p0, "shape") and hasattr(like, "shape")):
        return entries  # The loader says what is wrong with these.
    for key in ("s", "p0"):
        if (value := entries[key]).shape != like.shape and value.shape == (like.numel(),):
            entries[key] = value.reshape(like.shape)
    if p0.ndim < s.ndim and not p0.any():
        entries["p0"] = p0.new_zeros(like.shape)
    if not group["betas"][0] and "exp_avg" not in entries:
        entries["exp_avg"] = s.new_zeros(like.shape)
    return entries


def _larger(old: Value, new: Node) -> Node:
    return where(new > old, new, old)


@rule(
    *MOMENTS,
    Slot("s", wide=True),
    Slot("p0", start="param"),
    *(ModelScalar(key, start="d0") for key in ("d", "d_max", "d_hat")),
    *(ModelScalar(key) for key in ("d_numerator", "d_denom", "k")),
    refuses={
        "leave out fsdp_in_use: Prodigy adds its sums over the ranks by itself under fully_shard "
        "and ZeroRedundancyOptimizer, and supports no other sharding": lambda g: g["fsdp_in_use"]
    },
)
def prodigy(
    x: Operands,
    lr: NotNegative = 1.0,
    betas: Betas = (0.9, 0.999),
    beta3: Annotated[Value | None, DECAY, OrNone()] = None,
    eps: Positive = 1e-8,
    weight_decay: NotNegative = 0,
    decouple: Value = True,
    use_bias_correction: Value = False,
    safeguard_warmup: Value = False,
    d0: Positive = 1e-6,
    d_coef: Positive = 1.0,
    growth_rate: Limit = math.inf,
    fsdp_in_use: Value = False,
    slice_p: Annotated[Value, _EVERY_ELEMENT] = 1,
) -> None:
    """Prodigy (arXiv:2306.06101), as `prodigyopt.Prodigy`. Leave `lr` at 1.

    m = b1 m + (1 - b1) d g;  v = b2 v + (1 - b2) (d g)^2;  p -= d lr m / (sqrt(v) + d eps)
    r = b3 r + w <g, p0 - p>;  s = b3 s + w g;  d = max(d, d_coef r / |s|_1);  w = lr d^2 / d0
    The product and the norm run over the whole model. Each group shows `d` as a 0-d tensor.
    """
    assert beta3 is not None
    (beta1, beta2), d, trains = betas, x.d, lr > 0
    beta3 = where(beta3 == ABSENT, sqrt(beta2), beta3)
    correction = sqrt(1 - beta2 ** (x.k + 1)) / (1 - beta1 ** (x.k + 1))
    rate = d * lr * where(use_bias_correction, correction, 1)
    grad = where(trains, penalised(x.grad, x.param, where(decouple, 0, weight_decay)), 0)

    x.s = where(trains, beta3, 1) * x.s + d / d0 * where(safeguard_warmup, d, rate) * grad
    numerator = beta3 * x.d_numerator + total(d / d0 * rate * grad * (x.p0 - x.param))
    denominator = total(where(trains, abs(x.s), 0))
    d_hat = d_coef * numerator / denominator
    d_max = _larger(x.d_max, d_hat)
    new_d = minimum(d_max, where(d == d0, _larger(d, d_hat), d) * growth_rate)
    estimate = {"d": new_d, "d_max": d_max, "d_hat": d_hat, "k": x.k + 1}
    estimate |= {"d_numerator": numerator, "d_denom": denominator}
    for key, value in estimate.items():  # A step whose sums are 0 or not finite says nothing of d.
        setattr(x, key, where(d_hat - d_hat == 0, value, getattr(x, key)))

    # With no momentum, prodigyopt scales the gradient by the new d.
    x.exp_avg = where(trains, beta1, 1) * x.exp_avg + where(beta1, d * (1 - beta1), x.d) * grad
    x.exp_avg_sq = where(trains, beta2, 1) * x.exp_avg_sq + d * d * (1 - beta2) * grad * grad
    rate = where(denominator, rate, 0)
    x.param *= 1 - rate * where(decouple, weight_decay, 0)
    x.param -= rate * (x.exp_avg / (sqrt(x.exp_avg_sq) + x.d * eps))
