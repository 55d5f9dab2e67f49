"""Rules that let the update kernel do one part of a step alone."""

from .definition import Operands, Slot, rule
from .language import Value, mix


@rule(counts=None, rateless=True, stores_grad=True)
def rewrite_grad(x: Operands) -> None:
    """Stores the clipped and shared gradient."""
    x.grad *= 1


@rule(counts=None)
def identity(x: Operands) -> None:
    """Leaves sync as the only change."""


@rule(Slot("slow_param", start="param"), counts=None)
def pull_back(x: Operands, lookahead_alpha: Value = 0.5) -> None:
    """Lookahead's slow step."""
    x.param = x.slow_param = mix(x.param, x.slow_param, lookahead_alpha)
