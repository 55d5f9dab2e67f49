"""MultiModelOptimizer."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ..dispatch.choice import check_backend
from ..dispatch.engine import is_capturing
from ..optim import checkpoint
from ..optim.base import FusedOptimizer
from ..optim.options import (
    COUNT,
    COUNT_OR_ZERO,
    FRACTION,
    check_choice,
    check_flag,
    check_group,
    check_number,
)
from ..optim.registry import resolve_rule
from ..optim.single import RuleOptimizer
from ..optim.slow_weights import SLOW, loaded_slow
from ..plan.block import Settings
from ..plan.layout import ReportRow
from ..plan.state import STORAGE_DEFAULTS
from ..plan.tensors import Groups, parameters_of
from ..rules.definition import Group
from . import accumulation, diagnostics
from . import groups as grouping
from .groups import GROUP_OPTIONS
from .losses import Losses
from .matching import Matcher, bucket_keys
from .roster import Introduction, Name, Roster, agree, gather
from .saved_groups import LOSSES_KEY, PROGRESS, check_progress, pair_by_name
from .update import Passes

logger = logging.getLogger("mmopt")

COMMON = "(common)"
"""The key in `grad_norms` of the tensors that belong to no one model."""
_LOG_INTERVAL = 100


class _RuleDefault:
    def __repr__(self) -> str:
        return "<the rule's default>"


_UNSET: Any = _RuleDefault()


class MultiModelOptimizer(FusedOptimizer):
    """Trains several models in one fused step, and can couple them.

    An update clips each model's gradients, blends each gradient with its peers' weighted mean,
    applies `rule`, and blends each weight with its peers' weighted mean. Peers are the tensors
    with one key and one shape. With `sharing_ratio=0` and no sync the models train independently.

    Args:
        models: name -> `nn.Module` or (name, parameter) pairs; or an `nn.ModuleDict`.
        lr, betas, eps, weight_decay, amsgrad: options of the rule. Under "adamw" they default to
            1e-3, (0.9, 0.999), 1e-8, 0 and False.
        grad_sync_frequency: share gradients on every k-th update.
        warmup_steps, use_cosine_schedule: a built-in schedule; see `get_lr_multiplier`.
        model_weights: name -> importance. Models left out have 1.
        gradient_accumulation_steps: every `step()` takes the gradients, and every k-th updates.
        clip_grad_norm: the largest 2-norm of each model's gradients.
        sync_every_step: turns sync on, at `sync_frequency` or else every 10 updates.
        sharing_ratio, sync_ratio: how far gradients and weights move toward their peers'.
        sync_frequency: turns sync on, on every k-th update.
        match: "name", "role", or a function (model name, parameter name, parameter) -> key or None.
        reduction: whether shared gradients are a weighted "mean" or a weighted "sum".
        overrides: glob over "model.parameter" -> group options. Later entries win.
        rule: any name in `mmopt.available()`, or a `RuleOptimizer` subclass.
        backend: "auto", "cuda", "triton", "cpu" or "torch".
        process_group: spreads the population over these ranks, each passing its own models.
        rule_options: the rule's further options, and the 16-bit ones.
    """

    _is_population = True
    _kept_on_load = (*FusedOptimizer._kept_on_load, "model_name", "param_names")
    _per_optimizer = (
        *FusedOptimizer._per_optimizer,
        *("sharing_ratio", "grad_sync_frequency", "reduction", "sync_ratio", "sync_frequency"),
        *("sync_every_step", "gradient_accumulation_steps", "warmup_steps", "use_cosine_schedule"),
    )

    def __init__(
        self,
        models: Mapping[str, Any] | nn.ModuleDict,
        lr: Tensor | float = _UNSET,
        betas: Sequence[float] = _UNSET,
        eps: float = _UNSET,
        weight_decay: float = _UNSET,
        amsgrad: bool = _UNSET,
        grad_sync_frequency: int = 1,
        warmup_steps: int = 0,
        model_weights: Mapping[str, float] | None = None,
        gradient_accumulation_steps: int = 1,
        clip_grad_norm: float | None = None,
        use_cosine_schedule: bool = False,
        sync_every_step: bool = False,
        *,
        sharing_ratio: float = 0.2,
        sync_ratio: float = 0.1,
        sync_frequency: int | None = None,
        match: str | Matcher = "name",
        reduction: str = "mean",
        overrides: grouping.Overrides | None = None,
        rule: str | type[RuleOptimizer] = "adamw",
        backend: str = "auto",
        process_group: Any = None,
        **rule_options: Any,
    ) -> None:
        self.grad_sync_frequency = grad_sync_frequency
        self.warmup_steps, self.use_cosine_schedule = warmup_steps, use_cosine_schedule
        self.gradient_accumulation_steps = gradient_accumulation_steps
        self.sync_frequency, self.reduction = sync_frequency, reduction
        self.step_count = self.current_accumulation_step = self.manual_syncs = 0
        self.process_group = process_group
        self._matches_roles = match == "role"
        self._warned: set[str] | None = None
        common = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
        }
        rule_options |= {key: value for key, value in common.items() if value is not _UNSET}

        # A rank whose own arguments are bad still has to meet the others, or they would wait.
        introduction: Introduction | Exception
        try:
            self.sharing_ratio, self.sync_ratio = sharing_ratio, sync_ratio
            self.clip_grad_norm = clip_grad_norm
            self.sync_every_step = sync_every_step or sync_frequency is not None
            self._check_settings(match)
            grouping.check_weights("model_weights", {} if model_weights is None else model_weights)
            defaults, groups, matched = self._read(
                models, rule, rule_options, overrides or {}, match
            )
            check_backend(backend, self.rule)
            options = {**self._shared_settings(), **defaults, "clip_grad_norm": clip_grad_norm}
            options["match"] = "a function" if callable(match) else match
            introduction = Introduction(
                list(self.models),
                {name: float(weight) for name, weight in (model_weights or {}).items()},
                {key: _comparable(value) for key, value in options.items()},
                list(overrides or {}),
                matched,
                {} if process_group is None else self._roster.offer(groups),
            )
        except Exception as error:
            introduction = error
        ranks = gather(introduction, process_group)
        names, weights = agree(ranks)
        self._roster.join(ranks)
        self._passes = Passes(self.rule, backend, self._roster, grouping.normalised(weights, names))
        for group in groups:
            weight = self.model_weights.get(group["model_name"], 1 / len(names))
            group.setdefault("lr_scale", grouping.default_lr_scale(weight, len(names)))

        super().__init__(groups, defaults, clip_grad_norm, backend)
        self._losses, self._last_logged = Losses(self.models), 0
        scales = clip_grad_norm is not None or defaults.get("fused") or defaults.get("capturable")
        # Across ranks always: a GradScaler must not skip a step() that the other ranks count.
        if process_group is not None or (scales and gradient_accumulation_steps == 1):
            self._step_supports_amp_scaling = True
        self._warned = set()
        self._warn()

    def _check_settings(self, match: Any) -> None:
        check_number("grad_sync_frequency", self.grad_sync_frequency, COUNT)
        check_number("gradient_accumulation_steps", self.gradient_accumulation_steps, COUNT)
        check_number("warmup_steps", self.warmup_steps, COUNT_OR_ZERO)
        check_flag("use_cosine_schedule", self.use_cosine_schedule)
        check_choice("reduction", self.reduction, ("mean", "sum"))
        if self.sync_frequency is not None:
            check_number("sync_frequency", self.sync_frequency, COUNT)
        if not callable(match):
            check_choice("match", match, ("name", "role"))

    def _shared_settings(self) -> dict[str, Any]:
        names = (
            *("sharing_ratio", "grad_sync_frequency", "reduction", "sync_ratio", "sync_frequency"),
            *("gradient_accumulation_steps", "warmup_steps", "use_cosine_schedule", "_lookahead"),
        )
        return {"rule": self.rule.name} | {name.strip("_"): getattr(self, name) for name in names}

    def _read(
        self,
        models: Any,
        rule: str | type[RuleOptimizer],
        options: dict[str, Any],
        overrides: grouping.Overrides,
        match: str | Matcher,
    ) -> tuple[dict[str, Any], Groups, set[str]]:
        """Returns the defaults, the groups, and the globs that matched."""
        if isinstance(models, Mapping) and any(isinstance(m, Iterator) for m in models.values()):
            models = {name: list(m) if isinstance(m, Iterator) else m for name, m in models.items()}
        named = grouping.read_models(models)
        self.models: Any = models
        kind, defaults, self._lookahead = resolve_rule(rule, options)
        grouping.check_overrides(overrides, {*kind.rule.options, *STORAGE_DEFAULTS, *GROUP_OPTIONS})
        groups, matched = grouping.make_groups(named, overrides, defaults)
        self.rule = kind.rule_for([defaults, *(defaults | group for group in groups)])
        for group in groups:
            group.setdefault("share", group["model_name"] is not None)
            self._check_new_group(defaults | group)
        keys = {name: bucket_keys(match, name, models[name], named[name]) for name in named}
        self._roster = Roster(keys, self.process_group)
        return defaults, groups, matched

    def _check_group(self, group: Group) -> None:
        check_group(self.rule, {**GROUP_OPTIONS, **group}, GROUP_OPTIONS)

    def _warn(self) -> None:
        """Gives each warning once, as soon as it applies."""
        if (warned := self._warned) is None:  # still being made
            return
        syncs = self.sync_every_step and self.sync_ratio > 0
        if len(self.model_weights) > 1 and (syncs or self.sharing_ratio) and "loners" not in warned:
            warned.add("loners")
            diagnostics.warn_of_loners(self)
        if syncs and "sync" not in warned:
            warned.add("sync")
            diagnostics.warn_of_harmful_sync(self, self._matches_roles)

    def __setattr__(self, name: str, value: Any) -> None:
        is_ratio = name in ("sharing_ratio", "sync_ratio")
        if is_ratio:
            check_number(name, value, FRACTION)
        super().__setattr__(name, float(value) if is_ratio else value)
        if is_ratio:
            self._warn()

    @property
    def sync_every_step(self) -> bool:
        """Whether sync is on."""
        return self.sync_frequency is not None

    @sync_every_step.setter
    def sync_every_step(self, value: bool) -> None:
        check_flag("sync_every_step", value)
        if value != self.sync_every_step:
            self.sync_frequency = 10 if value else None

    @property
    def model_weights(self) -> dict[str, float]:
        """Normalised to sum 1. Changing them leaves each group's `lr_scale` as it is."""
        return self._passes.weights

    @model_weights.setter
    def model_weights(self, weights: Mapping[str, float]) -> None:
        self._passes.weights = grouping.normalised(weights, list(self.model_weights))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds tensors that belong to no model: they have no peers, and are clipped apart."""
        if self._held is None and isinstance(param_group, dict):
            param_group = param_group | {"model_name": None, "share": False}
        super().add_param_group(param_group)
        number, group = len(self.param_groups) - 1, self.param_groups[-1]
        group.setdefault("lr_scale", 1.0)
        if group["model_name"] is None and self._held is None:
            names = group.get("param_names", range(len(group["params"])))
            group["param_names"] = [f"group{number}.{name}" for name in names]
        group.update({key: getattr(self, key) for key in PROGRESS})

    def get_lr_multiplier(self) -> float:
        """A linear warm-up; then 1, or a cosine that falls to 0.1 and stays there."""
        t = self.step_count
        if t < self.warmup_steps:
            return t / self.warmup_steps
        if not self.use_cosine_schedule:
            return 1.0
        done = min(1, max(1, t - self.warmup_steps) / (10000 * self.gradient_accumulation_steps))
        return max(0.1, (1 + math.cos(math.pi * done)) / 2)

    def _update(self) -> None:
        if is_capturing():
            raise RuntimeError(
                "MultiModelOptimizer cannot be captured in a CUDA graph: it counts updates on the "
                "host, to decide when to share, sync and accumulate. Call step() outside the graph."
            )
        groups, state, grads, scaling = self.param_groups, self.state, None, self._scaling()
        if self.gradient_accumulation_steps > 1 or self.current_accumulation_step:
            params = parameters_of(groups)
            pairs = zip(params, accumulation.sums(params, state), strict=True)
            self._passes.check(groups, state, [s if p.grad is None else p.grad for p, s in pairs])
            accumulation.take_gradients(self.rule, groups, state, **scaling)
            if self.current_accumulation_step + 1 < self.gradient_accumulation_steps:
                self.current_accumulation_step += 1
                return
            grads, scaling = accumulation.sums(params, state), {}  # the sums are unscaled

        self.step_count = t = self.step_count + 1
        try:
            syncs = self.sync_frequency is not None and t % self.sync_frequency == 0
            settings = Settings(
                max_norm=self.clip_grad_norm,
                lr_multiplier=self.get_lr_multiplier(),
                sharing_ratio=0 if t % self.grad_sync_frequency else self.sharing_ratio,
                share_sum=self.reduction == "sum",
                sync_ratio=self.sync_ratio if syncs else 0,
                salt=t + self.manual_syncs,
                **scaling,
            )
            k, alpha = self._lookahead or (1, None)
            self._passes.update(groups, state, settings, grads, None if (t - 1) % k else alpha)
        except Exception:
            self.step_count = t - 1
            raise
        if grads is not None:
            accumulation.start_window(state)
            self.current_accumulation_step = 0
        if not state:
            # torch.distributed.checkpoint calls step() before it saves an optimizer whose state is
            # empty, as plain SGD's would stay, and that would count as an update.
            state.update({p: {} for p in parameters_of(groups) if p.grad is not None})

    def share_gradients(self) -> None:
        """Blends each `.grad` with its peers' now, in place."""
        settings = Settings(sharing_ratio=self.sharing_ratio, share_sum=self.reduction == "sum")
        self._passes.share(self.param_groups, settings)

    def synchronize_similar_parameters(self) -> None:
        """Blends each weight with its peers' now, whether or not sync is on."""
        salt = self.step_count + self.manual_syncs + 1
        self._passes.sync(
            self.param_groups, self.state, Settings(sync_ratio=self.sync_ratio, salt=salt)
        )
        self.manual_syncs += 1

    @property
    def model_param_groups(self) -> dict[str, Groups]:
        found: dict[str, Groups] = {name: [] for name in self.models}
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
            zip([*self.models, *common], engine.report(ReportRow.NORM).float(), strict=False)
        )

    def buckets(self) -> list[list[Name]]:
        """The (model name, parameter name) of the members of each bucket that has two or more.

        Buckets that lie wholly on another rank are left out.
        """
        return [list(names) for _, names in self._roster.buckets(self.param_groups)]

    def averaged_state_dict(self) -> dict[str, Any]:
        """One model's `state_dict`: the weighted mean of models of one architecture.

        Buffers that are not floating-point come from the first model. All ranks must call this.
        """
        return diagnostics.weights_of(self).averaged(self.models, self.model_weights)

    def summary(self) -> str:
        """A table of what is coupled to what. All ranks must call this."""
        return diagnostics.summary(self)

    def metrics(self) -> dict[str, float]:
        """Scalars keyed "quantity/model". Waits for the GPU, and all ranks must call it."""
        return diagnostics.metrics(self)

    @property
    def model_losses(self) -> dict[str, list[float]]:
        """The last 1,000 losses of each model. Reading them waits for any still on a GPU."""
        return self._losses.values()

    def log_metrics(self, losses: Mapping[str, Tensor | float]) -> None:
        """Records a loss for each model named. Every 100 updates, logs their means and rates."""
        self._losses.record(losses)
        if self.step_count // _LOG_INTERVAL > self._last_logged // _LOG_INTERVAL:
            self._last_logged = self.step_count
            if logger.isEnabledFor(logging.INFO):
                for name, mean in self._losses.means(wait=False).items():
                    rate = diagnostics.rate_of(self, name)
                    logger.info(
                        "update %d, %s: loss %.4f, lr %.3g", self.step_count, name, mean, rate
                    )

    def _packed(self) -> dict[str, Any]:
        losses = {name: list(values) for name, values in self.model_losses.items()}
        for group in self.param_groups:
            group.update({key: getattr(self, key) for key in PROGRESS})
        saved = super()._packed()
        for group in saved["param_groups"]:
            group[LOSSES_KEY] = losses.pop(group["model_name"], [])
        return saved

    def _pair_groups(self, saved_groups: Sequence[Group]) -> list[tuple[Group, Sequence[Any]]]:
        pairs = pair_by_name(self.param_groups, saved_groups)
        check_progress(saved_groups)
        return pairs

    def _load_entries(self, param: Tensor, group: Group, saved: Any, label: str) -> dict[str, Any]:
        others = (accumulation.SUM, accumulation.BATCHES, *([SLOW] if self._lookahead else []))
        entries = checkpoint.loaded_entries(self.rule, param, group, saved, label, others)
        entries |= loaded_slow(param, group, saved, label)
        return {**entries, **accumulation.loaded_entries(param, saved, label)}

    def _loaded(self) -> None:
        vars(self).update({key: self.param_groups[0][key] for key in PROGRESS})
        self._losses, self._last_logged = Losses(self.models), self.step_count
        for group in self.param_groups:
            if losses := group.pop(LOSSES_KEY, None):
                self.model_losses[group["model_name"]][:] = losses


def _comparable(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_comparable, value))
    return value.item() if isinstance(value, Tensor) else value
