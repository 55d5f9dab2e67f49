"""What all of mmopt's optimizers have in common: groups, the one `step`, checkpoints, copies."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..engine import Engine
from ..engine.choice import check_backend
from ..plan.layout import ModelRow
from ..plan.problems import label_in
from ..plan.storage import AVERAGE, STORAGE_DEFAULTS
from ..plan.structure import Structure
from ..plan.tensors import is_sharded, parameters_of
from ..rules.adam import adam, adamw
from ..rules.definition import Group, Rule
from . import average, checkpoint, group_rules, shards
from .checkpoint import CLIP_KEY, HOLDERS_KEY, SKIPPED_KEY
from .options import (
    COUNT_OR_ZERO,
    LIMIT,
    PER_OPTIMIZER,
    check_group,
    check_new_group,
    check_number,
    check_shapes,
    plain_options,
)

_UNKNOWN: Any = False
_DECOUPLED = "decoupled_weight_decay"


class FusedOptimizer(Optimizer):
    rule: Rule
    state: defaultdict[Tensor, dict[str, Any]]
    _kind: group_rules.Kind
    """The class whose options `defaults` are."""
    _given: frozenset[str]
    """The options that the constructor was given, which hold for a group's own rule too."""
    _saves_plain_numbers = False
    _is_population = False
    """A population names all its tensors, and saves its own settings."""
    _wrapper: shards.Wrapper | None = _UNKNOWN
    """What hides part of the model from this optimizer. The next step finds out, if unknown."""
    _averages = True
    """False while a wrapper, which has still to move the weights, keeps their average."""
    _weight_keys: tuple[str, ...] = ()
    """The state entries that hold weights, beside the average."""
    _per_optimizer: tuple[str, ...] = (*PER_OPTIMIZER,)
    _kept_on_load: tuple[str, ...] = (*STORAGE_DEFAULTS, checkpoint.FORMAT_KEY, checkpoint.RULE_KEY)

    def __init__(
        self, params: Any, defaults: dict[str, Any], clip_grad_norm: float | None, backend: str
    ) -> None:
        check_backend(backend, self.rule)
        self.clip_grad_norm, self.backend = clip_grad_norm, backend
        self._engine = Engine(backend, self._model_names())
        self._shown = [False]
        """Whether the model holds its average. Fabric's wrapper would take a plain attribute."""
        self._held: set[int] | None = set()
        self._check_group(defaults)
        super().__init__(params, defaults)
        self._held = None

    @property
    def clip_grad_norm(self) -> float | None:
        """The largest gradient norm, or None for no clipping. It may be changed between steps."""
        return self._max_norm

    @clip_grad_norm.setter
    def clip_grad_norm(self, value: float | None) -> None:
        if value is not None:
            check_number("clip_grad_norm", value, LIMIT)
        self._max_norm = None if value is None else float(value)

    def rule_of(self, group: Group) -> Rule:
        """The rule that updates this group."""
        rule = self._named_rule(group)
        # AdamW's kernel spends no time on Adam's decay, which torch lets any group ask for.
        return adam if rule is adamw and not group.get(_DECOUPLED, True) else rule

    def _named_rule(self, group: Group) -> Rule:
        if (named := group.get("rule")) is None:
            return self.rule
        return group_rules.kind_of(named).rule_for([dict(group)])

    def _filled(self, group: Group, defaults: Group | None = None) -> dict[str, Any]:
        """With the options that the group leaves out."""
        return group_rules.filled(group, self._kind, defaults or self.defaults, self._given)

    @property
    def skipped_steps(self) -> Any:
        """How many steps moved nothing, for a norm that was not finite or a GradScaler's overflow.

        Reading it waits for the GPU.
        """
        return self._engine.counters.counts(ModelRow.SKIPPED)[""]

    def _model_names(self) -> list[str]:
        """Of the sets of tensors that are clipped together."""
        return [""]

    def _model_of(self, group: Group) -> str:
        return ""

    def _structure(self) -> Structure:
        return Structure(self.rule_of)

    def _update(self) -> None:
        raise NotImplementedError

    # Dynamo cannot see through the kernels, and would recompile whenever a rate changed.
    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step. `closure`, if given, runs first, and its result is returned."""
        if self._shown[0]:
            self._refuse_inside_ema_weights("step()")
        if self._wrapper is not None:
            self._refuse_partial_sums()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self.param_groups and "max_momentum" in self.param_groups[0]:
            group_rules.follow_cycled_momentum(self.param_groups, self.defaults)
        try:
            self._update()
        except BaseException:
            # A GradScaler would leave these behind, and multiply its next scale by this one.
            vars(self).pop("grad_scale", None), vars(self).pop("found_inf", None)
            raise
        return loss

    @contextmanager
    def ema_weights(self) -> Iterator[None]:
        """Within this block the model holds the average that `ema_decay` keeps. Afterwards it has
        its own bits again. Buffers are left as they are."""
        self._refuse_partial_weights()
        is_nested, self._shown[0] = self._shown[0], True
        try:
            with average.swapped_in(self.param_groups, self.state):
                yield
        finally:
            self._shown[0] = is_nested

    def release_graphs(self) -> None:
        """Frees what CUDA graphs that captured a step point at. They must not be replayed again."""
        self._engine.release_graphs()

    def _refuse_partial_weights(self) -> None:
        if wrapper := self._wrapper or shards.find_wrapper(self.param_groups):
            raise RuntimeError(
                f"under {wrapper.name} mmopt holds only part of the weights, so it cannot put "
                "their average in the model: use fully_shard or DDP"
            )

    def _refuse_inside_ema_weights(self, call: str) -> None:
        if self._shown[0]:
            raise RuntimeError(
                f"inside ema_weights() the model holds its average: call {call} after the block"
            )

    def _refuse_partial_sums(self) -> None:
        if self._wrapper is _UNKNOWN:
            wrapper = shards.find_wrapper(self.param_groups)
            shards.check_rules(self.param_groups, self.rule_of, wrapper)
            self._wrapper = wrapper
        if self._wrapper and self.clip_grad_norm is not None:
            raise shards.partial_clip(self._wrapper)

    def _scaling(self) -> tuple[Any, Any]:
        """The `grad_scale` and `found_inf` that a GradScaler attaches for the length of a call."""
        scale, found_inf = self.__dict__.get("grad_scale"), self.__dict__.get("found_inf")
        return 1.0 if scale is None else scale, 0.0 if found_inf is None else found_inf

    def _check_group(self, group: Group) -> None:
        check_group(self.rule_of(group), group)

    def _check_new_group(self, group: Group) -> None:
        self._check_group(group)
        settings = {name: getattr(self, name) for name in self._per_optimizer if name in group}
        check_new_group(self.rule_of(group), group, settings)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        self._check_new_group(filled := self._filled(param_group))
        if (rule := self.rule_of(filled)) is not self.rule:
            check_backend(self.backend, rule)
        own = param_group.keys() if filled.get("rule") is None else filled.keys()
        options = filled | plain_options(rule, filled)
        param_group |= {key: options[key] for key in own}
        # torch compares the new group with each earlier one, which is quadratic in their number.
        # So it is shown only whether they have names.
        groups = self.param_groups
        self.param_groups = [
            {key: [] for key in ("params", "param_names") if key in first}
            for first in groups[:1]
            if not self._is_population
        ]
        try:
            super().add_param_group(param_group)
        finally:
            self.param_groups = groups
        for key in self.defaults.keys() - filled.keys():  # torch has added these
            del param_group[key]
        check_shapes(rule, param_group)
        held = self._held
        if held is None:
            held = {id(param) for group in groups for param in group["params"]}
        if not held.isdisjoint(map(id, param_group["params"])):
            raise ValueError("some parameters appear in more than one parameter group")
        held.update(map(id, param_group["params"]))
        if "base_lr" in rule.options and param_group["base_lr"] is None:
            param_group["base_lr"] = float(param_group["lr"])
        stamp = checkpoint.stamp(self._named_rule(param_group))
        param_group.update(stamp | self._clip_entry() | {SKIPPED_KEY: 0})
        groups.append(param_group)
        self._wrapper = _UNKNOWN

    @torch._disable_dynamo
    def state_dict(self) -> dict[str, Any]:
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        saved = self._packed()
        return checkpoint.through_hooks(self._optimizer_state_dict_post_hooks, self, saved)

    def _clip_entry(self) -> dict[str, Any]:
        return {} if self._is_population else {CLIP_KEY: self.clip_grad_norm}

    def _packed(self) -> dict[str, Any]:
        """The checkpoint before any hook sees it. mmopt's subclasses add to it here."""
        keys: dict[int, int] = {}
        for position, param in enumerate(parameters_of(self.param_groups)):
            keys.setdefault(id(param), position)
        state = {keys[id(k)] if isinstance(k, Tensor) else k: v for k, v in self.state.items()}
        groups, skipped = [], self._engine.counters.counts(ModelRow.SKIPPED)
        reshards = shards.is_called_by_dcp()
        for number, live in enumerate(self.param_groups):
            live.update(self._clip_entry() | {SKIPPED_KEY: skipped[self._model_of(live)]})
            if reshards and (self._weight_keys or live.get("ema_decay") is not None):
                live[HOLDERS_KEY] = self._weight_holders(map(self.state.get, live["params"]))
            groups.append(group := checkpoint.plain({**live, "params": []}))
            if reshards and isinstance(dtype := live.get("state_dtype"), torch.dtype):
                group["state_dtype"] = str(dtype).removeprefix("torch.")  # DCP can gather no dtype
            if "rule" in live:
                group |= checkpoint.stamp(self._named_rule(live))
                group["rule"] = group_rules.saved_form(live["rule"])
            rule = self.rule_of(live)
            for index, param in enumerate(live["params"]):
                group["params"].append(key := keys[id(param)])
                if entries := self.state.get(param):
                    label = label_in(live, number, index)
                    entries = checkpoint.completed(rule, param, live, entries, label)
                    entries = checkpoint.with_saved_codes(entries, rule, reshards)
                    if reshards and is_sharded(param):
                        entries = checkpoint.with_gatherable_master(entries)
                    if self._saves_plain_numbers:
                        entries = checkpoint.with_plain_numbers(entries, rule)
                    state[key] = rule.to_saved(entries, group) if rule.to_saved else entries
        return {"state": state, "param_groups": groups}

    def _weight_holders(self, states: Iterable[Any]) -> int:
        keys = {AVERAGE, *self._weight_keys}
        return sum(isinstance(each, Mapping) and not keys.isdisjoint(each) for each in states)

    def _migrated(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """A checkpoint of format 1 as format 2 would hold it. The one given must not be changed.

        Its outline has been checked, and the keys that name its format need no update.
        """
        return state_dict

    def _upgraded(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        checkpoint.check_outline(state_dict)
        return self._migrated(state_dict) if checkpoint.is_format_1(state_dict) else state_dict

    def _pair_groups(self, saved_groups: Sequence[Group]) -> list[tuple[Group, Sequence[Any]]]:
        return checkpoint.pair_by_position(self.param_groups, saved_groups)

    def _load_entries(self, param: Tensor, group: Group, saved: Any, label: str) -> dict[str, Any]:
        return checkpoint.loaded_entries(self.rule_of(group), param, group, saved, label)

    def _loaded(self) -> None:
        """Called once the groups and the state have been replaced."""

    @torch._disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies in a checkpoint of this class, or of the one it replaces, or raises unchanged.

        The 8- and 16-bit options stay as they are, and state is converted to suit them.
        """
        self._refuse_inside_ema_weights("load_state_dict()")
        given = state_dict.copy() if isinstance(state_dict, dict) else state_dict
        given = checkpoint.through_hooks(self._optimizer_load_state_dict_pre_hooks, self, given)
        # State that is made in inference mode could never be updated outside it.
        with torch.inference_mode(False):
            self._load(self._upgraded(given))
        self._loaded()
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)

    def _load(self, saved: dict[str, Any]) -> None:
        """Checks come after `__setstate__`, where a subclass upgrades its old checkpoints."""
        pairs = self._pair_groups(saved["param_groups"])
        listed = {key for group in saved["param_groups"] for key in group["params"]}
        state = checkpoint.copied({k: v for k, v in saved["state"].items() if k not in listed})
        groups = []
        for live, (options, keys) in zip(self.param_groups, pairs, strict=True):
            groups.append(self._staged_group(live, options))
            for param, key in zip(live["params"], keys, strict=True):
                if key in saved["state"]:
                    state[param] = dict(saved["state"][key])
        if shards.is_called_by_dcp():
            checkpoint.check_holders(saved, self._weight_holders(state.values()))
        old_groups, old_state = [dict(group) for group in self.param_groups], dict(self.state)
        try:
            self._refill(groups, state)
            self.__setstate__({"state": self.state, "param_groups": self.param_groups})
            for number, (old, (options, _)) in enumerate(zip(old_groups, pairs, strict=True)):
                self._conform_group(number, old, options)
            skipped = {
                self._model_of(g): s.get(SKIPPED_KEY, 0)
                for g, (s, _) in zip(groups, pairs, strict=True)
            }
            for count in skipped.values():
                check_number(SKIPPED_KEY, count, COUNT_OR_ZERO)
            if self._clip_entry() and CLIP_KEY in pairs[0][0]:
                self.clip_grad_norm = pairs[0][0][CLIP_KEY]
        except BaseException:
            self._refill(old_groups, old_state)
            raise
        self._engine.counters.restore(skipped)
        if any(group.get("ema_decay") is not None for group in self.param_groups):
            self._engine.forget_plan()  # it left out frozen tensors, which may now have an average
        self._wrapper = _UNKNOWN

    def _staged_group(self, live: Group, saved: Group) -> dict[str, Any]:
        """A group's rule is never loaded. Nor does Adam's checkpoint turn AdamW into Adam."""
        kept = [*self._kept_on_load, "rule"]
        if self._named_rule(live) is adamw and saved.get(checkpoint.RULE_KEY) != adamw.name:
            kept.append(_DECOUPLED)
        return checkpoint.staged_group(live, {k: v for k, v in saved.items() if k != "rule"}, kept)

    def _refill(self, groups: Sequence[Group], state: dict[Tensor, Any]) -> None:
        """In place, for schedulers and wrappers that hold the groups or the state."""
        for live, group in zip(self.param_groups, groups, strict=True):
            live.clear()
            live.update(group)
        self.state.clear()
        self.state.update(state)

    def _conform_group(self, number: int, old: Group, saved: Group) -> None:
        """Checks a group that has just been filled from `saved`, and copies its state."""
        group = self.param_groups[number]
        loaded = set(group)
        group.update({key: value for key, value in old.items() if key not in loaded})
        rule = self.rule_of(group)
        checkpoint.check_rule(saved, self._named_rule(group))
        usual = rule.options | (self.defaults if rule is self.rule else {})
        self._check_group(checkpoint.with_usual_numbers(rule, checkpoint.plain(group), usual))
        if isinstance(rate := old["lr"], Tensor):  # stays one, on its device, as graphs need
            group["lr"] = torch.full_like(rate, float(group["lr"]))
        for index, param in enumerate(group["params"]):
            if (entries := self.state.get(param)) is not None:
                label = label_in(group, number, index)
                # Under another class's options, unknown state is that class's and no wrapper's.
                if not loaded >= rule.saved_options:
                    checkpoint.check_no_extras(rule, param, group, entries, label)
                if old.get("ema_decay") is None:
                    checkpoint.check_average(saved, entries, label)
                self.state[param] = self._load_entries(param, group, entries, label)

    def __getstate__(self) -> dict[str, Any]:
        """torch keeps only three attributes. This drops just hooks and a scheduler's wrapper."""
        return {
            key: value
            for key, value in vars(self).items()
            if key != "step" and not key.startswith("_optimizer_")
        } | {"_shown": [False]}
