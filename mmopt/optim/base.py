"""What all of mmopt's optimizers have in common: groups, the one `step`, checkpoints, copies."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private
from ..engine import Engine
from ..engine.choice import check_backend
from ..engine.signals import deferred_signals
from ..plan import offload
from ..plan.layout import ModelRow
from ..plan.problems import label_in
from ..plan.storage import AVERAGE, MEMORY_DEFAULTS, STORAGE_DEFAULTS
from ..plan.structure import Structure
from ..plan.tensors import Groups, State, local, parameters_of
from ..plan.workspace import is_capturing
from ..rules import spikes
from ..rules.adam import adam, adamw
from ..rules.definition import Group, Rule
from ..rules.trace import Option
from . import accelerate, average, checkpoint, group_rules, in_place, options, shards
from .checkpoint import CLIP_KEY, FORMAT_KEY, HOLDERS_KEY, RULE_KEY, SKIPPED_KEY, Checkpointed
from .model_scalars import ModelScalars, check_agreement
from .options import COUNT_OR_ZERO, LIMIT, PER_OPTIMIZER, check_number


@dataclass
class _Shared:
    """Fabric's wrapper subclasses the optimizer, and would keep an assigned attribute to itself."""

    max_norm: float | None = None
    shows_average: bool = False
    runs_closure: bool = False
    wrapper: shards.Wrapper | None = shards.UNKNOWN

    def __reduce__(self) -> tuple[Any, ...]:
        return _Shared, (self.max_norm,)


