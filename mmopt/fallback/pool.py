"""The weighted sum over a bucket's members that sharing and sync both blend toward.

Masks are floats here: on a CPU, bool tensors and `where` take several times as long as arithmetic.
"""

import torch
from torch import Tensor

from ..plan.layout import POOL_LIMIT
from .member import Flag, Number


class Pool:
    def __init__(self, total: Tensor, weight: Number = 0.0, members: Number = 0) -> None:
        self.total, self.members = total, members
        self.weight = weight
        """It has a value for each element if any may have been left out."""

    def add(self, values: Tensor, weight: Number, counts: Flag, peers: int, screens: bool) -> None:
        """Several `peers` lie along the first axis. If it `screens`, elements that are NaN or too
        large are left out, with their weight."""
        # Autograd keeps operands, and sync would overwrite them.
        values = values.to(self.total.device, copy=torch.is_grad_enabled())
        weight = weight.to(self.total) if isinstance(weight, Tensor) else weight
        taken: Number = counts.to(self.total) if isinstance(counts, Tensor) else 1
        self.members = self.members + taken * peers
        if screens and not (values.is_cpu and _is_in_range(values)):
            taken = values.detach().abs().lt_(POOL_LIMIT).mul_(taken)
        if isinstance(taken, Tensor):
            values, weight = values.nan_to_num(0, 0, 0), taken * weight
        if isinstance(weight, Tensor):
            values, scale = values * weight, 1
        else:
            scale = weight
        if peers > 1:
            is_per_member = isinstance(weight, Tensor) and weight.ndim
            values, weight = (
                values.sum(0),
                weight.sum(0) if is_per_member else weight * peers,
            )
        self.total.add_(values, alpha=scale)
        self.weight = self.weight + weight

    def target(self, divide: bool) -> Tensor | None:
        """None or NaN where there is nothing to blend toward. With no weight, 0 / 0 gives that."""
        weight = self.weight
        if isinstance(self.members, Tensor):
            weight = weight * torch.where(self.members < 2, torch.nan, 1)
        elif self.members < 2 or not (isinstance(weight, Tensor) or weight):
            return None
        return self.total / weight if divide else self.total + 0 / weight


def _is_in_range(values: Tensor) -> bool:
    return not values.numel() or all(abs(end.item()) < POOL_LIMIT for end in values.aminmax())


def blend(value: Tensor, target: Tensor, ratio: Number) -> Tensor:
    """A value with no target stays as it is, and so does an infinite one."""
    gap = (target.to(value) - value).nan_to_num_(-0.0, 0, 0)  # x + -0 is x, even for x = -0.
    out = None if torch.is_grad_enabled() else gap
    if isinstance(ratio, Tensor):
        return torch.addcmul(value, gap, ratio, out=out)
    return torch.add(value, gap, alpha=ratio, out=out)
