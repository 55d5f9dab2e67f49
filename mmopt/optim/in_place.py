"""Loads into the tensors that an optimizer already has.

A captured CUDA graph points at those, and a second set would double the memory of the state.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..plan.state import StateBuilder
from ..plan.storage import SLOW
from ..plan.tensors import has_memory, is_plain, local, placement
from ..rules.definition import Group, Rule
from .checkpoint import IDLE_KEYS, damaged


def _is_writable(value: Any) -> bool:
    return is_plain(part := local(value)) and not value.requires_grad and has_memory(part)


def _form(tensor: Tensor) -> tuple[Any, ...]:
    part = local(tensor)
    return part.device, part.shape, part.stride(), part.dtype, placement(tensor)


class Aliases:
    """The tensors that `state_dict()` has returned. As in torch, they share the state's memory."""

    def __init__(self) -> None:
        self._alive: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return Aliases, ()

    def of(self, entries: Mapping[str, Any]) -> dict[str, Any]:
        aliases = {key: value.detach() for key, value in entries.items() if _is_writable(value)}
        self._alive.update({id(part): part for part in map(local, aliases.values())})
        return {**entries, **aliases}

    def move_away(self, targets: Iterable[Tensor]) -> None:
        """Gives the aliases of tensors that are about to be overwritten memory of their own."""
        addresses = {local(tensor).data_ptr() for tensor in targets} if self._alive else ()
        for alias in list(self._alive.values()):
            if alias.data_ptr() in addresses:
                alias.data = alias.clone()


class Writes:
    """Collects what is to be overwritten. Nothing changes before `commit`."""

    def __init__(self, aliases: Aliases, is_captured: bool) -> None:
        self._aliases, self._is_captured = aliases, is_captured
        self._options: dict[Tensor, float] = {}
        self._addresses: set[int] = set()
        self._states: list[tuple[dict[str, Tensor], Callable[[], Group]]] = []

    def option(self, live: Any, loaded: Any) -> Any:
        """What the group is to hold. An option that is a tensor stays that tensor."""
        if type(live) in (tuple, list) and len(live) == len(loaded or ()):
            return type(loaded)(map(self.option, live, loaded))
        if not isinstance(live, Tensor) or loaded is None:
            return loaded
        value = float(loaded)
        if not live.requires_grad and self._options.setdefault(live, value) == value:
            return live
        if self._is_captured:
            raise damaged("its groups differ in an option that a CUDA graph reads from one tensor")
        return torch.full_like(live, value)

    def entries(
        self,
        rule: Rule,
        param: Tensor,
        group: Group,
        live: Group,
        convert: Callable[[], dict[str, Any]],
        source: Group,
    ) -> dict[str, Any]:
        """What the parameter's state is to hold. `convert` makes new tensors from `source`.

        Those that fit into live ones are dropped, and made again one parameter at a time.
        """

        def build() -> dict[str, Any]:
            new = convert()
            lacks_some = param.is_cuda and live.keys() - new.keys()
            return self._with_fresh(rule, param, group, new, live) if lacks_some else new

        new = build()
        fitting = (key for key in new if _is_writable(live.get(key)) and _is_writable(new[key]))
        kept = {key: live[key] for key in fitting if self._claims(live[key], new[key])}
        if changed := {k: v for k, v in kept.items() if not _is_alias(source.get(k), v)}:
            self._states.append((changed, build))
        return new | kept

    def _claims(self, live: Tensor, new: Tensor) -> bool:
        """Entries that share their memory may be loaded with different values, so one gets it."""
        if _form(live) != _form(new) or (address := local(live).data_ptr()) in self._addresses:
            return False
        self._addresses.add(address)
        return True

    def _with_fresh(
        self, rule: Rule, param: Tensor, group: Group, new: dict[str, Any], live: Group
    ) -> dict[str, Any]:
        """Adds the starting values of live entries that the checkpoint lacks."""
        if any(slot.start == "param" and slot.key in live.keys() - new for slot in rule.slots):
            if self._is_captured:
                raise damaged(
                    f"it lacks state that {rule.name} starts from the weights, and a CUDA graph "
                    "points at that state: call release_graphs(), load, step, and capture again"
                )
            return new
        builder = StateBuilder(rule, param, group, new, "a parameter")
        if live.keys() - {*IDLE_KEYS, SLOW}:
            builder.build()
        else:
            builder.build_idle()
        if SLOW in live:
            builder.build_slow()
        return builder.entries

    @torch.no_grad()
    def commit(self) -> None:
        self._aliases.move_away(t for changed, _ in self._states for t in changed.values())
        for changed, build in self._states:
            new = build()
            for key, tensor in changed.items():
                local(tensor).copy_(local(new[key]))
        for tensor, value in self._options.items():
            tensor.fill_(value)


def _is_alias(saved: Any, live: Tensor) -> bool:
    """torch.distributed.checkpoint reads straight into the tensors of a `state_dict()`."""
    same_address = _is_writable(saved) and local(saved).data_ptr() == local(live).data_ptr()
    return same_address and _form(saved)[1:] == _form(live)[1:]  # Offloaded state has two devices.
