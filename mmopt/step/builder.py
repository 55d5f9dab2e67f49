"""Which launches a step takes. Nearly always: the norm, the policy, `prepare` and one pass."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from torch import Tensor

from ..backend.interface import Launch, Stage, Wave, Work
from ..codegen.traits import traits_of
from ..plan.layout import ModelRow, Phase, Rates, Role, TensorRow
from ..plan.plan import Plan
from ..plan.tensors import Sharding
from ..rules.stages import identity, pull_back, rewrite_grad, square_sum
from .exchange import Exchange
from .ledger import Ledger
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

Works = list[tuple[Place, Work]]


class ProgramBuilder:
    def __init__(self, plan: Plan, outline: Outline, ledger: Ledger) -> None:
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

    def _between_ranks(
        self, pooled: Works, weights: bool, works: Works, finish: Callable[[Works], None]
    ) -> None:
        """Sends the pools of `pooled`, and calls `finish` on `works` as each wave arrives."""
        assert self._exchange is not None
        for place, work in pooled:
            self._add(place, work.prepare(False))

        def pool(wave: Wave) -> None:
            for place, work in pooled:
                self._add(place, work.within(wave).pool(weights))

        def blend(wave: Wave) -> None:
            finish([(place, work.within(wave)) for place, work in works])

        self._exchange.run(weights, self.program.add_host, pool, blend)

    def _through_pool(self, stage: Stage, finish: Callable[[Works], None]) -> Works:
        """Runs a stage on the buckets that span ranks, with their shared gradients if it shares."""
        works = self._works(stage, self._spanning)
        if stage.roles & Role.SHARES and self._outline.shares and self._exchanges:
            self._between_ranks(
                self._works(Stage(identity, Role.SHARES), self._spanning), False, works, finish
            )
        else:
            finish(works)
        return works

    def _stage(self, stage: Stage) -> None:
        outline = self._outline
        due = {
            Role.SHARES: outline.shares,
            Role.SYNCS: outline.syncs,
            Role.AVERAGES: outline.averages,
        }
        stage = stage._replace(roles=stage.roles & ~sum(role for role in due if not due[role]))
        self._run(self._works(stage, self._local))
        if not (stage.roles & Role.SYNCS and self._exchanges):
            self._through_pool(stage, self._run)
            return
        # Weights can be sent only once they are written, so their sync is a stage of its own.
        if stage.rule is not identity:
            self._through_pool(stage._replace(roles=stage.roles & ~_LAST), self._run)
        sync = Stage(identity, stage.roles & (_LAST | Role.ANY_RATE), salt=stage.salt + 4)
        pooled = self._works(Stage(identity, 0), self._spanning)
        self._between_ranks(pooled, True, self._works(sync, self._spanning), self._run)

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
