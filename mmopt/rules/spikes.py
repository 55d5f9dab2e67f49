"""Clips each tensor's gradient against its own history, after AdaGC (arXiv:2502.11034).

This stage only measures. It leaves a factor in the state, which the update then applies.
"""

from .definition import Operands, Scalar, rule
from .language import Value, minimum, sqrt, total, where
from .ranges import Range

DEFAULT_LIMIT = 1.25
"""With spikes, a small GPT ends 1.3% above a global clip's held-out loss. At 2 it is 2.3%."""
LIMITS = Range("a finite number above 1, or None", 1, excludes=(1, float("inf")))
FACTOR, SKIPS = "spike_factor", "spike_skips"
_DECAY = 0.98
_LASTING = 3
"""From this many clipped steps in a row, the rise is taken to last, as from LoRA's zero start."""


@rule(Scalar(FACTOR), Scalar("spike_norm"), Scalar("spike_run"), Scalar(SKIPS), counts=None)
def find_spikes(x: Operands, clip_spikes: Value = DEFAULT_LIMIT) -> None:
    """A negative factor says that the norm is not finite, and for how many steps in a row."""
    norm = sqrt(total(x.grad * x.grad))
    is_finite = norm - norm == 0
    usual = where(x.spike_norm > 0, x.spike_norm, norm)
    limit = clip_spikes * usual
    run = where(norm > limit, x.spike_run + 1, 0)
    keep = where(run >= _LASTING, 0, _DECAY)
    # A gradient of 0 says nothing of the next one's size. If it counted, the history of an expert
    # that is seldom chosen would fall to 0, and its gradients with it.
    counts = is_finite & (norm > 0)
    x.spike_norm = where(counts, keep * usual + (1 - keep) * minimum(norm, limit), x.spike_norm)
    x.spike_run = where(counts, run, x.spike_run)
    x.spike_skips = where(is_finite, x.spike_skips, x.spike_skips + 1)
    clip = where(norm > limit, limit / norm, 1)
    x.spike_factor = where(is_finite, clip, minimum(x.spike_factor, 0) - 1)
