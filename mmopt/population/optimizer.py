"""MultiModelOptimizer: its arguments, its step, and the way into the rest of this folder."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ..engine.choice import check_backend
from ..optim.options import check_choice, check_flag
from ..optim.registry import resolve_rule
from ..optim.shards import is_called_by_dcp
from ..optim.single import RuleOptimizer
from ..plan.tensors import Groups
from ..rules.definition import Group
from ..stack.module import Stack
from . import cautions, diagnostics, membership, ranks, saving, updating
from . import groups as grouping
from .base import Population
from .buckets import BucketMap
from .losses import Losses
from .matching import KeptMatcher, Matcher, bucket_keys
from .models import Named, copy_of, read_model
from .no_sync import NoSyncGuard
from .saved_groups import pair_by_name
from .settings import RATIOS, SETTINGS, Limits, check_weights, checked_limits, normalised

logger = logging.getLogger("mmopt")

_LOG_INTERVAL = 100
_COUPLING = (*RATIOS, "sync_frequency")


class _RuleDefault:
    def __repr__(self) -> str:
        return "<the rule's default>"


_UNSET: Any = _RuleDefault()


class MultiModelOptimizer(Population):
    """Trains several models in one fused step, and can couple them.

    An update clips each model's gradients, blends each gradient with its peers' weighted mean,
    applies `rule`, and blends each weight with its peers' weighted mean. Peers are the tensors
    with one key and one shape. With `sharing_ratio=0` and no sync the models train independently.

    Args:
        models: name -> `nn.Module` or (name, parameter) pairs; an `nn.ModuleDict`; or a `Stack`.
        lr, betas, eps, weight_decay, amsgrad: options of the rule. Under "adamw" they default to
            1e-3, (0.9, 0.999), 1e-8, 0 and False.
        grad_sync_frequency: share gradients on every k-th update.
        warmup_steps, use_cosine_schedule: a built-in schedule; see `get_lr_multiplier`.
        model_weights: name -> importance. Models left out have 1.
        gradient_accumulation_steps: every `step()` takes the gradients, and every k-th updates.
        clip_grad_norm: the largest 2-norm of each model's gradients, or name -> limit.
        sync_every_step: turns sync on, at `sync_frequency` or else every 10 updates.
        sharing_ratio, sync_ratio: how far gradients and weights move toward their peers'.
        sync_frequency: turns sync on, on every k-th update.
        match: "name", "role", or a function (model name, parameter name, parameter) -> key or None.
        reduction: whether shared gradients are a weighted "mean" or a weighted "sum".
        overrides: glob over "model.parameter" -> group options, such as "rule". Later entries win.
        rule: any name in `mmopt.available()`, or a `RuleOptimizer` subclass.
        backend: "auto", "cuda", "triton", "cpu" or "torch".
        process_group: spreads the population over these ranks, each passing its own models.
        rule_options: the rule's further options, and the 16-bit ones.
    """

    _is_population = True
    _per_optimizer = (*Population._per_optimizer, *SETTINGS, "sync_every_step")
    _kept_on_load = (*Population._kept_on_load, "model_name", "param_names")
    _cautions: set[str] | None = None

    def __init__(
        self,
        models: Mapping[str, Any] | nn.Module,
        lr: Tensor | float = _UNSET,
        betas: Sequence[float] = _UNSET,
        eps: float = _UNSET,
        weight_decay: float = _UNSET,
        amsgrad: bool = _UNSET,
        grad_sync_frequency: int = 1,
        warmup_steps: int = 0,
        model_weights: Mapping[str, float] | None = None,
        gradient_accumulation_steps: int = 1,
        clip_grad_norm: Limits = None,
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
        self.process_group, self._match = process_group, KeptMatcher(match)
        self._stack = models if isinstance(models, Stack) else None
        common = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
        }
        rule_options |= {key: value for key, value in common.items() if value is not _UNSET}
        named: dict[str, Named] = {}
        defaults: dict[str, Any] = {}
        groups: Groups = []

        def read_models() -> list[str]:
            self._models = copy_of(models)
            named.update({name: read_model(name, model) for name, model in self._models.items()})
            return list(named)

        def read_options() -> ranks.Introduction:
            self.sharing_ratio, self.reduction = sharing_ratio, reduction
            self.grad_sync_frequency, self.sync_ratio = grad_sync_frequency, sync_ratio
            check_flag("sync_every_step", sync_every_step)
            self.sync_frequency = (
                10 if sync_every_step and sync_frequency is None else sync_frequency
            )
            self.warmup_steps, self.use_cosine_schedule = warmup_steps, use_cosine_schedule
            self.gradient_accumulation_steps = gradient_accumulation_steps
            self._limits = checked_limits(clip_grad_norm, names)
            check_weights("model_weights", weights := model_weights or {}, names)
            if not callable(match):
                check_choice("match", match, ("name", "role"))

            kind, rule_defaults, self._lookahead = resolve_rule(rule, rule_options)
            defaults.update(rule_defaults)
            self._kind, self._given = kind, frozenset(rule_options)
            self._overrides = grouping.read_overrides(overrides or {}, kind.rule, names)
            made, matched = grouping.make_groups(
                grouping.holdings(named), self._overrides, defaults
            )
            groups.extend(made)
            usual = (defaults | group for group in groups if group.get("rule") is None)
            self.rule = kind.rule_for([defaults, *usual])
            for group in groups:
                self._check_models_group(self._filled(group, defaults), backend)
            check_backend(backend, self.rule)
            keys = {n: bucket_keys(match, n, self._models[n], named[n]) for n in named}
            self._bucket_map = BucketMap(keys, process_group)
            return self._introduction(defaults, groups, weights, matched)

        # A rank whose own arguments are bad still has to meet the others, or they would wait.
        names = ranks.all_names(ranks.gather(read_models, process_group))
        introductions = ranks.gather(read_options, process_group)
        by_model = ranks.agree(introductions)
        self._bucket_map.join([introduction.buckets for introduction in introductions])
        self._weights = normalised(by_model["model_weights"], names)

        limits = by_model.get("clip_grad_norm", self._limits)
        super().__init__(groups, defaults, None, backend)
        self.clip_grad_norm = limits
        grouping.follow_weights(self.param_groups, self._weights)
        self._losses, self._no_sync_guard = Losses(self._models), NoSyncGuard()
        self._members_changed()
        scales = clip_grad_norm is not None or defaults.get("fused") or defaults.get("capturable")
        # Across ranks always: a GradScaler must not skip a step() that the other ranks count.
        if scales or process_group is not None:
            self._step_supports_amp_scaling = True
        self._cautions = set()
        cautions.warn_of_coupling(self, self._cautions)

    def _introduction(
        self, defaults: Group, groups: Groups, weights: Mapping[str, float], matched: set[str]
    ) -> ranks.Introduction:
        options = {name: getattr(self, name) for name in SETTINGS} | dict(defaults)
        options |= {"rule": self.rule.name, "lookahead": self._lookahead}
        options["match"] = "a function" if callable(self._match.match) else self._match.match
        options["clip_grad_norm"] = self._limits
        by_model: dict[str, Mapping[str, float | None]] = {
            "model_weights": {name: float(weight) for name, weight in weights.items()}
        }
        if isinstance(self._limits, Mapping):
            options["clip_grad_norm"], by_model["clip_grad_norm"] = "a dict", self._limits
        return ranks.Introduction(
            {key: grouping.comparable(value) for key, value in options.items()},
            by_model,
            [override.glob for override in self._overrides],
            matched,
            {}
            if self.process_group is None
            else self._bucket_map.offer(groups, lambda g: self.rule_of(self._filled(g, defaults))),
        )

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _COUPLING and self._cautions is not None:
            cautions.warn_of_coupling(self, self._cautions)

    def _update(self) -> None:
        if not self._unseen_state and is_called_by_dcp():
            saving.make_placeholder_state(self)
        else:
            with self._engine.lock:  # or two threads could take one update's number
                updating.step(self)

    def share_gradients(self) -> None:
        """Blends each `.grad` with its peers' now, in place."""
        updating.share(self)

    def synchronize_similar_parameters(self) -> None:
        """Blends each weight with its peers' now, at any rate, and even if sync is off."""
        self._refuse_inside_ema_weights("synchronize_similar_parameters()")
        updating.sync(self)

    def copy_model(self, source: str, target: str) -> None:
        """Gives `target` the weights, buffers and optimizer state of `source`. Its options stay."""
        self._refuse_inside_ema_weights("copy_model()")
        membership.copy_model(self, source, target)

    def remove_model(self, name: str) -> None:
        """Frees the model's state, and takes it out of every bucket, report and scheduler."""
        membership.remove_model(self, name)

    def add_model(self, name: str, model: Any, **options: Any) -> None:
        """Joins a model with fresh state and the mean weight, where any schedule now stands.

        `options` are group options, which win over `overrides`, and its own `clip_grad_norm`.
        """
        membership.add_model(self, name, model, options)

    def averaged_state_dict(self) -> dict[str, Any]:
        """One model's `state_dict`: the weighted mean of models of one architecture.

        Buffers that are not floating-point come from the first model. All ranks must call this.
        """
        merged, correlations = self._exact_weights().averaged(self._models, self._weights)
        cautions.warn_of_averaging_strangers(correlations)
        return merged

    def summary(self) -> str:
        """A table of what is coupled to what. All ranks must call this."""
        return diagnostics.summary(self)

    def metrics(self) -> dict[str, float]:
        """Scalars keyed "quantity/model". Waits for the GPU, and all ranks must call it."""
        return diagnostics.metrics(self)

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

    def _refuse_partial_sums(self) -> None:
        super()._refuse_partial_sums()
        if self._wrapper and self.sharing_ratio and len(self.model_weights) > 1:
            raise RuntimeError(
                f"sharing weighs the models' gradient norms, and under {self._wrapper.name} mmopt "
                "sees only part of each: set sharing_ratio=0, or use fully_shard"
            )

    def _packed(self) -> dict[str, Any]:
        saving.prepare(self)
        return saving.with_population(self, super()._packed())

    def _migrated(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        return saving.migrated(super()._migrated(state_dict))

    def _pair_groups(self, saved_groups: Sequence[Group]) -> list[tuple[Group, Sequence[Any]]]:
        pairs = pair_by_name(self.param_groups, saved_groups)
        saving.check_groups(self, saved_groups)
        return pairs

    def _load_entries(self, param: Tensor, group: Group, saved: Any, label: str) -> dict[str, Any]:
        return saving.loaded_entries(self, param, group, saved, label)

    def _loaded(self) -> None:
        saving.restore(self)
