"""What a population holds: its models, their groups and its settings."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeVar
from zlib import crc32

import torch
from torch import Tensor

from ..codegen.numbers import evaluate
from ..engine import Action, Schedule, StepConfig
from ..engine.choice import check_backend
from ..optim.base import FusedOptimizer
from ..optim.options import COUNT_OR_ZERO, NOT_NEGATIVE, check_flag, check_number, check_shapes
from ..plan.layout import ModelRow
from ..plan.structure import Peers, Structure
from ..plan.tensors import Groups, State, parameters_of
from ..rules.definition import Group
from ..rules.language import Node
from ..rules.policy import schedule
from ..rules.trace import Option
from ..stack.module import Stack
from .buckets import BucketMap, Name
from .groups import DEFAULT_FACTOR, Override, follow_weights, options_of, with_lr_factor
from .losses import Losses
from .matching import KeptMatcher
from .merging import Weights
from .no_sync import NoSyncGuard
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

T = TypeVar("T")
_COSINE_UPDATES = 10000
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
    current_accumulation_step = manual_syncs = 0
    state_is_placeholder = False

    _models: dict[str, Any]
    """Those of this rank."""
    _weights: dict[str, float]
    """Of all ranks' models."""
    _limits: Limits
    _stack: Stack | None
    _match: KeptMatcher
    _overrides: list[Override]
    _lookahead: tuple[int, float] | None
    _bucket_map: BucketMap
    _losses: Losses
    _no_sync_guard: NoSyncGuard
    _last_logged = _updates = 0
    _has_clipped = False
    _counts_on_device = False
    """Set once a CUDA graph holds the step, since the host does not see its replays."""
    _request: StepConfig | None = None
    """An update's, but for its number. Whatever changes a setting drops it."""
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
        if name in SETTINGS or name in ("_limits", "model_weights"):
            self._request = None

    def _members_changed(self) -> None:
        """Makes the core plan anew."""
        self._request = None
        self._engine.forget_plan()
        self._engine.counters.rename(self._model_names())

    @property  # type: ignore[override]
    def state(self) -> defaultdict[Tensor, dict[str, Any]]:
        """Whoever has seen it may have moved a tensor in it, so a stack's next step looks."""
        vars(self)["_state_was_seen"] = True
        return vars(self)["state"]

    @state.setter
    def state(self, value: defaultdict[Tensor, dict[str, Any]]) -> None:
        vars(self)["state"] = value

    @property
    def _unseen_state(self) -> State:
        return vars(self)["state"]

    @torch._disable_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._stack is None or not set_to_none:
            super().zero_grad(set_to_none)
        else:
            self._stack.clear_gradients(parameters_of(self.param_groups))

    def _model_names(self) -> list[str]:
        """This rank's; then the common tensors, which are clipped as one more."""
        return [*self._models, COMMON]

    def _model_of(self, group: Group) -> str:
        return group["model_name"] or COMMON

    def _structure(self) -> Structure:
        groups, names = self.param_groups, self._model_names()
        return Structure(
            self.rule_of,
            names,
            self._model_of,
            self._peers(),
            [
                crc32(f"{g['model_name']}.{name}".encode())
                for g in groups
                for name in g["param_names"]
            ],
            self.process_group,
            Option("lr_factor"),
            Option(None, missing=self._lookahead[1] if self._lookahead else 1.0),
        )

    def _usual_request(self) -> StepConfig:
        if self._request is None:
            cadence = Schedule(
                *(self.sharing_ratio, self.grad_sync_frequency, self.reduction == "sum"),
                *(self.sync_ratio, self.sync_frequency or 0),
                self._lookahead[0] if self._lookahead else 0,
                self.warmup_steps,
                _COSINE_UPDATES * self.gradient_accumulation_steps * self.use_cosine_schedule,
            )
            weights = [*(self._weights[name] for name in self._models), 0.0]
            everyones = (weight for _, weight in sorted(self._weights.items()))
            self._engine.counters.common_settings = self.gradient_accumulation_steps, *everyones
            self._request = StepConfig(
                Action.UPDATE, self._clip_limits(), weights=weights, schedule=cadence
            )
        return self._request

    @property
    def step_count(self) -> int:
        """Updates so far. Once a CUDA graph holds the step, reading it waits for the GPU."""
        if self._counts_on_device:
            return self._engine.counters.counts(ModelRow.UPDATE)[COMMON]
        return self._updates

    @step_count.setter
    def step_count(self, value: int) -> None:
        check_number("step_count", value, COUNT_OR_ZERO)
        self._updates = int(value)
        self._engine.counters.models[:, ModelRow.UPDATE].fill_(value)

    def _reported(self, values: Mapping[str, T]) -> dict[str, T]:
        has_common = any(group["model_name"] is None for group in self.param_groups)
        return {name: value for name, value in values.items() if name != COMMON or has_common}

    @property
    def skipped_steps(self) -> dict[str, int]:
        """By name: the updates that did not move the model. Reading it waits for the GPU."""
        return self._reported(self._engine.counters.counts(ModelRow.SKIPPED))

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
        limits, names = self._limits, self._model_names()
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
        *_, warmup, cosine_length = self._usual_request().schedule
        counts = {"t": self.step_count, "warmup": warmup, "cosine_length": cosine_length}
        return evaluate([schedule(*map(Node, counts))], lambda node: counts[node.op])[0]

    def _group_options(self) -> set[str]:
        return options_of([self.rule, *map(self.rule_of, self.param_groups)])

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        check_number("lr_factor", group.get("lr_factor", 1), NOT_NEGATIVE)
        check_flag("share", group.get("share", True))

    def _check_models_group(self, group: Group, backend: str) -> None:
        """For a group that has all its options. Raises if `_append_group` would."""
        self._check_new_group(group)
        check_shapes(rule := self.rule_of(group), group)
        check_backend(backend, rule)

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
        norms = zip(self._model_names(), self._engine.counters.norms(), strict=True)
        return self._reported(dict(norms)) if self._has_clipped else {}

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
