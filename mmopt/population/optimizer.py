"""MultiModelOptimizer: its arguments and its methods. The objects beside it hold the state."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar
from zlib import crc32

import torch
from torch import Tensor, nn

from .. import torch_private
from ..engine import StepInputs, Structure
from ..engine.engine import is_intercepting
from ..optim.base import FusedOptimizer
from ..optim.options import NOT_NEGATIVE, check_flag, check_number
from ..optim.single import RuleOptimizer
from ..plan.tensors import Groups, parameters_of
from ..rules.definition import Group
from ..rules.trace import Option
from . import accumulation, checkpoint, ranks, reports
from .buckets import Buckets, Matcher
from .copying import ModelCopy
from .groups import (
    DEFAULT_FACTOR,
    Grouper,
    Name,
    Options,
    by_model,
    checked_options,
    follow_weights,
    option_names,
)
from .members import Members, rereadable
from .merging import ExactWeights
from .overflows import OverflowFilter
from .regrouping import Regrouping
from .schedules import Registered, Schedules
from .settings import COMMON, SCALARS, Limits, ReadOnly, Settings, checked_weights
from .updates import Updater

T = TypeVar("T")
_SYNC_FREQUENCY = 10
"""What `sync_every_step=True` means."""


class _Setting(Generic[T]):
    """An attribute that may be assigned between steps."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: Any, owner: type) -> T:
        value: Any = self if optimizer is None else getattr(optimizer._settings, self._name)
        advice = f"assign to optimizer.{self._name}"
        return ReadOnly(value, advice) if isinstance(value, dict) else value  # type: ignore

    def __set__(self, optimizer: "MultiModelOptimizer", value: T) -> None:
        settings = optimizer._settings
        settings.assign(self._name, value)
        if self._name == "model_weights":
            follow_weights(optimizer.param_groups, settings.model_weights)
        if optimizer._is_built:
            optimizer._buckets.warn(optimizer.param_groups, settings)


