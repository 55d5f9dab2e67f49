"""What an optimizer asks of one step."""

from collections.abc import Sequence
from enum import IntEnum, auto
from typing import NamedTuple

from torch import Tensor


class Action(IntEnum):
    UPDATE = auto()
    CLIP = auto()
    SHARE = auto()
    SYNC = auto()
    PULL_BACK = auto()
    """Lookahead's slow step alone."""


class Schedule(NamedTuple):
    """A population's part of the policy's `Header`, in its order."""

    sharing_ratio: float = 0.0
    share_every: int = 1
    share_sum: bool = False
    sync_ratio: float = 0.0
    sync_every: int = 0
    slow_every: int = 0
    warmup: int = 0
    cosine_length: int = 0


class Request(NamedTuple):
    action: Action
    limits: Sequence[float | None] = (None,)
    """On each model's gradient norm."""
    grad_scale: Tensor | float = 1.0
    found_inf: Tensor | float = 0.0
    averages: bool = True
    skips: bool = True
    """Whether a clipped model whose norm is not finite is left as it is."""
    weights: Sequence[float] = (1.0,)
    update: int = 0
    """A population's number for this update; negative to count on the device."""
    schedule: Schedule = Schedule()
    salt: int = 0


class Outline(NamedTuple):
    """All that the host knows of a step which bears on its launches. Each has its own list."""

    action: Action
    clips: bool
    shares: bool
    syncs: bool
    pulls_back: bool
    unscales: bool
    """Writes the unscaled gradients back."""
    meets_ranks: bool
    mixed_grads: bool
    averages: bool
