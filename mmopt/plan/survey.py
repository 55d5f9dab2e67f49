"""Reads groups and state into buckets, and decides which of them a kernel can address."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..rules.definition import Group, Rule
from .layout import Watch
from .state import COUNT, StateBuilder, Storage
from .tensors import (
    FORMATS,
    Groups,
    Sharding,
    State,
    has_memory,
    is_dense,
    is_plain,
    is_sharded,
    local,
    overlapping,
    parameters_of,
    placement,
    same_layout,
    sharding,
)

_DTYPES = (*FORMATS, torch.float64, torch.complex64, torch.complex128)


class Remote(NamedTuple):
    """What every rank knows of a bucket that spans ranks, even one with no member in it."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Peers(NamedTuple):
    positions: list[int]
    remote: Remote | None = None


@dataclass(frozen=True)
class Coupling:
    """How tensors belong together. By default they are one model, and none has a peer."""

    weights: Sequence[float] = (1.0,)
    model_of_group: Sequence[int] | None = None
    peers: Sequence[Peers] = ()
    seeds: Sequence[int] | None = None
    process_group: Any = None


@dataclass(slots=True)
class Record:
    """A tensor in the plan. It holds no reference, so the plan keeps nothing alive."""

    position: int
    group: int
    model: int
    seed: int
    storage: Storage
    paths: list[str | None]
    """Of each slot, the count and each scalar; None for those that it lacks."""
    has_state: bool
    fusable: bool


@dataclass(slots=True)
class Bucket:
    members: list[Record]
    device: torch.device
    sharding: Sharding | None = None
    fusable: bool = False
    remote: Remote | None = None


def label_of(groups: Groups, position: int) -> str:
    """How an error names a parameter."""
    for number, group in enumerate(groups):
        if position < len(group["params"]):
            return label_in(group, number, position)
        position -= len(group["params"])
    raise IndexError(position)


def label_in(group: Group, number: int, index: int) -> str:
    if index >= len(group.get("param_names", ())):
        return f"parameter {index} of group {number}"
    owner = group.get("model_name")
    return repr(f"{owner}.{group['param_names'][index]}" if owner else group["param_names"][index])


def grad_problem(rule: Rule, param: Tensor, grad: Tensor) -> str | None:
    if grad.layout != torch.strided and (rule.sparse is None or not grad.is_sparse):
        return f"is sparse, and {rule.name} does not support sparse gradients: use SGD for it"
    if grad.shape != param.shape:
        shapes = f"{tuple(grad.shape)}, and the parameter {tuple(param.shape)}"
        return f"has shape {shapes}: run backward again"
    if local(grad).device != local(param).device or grad.is_complex() != param.is_complex():
        kinds = f"{grad.dtype} on {grad.device}, and the parameter {param.dtype} on {param.device}"
        return f"is {kinds}: run backward again"
    if is_sharded(grad) != is_sharded(param):
        return "and the parameter must both be DTensors, or neither"
    if is_plain(local(grad)) and not (has_memory(local(grad)) or grad._is_zerotensor()):
        return "has had its storage freed: set it to None"
    return None


