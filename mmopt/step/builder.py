"""Which launches a step takes. Nearly always: the norm, the policy, `prepare` and one pass."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from ..backend.interface import Launch, Stage, Wave, Work
from ..codegen.traits import traits_of
from ..plan.layout import ModelRow, Phase, Rates, Role, TensorRow
from ..plan.plan import Bucket, Plan
from ..plan.tensors import Groups, Sharding
from ..rules.muon import muon_update
from ..rules.stages import identity, pull_back, rewrite_grad, square_sum
from .exchange import Exchange
from .ledger import Ledger
from .matrices import Matrices, matrix_positions
from .partitions import Partitions, Place, Share
from .program import Program
from .reduce import reduce_by_model, reduce_squares, reduce_sums
from .request import Action, Outline

_LAST = Role.SYNCS | Role.AVERAGES
_PULL_BACK = Stage(pull_back, 0, ModelRow.SLOW_DUE, TensorRow.SLOW, Rates.SLOW_ALPHA, salt=1)
_REWRITE = Stage(rewrite_grad, 0, ModelRow.RESCALED)
_ALONE = {
    Action.CLIP: _REWRITE,
    Action.SHARE: _REWRITE._replace(roles=Role.SHARES),
    Action.SYNC: Stage(identity, Role.SYNCS | Role.ANY_RATE, salt=3),
    Action.PULL_BACK: _PULL_BACK._replace(roles=Role.AVERAGES, gate=ModelRow.ACTIVE),
}
_FROM_MATRICES = Stage(muon_update, Role.FROM_BUFFER, salt=2)

Works = list[tuple[Place, Work]]


def _within(works: Works, wave: Wave) -> Works:
    return [(place, work.within(wave)) for place, work in works]


class _Dealt(NamedTuple):
    """Buckets, as they go through a stage."""

    shares: list[Share]
    matrices: Sequence[Bucket] = ()
    """Those that have one of Muon's, and so are not among `shares`."""


