"""The plan: a row for every parameter, and for each one that trains, where it is worked on.

It is a cache; `param_groups` and `state` are the truth. It holds no tensor of theirs.
"""

from collections.abc import Callable, Iterable
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..rules.definition import Rule
from ..rules.trace import Option, trace
from ..rules.tuned import fastest_forms
from .args import StepArgs
from .guard import Findings, Terms
from .layout import ModelArgs, Scaling, Seen, SourceRow, TensorRow, Wants
from .problems import label_of, param_problem
from .storage import STORAGE_DEFAULTS, Storage
from .structure import ONE, Stacked, Structure
from .tensors import (
    FORMATS,
    Groups,
    Sharding,
    is_dense,
    is_plain,
    local,
    memory_order,
    placement,
    real,
    sharding,
)

Indices: TypeAlias = NDArray[np.int64]
Assign: TypeAlias = Callable[[Rule, torch.device], str]

_CHOOSE_THE_RULE = ("rule", "decoupled_weight_decay")
_SWITCHES = (*STORAGE_DEFAULTS, *_CHOOSE_THE_RULE, "differentiable", "share", "model_name")


class Home(NamedTuple):
    """Where tensors of one kind are worked on."""

    backend: str
    device: torch.device
    sharding: Sharding | None
    rule: Rule
    storage: Storage
    slots: tuple[bool, ...]
    """Which of a fused rule's slots they have."""


class Bucket(NamedTuple):
    positions: list[int]
    remote: int | None
    """Its number among those that span ranks."""


@cache
def _options(rule: Rule, factor: Option, alpha: Option) -> tuple[Option, ...]:
    """A group's Numbers."""
    lr = ONE if rule.rateless else Option("lr", missing=None if rule.options.get("lr") else 1.0)
    return lr, factor, Option("ema_decay", missing=0.0), alpha, *trace(rule).options


def _outline(param: Tensor) -> Any:
    return param.shape, param.dtype, param.device


def _repeated(identities: list[int]) -> list[int]:
    """The positions of tensors that are listed earlier too."""
    if len(set(identities)) == len(identities):
        return []
    first = {identity: at for at, identity in reversed(list(enumerate(identities)))}
    return [at for at, identity in enumerate(identities) if first[identity] != at]