@dataclass
class Survey:
    """Making one changes nothing and raises on bad input. `commit` then stores the new state."""

    rule: Rule
    groups: Groups
    state: State
    grads: Sequence[Tensor | None]
    coupling: Coupling
    entries: dict[int, dict[str, Any]] = field(default_factory=dict)
    """By position: the state that each tensor will have."""

    def __post_init__(self) -> None:
        self.params = parameters_of(self.groups)
        self.watch = bytearray(len(self.params))
        self._records = {record.position: record for record in self._read_tensors()}
        for position in overlapping(self._memory()):
            self._records[position].fusable = False  # blocks would race; torch takes them in turn
        self.buckets = list(self._make_buckets())

    def commit(self) -> None:
        for position, entries in self.entries.items():
            if entries or self.params[position] in self.state:
                live = self.state.setdefault(self.params[position], {})
                live.clear()
                live.update(entries)

    def _read_tensors(self) -> Iterator[Record]:
        seen: set[int] = set()
        position = -1
        for number, group in enumerate(self.groups):
            for index, param in enumerate(group["params"]):
                position += 1
                if id(param) not in seen:
                    seen.add(id(param))
                    yield self._read_tensor(position, number, label_in(group, number, index))

    def _read_tensor(self, position: int, number: int, label: str) -> Record:
        rule, group, coupling = self.rule, self.groups[number], self.coupling
        param, grad = self.params[position], self.grads[position]
        mine = local(param)
        if grad is not None and (problem := grad_problem(rule, param, grad)):
            raise RuntimeError(f"the gradient of {label} {problem}")
        storage = Storage.of(rule, param.dtype, group)
        builder = StateBuilder(rule, param, group, self.state.get(param, {}), label)
        slots = rule.slots_for(tuple(param.shape), group)
        paths = [slot.key if slot.exists(group) else None for slot in slots]
        paths += [COUNT if storage.counts else None]
        paths += [slot.key if slot.exists(group) else None for slot in rule.scalars]
        needs_none = not any(paths) and storage.master_key is None
        has_state = grad is not None or builder.started or (needs_none and param.requires_grad)
        if has_state:
            self._check_usable(param, label)
            self.entries[position] = builder.build(storage)
        elif storage.master_key in builder.entries:
            builder.build_master(storage)
            self.entries[position] = builder.entries
        fusable = (
            rule.whole is None
            and not group.get("differentiable")
            and param.dtype in FORMATS
            and is_plain(mine)
            and is_dense(mine)
            and (grad is None or not grad.is_sparse)
        )
        seed = position if coupling.seeds is None else coupling.seeds[position]
        if split := sharding(param):
            seed = hash((seed, *split.coordinates()))
        model = 0 if coupling.model_of_group is None else coupling.model_of_group[number]
        paths = paths if has_state else [None] * len(paths)
        return Record(position, number, model, seed % 2**32, storage, paths, has_state, fusable)

    def _check_usable(self, param: Any, label: str) -> None:
        if param.dtype not in _DTYPES or param.layout != torch.strided or param.is_meta:
            kind = f"{param.layout} {param.dtype} tensor on {param.device}"
            raise TypeError(f"{label} is a {kind}; only dense floats of 16 bits or more can train")
        if is_plain(local(param)) and not has_memory(local(param)):
            raise RuntimeError(f"{label} has had its storage freed: restore it before a step")
        if is_sharded(param) and any(how.is_partial() for how in param.placements):
            raise ValueError(f"{label} is placed as Partial: shard or replicate it")
        if self.rule.whole and is_sharded(param):
            raise ValueError(
                f"{self.rule.name} needs whole tensors, and {label} is a DTensor: "
                "use a fused rule, or DDP"
            )

    def addressed(self, record: Record) -> list[Tensor | None]:
        """The local tensors of its master and its `paths`."""
        entries = self.entries.get(record.position, {})
        found = [entries.get(record.storage.master_key or "")]
        return [local(value) for value in found + [entries.get(p or "") for p in record.paths]]

    def _memory(self) -> Iterator[tuple[int, Tensor]]:
        for position, record in self._records.items():
            if record.fusable:
                for tensor in (local(self.params[position]), *self.addressed(record)):
                    if tensor is not None:
                        yield position, tensor

    def _make_buckets(self) -> Iterator[Bucket]:
        alone = dict(self._records)
        for positions, remote in self.coupling.peers:
            members = [alone.pop(position) for position in positions]
            if remote or any(m.has_state or self.params[m.position].requires_grad for m in members):
                yield self._bucket(members, remote)
            else:
                for position in positions:
                    self.watch[position] = Watch.NO_STATE | Watch.LEFT_OUT
        for position, record in alone.items():
            if record.has_state:
                yield self._bucket([record], None)
            else:
                self.watch[position] = Watch.NO_STATE

    def _bucket(self, members: list[Record], remote: Remote | None) -> Bucket:
        params = [self.params[member.position] for member in members]
        for member, param in zip(members, params, strict=True):
            if not member.has_state:
                self.watch[member.position] = Watch.NO_STATE
                self._check_usable(param, label_of(self.groups, member.position))
            if placement(param) != (None if remote else placement(params[0])):
                raise ValueError(
                    f"{label_of(self.groups, member.position)} is not sharded as its peers are: "
                    "shard the models alike, or give it the option share=False"
                )
        if remote:
            return Bucket(members, self.params[0].device, remote=remote)
        first = local(params[0])
        fusable = all(member.fusable for member in members) and all(
            peer.device == first.device and same_layout(peer, first) for peer in map(local, params)
        )
        return Bucket(members, first.device, sharding(params[0]), fusable)
