"""Copies one model's weights, buffers and optimizer state into another's tensors."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private
from ..optim.checkpoint import copied
from ..optim.in_place import Aliases
from ..plan.state import StateBuilder
from ..plan.storage import SLOW
from ..plan.tensors import Groups, State, is_sharded, placement
from ..rules.definition import Group, Rule
from .accumulation import BATCHES, SUM
from .members import check_same_architecture, without_wrappers


def _tensors(model: Any) -> dict[str, Tensor]:
    is_module = isinstance(model, nn.Module)
    found = dict([*model.named_parameters(), *model.named_buffers()] if is_module else model)
    return dict(zip(without_wrappers(found), found.values(), strict=True))


def _forms(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return {name: (tuple(t.shape), *(placement(t) or ())) for name, t in tensors.items()}


def _layouts(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {k: (t.dtype, t.shape, t.stride()) for k, t in entries.items() if isinstance(t, Tensor)}


class ModelCopy:
    """The constructor checks everything, and `run` cannot fail.

    It writes in place, since a captured CUDA graph may point at the target's tensors.
    """

    def __init__(
        self,
        source: str,
        target: str,
        models: Mapping[str, Any],
        groups: Groups,
        state: State,
        rule_of: Callable[[Group], Rule],
    ) -> None:
        self._state, self._rule_of = state, rule_of
        self._writes: list[tuple[Tensor, Tensor]] = []
        self._entries: list[tuple[Tensor, dict[str, Any]]] = []
        self.moves_state = False
        """Whether some of the target's state has to be replaced by other tensors."""
        theirs, mine = _tensors(models[source]), _tensors(models[target])
        check_same_architecture({source: _forms(theirs), target: _forms(mine)}, "copied")
        group_of = {
            id(param): group
            for group in groups
            if group["model_name"] in (source, target, None)
            for param in group["params"]
        }
        for name in theirs:
            if (original := theirs[name]) is (tensor := mine[name]):
                continue
            self._writes.append((tensor, original))
            if (group := group_of.get(id(tensor))) is None:
                continue
            if group["model_name"] is None:
                raise ValueError(
                    f"{name!r} of {target!r} is common to several models, which a copy would "
                    "change too"
                )
            if (a := rule_of(group_of.get(id(original), group))) is not (b := rule_of(group)):
                raise ValueError(
                    f"{name!r} is trained by {a.name} in {source!r}, and by {b.name} in "
                    f"{target!r}, so its state cannot be copied. Copy the weights alone with the "
                    "model's load_state_dict(), or remove the model and add a copy with that rule."
                )
            self._plan_state(tensor, original, group, f"{source}.{name}")

    def _plan_state(self, param: Tensor, original: Tensor, group: Group, label: str) -> None:
        entries, live = self._state.get(original, {}), self._state.get(param, {})
        layouts, live_layouts = _layouts(entries), _layouts(live)
        if layouts != live_layouts:
            # The two differ in layout or storage options, or one of them has taken no step.
            with torch.inference_mode(False), torch.no_grad():
                weight = torch.empty_like(param).copy_(original)
                builder = StateBuilder(self._rule_of(group), weight, group, entries, label)
                entries = builder.build() if builder.started or live else builder.build_idle()
                if SLOW in entries:
                    builder.build_slow()
            if SUM in live and SUM not in entries:
                entries |= {SUM: live[SUM], BATCHES: 0}
            layouts = _layouts(entries)
        kept = {key for key, layout in layouts.items() if live_layouts.get(key) == layout}
        self.moves_state |= len(kept) < len(live_layouts)
        self._writes += [(live[key], entries[key]) for key in kept]
        with torch.inference_mode(False):
            new = {k: live[k] if k in kept else copied(v) for k, v in entries.items()}
        self._entries.append((param, new))

    @torch.no_grad()
    def run(self, aliases: Aliases) -> None:
        if any(is_sharded(param) for param, _ in self._entries):
            torch_private.reshard_fsdp2_modules()
        aliases.move_away(tensor for tensor, _ in self._writes)
        for tensor, value in self._writes:
            tensor.copy_(value)
        for param, entries in self._entries:
            if entries or param in self._state:
                self._state[param] = entries
        torch.clear_autocast_cache()