class Plan:
    def __init__(
        self,
        groups: Groups,
        params: list[Tensor],
        structure: Structure,
        stacked: Stacked | None,
        guard_type: Any,
    ) -> None:
        self.structure, self.stacked_positions = structure, stacked and stacked.positions
        self._identities = list(map(id, params))
        self._repeats = _repeated(self._identities)
        self._outlines = None if structure.seeds is None else list(map(_outline, params))
        self.programs: dict[Any, Any] = {}
        """What has been built for the tensors as they are now placed."""
        forms = fastest_forms(structure.rules, groups)
        self.rules = [forms[rule] for rule in structure.rules]
        readers = [
            (
                _options(form, structure.lr_factor, structure.slow_alpha),
                (*rule.switches, *_SWITCHES),
            )
            for rule, form in forms.items()
        ]
        reader_of_group = list(map(list(forms).index, structure.rules))
        *self.first_number, numbers = accumulate(
            (len(readers[reader][0]) for reader in reader_of_group), initial=len(Scaling)
        )
        sizes = [len(group["params"]) for group in groups]
        words = max((2 * len(r.slots) + len(r.scalars) for r in forms), default=0)
        self.args = args = StepArgs(
            len(structure.models), numbers, sum(sizes), len(TensorRow) + words
        )

        self.first_of_group = list(accumulate(sizes, initial=0))
        self.group_of = np.repeat(np.arange(len(groups)), sizes)
        self._row_list = np.arange(sum(sizes))
        self.seeds = self._row_list if structure.seeds is None else np.array(structure.seeds)
        args.rows[:, TensorRow.OPTIONS] = np.array(self.first_number, int)[self.group_of]
        args.rows[:, TensorRow.SEED] = self.seeds
        if structure.model_of_group is not None:
            args.rows[:, TensorRow.MODEL] = np.array(structure.model_of_group)[self.group_of]
        self._list_sources(groups, stacked)

        self.homes: list[Home] = []
        self.home_of = np.full(sum(sizes), -1)
        """By position; negative until it is placed."""
        self.first_device = torch.device("cpu")
        self.unfused: set[int] = set()
        """Sources that have shown that no kernel can take them."""
        self._known: dict[tuple[Any, ...], tuple[int, int]] = {}
        self.guard = guard_type(
            Terms(
                numbers=args.address("numbers"),
                model_args=args.address("model_args"),
                rows=args.address("rows"),
                sources=self.sources.ctypes.data,
                row_list=self._row_list.ctypes.data,
                row_words=args.rows.shape[1],
                model_count=len(structure.models),
                source_count=len(self.sources),
                sizes=sizes,
                readers=readers,
                reader_of_group=reader_of_group,
            )
        )

    def _list_sources(self, groups: Groups, stacked: Stacked | None) -> None:
        structure, count = self.structure, len(stacked.tensors if stacked else self._row_list)
        self.sources = sources = np.zeros((count, len(SourceRow)), np.int64)
        sources[:, SourceRow.FIRST] = self.source_of = self._row_list.copy()[:count]
        if stacked:
            slices = np.array(list(map(len, stacked.positions)))
            self._row_list = np.concatenate(stacked.positions)
            self.source_of = np.repeat(np.arange(count), slices)[np.argsort(self._row_list)]
            sources[:, SourceRow.FIRST] = slices.cumsum() - slices
            sources[:, SourceRow.SLICES] = slices * (slices > 1)
        self.first_position = self._row_list[sources[:, SourceRow.FIRST]]
        averages = np.array([group.get("ema_decay") is not None for group in groups], int)
        visits = Wants.NEW | Wants.SLOW | averages * Wants.AVERAGE
        sources[:, SourceRow.VISITS] = visits[self.group_of[self.first_position]]
        sources[:, SourceRow.KIND] = -1

        self.remotes = [peers.remote for peers in structure.peers if peers.remote]
        self.awaits_remotes = bool(self.remotes)
        """Members of buckets that span ranks are sent even if frozen, so all have to be placed."""
        numbers = iter(range(len(self.remotes)))
        self.buckets = [Bucket(p, remote and next(numbers)) for p, remote in structure.peers]
        if coupled := [at for bucket in self.buckets for at in bucket.positions]:
            sources[self.source_of[coupled], SourceRow.VISITS] |= Wants.SYNC
            self.args.models[self.args.rows[coupled, TensorRow.MODEL], ModelArgs.COUPLED] = 1

    def backends(self, groups: Iterable[int] | None = None) -> set[str]:
        """Those that take the tensors of these groups, or of all."""
        homes = (
            self.home_of if groups is None else self.home_of[np.isin(self.group_of, list(groups))]
        )
        return {self.homes[home].backend for home in set(homes.tolist()) if home >= 0}

    def is_outgrown(self, found: Findings, params: list[Tensor]) -> bool:
        """Whether tensors have changed in a way that bears on others: who is whose peer or twin."""
        has_others = bool(found.seen & Seen.OTHER_TENSOR)
        if self._outlines is None:
            return has_others and self._repeats != _repeated(list(map(id, params)))
        if has_others and self._identities != list(map(id, params)):
            return True
        positions = self.first_position[found.unplaced].tolist()
        return any(self._outlines[at] != _outline(params[at]) for at in positions)

    def is_fused(self, source: int) -> bool:
        return self.homes[self.home_of[self.first_position[source]]].backend != "torch"

    def unplace(self, sources: Iterable[int]) -> None:
        """Sends these to the `torch` backend from now on."""
        for source in sources:
            self.unfused.add(source)
            self.sources[source, SourceRow.KIND] = -1

    def place(
        self, unplaced: list[int], groups: Groups, params: list[Tensor], assign: Assign
    ) -> list[int]:
        """Finds a home for these sources and their peers. Returns those that can have none now.

        `params` are by position.
        """
        self.programs, self.first_device = {}, local(params[0]).device
        if self.buckets:
            unplaced = self._with_peers(unplaced, groups, params)
        sources = np.array(unplaced, np.int64)
        positions = self.first_position[sources]
        firsts, likeness = self._alike(sources, self.group_of[positions])
        found = np.full((len(firsts), 3), -1)
        for row, first in enumerate(firsts):
            source, at = unplaced[first], int(positions[first])
            if not param_problem(self.rules[self.group_of[at]], params[at]):
                home, kind = self._home(groups, at, params[at], source not in self.unfused, assign)
                found[row] = home, kind, self.homes[home].storage.noise
        found = found[likeness]

        self.sources[sources, SourceRow.KIND] = found[:, 1]
        self.sources[sources, SourceRow.STATE_PRINT] = -1
        by_source = np.full(len(self.sources), -1)
        by_source[sources] = np.arange(len(sources))
        rows = np.flatnonzero(by_source[self.source_of] >= 0)
        found = found[by_source[self.source_of[rows]]]
        self.home_of[rows], self.args.rows[rows, TensorRow.NOISE] = found[:, 0], found[:, 2]
        self.args.rows[rows, TensorRow.PARAM :] = 0
        self.home_of[self._repeats] = -1
        return sources[self.sources[sources, SourceRow.KIND] < 0].tolist()

    def _alike(self, sources: Indices, groups: Indices) -> tuple[list[int], Indices]:
        """Sources of one group and one sort are placed alike, so only the first is looked at.

        Returns the index of each such first, and for every source the number of its own.
        """
        sorts = self.sources[sources, SourceRow.SORT]
        apart = (sorts == 0) | np.array([rule.whole is not None for rule in self.rules])[groups]
        if self.unfused:
            apart |= np.isin(sources, list(self.unfused))
        keys = zip(np.where(apart, ~sources, groups).tolist(), sorts.tolist(), strict=True)
        first_of: dict[tuple[int, int], int] = {}
        own_first = list(map(first_of.setdefault, keys, range(len(sources))))
        firsts = list(first_of.values())
        return firsts, np.searchsorted(firsts, own_first)

    def _with_peers(self, sources: list[int], groups: Groups, params: list[Tensor]) -> list[int]:
        """A bucket is placed whole, and goes to the `torch` backend if any member does."""
        positions = set(np.flatnonzero(np.isin(self.source_of, sources)).tolist())
        peers: list[int] = []
        for bucket in self.buckets:
            awaited = self.awaits_remotes and bucket.remote is not None
            if awaited or not positions.isdisjoint(bucket.positions):
                peers += (members := self.source_of[bucket.positions].tolist())
                if not self._is_fusable(bucket, groups, params):
                    self.unfused.update(members)
        self.awaits_remotes = False
        return sorted({*sources, *peers})

    def _home(
        self, groups: Groups, position: int, param: Tensor, fusable: bool, assign: Assign
    ) -> tuple[int, int]:
        """The numbers of its home and of its kind."""
        number = self.group_of[position]
        group, rule, mine = groups[number], self.rules[number], local(param)
        fusable = fusable and self._suits_kernels(position, groups, param)
        if split := sharding(param):
            seed = hash((int(self.seeds[position]), *split.coordinates()))
            self.args.rows[position, TensorRow.SEED] = seed % 2**32
        storage = Storage.of(rule, param, group)
        backend = assign(rule, mine.device)
        slots = tuple(slot.exists(group) for slot in rule.slots)
        home = Home(backend if fusable else "torch", mine.device, split, rule, storage, slots)
        key = home, storage.entries(rule, tuple(param.shape), group)
        if key not in self._known:
            if home not in self.homes:
                self.homes.append(home)
            kind = self.guard.add_kind(home.backend != "torch", key[1])
            self._known[key] = self.homes.index(home), kind
        return self._known[key]

    def _suits_kernels(self, position: int, groups: Groups, param: Tensor) -> bool:
        number, mine = self.group_of[position], local(param)
        if self.rules[number].whole or groups[number].get("differentiable"):
            return False
        return param.dtype in FORMATS and is_plain(mine) and is_dense(mine)

    def _is_fusable(self, bucket: Bucket, groups: Groups, params: list[Tensor]) -> bool:
        """Whether one kernel can take all of its members."""
        traits: set[tuple[Any, ...]] = set()
        if bucket.remote is not None:
            remote = self.remotes[bucket.remote]
            if not bucket.positions or remote.dtype != torch.float32:
                return False
            rule = self.rules[self.group_of[bucket.positions[0]]]
            traits.add((params[0].device, remote.order, rule))
        one_of_each = {self.source_of[at]: at for at in bucket.positions}
        for source, at in one_of_each.items():
            param, rule = params[at], self.rules[self.group_of[at]]
            if param_problem(rule, param):
                return False
            first = None if bucket.remote is not None else placement(params[bucket.positions[0]])
            if placement(param) != first:
                raise ValueError(
                    f"{label_of(groups, at)} is not sharded as its peers are: "
                    "shard the models alike, or give it the option share=False"
                )
            if source in self.unfused or not self._suits_kernels(at, groups, param):
                return False
            traits.add((local(param).device, memory_order(real(param)), rule))
        return len(traits) == 1
