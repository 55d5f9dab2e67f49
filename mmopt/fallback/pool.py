"""The weighted sum over a bucket's members that sharing and sync both blend toward.

Masks are floats here: on a CPU, bool tensors and `where` take several times as long as arithmetic.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..plan.layout import POOL_LIMIT


class Pool(NamedTuple):
    total: Tensor
    weight: Tensor
    """Per element, or 0-d if no element was screened."""
    members: Tensor

    @staticmethod
    def of(
        terms: Iterable[tuple[Tensor, float, Tensor | bool]], zeros: Tensor, screens: bool = True
    ) -> "Pool":
        """Sums `(value, weight, whether it counts)` into `zeros`.

        If it `screens`, elements that are NaN or too large are left out, with their weight.
        """
        total, members = zeros, zeros.new_zeros(())
        weights = torch.zeros_like(zeros) if screens else zeros.new_zeros(())
        for value, weight, counts in terms:
            # Autograd keeps operands, and sync would overwrite them.
            value = value.to(zeros.device, copy=torch.is_grad_enabled())
            taken: Any = counts.to(zeros.device) if isinstance(counts, Tensor) else 1
            members += taken
            if screens:
                in_range = value.detach().abs().lt_(POOL_LIMIT)
                taken = in_range if counts is True else in_range.mul_(taken)
            if isinstance(taken, Tensor):
                total.addcmul_(value.nan_to_num(0, 0, 0), taken, value=weight)
            else:
                total.add_(value, alpha=weight)
            weights.add_(taken, alpha=weight)
        return Pool(total, weights, members)

    def target(self, divide: bool = True) -> Tensor:
        """NaN where there is nothing to blend toward. With no weight, 0 / 0 gives that."""
        lonely = torch.zeros_like(self.members).masked_fill_(self.members < 2, torch.nan)
        if divide:
            return (self.total / self.weight).add_(lonely)
        return self.total + lonely / self.weight


def blend(value: Tensor, target: Tensor, ratio: Tensor | float) -> Tensor:
    """A value with no target stays as it is, and so does an infinite one."""
    gap = (target.to(value) - value).nan_to_num_(-0.0, 0, 0)  # x + -0 is x, even for -0
    if isinstance(ratio, Tensor):
        return value.addcmul(gap, ratio.to(gap))
    return value.add(gap, alpha=ratio)
