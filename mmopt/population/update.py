"""Which passes one update takes. Nearly always it is a single one."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..dispatch.choice import assign
from ..dispatch.engine import Engine, Grads
from ..optim.slow_weights import pull_slow_weights
from ..plan.block import Settings
from ..plan.layout import ReportRow
from ..plan.tensors import NARROW, Groups, State, parameters_of
from ..rules.definition import Rule
from ..rules.stages import identity, pull_back, rewrite_grad
from ..rules.trace import trace
from .buckets import BucketMap


@dataclass
class Passes:
    rule: Rule
    backend: str
    bucket_map: BucketMap
    weights: dict[str, float]
    engines: dict[tuple[Rule, bool], Engine] = field(default_factory=dict)
    clipped_by: Engine | None = None

    def __post_init__(self) -> None:
        self._needs_norm = trace(self.rule).needs_norm
        self._planned_weights = dict(self.weights)

    def __reduce__(self) -> tuple[Any, ...]:
        return Passes, (self.rule, self.backend, self.bucket_map, self.weights)

    def _engine(self, rule: Rule, spans: bool) -> Engine:
        if self.weights != self._planned_weights:  # the plans hold the old ones
            self._planned_weights, self.engines = dict(self.weights), {}
        if (rule, spans) not in self.engines:
            self.engines[rule, spans] = Engine(rule, self.backend, scales_rates=True)
        return self.engines[rule, spans]

    def _run(
        self, rule: Rule, groups: Groups, state: State, settings: Settings, grads: Grads | None
    ) -> Engine:
        # Buckets that span ranks run in torch code, so they come apart when nothing need be sent.
        spans = bool(self.bucket_map.spanning and (settings.sharing_ratio or settings.sync_ratio))
        engine = self._engine(rule, spans)
        engine.run(
            groups,
            state,
            settings,
            lambda: self.bucket_map.coupling(groups, self.weights, spans),
            grads,
        )
        if settings.max_norm is not None:
            self.clipped_by = engine
        return engine

    def check(self, groups: Groups, state: State, grads: Grads) -> None:
        """Raises if an update would, and creates the state that it would."""
        engine = self._engine(self.rule, False)
        engine.scan(
            groups, state, lambda: self.bucket_map.coupling(groups, self.weights, False), grads
        )

    def update(
        self,
        groups: Groups,
        state: State,
        settings: Settings,
        grads: Grads | None,
        pull: float | None,
    ) -> None:
        """`pull` is Lookahead's alpha, if its slow step is due."""
        if self._needs_norm and settings.sharing_ratio:
            # The rule's own norm is that of the shared gradients, so they have to exist first.
            given = [p.grad for p in parameters_of(groups)] if grads is None else grads
            self.check(groups, state, given)
            grads = [None if grad is None else _wide_copy(grad) for grad in given]
            shared = self._run(rewrite_grad, groups, {}, settings._replace(sync_ratio=0), grads)
            settings = _after(shared, settings)

        sync_apart = pull is not None or bool(
            self.bucket_map.spanning and not settings.sharing_ratio
        )
        fused = settings._replace(sync_ratio=0) if sync_apart else settings
        engine = self._run(self.rule, groups, state, fused, grads)
        if pull is not None:
            pull_slow_weights(
                self._engine(pull_back, False),
                [group | {"lookahead_alpha": pull} for group in groups],
                state,
                _after(engine, settings)._replace(sync_ratio=0),
                lambda: self.bucket_map.coupling(groups, self.weights, False),
            )
        if sync_apart and settings.sync_ratio:
            # A salt of its own, or the slow step's rounding noise would be used twice.
            self.sync(groups, state, _after(engine, settings)._replace(salt=-settings.salt))

    def share(self, groups: Groups, settings: Settings) -> None:
        self._run(rewrite_grad, groups, {}, settings, None)

    def sync(self, groups: Groups, state: State, settings: Settings) -> None:
        # A frozen tensor that has a gradient trains. Any tensor of its shape can say so.
        params = parameters_of(groups)
        marks = [None if p.requires_grad or p.grad is None else p.detach() for p in params]
        self._run(identity, groups, state, settings, marks)

    def planned(self) -> list[Engine]:
        """The engines that have run the rule."""
        return [e for (rule, _), e in self.engines.items() if rule is self.rule and e.plan]

    def updates_sat_out(self) -> dict[str, float]:
        counts = [engine.report(ReportRow.TIMES_HALTED).tolist() for engine in self.planned()]
        return {name: sum(row[i] for row in counts) for i, name in enumerate(self.bucket_map.keys)}

    def backends_of(self, groups: Groups, model: str) -> list[str]:
        """Those that have run the model's tensors, or before any step those that would."""
        numbers = [i for i, group in enumerate(groups) if group["model_name"] == model]
        used = [engine.plan.backend_of_group for engine in self.planned() if engine.plan]
        found = {name for by_group in used for i in numbers for name in by_group.get(i, ())}
        if found or self.rule.whole:
            return sorted(found or {"torch"})
        devices = {param.device for i in numbers for param in groups[i]["params"]}
        return sorted(set(assign(self.backend, self.rule, devices).values()))


def _wide_copy(grad: Tensor) -> Tensor:
    return grad.detach().to(torch.float32 if grad.dtype in NARROW else grad.dtype, copy=True)


def _after(engine: Engine, settings: Settings) -> Settings:
    """For a later pass of the same update: gradients are dealt with, and who sat out stays out."""
    return Settings(
        lr_multiplier=settings.lr_multiplier,
        sync_ratio=settings.sync_ratio,
        salt=settings.salt,
        halt=engine.report(ReportRow.HALTED),
    )
