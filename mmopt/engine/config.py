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

    def may_be_due(self, update: int) -> tuple[bool, bool, bool]:
        """Whether sharing, sync and the slow step may be due. The device has to confirm it."""

        def divides(every: int, offset: int = 0) -> bool:
            return every > 0 and (update < 0 or (update - offset) % every == 0)

        shares = self.sharing_ratio > 0 and divides(self.share_every)
        syncs = self.sync_ratio > 0 and divides(self.sync_every)
        return shares, syncs, divides(self.slow_every, 1)


class StepConfig(NamedTuple):
    action: Action
    limits: Sequence[float | None] = (None,)
    """The largest gradient norm of each model."""
    grad_scale: Tensor | float = 1.0
    found_inf: Tensor | float = 0.0
    skips: bool = True
    """Whether a clipped model whose norm is not finite is left as it is."""
    weights: Sequence[float] = (1.0,)
    update: int = 0
    """A population's number for this update. If it is negative, the device counts."""
    schedule: Schedule = Schedule()
    salt: int = 0
    paused: Sequence[bool] = ()
    """A flag for each model, or empty if none is paused."""
    visits_idle: bool = True
    """Whether tensors that have no gradient are averaged and synced, or left for another call."""


class StepKind(NamedTuple):
    """All that bears on which launches a step takes. It is the key under which they are cached."""

    action: Action
    clips: bool
    shares: bool
    syncs: bool
    pulls_back: bool
    unscales: bool
    """Whether the unscaled gradients are written back."""
    checks_ranks: bool
    """Whether the policy's totals are added up over the ranks."""
    mixed_grads: bool
