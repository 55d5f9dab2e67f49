"""The two modes of a schedule-free optimizer."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..engine.signals import deferred_signals
from ..plan.state import join_master
from ..plan.storage import COUNT, MASTER_KEYS, STORAGE_DEFAULTS
from ..plan.tensors import NARROW, local, parameters_of, working_dtype
from ..rules.definition import Group
from .average import write_weights
from .bases import CountsPerGroup

_SET_ASIDE = "train_param"
"""In eval mode, a 16-bit parameter's own bits: the way there and back would round it twice."""


def _toward_z(visible: Tensor, entries: Mapping[str, Any], weight: float) -> Tensor:
    """In the dtype of `visible`, and worked out from its master weight if it has one."""
    value = visible.to(working_dtype(visible.dtype)) if visible.dtype in NARROW else visible
    for key in MASTER_KEYS:
        if key in entries:
            value = join_master(visible, local(entries[key]).to(visible.device))
    return value.lerp(local(entries["z"]).to(value), weight).to(visible.dtype)


def _averaged(param: Tensor, entries: dict[str, Any], beta: float) -> Tensor:
    if param.dtype in NARROW:
        with torch.inference_mode(False):
            entries[_SET_ASIDE] = param.detach().clone()
    return _toward_z(local(param), entries, 1 - 1 / beta)


def _trained(param: Tensor, entries: dict[str, Any], beta: float) -> Tensor:
    averaged = local(param)
    value = _toward_z(averaged, {"z": entries["z"]}, 1 - beta)
    if (before := entries.pop(_SET_ASIDE, None)) is None:
        return value
    before = local(before).to(averaged)
    unedited = _toward_z(before, entries, 1 - 1 / beta) == averaged
    return torch.where(unedited, before, value)


class ScheduleFreeBase(CountsPerGroup):
    accepts: ClassVar[Mapping[str, Any]] = {"foreach": True}
    # Its steps shrink as a run goes on, until rounding to 16 bits would outweigh them.
    storage_defaults: ClassVar[Mapping[str, Any]] = {**STORAGE_DEFAULTS, "master_weights": True}
    needs_own_methods = "train() and eval()"
    _weight_keys = ("z",)
    _per_group: ClassVar[Mapping[str, str]] = {
        "k": COUNT,
        "lr_max": "lr_max",
        "weight_sum": "weight_sum",
    }

    @classmethod
    def bind(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
        bound = super().bind(*args, **kwargs)
        if bound["master_weights"] and bound["state_dtype"] is None:
            bound["state_dtype"] = torch.float32  # z is a weight too.
        return bound

    def _switch(self, train_mode: bool, moved: Callable[[Tensor, Any, float], Tensor]) -> None:
        """`moved` gives a parameter's values in that mode, from its state and its first beta."""
        groups = [group for group in self.param_groups if group["train_mode"] != train_mode]
        if groups:
            self._refuse_inside_ema_weights("train() or eval()")
        betas = {
            param: float(group["betas"][0])
            for group in groups
            for param in group["params"]
            if "z" in self.state.get(param, ())
        }
        if betas:
            self._refuse_partial_weights()
        with deferred_signals():  # The mode has to change along with all the weights.
            write_weights(list(betas), (moved(p, self.state[p], beta) for p, beta in betas.items()))
            for group in groups:
                group["train_mode"] = train_mode

    def eval(self) -> None:
        """Puts the averaged weights in the model, to evaluate or save it."""
        self._switch(False, _averaged)

    def train(self) -> None:
        """Puts back the weights that gradients are taken at."""
        self._switch(True, _trained)

    def _packed(self) -> dict[str, Any]:
        saved = super()._packed()
        state, keys = saved["state"], parameters_of(saved["param_groups"])
        for param, key in zip(parameters_of(self.param_groups), keys, strict=True):
            # torch.distributed.checkpoint loads only the entries that it finds here.
            if param.dtype in NARROW and "z" in state.get(key, ()) and _SET_ASIDE not in state[key]:
                state[key][_SET_ASIDE] = param.detach().clone()
        return saved

    def _load_entries(self, param: Tensor, group: Group, saved: Any, label: str) -> dict[str, Any]:
        entries = super()._load_entries(param, group, saved, label)
        if group["train_mode"]:
            entries.pop(_SET_ASIDE, None)
        return entries

    def _before_update(self) -> None:
        if not all(group["train_mode"] for group in self.param_groups):
            raise RuntimeError("the optimizer is in eval mode: call its train() before step()")
        super()._before_update()
