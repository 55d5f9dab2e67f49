"""The two modes of a schedule-free optimizer."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..plan.state import join_master
from ..plan.storage import COUNT, MASTER_KEYS
from ..plan.tensors import NARROW, local, working_dtype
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


class ScheduleFreeBase(CountsPerGroup):
    accepts: ClassVar[Mapping[str, Any]] = {"foreach": True}
    needs_own_methods = "train() and eval()"
    _per_group: ClassVar[Mapping[str, str]] = {
        "k": COUNT,
        "lr_max": "lr_max",
        "weight_sum": "weight_sum",
    }

    @classmethod
    def bind(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
        bound = super().bind(*args, **kwargs)
        if bound["master_weights"] and bound["state_dtype"] is None:
            bound["state_dtype"] = torch.float32  # z is a weight too
        return bound

    def _switching(self, train_mode: bool) -> Iterator[tuple[Tensor, dict[str, Any], float]]:
        """Each parameter that is in the other mode, with its state and its group's first beta."""
        for group in self.param_groups:
            if group["train_mode"] != train_mode:
                self._refuse_inside_ema_weights("train() or eval()")
                for param in group["params"]:
                    if "z" in (entries := self.state.get(param, {})):
                        yield param, entries, float(group["betas"][0])
                group["train_mode"] = train_mode

    @torch.no_grad()
    def eval(self) -> None:
        """Puts the averaged weights in the model, to evaluate or save it."""
        for param, entries, beta in self._switching(False):
            if param.dtype in NARROW:
                with torch.inference_mode(False):
                    entries[_SET_ASIDE] = param.detach().clone()
            local(param).copy_(_toward_z(local(param), entries, 1 - 1 / beta))

    @torch.no_grad()
    def train(self) -> None:
        """Puts back the weights that gradients are taken at."""
        for param, entries, beta in self._switching(True):
            averaged = local(param)
            value = _toward_z(averaged, {"z": entries["z"]}, 1 - beta)
            if (before := entries.pop(_SET_ASIDE, None)) is not None:
                before = local(before).to(averaged)
                unedited = _toward_z(before, entries, 1 - 1 / beta) == averaged
                value = torch.where(unedited, before, value)
            averaged.copy_(value)

    def _update(self) -> None:
        if not all(group["train_mode"] for group in self.param_groups):
            raise RuntimeError("the optimizer is in eval mode: call its train() before step()")
        super()._update()