class MultiModelOptimizer(FusedOptimizer):
    """Trains several models in one fused step, and can couple them.

    An update clips each model's gradients, blends each gradient with its peers' weighted mean,
    applies `rule`, and blends each weight with its peers' weighted mean. Peers are the tensors
    with one key and one shape. With `sharing_ratio=0` and no sync the models train independently.

    Any option of the rule takes a dict by model name. One that is a number also takes a list with
    a value for each model.

    Args:
        models: name -> `nn.Module` or (name, parameter) pairs; a list of such models, which are
            named "0", "1", ...; an `nn.ModuleDict`; or a `Stack`.
        lr, betas, eps, weight_decay, amsgrad: options of the rule. Under "adamw" they default to
            1e-3, (0.9, 0.999), 1e-8, 0 and False.
        grad_sync_frequency: share gradients on every k-th update.
        warmup_steps, use_cosine_schedule: a built-in schedule; see `get_lr_multiplier`.
        model_weights: name -> importance. Models left out have 1.
        gradient_accumulation_steps: every `step()` takes the gradients, and every k-th updates.
        clip_grad_norm: the largest 2-norm of each model's gradients, or a limit for each model.
        sync_every_step: turns sync on, at `sync_frequency` or else every 10 updates.
        sharing_ratio: how far gradients move toward their peers'. By default it is 0.2 for a dict
            of models, and 0 for a list or a `Stack`.
        sync_ratio: how far weights move toward their peers'.
        sync_frequency: turns sync on, on every k-th update.
        match: "name", "role", or a function (model name, parameter name, parameter) -> key or None.
        reduction: whether shared gradients are a weighted "mean" or a weighted "sum".
        overrides: glob over "model.parameter" -> group options, such as "rule". Later entries win.
        rule: any name in `mmopt.available()`, or a `RuleOptimizer` subclass. "muon" sorts the
            tensors of modules as `muon_groups` does.
        backend: "auto", "cuda", "triton", "cpu" or "torch".
        process_group: spreads the population over these ranks, each passing its own models.
        rule_options: the rule's further options, and the 16-bit ones.
    """

    sharing_ratio = _Setting[float]()
    grad_sync_frequency = _Setting[int]()
    reduction = _Setting[str]()
    sync_ratio = _Setting[float]()
    sync_frequency = _Setting[int | None]()
    gradient_accumulation_steps = _Setting[int]()
    warmup_steps = _Setting[int]()
    use_cosine_schedule = _Setting[bool]()
    clip_grad_norm = _Setting[Limits]()  # type: ignore[assignment]
    model_weights = _Setting[Mapping[str, float]]()
    """Normalised to sum 1. Assigning them moves each `lr_factor` that is at its default."""

    _is_population = True
    _per_optimizer = (*FusedOptimizer._per_optimizer, *SCALARS, "sync_every_step", "model_weights")
    _kept_on_load = (*FusedOptimizer._kept_on_load, "model_name", "param_names")

    def __init__(
        self,
        models: Mapping[str, Any] | Iterable[Any] | nn.Module,
        lr: Any = ...,
        betas: Any = ...,
        eps: Any = ...,
        weight_decay: Any = ...,
        amsgrad: Any = ...,
        grad_sync_frequency: int = 1,
        warmup_steps: int = 0,
        model_weights: Mapping[str, float] | None = None,
        gradient_accumulation_steps: int = 1,
        clip_grad_norm: Limits | Sequence[float | None] = None,
        use_cosine_schedule: bool = False,
        sync_every_step: bool = False,
        *,
        sharing_ratio: float | None = None,
        sync_ratio: float = 0.1,
        sync_frequency: int | None = None,
        match: str | Matcher = "name",
        reduction: str = "mean",
        overrides: Mapping[str, Options] | None = None,
        rule: str | type[RuleOptimizer] = "adamw",
        backend: str = "auto",
        process_group: Any = None,
        **rule_options: Any,
    ) -> None:
        self.process_group = process_group
        keys = ("lr", "betas", "eps", "weight_decay", "amsgrad")
        usual = zip(keys, (lr, betas, eps, weight_decay, amsgrad), strict=True)
        rule_options |= {key: value for key, value in usual if value is not ...}
        with ranks.failing_together(process_group):
            self._members = members = Members(models)
        names = ranks.all_names(list(members.models), process_group)

        with ranks.failing_together(process_group):
            check_flag("sync_every_step", sync_every_step)
            if sync_every_step and sync_frequency is None:
                sync_frequency = _SYNC_FREQUENCY
            if sharing_ratio is None:
                is_dict = isinstance(models, Mapping | nn.ModuleDict) and members.stack is None
                sharing_ratio = 0.2 if is_dict else 0.0
            values = {
                "sharing_ratio": sharing_ratio,
                "grad_sync_frequency": grad_sync_frequency,
                "reduction": reduction,
                "sync_ratio": sync_ratio,
                "sync_frequency": sync_frequency,
                "gradient_accumulation_steps": gradient_accumulation_steps,
                "warmup_steps": warmup_steps,
                "use_cosine_schedule": use_cosine_schedule,
                "clip_grad_norm": by_model("clip_grad_norm", clip_grad_norm, names),
            }
            self._settings = settings = Settings(list(members.models), names, values)
            weights = checked_weights("model_weights", model_weights or {}, names)
            self._buckets = Buckets(match, members.models)
            self._grouper = grouper = Grouper(rule, rule_options, overrides or {}, names)
            self._kind, self._given = grouper.kind, grouper.given
            self._lookahead = grouper.lookahead
            groups = grouper.groups(members.models)
            unnamed = (grouper.defaults | group for group in groups if group.get("rule") is None)
            self.rule = grouper.kind.rule_for([grouper.defaults, *unnamed])
            super().__init__(groups, grouper.defaults, settings.clip_grad_norm, backend)  # type: ignore[arg-type]

        if process_group is not None:
            self._join_ranks()
        grouper.check_globs(process_group)
        settings.assign("model_weights", ranks.united("model_weights", weights, process_group))
        self._updater = Updater(self._engine, settings, process_group is not None)
        self._losses, self._overflows = reports.Losses(members.models), OverflowFilter()
        self._refuse_no_sync = accumulation.NoSyncCheck()
        self._schedulers = Registered()
        self._finish_groups(self.param_groups)
        self._buckets.warn(self.param_groups, settings)

    def _join_ranks(self) -> None:
        """Raises unless all ranks have the same options, and learns their limits and buckets."""
        limits, match = self._settings.clip_grad_norm, self._buckets.match
        options = {name: getattr(self._settings, name) for name in SCALARS} | self.defaults
        options |= {"rule": self.rule.name, "lookahead": self._lookahead}
        options["match"] = "a function" if callable(match) else match
        options["clip_grad_norm"] = "a dict" if isinstance(limits, dict) else limits
        ranks.check_equal(options, self.process_group)
        if isinstance(limits, dict):
            self.clip_grad_norm = ranks.united("clip_grad_norm", limits, self.process_group)
        self._buckets.join_ranks(self.param_groups, self.rule_of, self.process_group)

    # Settings and groups.

    @property
    def _is_built(self) -> bool:
        """False while the base class's constructor assigns the clip and adds the first groups."""
        return hasattr(self, "_updater")

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Without this a GradScaler skips `step()` on an overflow. A window would then keep it in
        `.grad`, ranks would count apart, and a model that stalls the others would go unnamed.
        Lightning refuses to clip if it finds the flag in a closure, where no scaler is at work."""
        return bool(
            (len(self._settings.model_weights) > 1 and not self._shared.runs_closure)
            or is_intercepting()  # Under `graphed` a scaler must not wait.
            or self.process_group is not None
            or self._updater.accumulates
            or self._settings.clip_grad_norm is not None
            or self.defaults.get("fused")
            or self.defaults.get("capturable")
        )

    @property
    def sync_every_step(self) -> bool:
        """Whether sync is on."""
        return self.sync_frequency is not None

    @sync_every_step.setter
    def sync_every_step(self, value: bool) -> None:
        check_flag("sync_every_step", value)
        if value != self.sync_every_step:
            self.sync_frequency = _SYNC_FREQUENCY if value else None

    def _check_group(self, group: Group, ranges: bool = True) -> None:
        super()._check_group(group, ranges)
        check_number("lr_factor", group.get("lr_factor", 1), NOT_NEGATIVE)
        check_flag("share", group.get("share", True))
        rule = self.rule_of(group)
        if self.process_group is not None and rule.model_scalars != self.rule.model_scalars:
            raise ValueError(
                f"{rule.name} and {self.rule.name} exchange gradients between ranks unalike: "
                "with a process_group, use Prodigy for all tensors or for none"
            )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds tensors that belong to no model: they have no peers, and are clipped apart."""
        if not self._is_built or not isinstance(param_group, dict):
            return super().add_param_group(param_group)
        if "lr_scale" in param_group:
            raise ValueError("a group's factor on the rate is lr_factor, not lr_scale: rename it")
        group: dict[str, Any] = param_group | {"model_name": None, "share": False}
        super().add_param_group(group)
        names = group.get("param_names", range(len(group["params"])))
        group["param_names"] = [f"group{len(self.param_groups) - 1}.{name}" for name in names]
        self._finish_groups([group])
        return None

    def _finish_groups(self, groups: Groups) -> None:
        for group in groups:
            group[DEFAULT_FACTOR] = None if "lr_factor" in group else 1.0
            group.setdefault("lr_factor", 1.0)
        follow_weights(groups, self._settings.model_weights)
        checkpoint.stamp(groups, self._settings, self._updater)

    # The step.

    def _model_names(self) -> list[str]:
        return [*self._members.models, COMMON]

    def _model_of(self, group: Group) -> str:
        return group["model_name"] or COMMON

    def _structure(self) -> Structure:
        self._check_groups()
        groups = self.param_groups
        names = (f"{g['model_name']}.{name}" for g in groups for name in g["param_names"])
        return Structure(
            self.rule_of,
            self._model_names(),
            self._model_of,
            peers=self._buckets.peers(groups),
            seeds=[crc32(name.encode()) for name in names],
            process_group=self.process_group,
            lr_factor=Option("lr_factor"),
            slow_alpha=Option(None, missing=self._lookahead[1] if self._lookahead else 1.0),
        )

    def _inputs(self) -> StepInputs:
        return StepInputs.of(self.param_groups, self.state, self._structure)

    def _update(self) -> None:
        updater, stack, paused = self._updater, self._members.stack, self._settings.paused
        self._members.refuse_replaced()
        grad_scale, found_inf = self._scaling()
        if type(found_inf) is not float and self._overflows.paused != paused:
            self._overflows.cover(self.param_groups, paused)
        with self._engine.lock:  # Otherwise two threads could take one update's number.
            slow_every = self._lookahead[0] if self._lookahead else 0
            config, inputs = updater.next_config(grad_scale, found_inf, slow_every), self._inputs()
            if not self.state and self._only_makes_state():
                updater.make_state(inputs, config)
            elif updater.accumulates:
                self._refuse_no_sync(self._members.models, inputs.params, self.process_group)
                updater.accumulate(inputs, config)
            elif stack is None:
                updater.update(inputs, config)
            else:
                grads, rows = stack.step_gradients(inputs.params)
                stack.plainly(updater.update, inputs._replace(grads=grads, grad_rows=rows), config)

    @torch_private.outside_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._members.stack is None or not set_to_none:
            super().zero_grad(set_to_none)
        else:
            self._members.stack.clear_gradients(parameters_of(self.param_groups))

    def share_gradients(self) -> None:
        """Blends each `.grad` with its peers' now, in place."""
        self._updater.share(self._inputs())

    def synchronize_similar_parameters(self) -> None:
        """Blends each weight with its peers' now, at any rate, and even if sync is off."""
        self._refuse_inside_ema_weights("synchronize_similar_parameters()")
        self._updater.sync(self._inputs())

    def _refuse_partial_sums(self) -> None:
        super()._refuse_partial_sums()
        if self._wrapper and self.sharing_ratio and len(self.model_weights) > 1:
            raise RuntimeError(
                f"sharing weighs the models' gradient norms, and under {self._wrapper.name} mmopt "
                "sees only part of each: set sharing_ratio=0, or use fully_shard"
            )

    @property
    def step_count(self) -> int:
        """Updates so far. Once a CUDA graph holds the step, reading it waits for the GPU."""
        return self._updater.step_count

    @step_count.setter
    def step_count(self, value: int) -> None:
        self._updater.step_count = value

    @property
    def current_accumulation_step(self) -> int:
        """Calls of `step()` since the last update."""
        return self._updater.current_accumulation_step

    def get_lr_multiplier(self) -> float:
        """A linear warm-up; then 1, or a cosine that falls to 0.1 and stays there."""
        return self._updater.lr_multiplier()

    # The members.

    @property
    def models(self) -> dict[str, Any]:
        """Name to model, as given."""
        return ReadOnly(self._members.models, "use add_model() and remove_model()")

    @property
    def model_param_groups(self) -> dict[str, Groups]:
        found: dict[str, Groups] = {name: [] for name in self._members.models}
        for group in self.param_groups:
            found.get(group["model_name"], []).append(group)
        return found

    @property
    def paused(self) -> frozenset[str]:
        """The names of the models that are paused."""
        return self._settings.paused

    def pause_model(self, name: str) -> None:
        """Leaves the model's weights, state and counts as they are, until `resume_model`.

        It takes no part in sharing or sync. In a Stack its buffers stay as they are too.
        """
        self._set_paused(name, self.paused | {name})

    def resume_model(self, name: str) -> None:
        """Undoes `pause_model`."""
        self._set_paused(name, self.paused - {name})

    def _set_paused(self, name: str, paused: frozenset[str]) -> None:
        if name not in (names := self._settings.model_weights):
            raise ValueError(f"there is no model {name!r}, only {list(names)}")
        if paused != self.paused:
            self._refuse_while_captured("pausing or resuming a model")
        self._settings.update({"paused": paused})
        self._follow_pauses()

    def _follow_pauses(self) -> None:
        self._members.pause(self.paused)
        if self._overflows.paused is not None:
            self._overflows.cover(self.param_groups, self.paused)

    def copy_model(self, source: str, target: str) -> None:
        """Gives `target` the weights, buffers and optimizer state of `source`. Its options stay."""
        self._refuse_inside_ema_weights("copy_model()")
        for name in (source, target):
            self._members.check_name(name)
        if "counter" in (group := self.param_groups[0]) and "mmopt_lookahead_k" not in group:
            raise RuntimeError("another library's Lookahead holds slow weights: use mmopt's")
        if source != target:
            copy = ModelCopy(
                source, target, self._members.models, self.param_groups, self.state, self.rule_of
            )
            if copy.moves_state:
                self._refuse_while_captured("copy_model() between models with unlike state")
            copy.run(self._aliases)
            self._share_model_scalars()
            scalars = self._model_scalars.tensors
            for key in scalars.get(source, {}).keys() & scalars.get(target, {}).keys():
                scalars[target][key].copy_(scalars[source][key])

    def remove_model(self, name: str, *, schedulers: Any = None) -> None:
        """Frees the model's state, and takes it out of every bucket and report.

        `schedulers` are those that use this optimizer. A `MultiModelScheduler` need not be listed.
        """
        schedules = self._check_members_may_change("remove_model()", schedulers)
        self._members.check_name(name)
        models = {other: model for other, model in self._members.models.items() if other != name}
        self._change_members(models, [], self._settings.without_model(name), schedules)
        self._grouper.added.pop(name, None)
        self._model_scalars.tensors.pop(name, None)
        del self._buckets.keys[name]

    def add_model(self, name: str, model: Any, *, schedulers: Any = None, **options: Any) -> None:
        """Joins a model with fresh state and the mean weight, where the schedule now stands.

        `options` are group options, which win over `overrides`, and its own `clip_grad_norm`.
        `schedulers` are those that use this optimizer. A `MultiModelScheduler` need not be listed.
        """
        schedules = self._check_members_may_change("add_model()", schedulers)
        if name in self._members.models:
            raise ValueError(
                f"there is already a model {name!r}: choose another name, or remove it"
            )
        keys = self._buckets.keys_of(name, model := rereadable(model))
        limit = options.pop("clip_grad_norm", self.clip_grad_norm)
        settings = self._settings.with_model(name, limit)
        known = option_names({self.rule, *map(self.rule_of, self.param_groups)})
        self._grouper.added[name] = checked_options("add_model", options, known)
        joining = self._grouper.groups({name: model})
        self._change_members(self._members.models | {name: model}, joining, settings, schedules)
        self._buckets.keys[name] = keys

    def _refuse_while_captured(self, call: str) -> None:
        if self._engine.is_captured:
            raise RuntimeError(
                f"a CUDA graph that was captured by hand cannot follow {call}: drop the graph, "
                "call optimizer.release_graphs(), and capture again afterwards"
            )

    def _check_members_may_change(self, call: str, schedulers: Any) -> Schedules:
        if self.process_group is not None:
            raise RuntimeError(
                "models cannot join or leave a population that has a process_group: "
                "make a new optimizer on every rank"
            )
        self._refuse_while_captured(call)
        return Schedules(self.param_groups, schedulers, self._schedulers)

    @torch.inference_mode(False)  # State that is made in it could not be updated outside it.
    def _change_members(
        self, models: dict[str, Any], joining: Groups, settings: Options, schedules: Schedules
    ) -> None:
        regrouping = Regrouping(self.param_groups, self._grouper, models, joining)
        self._fill_in(regrouping.new_groups)
        self._members.change_to(models)  # This is the last call that may raise.
        self._settings.update(settings)
        self._finish_groups(regrouping.new_groups)
        regrouping.apply(self.state, self.rule_of)
        schedules.follow(self.param_groups, list(models), self.defaults["lr"])
        self._losses.keep_models(models)
        self._follow_pauses()
        self._engine.forget_plan()
        self._engine.counters.rename(self._model_names())

    def _fill_in(self, groups: Groups) -> None:
        """Checks and completes new groups as adding them does, and leaves them out for now."""
        live = self.param_groups.copy()
        try:
            self.param_groups.clear()  # A new group may take a tensor from a live one.
            for group in groups:
                super().add_param_group(group)
        finally:
            self.param_groups[:] = live

    # Reports.

    def _reported(self, values: Iterable[T]) -> dict[str, T]:
        found = dict(zip(self._model_names(), values, strict=True))
        if all(group["model_name"] is not None for group in self.param_groups):
            del found[COMMON]
        return found

    @property
    def skipped_steps(self) -> dict[str, int]:
        """By name: the updates that the model skipped. Reading it waits for the GPU."""
        return self._reported(self._skips().values())

    @property
    def grad_norms(self) -> dict[str, Tensor]:
        """Each model's gradient norm before clipping, from the last update that clipped."""
        return self._reported(self._engine.counters.norms()) if self._updater.has_clipped else {}

    @property
    def model_losses(self) -> dict[str, list[float]]:
        """The last 1,000 losses of each model. Reading them waits for any still on a GPU."""
        return self._losses.values()

    def log_metrics(self, losses: Mapping[str, Tensor | float] | Sequence[float] | Tensor) -> None:
        """Records losses, by name or as a vector. Every 100 updates, logs their means and rates."""
        self._losses.record(losses, self._members.order())
        self._losses.log_if_due(self)

    def buckets(self) -> list[list[Name]]:
        """The (model name, parameter name) of the members of each bucket that has two or more.

        Buckets that lie wholly on another rank are left out.
        """
        return self._buckets.names(self.param_groups)

    def averaged_state_dict(self, update_bn: Iterable[Any] | bool | None = None) -> dict[str, Any]:
        """One model's `state_dict`: the weighted mean of models of one architecture.

        Buffers that are not floating-point come from the first model. All ranks must call this.

        Args:
            update_bn: batches on which BatchNorm statistics are recomputed, as by
                `swa_utils.update_bn`. Models that differ in those need it, since their mean does
                not suit the mean of the weights. False takes that mean all the same.
        """
        return ExactWeights(self).averaged(self._members.models, self.model_weights, update_bn)

    def summary(self) -> str:
        """A table of what is coupled to what. All ranks must call this."""
        return reports.summary(self, self._buckets.peers(self.param_groups), self._engine.plan)

    def metrics(self) -> dict[str, float]:
        """Scalars keyed "quantity/model". Waits for the GPU, and all ranks must call it."""
        return reports.metrics(self, self._buckets.peers(self.param_groups), self._losses)

    # Checkpoints.

    def _packed(self) -> dict[str, Any]:
        checkpoint.stamp(self.param_groups, self._settings, self._updater)
        saved = super()._packed()
        checkpoint.complete(saved["param_groups"], self._settings, self.model_losses)
        return saved

    def _migrated(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        return checkpoint.from_format_1(super()._migrated(state_dict))

    def _pair_groups(self, saved_groups: Sequence[Group]) -> list[tuple[Group, Sequence[Any]]]:
        pairs = checkpoint.pair_by_name(self.param_groups, saved_groups)
        if checkpoint.checked_settings(saved_groups, self._settings)["paused"] != self.paused:
            self._refuse_while_captured("a checkpoint in which other models are paused")
        return pairs

    def _load_entries(self, param: Tensor, group: Group, saved: Any, label: str) -> dict[str, Any]:
        others = {key: value for key, value in saved.items() if key not in accumulation.KEYS}
        entries = super()._load_entries(param, group, others, label)
        return entries | accumulation.loaded_entries(param, saved, label)

    def _loaded(self) -> None:
        losses = checkpoint.restore(self.param_groups, self._settings, self._updater)
        self._losses.restore(losses, self.step_count)
        self._follow_pauses()
        self._engine.counters.ranks_are_checked = False