class FusedOptimizer(Checkpointed):
    rule: Rule
    state: defaultdict[Tensor, dict[str, Any]]
    _kind: group_rules.Kind
    """The class whose options `defaults` are."""
    _given: frozenset[str]
    """The options that the constructor was given, which hold for a group's own rule too."""
    _lookahead: tuple[int, float] | None
    """How many updates lie between slow steps (0 for none), and Lookahead's `alpha`."""
    _is_population = False
    """A population names all its tensors, and saves its own settings."""
    _weight_keys: tuple[str, ...] = ()
    """The state entries that hold weights, beside the average."""
    _per_optimizer: tuple[str, ...] = (*PER_OPTIMIZER,)
    _kept_on_load: tuple[str, ...] = (*STORAGE_DEFAULTS, FORMAT_KEY, RULE_KEY)

    def __init__(
        self, params: Any, defaults: dict[str, Any], clip_grad_norm: float | None, backend: str
    ) -> None:
        check_backend(backend, self.rule)
        self._backend, self._shared, self._aliases = backend, _Shared(), in_place.Aliases()
        vars(self).setdefault("_lookahead", None)  # A class's default would hide it from Fabric.
        self.clip_grad_norm = clip_grad_norm
        self._engine = Engine(backend, self._model_names())
        self._model_scalars = ModelScalars()
        self._held: set[int] | None = set()
        """While the constructor runs, the ids of the parameters so far."""
        if not isinstance(params, list) or not params or isinstance(params[0], dict):
            self._check_group(defaults)  # Otherwise they are checked as the one group's options.
        super().__init__(params, defaults)
        self._held = None
        accelerate.forward_settings(self._per_optimizer)

    @property
    def clip_grad_norm(self) -> float | None:
        """The largest gradient norm, or None for no clipping. It may be changed between steps."""
        return self._shared.max_norm

    @clip_grad_norm.setter
    def clip_grad_norm(self, value: float | None) -> None:
        if value is not None:
            check_number("clip_grad_norm", value, LIMIT)
        self._shared.max_norm = None if value is None else float(value)

    @property
    def backend(self) -> str:
        """The backend that the constructor was asked for."""
        return self._backend

    @property
    def step_in_backward(self) -> bool:
        return False

    @property
    def backends_used(self) -> set[str]:
        """The backends that ran the last step. It is empty before the first."""
        return self._engine.plan.backends() if self._engine.plan else set()

    @property
    def skipped_steps(self) -> Any:
        """How many steps moved nothing, for a norm that was not finite or a GradScaler's overflow.

        Reading it waits for the GPU.
        """
        return self._skips()[""]

    def _skips(self) -> dict[str, int]:
        """Under `clip_spikes` this adds the count of the model's tensor that was skipped most."""
        counts = self._engine.counters.counts(ModelRow.SKIPPED)
        own: defaultdict[str, list[int]] = defaultdict(list)
        for group in self.param_groups:
            states = (self.state.get(param, {}) for param in group["params"])
            own[self._model_of(group)] += [int(each.get(spikes.SKIPS, 0)) for each in states]
        return {name: count + max(own[name], default=0) for name, count in counts.items()}

    def release_graphs(self) -> None:
        """Frees what CUDA graphs that captured a step point at. They must not be replayed again."""
        self._engine.release_graphs()

    # Groups

    def rule_of(self, group: Group) -> Rule:
        """The rule that updates this group."""
        rule = self._named_rule(group)
        # AdamW's kernel spends no time on Adam's decay, which torch lets any group ask for.
        return adam if rule is adamw and not group.get("decoupled_weight_decay", True) else rule

    def _named_rule(self, group: Group) -> Rule:
        if (named := group.get("rule")) is None:
            return self.rule
        return group_rules.kind_of(named).rule_for([dict(group)])

    def _filled(self, group: Group, defaults: Group | None = None) -> dict[str, Any]:
        """The group with the options that it leaves out, and all of them in their plain forms."""
        filled = group_rules.filled(group, self._kind, defaults or self.defaults, self._given)
        return options.with_plain_options(self.rule_of(filled), filled)

    def _check_group(self, group: Group, ranges: bool = True) -> None:
        options.check_group(self.rule_of(group), group, ranges)

    def _check_new_group(self, group: Group) -> None:
        self._check_group(group)
        # Only a new group is refused these, since a run may come to one and must still resume.
        for message, conflicts in self.rule_of(group).refuses.items():
            if conflicts(group):
                raise ValueError(message)
        options.check_settings(self, group, self._per_optimizer)

    def _check_groups(self) -> None:
        """Checks options that may have been edited. The engine checks the numbers at every step."""
        for group in self.param_groups:
            options.check_switches(self.rule_of(group), group)
            options.check_settings(self, group, PER_OPTIMIZER)
        shards.check_rules(self.param_groups, self.rule_of, self._wrapper)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """torch's own compares each new group with all earlier ones, which takes quadratic time."""
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        self._check_new_group(group := self._filled(param_group))
        if (rule := self.rule_of(group)) is not self.rule:
            check_backend(self.backend, rule)
        group |= options.read_params(group)
        options.check_shapes(rule, group)
        first = self.param_groups[0] if self.param_groups and not self._is_population else group
        if ("param_names" in group) != ("param_names" in first):
            raise ValueError("all parameter groups should be with/without names")
        if len(ids := set(map(id, group["params"]))) < len(group["params"]):
            warnings.warn(
                "optimizer contains a parameter group with duplicate parameters", stacklevel=2
            )
        held = set(map(id, parameters_of(self.param_groups))) if self._held is None else self._held
        if not held.isdisjoint(ids):
            raise ValueError("some parameters appear in more than one parameter group")
        held |= ids
        if "base_lr" in rule.options and group["base_lr"] is None:
            group["base_lr"] = float(group["lr"])
        group |= checkpoint.stamp(self._named_rule(group)) | self._clip_entry() | {SKIPPED_KEY: 0}
        group |= self._model_scalars.for_new_group(group, rule, self._model_of(group))
        param_group.update(group)
        # torch.distributed.checkpoint refuses an older checkpoint for any key that it lacks.
        for key in (*(rule.options.keys() - rule.saved_options), *MEMORY_DEFAULTS):
            if not param_group.get(key):
                param_group.pop(key, None)
        self.param_groups.append(param_group)
        self._shared.wrapper = shards.UNKNOWN

    # The step

    def _model_names(self) -> list[str]:
        """The names of the sets of tensors that are clipped together."""
        return [""]

    def _model_of(self, group: Group) -> str:
        return ""

    def _structure(self) -> Structure:
        self._check_groups()
        return Structure(
            self.rule_of,
            slow_alpha=Option(None, missing=self._lookahead[1] if self._lookahead else 1.0),
            norm_group=self._wrapper.norm_group if self._wrapper else None,
        )

    def _before_update(self) -> None:
        if self.param_groups and "max_momentum" in self.param_groups[0]:
            group_rules.follow_cycled_momentum(self.param_groups, self.defaults)

    def _update(self) -> None:
        raise NotImplementedError

    @torch_private.outside_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step. `closure`, if given, runs first, and its result is returned."""
        shared = self._shared
        if shared.shows_average:
            self._refuse_inside_ema_weights("step()")
        if shared.wrapper is not None:
            self._refuse_partial_sums()
        loss = None if closure is None else self._run_closure(closure)
        self._before_update()
        if self._model_scalars.tensors:
            for rule, groups in self._share_model_scalars():
                check_agreement(rule, groups)
        self._update()
        return loss

    def _run_closure(self, closure: Callable[[], Any]) -> Any:
        try:
            self._shared.runs_closure = True
            with torch.enable_grad():
                return closure()
        finally:
            self._shared.runs_closure = False

    def _share_model_scalars(self) -> list[tuple[Rule, Groups]]:
        return self._model_scalars.share(self.param_groups, self.rule_of, self._model_of)

    @property
    def _wrapper(self) -> shards.Wrapper | None:
        """What hides part of the model from this optimizer, as far as the first step has found."""
        return None if self._shared.wrapper is shards.UNKNOWN else self._shared.wrapper

    def _refuse_partial_sums(self) -> None:
        if self._shared.wrapper is shards.UNKNOWN:
            self._shared.wrapper = shards.find_wrapper(self.param_groups)
        if wrapper := self._wrapper:
            if self.clip_grad_norm is not None and wrapper.norm_group is None:
                raise shards.partial_clip(wrapper)
            for group in self.param_groups:  # ZeroRedundancyOptimizer copies its own into them.
                options.check_settings(self, group, PER_OPTIMIZER)

    def _scaling(self) -> tuple[Any, Any]:
        """The `grad_scale` and `found_inf` that a GradScaler attaches for the length of a call."""
        scale, found_inf = self.__dict__.get("grad_scale"), self.__dict__.get("found_inf")
        return 1.0 if scale is None else scale, 0.0 if found_inf is None else found_inf

    def _only_makes_state(self) -> bool:
        """Whether this is a first step with rates and gradients of 0, which is no part of training.

        That is how torch.distributed.checkpoint has an optimizer create its state.
        """
        rates = (group["lr"] for group in self.param_groups)
        if self.state or not all(getattr(rate, "is_cpu", True) and rate == 0 for rate in rates):
            return False
        if is_capturing():  # The rule keeps no state, and the gradients cannot be read.
            return False
        grads = [p.grad for p in parameters_of(self.param_groups) if p.grad is not None]
        return bool(grads) and not any(local(grad).any() for grad in grads)

    # The moving average

    @contextmanager
    def ema_weights(self, model: nn.Module | None = None) -> Iterator[None]:
        """Within this block the parameters hold the average that `ema_decay` keeps. Afterwards they
        have their own bits again, and so have the buffers of `model`, such as BatchNorm's."""
        self._refuse_partial_weights()
        swap = average.Swap(average.averages_of(self.param_groups, self.state), model)
        was_shown = self._shared.shows_average

        def put_back() -> None:
            with deferred_signals():
                swap.put_back()
                self._shared.shows_average = was_shown

        try:
            with deferred_signals():
                self._shared.shows_average = True
                swap.show()
            yield
        finally:
            try:
                put_back()
            finally:  # An interrupt may have come before signals were deferred.
                put_back()

    def ema_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """A copy of the model's `state_dict` with the averages in it. It changes nothing."""
        self._refuse_partial_weights()
        return average.state_dict_with(average.averages_of(self.param_groups, self.state), model)

    def _refuse_partial_weights(self) -> None:
        if wrapper := self._wrapper or shards.find_wrapper(self.param_groups):
            raise RuntimeError(
                f"under {wrapper.name} mmopt holds only part of the weights, so it cannot put "
                "their average in the model: use fully_shard or DDP"
            )

    def _refuse_inside_ema_weights(self, call: str, or_else: str = "") -> None:
        if self._shared.shows_average:
            raise RuntimeError(
                "inside ema_weights() the model holds its average: "
                f"call {call} after the block{or_else}"
            )

    # Saving

    def _clip_entry(self) -> dict[str, Any]:
        return {} if self._is_population else {CLIP_KEY: self.clip_grad_norm}

    def state_dict(self) -> dict[str, Any]:
        self._refuse_inside_ema_weights(
            "state_dict()", ", and save the average with ema_state_dict(model)"
        )
        return super().state_dict()

    def _packed(self) -> dict[str, Any]:
        keys: dict[int, int] = {}
        for position, param in enumerate(parameters_of(self.param_groups)):
            keys.setdefault(id(param), position)
        state = {keys[id(k)] if isinstance(k, Tensor) else k: v for k, v in self.state.items()}
        groups, skipped = [], self._engine.counters.counts(ModelRow.SKIPPED)
        for number, live in enumerate(self.param_groups):
            # A flattened checkpoint is read back by the keys that the live groups have.
            live.update(self._clip_entry() | {SKIPPED_KEY: skipped[self._model_of(live)]})
            if self._weight_keys or live.get("ema_decay") is not None:
                live[HOLDERS_KEY] = self._weight_holders(map(self.state.get, live["params"]))
            groups.append(group := checkpoint.saved_group(live, self._named_rule(live)))
            rule = self.rule_of(live)
            for index, param in enumerate(live["params"]):
                group["params"].append(key := keys[id(param)])
                if entries := self.state.get(param):
                    label = label_in(live, number, index)
                    entries = checkpoint.completed(rule, param, live, entries, label)
                    entries = self._aliases.of(offload.for_saving(entries))
                    state[key] = checkpoint.saved_entries(rule, group, entries)
        return {"state": state, "param_groups": groups}

    def _weight_holders(self, states: Iterable[Any]) -> int:
        keys = {AVERAGE, *self._weight_keys}
        return sum(isinstance(each, Mapping) and not keys.isdisjoint(each) for each in states)

    # Loading

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._refuse_inside_ema_weights("load_state_dict()")
        super().load_state_dict(state_dict)

    def _migrated(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """A checkpoint of format 1 as format 2 would hold it. The one given must not be changed."""
        return state_dict

    def _pair_groups(self, saved_groups: Sequence[Group]) -> list[tuple[Group, Sequence[Any]]]:
        return checkpoint.pair_by_position(self.param_groups, saved_groups)

    def _load_entries(self, param: Tensor, group: Group, saved: Any, label: str) -> dict[str, Any]:
        """A parameter's state, checked and copied. This may be called twice, so it must be pure."""
        slow = checkpoint.loaded_slow(param, group, saved, label) if self._lookahead else {}
        rest = {key: value for key, value in saved.items() if key not in slow}
        return checkpoint.loaded_entries(self.rule_of(group), param, group, rest, label) | slow

    def _loaded(self) -> None:
        """Called once the groups and the state have been replaced."""

    def _load(self, saved: dict[str, Any]) -> None:
        checkpoint.check_layout(saved)
        if any(group.get(FORMAT_KEY) == 1 for group in saved["param_groups"]):
            saved = self._migrated(saved)
        pairs = self._pair_groups(saved["param_groups"])
        listed = {key for group in saved["param_groups"] for key in group["params"]}
        state = checkpoint.copied({k: v for k, v in saved["state"].items() if k not in listed})
        groups, skipped = [], {}
        for live, (saved_group, keys) in zip(self.param_groups, pairs, strict=True):
            rule = self._named_rule(live)
            groups.append(checkpoint.staged_group(live, saved_group, rule, self._kept_on_load))
            skipped[self._model_of(live)] = count = saved_group.get(SKIPPED_KEY, 0)
            check_number(SKIPPED_KEY, count, COUNT_OR_ZERO)
            for param, key in zip(live["params"], keys, strict=True):
                if key in saved["state"]:
                    state[param] = dict(saved["state"][key])
        checkpoint.check_holders(saved, self._weight_holders(state.values()))

        old_groups, old_state = [dict(group) for group in self.param_groups], dict(self.state)
        writes = in_place.Writes(self._aliases, self._engine.is_captured)
        with deferred_signals():
            try:
                # The checks come after `__setstate__`, where a subclass upgrades its checkpoints.
                self._refill(groups, state)
                self.__setstate__({"state": self.state, "param_groups": self.param_groups})
                for number, (saved_group, _) in enumerate(pairs):
                    self._stage_group(number, old_groups[number], saved_group, old_state, writes)
                if self._takes_clip_from(pairs[0][0]):
                    self.clip_grad_norm = pairs[0][0][CLIP_KEY]
            except BaseException:
                self._refill(old_groups, old_state)
                raise
            writes.commit()
            self._share_model_scalars()
            self._engine.counters.restore(skipped)
            frozen = [p for p in parameters_of(self.param_groups) if not p.requires_grad]
            gained = (self.state.get(p, {}).keys() - old_state.get(p, {}).keys() for p in frozen)
            if any(AVERAGE in keys for keys in gained):
                self._engine.forget_plan()  # It left out the frozen tensors that had no average.
            self._loaded()

    def _takes_clip_from(self, saved: Group) -> bool:
        """`clip_spikes` is never loaded. Nor is the clip, where that stands in for it."""
        if CLIP_KEY not in saved or self.step_in_backward or self._is_population:
            return False
        had_only_spikes = saved[CLIP_KEY] is None and saved.get("clip_spikes") is not None
        return not had_only_spikes or self.param_groups[0].get("clip_spikes") is not None

    def _refill(self, groups: Sequence[Group], state: dict[Tensor, Any]) -> None:
        """This works in place, for schedulers and wrappers that hold the groups or the state."""
        for live, group in zip(self.param_groups, groups, strict=True):
            live.clear()
            live.update(group)
        self.state.clear()
        self.state.update(state)

    def _stage_group(
        self, number: int, old: Group, saved: Group, old_state: State, writes: in_place.Writes
    ) -> None:
        """Checks a group that has just been filled from `saved`, and converts its state."""
        group = self.param_groups[number]
        loaded = set(group)
        group.update({key: value for key, value in old.items() if key not in loaded})
        rule = self.rule_of(group)
        checkpoint.check_rule(saved, self._named_rule(group))
        group.update(options.with_plain_options(rule, group))
        self._check_group(group, ranges=False)
        group.update({k: writes.option(old[k], group[k]) for k in rule.options if k in old})
        found_keys: set[str] = set()
        for index, param in enumerate(group["params"]):
            label, entries = label_in(group, number, index), self.state.get(param, {})
            found_keys.update(entries)
            checkpoint.check_readable(rule, param, group, entries, label, loaded)
            if old.get("ema_decay") is None:
                checkpoint.check_average(saved, entries, label)
            convert = partial(self._load_entries, param, group, entries, label)
            live = old_state.get(param, {})
            staged = writes.entries(rule, param, group, live, convert, entries)
            if staged or entries:
                self.state[param] = staged
        checkpoint.check_writer(saved, found_keys, self._named_rule(group), old)
