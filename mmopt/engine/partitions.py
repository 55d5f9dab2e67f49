"""Deals the plan's tensors out to backends and devices, which then agree on one policy."""

from collections.abc import Container, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..fallback.partition import TorchPartition
from ..plan.interface import Buckets, Launch, Partition, control_device
from ..plan.layout import Phase
from ..plan.plan import Bucket, Indices, LaunchClass, Plan
from ..plan.tensors import Sharding
from ..plan.workspace import CPU, Workspace, is_host
from . import native, triton
from .config import Action, StepKind
from .counters import DeviceCounters
from .exchange import Exchange
from .kernels import KernelPartition, variant_of
from .launch_list import LaunchList
from .reduce import reduce_squares


class Place(NamedTuple):
    """What the tensors of one partition have in common."""

    backend: str
    device: torch.device
    sharding: Sharding | None

    @staticmethod
    def of(found: LaunchClass) -> "Place":
        device = control_device(found.device) if found.backend == "torch" else found.device
        return Place(found.backend, device, found.sharding)


class Batch(NamedTuple):
    """Buckets that one launch can take."""

    place: Place
    buckets: Buckets


def _places_of(plan: Plan) -> list[Place]:
    """For each launch class. A partition takes whole buckets, and only the host's spans devices."""
    places = [Place.of(each) for each in plan.classes]
    has_several_devices = len({place.device for place in places}) > 1
    for bucket in plan.buckets if has_several_devices else ():
        numbers = set(plan.class_of[bucket.positions].tolist()) - {-1}
        if len({plan.classes[number].device for number in numbers}) > 1:
            for number in numbers:
                places[number] = places[number]._replace(device=CPU)
    return places


class Partitions:
    """The first is the `control`, which runs the policy. That is the host's, if it has one."""

    def __init__(self, plan: Plan, kind: StepKind, counters: DeviceCounters) -> None:
        self._plan, self._kind, self._counters = plan, kind, counters
        self._places, self._phases = _places_of(plan), Phase.TOTALS | Phase.DECIDE
        self.launches = LaunchList()
        places = sorted(dict.fromkeys(self._places), key=lambda place: not is_host(place.device))
        places = places or [Place("torch", CPU, None)]
        counters.move(places[0].device, any(place.device.type == "cuda" for place in places))
        self._positions = {
            place: self._positions_of([place == other for other in self._places])
            for place in places
        }
        self.all = {place: self._partition(place) for place in places}
        self.control = self.all[places[0]]
        if waiting := [each.rule.name for each in plan.classes if each.rule.waits]:
            self.launches.waits = f"{waiting[0]} reads values on the host"
        elif self.control.workspace.on_host:
            self.launches.waits = "some parameters are on the host, or have peers on another device"

    def _positions_of(self, chosen: list[bool]) -> Indices:
        """Takes a flag for each launch class."""
        return np.array([*chosen, False])[self._plan.class_of].nonzero()[0]

    def _partition(self, place: Place) -> Partition:
        plan, kind, launches, table = self._plan, self._kind, self.launches, self._counters.models
        if (space := launches.workspaces.get(place.device)) is None:
            space = launches.workspaces[place.device] = Workspace(place.device, plan.args)
            is_control = place.device == table.device
            own_table = table if is_control else torch.empty_like(table, device=place.device)
            space.models, space.status = space.keep(own_table), self._counters.status
        launches.on_cuda |= space.is_cuda
        launches.all_native &= place.backend in ("cpu", "cuda")
        status = self._counters.status
        if place.backend != "torch":
            make: Any = partial(native.launcher, place.backend)
            make = triton.launcher if place.backend == "triton" else make
            return KernelPartition(place.backend, make, plan, space, status, kind.mixed_grads)
        is_coupled = kind.shares or kind.syncs or kind.pulls_back or kind.unscales
        partition = TorchPartition(plan, space, status, self._positions[place])
        partition.rows_suffice = kind.action is Action.UPDATE and not is_coupled
        launches.torch_partitions.append(partition)
        return partition

    def add(self, place: Place, launches: Sequence[Launch]) -> None:
        self.launches.add(self.all[place].workspace, launches)

    def add_squares(self) -> None:
        """Leaves the sum of each model's squared gradients where `decide` will find it."""
        for place, partition in self.all.items():
            self.add(place, partition.sumsq(self._positions[place]))
        group = self._plan.norm_group
        if len(self.all) == 1 and not next(iter(self.all)).sharding and group is None:
            self._phases |= Phase.SQUARES  # The policy's own launch adds up the partial sums.
            return
        squares: dict[Sharding | None, list[Tensor]] = {}
        for place, partition in self.all.items():
            self.add(place, partition.decide(Phase.SQUARES))
            squares.setdefault(place.sharding, []).append(partition.squares)
        self.launches.add_host(partial(reduce_squares, squares, self.control.squares, group))

    def decide(self) -> None:
        control, launches, phases = self.control, self.launches, self._phases
        if self._kind.checks_ranks:
            launches.add(control.workspace, control.decide(phases & ~Phase.DECIDE))
            group = self._plan.process_group
            launches.add_host(partial(self._counters.all_reduce, control.totals, group))
            phases = Phase.DECIDE
        launches.add(control.workspace, control.decide(phases))
        self.spread_decisions()

    def spread_decisions(self) -> None:
        decided = self.control.workspace.models
        for space in self.launches.workspaces.values():
            if space.models is not decided:
                self.launches.add_host(partial(space.models.copy_, decided))

    def _launch_key(self, classes: Sequence[int]) -> tuple[Any, ...]:
        """Equal for buckets that can go together. Each tuned kernel gets a launch of its own."""
        first, place = self._plan.classes[classes[0]], self._places[classes[0]]
        if first.backend == "torch":
            return place, len(classes)
        variants = {variant_of(self._plan.classes[number], first.rule) for number in set(classes)}
        return place, len(classes), first.rule, *sorted(variants)

    def singles(
        self, coupled: Sequence[Bucket] = (), classes: Container[int] | None = None
    ) -> list[Batch]:
        """Every tensor that is not in `coupled`, as a bucket of one. `classes` narrows them."""
        numbers = range(len(self._places))
        keys = [
            self._launch_key([at]) if classes is None or at in classes else () for at in numbers
        ]
        taken, batches = [at for bucket in coupled for at in bucket.positions], []
        for key in filter(None, dict.fromkeys(keys)):
            positions = self._positions_of([key == other for other in keys])
            positions = np.setdiff1d(positions, taken) if taken else positions
            if len(positions):
                batches.append(Batch(key[0], Buckets(positions[:, None])))
        return batches

    def together(self, buckets: Sequence[Bucket], exchange: Exchange | None = None) -> list[Batch]:
        """`exchange` is for buckets that span ranks, which then lie in the order of its stream."""
        found: dict[tuple[Any, ...], list[tuple[tuple[int, int], list[int]]]] = {}
        class_of = self._plan.class_of.tolist() if buckets else []
        for positions, remote in buckets:
            if positions := [at for at in positions if class_of[at] >= 0]:
                key, where = self._launch_key([class_of[at] for at in positions]), (0, 0)
                if exchange is not None and remote is not None:
                    where = exchange.offsets[remote], exchange.numbers[remote]
                found.setdefault(key, []).append((where, positions))
        batches = []
        for key, alike in found.items():
            stream, members = map(np.array, zip(*sorted(alike), strict=True))
            batches.append(Batch(key[0], Buckets(members, stream if exchange else None)))
        return batches
