"""MultiModelScheduler."""

import math
import warnings
from collections.abc import Mapping, Sequence
from statistics import fmean, linear_regression
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..optim.options import COUNT, COUNT_OR_ZERO, FRACTION, Range, check_number
from .settings import checked_weights


class MultiModelScheduler(LRScheduler):
    """A linear warm-up and a cosine decay, scaled for each model by how fast it is learning.

    A group's rate is `initial_lr * shape * weight * clamp(1 / convergence rate, 0.5, 1.5)`, where
    `weight` is its model's entry in `model_schedule_weights`, 1 by default.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int,
        warmup_steps: int = 1000,
        min_lr_ratio: float = 0.1,
        model_schedule_weights: Mapping[str, float] | None = None,
        last_epoch: int = -1,
    ) -> None:
        check_number("total_steps", total_steps, COUNT)
        check_number("warmup_steps", warmup_steps, COUNT_OR_ZERO)
        check_number("min_lr_ratio", min_lr_ratio, FRACTION)
        if warmup_steps > total_steps:
            raise ValueError(
                f"warmup_steps is {warmup_steps}, more than total_steps ({total_steps}), so the "
                "rate would never reach its peak: pass a smaller warmup_steps"
            )
        inner: Any = optimizer
        while hasattr(inner, "optimizer"):  # Lookahead, or Accelerate's wrapper
            inner = inner.optimizer
        if not hasattr(inner, "_schedulers"):
            raise TypeError(f"optimizer must be a MultiModelOptimizer, not {type(inner).__name__}")
        names = list(inner.model_weights)
        weights = checked_weights("model_schedule_weights", model_schedule_weights or {}, names)
        if inner.warmup_steps or inner.use_cosine_schedule:
            warnings.warn(
                "the optimizer has a schedule of its own, which multiplies this one: "
                "leave out its warmup_steps and use_cosine_schedule",
                stacklevel=2,
            )
        self.total_steps, self.warmup_steps = total_steps, warmup_steps
        self.min_lr_ratio = min_lr_ratio
        self.model_schedule_weights = dict.fromkeys(names, 1.0) | weights
        self.model_convergence_rates = dict.fromkeys(names, 1.0)
        for group in optimizer.param_groups:
            # A tensor rate is filled in place, and the models' rates differ.
            if isinstance(group["lr"], Tensor):
                group["lr"] = group["lr"].clone()
        super().__init__(optimizer, last_epoch)
        inner._schedulers.add(self)  # So add_model and remove_model need not be told of it.

    def shape(self) -> float:
        """The factor that the warm-up or the cosine gives every model now."""
        if self.last_epoch < self.warmup_steps:
            return self.last_epoch / self.warmup_steps
        done = (self.last_epoch - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps)
        return max(self.min_lr_ratio, (1 + math.cos(math.pi * min(1, done))) / 2)

    def get_lr(self) -> list[float | Tensor]:
        shape, rates = self.shape(), []
        for group in self.optimizer.param_groups:
            name = group["model_name"]
            pace = min(1.5, max(0.5, 1 / self.model_convergence_rates.get(name, 1.0)))
            initial = group.setdefault("initial_lr", group["lr"])  # a group may be added later
            rates.append(initial * shape * self.model_schedule_weights.get(name, 1.0) * pace)
        return rates

    def keep_models(self, models: Sequence[str]) -> None:
        """Forgets the models that have left. One that has joined starts with the defaults."""
        self.model_schedule_weights, self.model_convergence_rates = (
            {name: values.get(name, 1.0) for name in models}
            for values in (self.model_schedule_weights, self.model_convergence_rates)
        )

    def update_convergence_rates(
        self, model_losses: Mapping[str, Sequence[Tensor | float]], window: int = 100
    ) -> None:
        """Speeds up a model whose last `window` losses fall, and slows one whose losses rise.

        It acts from the next `step()`. Fewer losses, or any that is not finite, change nothing.
        """
        check_number("window", window, Range("an integer of 2 or more", 2, integer=True))
        rates = dict(self.model_convergence_rates)
        for name, history in model_losses.items():
            if name not in rates:
                raise ValueError(f"model_losses names {name!r}, but the models are {list(rates)}")
            losses = [float(loss) for loss in list(history)[-window:]]
            if len(losses) < window or not all(map(math.isfinite, losses)) or not any(losses):
                continue
            fall = (
                -linear_regression(range(window), losses).slope * window / fmean(map(abs, losses))
            )
            rates[name] = 0.9 * rates[name] + 0.1 * (1 / (1 + fall) if fall > 0 else 1 - fall)
        self.model_convergence_rates = rates
