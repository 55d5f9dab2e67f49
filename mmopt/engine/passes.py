"""Takes one stage over all buckets: those of this rank, those that span ranks, and Muon's."""

from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from ..codegen.traits import traits_of
from ..plan.interface import Stage, Wave, Work
from ..plan.layout import ModelRow, Role, TensorRow
from ..plan.plan import Bucket, Indices, Plan
from ..plan.structure import StepInputs
from ..plan.tensors import Sharding
from ..rules.muon import muon_update
from ..rules.stages import identity, square_sum
from .config import Action, StepKind
from .exchange import Exchange
from .matrices import Matrices, matrix_positions, with_buffers
from .model_sums import ModelSums
from .partitions import Batch, Partitions, Place
from .reduce import reduce_by_model, reduce_sums

AFTER_RULE = Role.SYNCS | Role.AVERAGES
"""The roles that work on the weights which a step leaves."""
_FROM_MATRICES = Stage(muon_update, Role.FROM_BUFFER, salt=2)

Works = list[tuple[Place, Work]]


class _Buckets(NamedTuple):
    batches: list[Batch]
    matrices: Sequence[Bucket] = ()
    """The buckets that have one of Muon's matrices. They are not among `batches`."""


class Passes:
    def __init__(self, plan: Plan, kind: StepKind, parts: Partitions, inputs: StepInputs) -> None:
        self._plan, self._kind, self._parts, self._launches = plan, kind, parts, parts.launches
        coupled = plan.buckets if kind.shares or kind.syncs else []
        local = [bucket for bucket in coupled if bucket.remote is None]
        spanning = [bucket for bucket in coupled if bucket.remote is not None]
        if spanning and Exchange not in plan.cache:  # Its buffers serve every kind of step.
            plan.cache[Exchange] = Exchange(plan.remotes, plan.first_device, plan.process_group)
        self._exchange: Exchange | None = plan.cache[Exchange] if spanning else None

        singles = [] if kind.action in (Action.SHARE, Action.SYNC) else parts.singles(coupled)
        self._local = _Buckets(parts.together(local) + singles)
        self._spanning = _Buckets(parts.together(spanning, self._exchange))
        self._for_own_rules = self._local, self._spanning
        self._model_sums: ModelSums | None = None
        if kind.action is Action.UPDATE and (positions := matrix_positions(plan)):
            self._matrices = Matrices(plan, inputs, positions)
            self._launches.is_stale = self._matrices.is_stale
            has_peers = {at for bucket in coupled for at in bucket.positions}
            local += [Bucket([at], None) for at in positions if at not in has_peers]
            others, matrices = self._matrices.split(local)
            batches = parts.together(others) + parts.singles(local + spanning)
            far_others, far_matrices = self._matrices.split(spanning)
            self._for_own_rules = (
                _Buckets(batches, matrices),
                _Buckets(parts.together(far_others, self._exchange), far_matrices),
            )

    def run(self, stage: Stage) -> None:
        """Leaves out those of the stage's roles that are not due."""
        kind = self._kind
        due = {Role.SHARES: kind.shares, Role.SYNCS: kind.syncs}
        stage = stage._replace(roles=stage.roles & ~sum(role for role in due if not due[role]))
        local = self._local if stage.rule else self._for_own_rules[0]
        self._update(self._works(stage, local.batches))
        self._update_matrices(stage, local.matrices)
        if not self._exchange:
            return
        if not stage.roles & Role.SYNCS:
            self._run_spanning(stage, self._update)
            return
        # Weights can be sent only once they are written, so their sync is a stage of its own.
        if stage.rule is not identity:
            self._run_spanning(stage._replace(roles=stage.roles & ~AFTER_RULE), self._update)
        sync = Stage(identity, stage.roles & (AFTER_RULE | Role.ANY_RATE), salt=stage.salt + 4)
        works = self._works(sync, self._spanning.batches)
        self._all_reduce(True, lambda wave: self._update(_within(works, wave)))

    def run_on_each_tensor(self, stage: Stage, classes: Container[int] | None = None) -> None:
        self._update(self._works(stage, self._parts.singles((), classes)))

    def measure_shared_norm(self) -> None:
        """A rule's own norm is that of the shared gradients, which are never stored."""
        stage, models = Stage(square_sum, Role.SHARES), self._plan.args.rows[:, TensorRow.MODEL]
        self._measure(works := self._works(stage, self._local.batches))
        works += self._run_spanning(stage, self._measure) if self._exchange else []
        sums = [(self._upload(place, models[work.positions]), work.sums) for place, work in works]
        table = self._parts.control.workspace.models

        def store() -> None:
            table[:, ModelRow.CLIPPED_NORM] = reduce_by_model(sums, len(table))[:, 0].sqrt()

        self._launches.add_host(store)
        self._parts.spread_decisions()

    def measure_models(self, stage: Stage) -> None:
        """Sums that run over whole models have to be complete before any tensor is updated."""
        if not (rule := next((rule for rule in self._plan.rules if rule.model_scalars), None)):
            return
        self._model_sums = sums = ModelSums(self._plan, rule, self._parts.control.workspace)
        stage = stage if self._kind.shares else stage._replace(roles=stage.roles & ~Role.SHARES)
        batches = (
            batch for batch in self._local.batches if sums.has(batch.buckets.positions).any()
        )
        self._measure(works := self._works(stage, batches))
        works += self._run_spanning(stage, self._measure, self._spanning) if self._exchange else []
        spaces = [(self._parts.all[place].workspace, work) for place, work in works]
        self._launches.add_host(sums.gather(spaces))
        self._launches.finish = sums.advance

    def _works(self, stage: Stage, batches: Iterable[Batch]) -> Works:
        return [(place, self._parts.all[place].work(stage, buckets)) for place, buckets in batches]

    def _upload(self, place: Place, values: Indices) -> Tensor:
        return self._parts.all[place].workspace.upload(values)

    def _measure(self, works: Works) -> None:
        """Takes the sums of the rules that have any, and completes those of shards."""
        sharded: dict[Sharding, list[tuple[Tensor, Tensor]]] = {}
        for place, work in works:
            if work.sums.numel():
                self._parts.add(place, work.measure())
                if place.sharding:
                    part = self._upload(place, work.positions), work.sums
                    sharded.setdefault(place.sharding, []).append(part)
        for sharding, parts in sharded.items():
            self._launches.add_host(partial(reduce_sums, sharding, parts, len(self._plan.kind_of)))

    def _update(self, works: Works) -> None:
        if not (sums := self._model_sums):
            self._measure(works)
        else:
            self._measure([(place, work) for place, work in works if self._has_own_sums(work)])
            for place, work in works:
                if work.sums.numel() and sums.has(work.positions).any():
                    self._launches.add_host(sums.scatter(self._parts.all[place].workspace, work))
        for place, work in works:
            self._parts.add(place, work.update())

    def _has_own_sums(self, work: Work) -> bool:
        rules = {self._plan.rules[number] for number in self._plan.option_set_of[work.positions]}
        return any(traits_of(rule).sums and not rule.model_scalars for rule in rules)

    def _update_matrices(
        self, stage: Stage, buckets: Sequence[Bucket], shared: Wave | None = None
    ) -> None:
        """Muon's part of a stage. `shared` holds their pooled gradients, if they span ranks."""
        if not buckets:
            return
        plan, parts, matrices = self._plan, self._parts, self._matrices
        placed = [at for bucket in buckets for at in bucket.positions if plan.class_of[at] >= 0]
        averaged = {at for at in placed if plan.classes[plan.class_of[at]].storage.averages}
        # The second pass takes matrices alone, so it cannot sync, or average their other peers.
        later = stage.roles & AFTER_RULE if stage.roles & Role.SYNCS else 0
        if any(at not in matrices for at in averaged):
            later |= stage.roles & Role.AVERAGES
        first = stage._replace(roles=stage.roles & ~AFTER_RULE | Role.TO_BUFFER)
        second = _FROM_MATRICES._replace(
            roles=Role.FROM_BUFFER | stage.roles & (Role.CLIPS_SPIKES | AFTER_RULE) & ~later
        )
        for slab in matrices.slabs(buckets):
            for memory in slab.memory:
                if space := self._launches.workspaces.get(memory.device):
                    space.keep(memory)
            batches = parts.together(slab.buckets, self._exchange if shared else None)
            works = self._works(first, (with_buffers(slab.momenta, each) for each in batches))
            self._update(_within(works, shared) if shared else works)
            self._launches.add_host(slab.orthogonalise)
            batches = parts.together([Bucket([at], None) for at in slab.results])
            self._update(self._works(second, (with_buffers(slab.results, b) for b in batches)))
        if later:
            due = [b for b in buckets if len(b.positions) > 1 or b.positions[0] in averaged]
            self._update(self._works(Stage(identity, later, salt=4), parts.together(due)))

    def _all_reduce(self, weights: bool, blend: Callable[[Wave], None]) -> None:
        """Pools weights or gradients over the ranks, and calls `blend` as each wave arrives."""
        clips = Role.CLIPS_SPIKES * (self._kind.action is Action.UPDATE)
        stage = Stage(identity, 0 if weights else Role.SHARES | clips)
        works = self._works(stage, self._spanning.batches)

        def pool(wave: Wave) -> None:
            for place, work in _within(works, wave):
                self._parts.add(place, work.pool(weights))

        assert self._exchange is not None
        self._exchange.run(weights, self._launches.add_host, pool, blend)

    def _run_spanning(
        self, stage: Stage, finish: Callable[[Works], None], buckets: _Buckets | None = None
    ) -> Works:
        """Runs a stage on the buckets that span ranks, with their shared gradients if it shares."""
        assert self._exchange is not None
        batches, matrices = buckets or (self._spanning if stage.rule else self._for_own_rules[1])
        works, offsets = self._works(stage, batches), self._exchange.offsets

        def blend(wave: Wave) -> None:
            finish(_within(works, wave))
            arrived = [b for b in matrices if wave.begin <= offsets[b.remote or 0] < wave.end]
            self._update_matrices(stage, arrived, wave)

        if stage.roles & Role.SHARES and self._kind.shares:
            self._all_reduce(False, blend)
        else:
            finish(works)
            self._update_matrices(stage, matrices)
        return works


def _within(works: Works, wave: Wave) -> Works:
    return [(place, work.within(wave)) for place, work in works]