class ProgramBuilder:
    def __init__(self, plan: Plan, outline: Outline, ledger: Ledger, groups: Groups) -> None:
        self._plan, self._outline, self._ledger = plan, outline, ledger
        if plan.remotes and Exchange not in plan.programs:  # its buffers serve every program
            plan.programs[Exchange] = Exchange(
                plan.remotes, plan.first_device, plan.structure.process_group
            )
        self._exchange = exchange = plan.programs.get(Exchange)
        self.program = Program()
        self._partitions = parts = Partitions(plan, outline, ledger, self.program)
        coupled = plan.buckets if outline.shares or outline.syncs else []
        spanning = [bucket for bucket in coupled if bucket.remote is not None]
        self._local = [*parts.together([bucket for bucket in coupled if bucket.remote is None])]
        if outline.action not in (Action.SHARE, Action.SYNC):
            self._local += parts.singles(coupled)
        self._spanning = [*parts.together(spanning, exchange)]
        self._exchanges = bool(spanning)

        updates = outline.action is Action.UPDATE
        self._for_own_rules = _Dealt(self._local), _Dealt(self._spanning)
        if updates and (positions := matrix_positions(plan)):
            self._matrices = Matrices(plan, groups, positions)
            self.program.is_stale = self._matrices.is_stale
            self._for_own_rules = self._with_matrices_apart(coupled, positions)
        reads_norm = updates and any(traits_of(rule).reads_norm for rule in plan.rules)
        self._decide(outline.clips or outline.shares or reads_norm)
        if reads_norm and outline.shares:
            self._take_shared_norm()
        if not updates:
            self._stage(_ALONE[outline.action])
        elif outline.pulls_back:
            self._stage(Stage(None, Role.COUNTS | Role.SHARES))
            self._stage(_PULL_BACK._replace(roles=_LAST))
        else:
            self._stage(Stage(None, Role.COUNTS | Role.SHARES | _LAST))
        if outline.unscales:
            self._run(self._works(_REWRITE, parts.singles()))

    def _with_matrices_apart(
        self, coupled: Sequence[Bucket], positions: list[int]
    ) -> tuple[_Dealt, _Dealt]:
        """Those on this rank alone, and those that span ranks."""
        found: dict[tuple[bool, bool], list[Bucket]] = defaultdict(list)
        has_peers = {at for bucket in coupled for at in bucket.positions}
        buckets = [*coupled, *(Bucket([at], None) for at in positions if at not in has_peers)]
        for bucket in buckets:
            has_matrix = any(at in self._matrices for at in bucket.positions)
            found[bucket.remote is not None, has_matrix].append(bucket)
        parts = self._partitions
        local = [*parts.together(found[False, False]), *parts.singles(buckets)]
        spanning = [*parts.together(found[True, False], self._exchange)]
        return _Dealt(local, found[False, True]), _Dealt(spanning, found[True, True])

    def _dealt(self, stage: Stage) -> tuple[_Dealt, _Dealt]:
        if stage.rule is None:
            return self._for_own_rules
        return _Dealt(self._local), _Dealt(self._spanning)

    def _add(self, place: Place, launches: Sequence[Launch]) -> None:
        self.program.add(self._partitions.all[place].workspace, launches)

    def _decide(self, takes_norm: bool) -> None:
        parts, program = self._partitions, self.program
        control, phases = parts.control, Phase.TOTALS | Phase.DECIDE
        if takes_norm:
            for place, partition in parts.all.items():
                self._add(place, partition.sumsq(parts.positions[place]))
            if len(parts.all) == 1 and not next(iter(parts.all)).sharding:
                phases |= Phase.SQUARES
            else:
                squares: dict[Sharding | None, list[Tensor]] = {}
                for place, partition in parts.all.items():
                    self._add(place, partition.decide(Phase.SQUARES))
                    squares.setdefault(place.sharding, []).append(partition.squares)
                program.add_host(partial(reduce_squares, squares, control.squares))
        if self._outline.meets_ranks:
            program.add(control.workspace, control.decide(phases & ~Phase.DECIDE))
            program.add_host(
                partial(self._ledger.meet, control.totals, self._plan.structure.process_group)
            )
            phases = Phase.DECIDE
        program.add(control.workspace, control.decide(phases))
        self._spread_decisions()

    def _spread_decisions(self) -> None:
        decided = self._partitions.control.workspace.models
        for space in self.program.workspaces.values():
            if space.models is not decided:
                self.program.add_host(partial(space.models.copy_, decided))

    def _works(self, stage: Stage, shares: Iterable[Share]) -> Works:
        return [
            (place, self._partitions.all[place].work(stage, buckets)) for place, buckets in shares
        ]

    def _indices(self, place: Place, values: object) -> Tensor:
        return self._partitions.all[place].workspace.upload(values)

    def _measure(self, works: Works) -> None:
        sharded: dict[Sharding, list[tuple[Tensor, Tensor]]] = {}
        for place, work in works:
            if work.sums.numel():
                self._add(place, work.prepare(False) + work.measure())
                if place.sharding:
                    part = self._indices(place, work.positions), work.sums
                    sharded.setdefault(place.sharding, []).append(part)
        for sharding, parts in sharded.items():
            self.program.add_host(partial(reduce_sums, sharding, parts, len(self._plan.home_of)))

    def _run(self, works: Works) -> None:
        self._measure(works)
        for place, work in works:
            self._add(place, work.prepare(True) + work.update())

    def _run_matrices(
        self, stage: Stage, buckets: Sequence[Bucket], pool: Wave | None = None
    ) -> None:
        """Muon's part of the stage. `pool` holds their shared gradients, if they span ranks."""
        if not buckets:
            return
        plan, parts, matrices = self._plan, self._partitions, self._matrices
        placed = [at for bucket in buckets for at in bucket.positions if plan.home_of[at] >= 0]
        averaged = {at for at in placed if plan.homes[plan.home_of[at]].storage.averages}
        # The second pass takes matrices alone, so it cannot sync, or average other peers.
        last = stage.roles & _LAST if stage.roles & Role.SYNCS else 0
        last |= stage.roles & Role.AVERAGES * any(at not in matrices for at in averaged)
        first = stage._replace(roles=stage.roles & ~_LAST | Role.TO_BUFFER)
        second = _FROM_MATRICES._replace(roles=Role.FROM_BUFFER | stage.roles & _LAST & ~last)
        for wave in matrices.waves(buckets):
            for memory in wave.memory:
                if space := self.program.workspaces.get(memory.device):
                    space.keep(memory)
            shares = parts.together(wave.buckets, self._exchange if pool else None)
            works = self._works(first, map(wave.with_buffers, shares))
            self._run(_within(works, pool) if pool else works)
            self.program.add_host(wave.orthogonalise)
            shares = parts.together([Bucket([at], None) for at in wave.buffers])
            self._run(self._works(second, map(wave.with_buffers, shares)))
        if last:
            due = [b for b in buckets if len(b.positions) > 1 or b.positions[0] in averaged]
            self._run(self._works(Stage(identity, last, salt=4), parts.together(due)))

    def _between_ranks(self, pooled: Works, weights: bool, blend: Callable[[Wave], None]) -> None:
        """Sends the pools of `pooled`, and calls `blend` as each wave arrives."""
        assert self._exchange is not None
        for place, work in pooled:
            self._add(place, work.prepare(False))

        def pool(wave: Wave) -> None:
            for place, work in pooled:
                self._add(place, work.within(wave).pool(weights))

        self._exchange.run(weights, self.program.add_host, pool, blend)

    def _through_pool(self, stage: Stage, finish: Callable[[Works], None]) -> Works:
        """Runs a stage on the buckets that span ranks, with their shared gradients if it shares."""
        shares, matrices = self._dealt(stage)[1]
        works = self._works(stage, shares)

        def blend(wave: Wave) -> None:
            finish(_within(works, wave))
            assert self._exchange is not None
            offsets = self._exchange.offsets
            arrived = [b for b in matrices if wave.begin <= offsets[b.remote] < wave.end]
            self._run_matrices(stage, arrived, wave)

        if stage.roles & Role.SHARES and self._outline.shares and self._exchanges:
            self._between_ranks(
                self._works(Stage(identity, Role.SHARES), self._spanning), False, blend
            )
        else:
            finish(works)
            self._run_matrices(stage, matrices)
        return works

    def _stage(self, stage: Stage) -> None:
        outline = self._outline
        due = {
            Role.SHARES: outline.shares,
            Role.SYNCS: outline.syncs,
            Role.AVERAGES: outline.averages,
        }
        stage = stage._replace(roles=stage.roles & ~sum(role for role in due if not due[role]))
        shares, matrices = self._dealt(stage)[0]
        self._run(self._works(stage, shares))
        self._run_matrices(stage, matrices)
        if not (stage.roles & Role.SYNCS and self._exchanges):
            self._through_pool(stage, self._run)
            return
        # Weights can be sent only once they are written, so their sync is a stage of its own.
        if stage.rule is not identity:
            self._through_pool(stage._replace(roles=stage.roles & ~_LAST), self._run)
        sync = Stage(identity, stage.roles & (_LAST | Role.ANY_RATE), salt=stage.salt + 4)
        pooled = self._works(Stage(identity, 0), self._spanning)
        works = self._works(sync, self._spanning)
        self._between_ranks(pooled, True, lambda wave: self._run(_within(works, wave)))

    def _take_shared_norm(self) -> None:
        """A rule's own norm is that of the shared gradients, which are never stored."""
        stage = Stage(square_sum, Role.SHARES)
        self._measure(works := self._works(stage, self._local))
        works += self._through_pool(stage, self._measure)
        models = self._plan.args.rows[:, TensorRow.MODEL]
        parts = [(self._indices(place, models[work.positions]), work.sums) for place, work in works]
        table, deciders = self._partitions.control.workspace.models, self.program.torch_partitions

        def store() -> None:
            table[:, ModelRow.CLIPPED_NORM] = reduce_by_model(parts, len(table)).sqrt()
            for partition in deciders:
                if partition.decider.decided:
                    partition.decider.decided["clipped_norm"] = table[:, ModelRow.CLIPPED_NORM].to(
                        partition.workspace.device
                    )

        self.program.add_host(store)
        self._spread_decisions()
