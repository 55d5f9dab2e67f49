"""The drop-in classes. Each takes its arguments, defaults and docstring from its rule."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Self

from torch import Tensor

from ..plan.state import COUNT
from ..rules import a2grad, adam, aggmo, layerwise, momentum, ranger
from ..rules.definition import Group, Rule
from ..rules.matrix import adafactor, projected, shampoo, swats
from .options import plain
from .single import RuleOptimizer

_TORCH = {"foreach": None, "capturable": False, "differentiable": False, "fused": None}


class _FromTorch(RuleOptimizer):
    accepts = _TORCH
    # How a step runs is this optimizer's own affair, whatever ran the one that was saved.
    _kept_on_load = (*RuleOptimizer._kept_on_load, *_TORCH)


class AdamW(_FromTorch):
    rule = adam.adamw
    _kept_on_load = (*_FromTorch._kept_on_load, *adam.adamw.extras)


class Adam(_FromTorch):
    rule = adam.adam


class RAdam(_FromTorch):
    rule = adam.radam


class SGD(_FromTorch):
    rule = momentum.sgd


class FusedLAMB(RuleOptimizer):
    rule = layerwise.fusedlamb

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.defaults["set_grad_none"] if set_to_none is None else set_to_none)

    # apex keeps one count for each group, where mmopt keeps one for each tensor.

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        for group in saved["param_groups"]:
            counts = (saved["state"].get(key, {}).get(COUNT, 0) for key in group["params"])
            group[COUNT] = group["mmopt_step"] = max(map(int, counts), default=0)
        return saved

    def _load_entries(self, param: Tensor, group: Group, saved: Any, label: str) -> dict[str, Any]:
        last_ran_in_apex = COUNT in group and group[COUNT] != group.get("mmopt_step")
        if last_ran_in_apex and saved and isinstance(saved, dict):
            saved = saved | {COUNT: group[COUNT]}
        return super()._load_entries(param, group, saved, label)

    def _loaded(self) -> None:
        for group in self.param_groups:
            group.pop(COUNT, None)
            group.pop("mmopt_step", None)


class _FromTorchOptimizer(RuleOptimizer):
    _saves_plain_numbers = True


class _BuffersByBeta(Mapping[float, Tensor]):
    """AggMo's slots as torch_optimizer shows them, under the betas of the latest step."""

    def __init__(self, owner: "AggMo", param: Tensor, group: int) -> None:
        self._owner, self._param, self._group = weakref.proxy(owner), param, group

    def _keys(self) -> dict[float, str]:
        return aggmo.buffer_keys(self._owner._latest_betas[self._group])

    def __getitem__(self, beta: float) -> Tensor:
        return self._owner.state[self._param][self._keys()[beta]]

    def __iter__(self) -> Iterator[float]:
        return (beta for beta, key in self._keys().items() if key in self._owner.state[self._param])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class AggMo(_FromTorchOptimizer):
    rule = aggmo.aggmo

    def _update(self) -> None:
        super()._update()
        self._show_buffers()

    def _loaded(self) -> None:
        super()._loaded()
        self._show_buffers()

    def _show_buffers(self) -> None:
        self._latest_betas = [tuple(group["betas"]) for group in self.param_groups]
        if all(type(each.get(aggmo.BUFFERS)) is _BuffersByBeta for each in self.state.values()):
            return
        for number, group in enumerate(self.param_groups):
            for param in filter(self.state.get, group["params"]):
                if type(self.state[param].get(aggmo.BUFFERS)) is not _BuffersByBeta:
                    self.state[param][aggmo.BUFFERS] = _BuffersByBeta(self, param, number)

    @classmethod
    def rule_for(cls, groups: list[dict[str, Any]]) -> Rule:
        lengths = [len(g["betas"]) for g in groups if isinstance(plain(g["betas"]), tuple | list)]
        return aggmo.aggmo_with(max([len(cls.rule.slots), *lengths]))

    @classmethod
    def from_exp_form(
        cls, params: Any, lr: float = 1e-3, a: float = 0.1, k: int = 3, weight_decay: float = 0
    ) -> Self:
        """With the `k` betas 1 - a^i."""
        return cls(params, lr, [1 - a**i for i in range(k)], weight_decay)


class QHM(_FromTorchOptimizer):
    rule = momentum.qhm
    GRAD, DIRECT = "grad", "direct"


class A2GradExp(_FromTorchOptimizer):
    rule = a2grad.a2gradexp


class A2GradInc(_FromTorchOptimizer):
    rule = a2grad.a2gradinc


class A2GradUni(_FromTorchOptimizer):
    rule = a2grad.a2graduni


class AccSGD(_FromTorchOptimizer):
    rule = momentum.accsgd


class AdaBelief(_FromTorchOptimizer):
    rule = adam.adabelief


class AdaBound(_FromTorchOptimizer):
    rule = adam.adabound


class AdaMod(_FromTorchOptimizer):
    rule = adam.adamod


class Adafactor(_FromTorchOptimizer):
    rule = adafactor.adafactor


class AdamP(_FromTorchOptimizer):
    rule = projected.adamp


class Apollo(_FromTorchOptimizer):
    rule = layerwise.apollo


class DiffGrad(_FromTorchOptimizer):
    rule = adam.diffgrad


class Lamb(_FromTorchOptimizer):
    rule = layerwise.lamb


class NovoGrad(_FromTorchOptimizer):
    rule = layerwise.novograd


class PID(_FromTorchOptimizer):
    rule = momentum.pid


class QHAdam(_FromTorchOptimizer):
    rule = adam.qhadam


class Ranger(_FromTorchOptimizer):
    rule = ranger.ranger


class RangerQH(_FromTorchOptimizer):
    rule = ranger.rangerqh


class RangerVA(_FromTorchOptimizer):
    rule = ranger.rangerva


class SGDP(_FromTorchOptimizer):
    rule = projected.sgdp


class SGDW(_FromTorchOptimizer):
    rule = momentum.sgdw


class SWATS(_FromTorchOptimizer):
    rule = swats.swats


class Shampoo(_FromTorchOptimizer):
    rule = shampoo.shampoo


class Yogi(_FromTorchOptimizer):
    rule = adam.yogi
