"""What all of mmopt's optimizers have in common: groups, the one `step`, checkpoints, copies."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..dispatch.choice import check_backend
from ..plan.state import STORAGE_DEFAULTS
from ..plan.survey import label_in
from ..rules.definition import Group, Rule
from . import checkpoint
from .options import (
    LIMIT,
    PER_OPTIMIZER,
    check_group,
    check_new_group,
    check_number,
    plain_options,
)


class FusedOptimizer(Optimizer):
    rule: Rule
    state: defaultdict[Tensor, dict[str, Any]]
    _saves_plain_numbers = False
    _per_optimizer: tuple[str, ...] = (*PER_OPTIMIZER,)
    _kept_on_load: tuple[str, ...] = (*STORAGE_DEFAULTS, checkpoint.FORMAT_KEY, checkpoint.RULE_KEY)

    def __init__(
        self, params: Any, defaults: dict[str, Any], clip_grad_norm: float | None, backend: str
    ) -> None:
        check_backend(backend, self.rule)
        self.clip_grad_norm, self.backend = clip_grad_norm, backend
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
        return self.rule

    def _update(self) -> None:
        raise NotImplementedError

    # Dynamo cannot see through the kernels, and would recompile whenever a rate changed.
    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step. `closure`, if given, runs first, and its result is returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    def _scaling(self) -> dict[str, Any]:
        """What a GradScaler has attached for the length of this call."""
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        return {
            "grad_scale": 1.0 if scale is None else scale,
            "found_inf": 0.0 if found_inf is None else found_inf,
        }

    def _check_group(self, group: Group) -> None:
        check_group(self.rule_of(group), group)

    def _check_new_group(self, group: Group) -> None:
        self._check_group(group)
        settings = {name: getattr(self, name) for name in self._per_optimizer if name in group}
        check_new_group(self.rule_of(group), group, settings)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        self._check_new_group(self.defaults | param_group)
        param_group |= plain_options(self.rule_of(self.defaults | param_group), param_group)
        # torch compares the new group with each earlier one, which is quadratic in their number.
        groups, self.param_groups = self.param_groups, []
        try:
            super().add_param_group(param_group)
        finally:
            self.param_groups = groups
        held = self._held
        if held is None:
            held = {id(param) for group in groups for param in group["params"]}
        if not held.isdisjoint(map(id, param_group["params"])):
            raise ValueError("some parameters appear in more than one parameter group")
        held.update(map(id, param_group["params"]))
        rule = self.rule_of(param_group)
        if "base_lr" in rule.options and param_group["base_lr"] is None:
            param_group["base_lr"] = float(param_group["lr"])
        param_group.update(checkpoint.stamp(rule))
        groups.append(param_group)

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        for number, group in enumerate(self.param_groups):
            rule, keys = self.rule_of(group), saved["param_groups"][number]["params"]
            for index, (param, key) in enumerate(zip(group["params"], keys, strict=True)):
                if entries := saved["state"].get(key):
                    label = label_in(group, number, index)
                    entries = checkpoint.completed(rule, param, group, entries, label)
                    if self._saves_plain_numbers:
                        entries = checkpoint.with_plain_numbers(entries, rule)
                    saved["state"][key] = (
                        rule.to_saved(entries, group) if rule.to_saved else entries
                    )
        return saved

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

        The 16-bit options stay as they are, and state is converted to suit them.
        """
        if isinstance(state_dict, dict):
            state_dict = state_dict.copy()
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, state_dict) or state_dict
        state_dict = self._upgraded(state_dict)
        pairs = self._pair_groups(state_dict["param_groups"])
        groups, state = [], {}
        for number, (live, (saved, keys)) in enumerate(zip(self.param_groups, pairs, strict=True)):
            groups.append(group := checkpoint.merged_group(live, saved, self._kept_on_load))
            checkpoint.check_rule(saved, self.rule_of(group))
            self._check_group(group)
            for index, (param, key) in enumerate(zip(live["params"], keys, strict=True)):
                if key in state_dict["state"]:
                    label = label_in(live, number, index)
                    state[param] = self._load_entries(param, group, state_dict["state"][key], label)
        # In place, for schedulers and wrappers that hold the groups or the state.
        for live, group in zip(self.param_groups, groups, strict=True):
            if isinstance(rate := live["lr"], Tensor):  # stays one, on its device, as graphs need
                group["lr"] = torch.full_like(rate, float(group["lr"]))
            live.update(group)
        self.state.clear()
        self.state.update(state)
        self._loaded()
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def __getstate__(self) -> dict[str, Any]:
        """torch keeps only three attributes. This drops just hooks and a scheduler's wrapper."""
        return {
            key: value
            for key, value in vars(self).items()
            if key != "step" and not key.startswith("_optimizer_")
        }
