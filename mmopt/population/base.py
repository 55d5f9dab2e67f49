"""What a population holds: its models, their groups and its settings."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..optim.base import FusedOptimizer
from ..optim.options import NOT_NEGATIVE, check_flag, check_number
from ..plan.layout import ReportRow
from ..plan.state import STORAGE_DEFAULTS
from ..plan.survey import Peers
from ..plan.tensors import Groups
from ..rules.definition import Group
from .buckets import BucketMap, Name
from .groups import DEFAULT_FACTOR, GROUP_OPTIONS, Override, follow_weights, with_lr_factor
from .losses import Losses
from .matching import KeptMatcher
from .merging import Weights
from .settings import (
    COMMON,
    RATIOS,
    SETTINGS,
    Limits,
    ReadOnly,
    checked,
    checked_limits,
    normalised,
)
from .stack.module import Stack
from .update import Passes

COUNTERS = ("step_count", "current_accumulation_step", "manual_syncs")
PROGRESS = (*COUNTERS, *RATIOS, "state_is_placeholder")
"""Attributes that are saved in every group, where torch's tools keep them."""
SETTINGS_KEY = "population_settings"
"""The other saved settings, as (name, value) pairs in the first group; empty in the rest."""


class Population(FusedOptimizer):
    """The part of `MultiModelOptimizer` that its reports, checkpoints and changes work on."""

    sharing_ratio: float
    grad_sync_frequency: int
    reduction: str
    sync_ratio: float
    sync_frequency: int | None
    gradient_accumulation_steps: int
    warmup_steps: int
    use_cosine_schedule: bool
    process_group: Any
    step_count = current_accumulation_step = manual_syncs = 0
    state_is_placeholder = False

    _models: dict[str, Any]
    """Those of this rank."""
    _weights: dict[str, float]
    """Of all ranks' models. The core holds this very dict, so it is changed in place."""
    _limits: Limits
    _stack: Stack | None
    _match: KeptMatcher
    _overrides: list[Override]
    _lookahead: tuple[int, float] | None
    _bucket_map: BucketMap
    _losses: Losses
    _last_logged = 0
    _reassigned: frozenset[str] = frozenset()
    """The settings that were changed after the constructor had set them."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in SETTINGS:
            value = checked(name, value)
            if name in vars(self) and name not in PROGRESS:
                self._reassigned |= {name}
            if name == "gradient_accumulation_steps" and value > 1:
                # Otherwise a GradScaler would skip step(), and leave the overflow in `.grad`.
                self._step_supports_amp_scaling = True
        super().__setattr__(name, value)

    def _members_changed(self) -> None:
        """Makes the core plan anew."""
        self._passes = Passes(self.rule, self.backend, self._bucket_map, self._weights)

    @property
    def models(self) -> dict[str, Any]:
        """Name to model, as given."""
        return ReadOnly(self._models, "use add_model() and remove_model()")

    @property
    def model_weights(self) -> dict[str, float]:
        """Normalised to sum 1. Assigning them moves each `lr_factor` that is at its default."""
        return ReadOnly(self._weights, "assign to optimizer.model_weights")

    @model_weights.setter
    def model_weights(self, weights: Mapping[str, float]) -> None:
        self._weights.update(normalised(weights, self._weights))
        follow_weights(self.param_groups, self._weights)

    @property  # type: ignore[override]
    def clip_grad_norm(self) -> Limits:
        """The largest gradient norm of every model, or of each by name, or None."""
        if isinstance(self._limits, Mapping):
            return ReadOnly(self._limits, "assign to optimizer.clip_grad_norm")
        return self._limits

    @clip_grad_norm.setter
    def clip_grad_norm(self, value: Limits) -> None:
        self._limits = checked_limits(value, self._weights)

    def _clip_limits(self) -> list[float | None]:
        """One for each of this rank's models, and then one for the common tensors."""
        limits, names = self._limits, [*self._models, COMMON]
        if isinstance(limits, Mapping):
            return [limits.get(name) for name in names]
        return [limits] * len(names)

    @property
    def sync_every_step(self) -> bool:
        """Whether sync is on."""
        return self.sync_frequency is not None

    @sync_every_step.setter
    def sync_every_step(self, value: bool) -> None:
        check_flag("sync_every_step", value)
        if value != self.sync_every_step:
            self.sync_frequency = 10 if value else None

    def get_lr_multiplier(self) -> float:
        """A linear warm-up; then 1, or a cosine that falls to 0.1 and stays there."""
        t = self.step_count
        if t < self.warmup_steps:
            return t / self.warmup_steps
        if not self.use_cosine_schedule:
            return 1.0
        done = min(1, max(1, t - self.warmup_steps) / (10000 * self.gradient_accumulation_steps))
        return max(0.1, (1 + math.cos(math.pi * done)) / 2)

    def _group_options(self) -> set[str]:
        return {*self.rule.options, *STORAGE_DEFAULTS, *GROUP_OPTIONS}

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        check_number("lr_factor", group.get("lr_factor", 1), NOT_NEGATIVE)
        check_flag("share", group.get("share", True))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds tensors that belong to no model: they have no peers, and are clipped apart."""
        is_extra = self._held is None and isinstance(param_group, dict)
        if is_extra:
            param_group = with_lr_factor(param_group) | {"model_name": None, "share": False}
        self._append_group(param_group)
        if is_extra:
            number, group = len(self.param_groups) - 1, self.param_groups[-1]
            names = group.get("param_names", range(len(group["params"])))
            group["param_names"] = [f"group{number}.{name}" for name in names]

    def _append_group(self, group: dict[str, Any]) -> None:
        super().add_param_group(group)
        group = self.param_groups[-1]
        group[DEFAULT_FACTOR] = None if "lr_factor" in group else 1.0
        group.setdefault("lr_factor", 1.0)
        # A flattened checkpoint is read back by the keys that the live groups have.
        group.update({key: getattr(self, key) for key in PROGRESS} | {SETTINGS_KEY: []})

    @property
    def model_param_groups(self) -> dict[str, Groups]:
        found: dict[str, Groups] = {name: [] for name in self._models}
        for group in self.param_groups:
            found.get(group["model_name"], []).append(group)
        return found

    @property
    def grad_norms(self) -> dict[str, Tensor]:
        """Each model's gradient norm before clipping, from the last update that clipped."""
        if (engine := self._passes.clipped_by) is None:
            return {}
        common = [COMMON] * any(group["model_name"] is None for group in self.param_groups)
        return dict(
            zip([*self._models, *common], engine.report(ReportRow.NORM).float(), strict=False)
        )

    @property
    def model_losses(self) -> dict[str, list[float]]:
        """The last 1,000 losses of each model. Reading them waits for any still on a GPU."""
        return self._losses.values()

    def buckets(self) -> list[list[Name]]:
        """The (model name, parameter name) of the members of each bucket that has two or more.

        Buckets that lie wholly on another rank are left out.
        """
        return [list(names) for _, names in self._bucket_map.buckets(self.param_groups)]

    def _peers(self) -> list[Peers]:
        return [peers for peers, _ in self._bucket_map.buckets(self.param_groups)]

    def _exact_weights(self) -> Weights:
        return Weights(self.param_groups, self.state, self.process_group)
