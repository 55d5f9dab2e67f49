"""Deals the plan's tensors out to backends, and their buckets into launches."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..backend import native, triton
from ..backend.interface import Buckets, Partition, control_device
from ..backend.kernels import KernelPartition, variant_of
from ..backend.torch.partition import TorchPartition
from ..backend.workspace import CPU, Workspace, is_host
from ..plan.plan import Bucket, Home, Indices, Plan
from ..plan.tensors import Sharding
from .exchange import Exchange
from .ledger import Ledger
from .program import Program
from .request import Action, Outline


class Place(NamedTuple):
    backend: str
    device: torch.device
    sharding: Sharding | None

    @staticmethod
    def of(home: Home) -> "Place":
        device = control_device(home.device) if home.backend == "torch" else home.device
        return Place(home.backend, device, home.sharding)


def _places_of(plan: Plan) -> list[Place]:
    """For each home. One partition takes a whole bucket, and only the host's spans devices."""
    places = [Place.of(home) for home in plan.homes]
    several = len({place.device for place in places}) > 1
    for bucket in plan.buckets if several else ():
        homes = set(plan.home_of[bucket.positions].tolist()) - {-1}
        if len({plan.homes[home].device for home in homes}) > 1:
            for home in homes:
                places[home] = places[home]._replace(device=CPU)
    return places


class Share(NamedTuple):
    """Buckets that one launch can take."""

    place: Place
    buckets: Buckets


class Partitions:
    """The first is the `control`, which runs the policy: the host's, if it has any."""

    def __init__(self, plan: Plan, outline: Outline, ledger: Ledger, program: Program) -> None:
        self._plan, self._places = plan, _places_of(plan)
        used = np.flatnonzero(np.bincount(plan.home_of + 1, minlength=1)[1:]).tolist()
        self._positions = {home: np.flatnonzero(plan.home_of == home) for home in used}
        found: dict[Place, list[Indices]] = {}
        for home in sorted(used, key=lambda home: not is_host(self._places[home].device)):
            found.setdefault(self._places[home], []).append(self._positions[home])
        self.positions = {place: np.sort(np.concatenate(each)) for place, each in found.items()}
        self.positions = self.positions or {Place("torch", CPU, None): np.zeros(0, np.int64)}
        ledger.move(next(iter(self.positions)).device)

        self.all: dict[Place, Partition] = {}
        for place, positions in self.positions.items():
            if (space := program.workspaces.get(place.device)) is None:
                space = program.workspaces[place.device] = Workspace(place.device, plan.args)
                is_control = place.device == ledger.models.device
                space.models = space.keep(
                    ledger.models
                    if is_control
                    else torch.empty_like(ledger.models, device=place.device)
                )
            program.on_cuda |= space.is_cuda
            program.all_native &= place.backend in ("cpu", "cuda")
            if place.backend == "torch":
                rows_suffice = outline.action is Action.UPDATE and not any(outline[2:6])
                partition = TorchPartition(plan, space, ledger.status, positions, rows_suffice)
                partition.decider.is_alone = len(self.positions) == 1 and not outline.meets_ranks
                partition.decider.is_held = outline.action is Action.PULL_BACK
                program.torch_partitions.append(partition)
                self.all[place] = partition
            else:
                make: Any = partial(native.launcher, place.backend)
                make = triton.launcher if place.backend == "triton" else make
                self.all[place] = KernelPartition(
                    place.backend, make, plan, space, ledger.status, outline.mixed_grads
                )
        self.control = next(iter(self.all.values()))
        rules = {plan.homes[home].rule for home in used}
        if waiting := [rule.name for rule in rules if rule.waits]:
            program.waits = f"{waiting[0]} reads values on the host"
        elif self.control.workspace.on_host:
            program.waits = "some parameters are on the host, or have peers on another device"

    def _launch_key(self, homes: Sequence[int]) -> tuple[Any, ...]:
        """Equal for buckets that can go together. Each tuned kernel gets a launch of its own."""
        first = self._plan.homes[homes[0]]
        if first.backend == "torch":
            return self._places[homes[0]], len(homes)
        variants = {variant_of(self._plan.homes[home], first.rule) for home in set(homes)}
        return self._places[homes[0]], len(homes), first.rule, *sorted(variants)

    def singles(self, coupled: Sequence[Bucket] = ()) -> Iterator[Share]:
        """Every tensor that is not in `coupled`, as a bucket of one."""
        alone = np.ones(len(self._plan.home_of), bool)
        alone[[at for bucket in coupled for at in bucket.positions]] = False
        found: dict[tuple[Any, ...], list[Indices]] = {}
        for home, positions in self._positions.items():
            found.setdefault(self._launch_key([home]), []).append(positions[alone[positions]])
        for (place, *_), each in found.items():
            if len(positions := np.sort(np.concatenate(each))):
                yield Share(place, Buckets(positions[:, None]))

    def together(
        self, buckets: Sequence[Bucket], exchange: Exchange | None = None
    ) -> Iterator[Share]:
        found: dict[tuple[Any, ...], list[tuple[int, int, list[int]]]] = {}
        for positions, remote in buckets:
            if positions := [at for at in positions if self._plan.home_of[at] >= 0]:
                key = self._launch_key(self._plan.home_of[positions].tolist())
                spans = exchange is not None and remote is not None
                where = (exchange.offsets[remote], exchange.numbers[remote]) if spans else (0, 0)  # type: ignore[union-attr,index]
                found.setdefault(key, []).append((*where, positions))
        for (place, *_), each in found.items():
            each.sort()
            stream = None if exchange is None else np.array([where for *where, _ in each])
            yield Share(place, Buckets(np.array([positions for *_, positions in each]), stream))
