"""Rules that let the update kernel do one part of a step alone."""

import math

from .definition import Operands, Scalar, Slot, rule
from .language import Value, mix, total, where


@rule(counts=None, rateless=True, stores_grad=True)
def rewrite_grad(x: Operands) -> None:
    """Stores the clipped and shared gradient."""


@rule(counts=None)
def identity(x: Operands) -> None:
    """Leaves sync and the moving average as the only changes."""


@rule(Scalar("unused"), counts=None)
def square_sum(x: Operands) -> None:
    """Is only ever measured, for the norm of shared gradients."""
    x.unused = total(x.grad * x.grad)


@rule(Slot("slow_param", start=math.nan, wide=True), counts=None)
def pull_back(x: Operands, lookahead_alpha: Value = 0.5) -> None:
    """Lookahead's slow step. The slow weights start at the first one, and are NaN until then."""
    started = x.slow_param == x.slow_param
    x.param = x.slow_param = where(started, mix(x.param, x.slow_param, lookahead_alpha), x.param)
