"""What the drop-in classes need beyond a rule, to act as the classes that they replace."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..plan import codes
from ..plan.state import StateBuilder
from ..plan.storage import COUNT, ranges_key
from ..rules import aggmo
from ..rules.definition import Group, Rule
from .options import plain
from .single import RuleOptimizer

_TORCH = {"foreach": None, "capturable": False, "differentiable": False, "fused": None}


class FromTorch(RuleOptimizer):
    accepts: ClassVar[Mapping[str, Any]] = _TORCH
    # How a step runs is this optimizer's own affair, whatever ran the one that was saved.
    _kept_on_load = (*RuleOptimizer._kept_on_load, *_TORCH)


class FromTorchOptimizer(RuleOptimizer):
    def _packed(self) -> dict[str, Any]:
        """torch_optimizer keeps Python numbers where kernels need tensors."""
        saved = super()._packed()
        for group, live in zip(saved["param_groups"], self.param_groups, strict=True):
            types = {COUNT: int} | {s.key: float for s in self.rule_of(live).scalars if s.plain}
            for entries in filter(None, map(saved["state"].get, group["params"])):
                entries |= {key: types[key](entries[key]) for key in types.keys() & entries}
        return saved


class CountsPerGroup(RuleOptimizer):
    """The class being replaced keeps some numbers for each group, and mmopt for each tensor."""

    _per_group: ClassVar[Mapping[str, str]]
    """Their keys in a saved group, each with its key in the state. The count comes first."""

    def _packed(self) -> dict[str, Any]:
        saved = super()._packed()
        count = next(iter(self._per_group))
        for group, live in zip(saved["param_groups"], self.param_groups, strict=True):
            if self.rule_of(live) is not self.rule:
                continue
            states = [saved["state"].get(key, {}) for key in group["params"]]
            oldest: Group = max(states, key=lambda state: int(state.get(COUNT, 0)), default={})
            group |= {key: float(oldest.get(entry, 0)) for key, entry in self._per_group.items()}
            group[count] = group["mmopt_step"] = int(group[count])
        return saved

    def _load_entries(self, param: Tensor, group: Group, saved: Any, label: str) -> dict[str, Any]:
        count = next(iter(self._per_group))
        last_ran_there = count in group and group[count] != group.get("mmopt_step")
        if last_ran_there and saved and isinstance(saved, dict):
            saved = saved | {entry: group.get(key) for key, entry in self._per_group.items()}
        return super()._load_entries(param, group, saved, label)

    def _loaded(self) -> None:
        super()._loaded()
        for group in self.param_groups:
            for key in (*self._per_group, "mmopt_step"):
                group.pop(key, None)


class AdagradBase(FromTorch):
    """As in torch, state is made at once, so that forked processes can share it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for group in self.param_groups:
            rule = self.rule_of(group)
            for param in group["params"]:
                is_float = param.is_floating_point() or param.is_complex()
                if is_float and not (param.is_meta or is_lazy(param)):
                    builder = StateBuilder(rule, param, group, {}, "a parameter")
                    self.state[param] = builder.build()

    def share_memory(self) -> None:
        """Moves the sums to shared memory."""
        for entries in self.state.values():
            if "sum" in entries:
                entries["sum"].share_memory_()


class TorchAdafactorBase(FromTorch):
    accepts: ClassVar[Mapping[str, Any]] = {"foreach": None}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        if self.rule_of(group) is self.rule and any(map(torch.is_complex, group["params"])):
            self.param_groups.pop()
            raise TypeError("Adafactor does not take complex parameters: use Adam for them")


class FusedLAMBBase(CountsPerGroup):
    _per_group: ClassVar[Mapping[str, str]] = {COUNT: COUNT}

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.defaults["set_grad_none"] if set_to_none is None else set_to_none)


class LionBase(RuleOptimizer):
    accepts: ClassVar[Mapping[str, Any]] = {"use_triton": False}

    @classmethod
    def bind(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
        bound = super().bind(*args, **kwargs)
        if bound["base_lr"] is None and bound["decoupled_weight_decay"]:
            bound["base_lr"] = float(bound["lr"])
        return bound


class _BuffersByBeta(Mapping[float, Tensor]):
    """AggMo's slots as torch_optimizer shows them, under the betas of the latest step."""

    def __init__(self, owner: "AggMoBase", param: Tensor, group: int) -> None:
        self._owner, self._param, self._group = weakref.proxy(owner), param, group

    def _keys(self) -> dict[float, str]:
        return aggmo.buffer_keys(self._owner._latest_betas[self._group])

    def __getitem__(self, beta: float) -> Tensor:
        entries, key = self._owner.state[self._param], self._keys()[beta]
        ranges = entries.get(ranges_key(key))
        return entries[key] if ranges is None else codes.decoded(entries[key], ranges, False)

    def __iter__(self) -> Iterator[float]:
        return (beta for beta, key in self._keys().items() if key in self._owner.state[self._param])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class AggMoBase(FromTorchOptimizer):
    def _update(self) -> None:
        super()._update()
        self._show_buffers()

    def _loaded(self) -> None:
        super()._loaded()
        self._show_buffers()

    def _show_buffers(self) -> None:
        self._latest_betas = [tuple(group["betas"]) for group in self.param_groups]
        states = (entries for key, entries in self.state.items() if isinstance(key, Tensor))
        if all(type(entries.get(aggmo.BUFFERS)) is _BuffersByBeta for entries in states):
            return
        for number, group in enumerate(self.param_groups):
            if self.rule_of(group).name != self.rule.name:
                continue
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
