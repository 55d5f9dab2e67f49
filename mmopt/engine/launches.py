"""Which launches a step takes. docs/architecture.md follows one gradient through them."""

from ..codegen.traits import traits_of
from ..plan.interface import Stage
from ..plan.layout import ModelRow, Rates, Role, TensorRow
from ..plan.plan import Plan
from ..plan.structure import StepInputs
from ..rules.spikes import find_spikes
from ..rules.stages import identity, pull_back, rewrite_grad
from .config import Action, StepKind
from .counters import DeviceCounters
from .launch_list import LaunchList
from .partitions import Partitions
from .passes import AFTER_RULE, Passes

_UPDATE = Stage(None, Role.COUNTS | Role.CLIPS_SPIKES | Role.SHARES)
_FIND_SPIKES = Stage(
    find_spikes,
    Role.FINDS_SPIKES,
    state_column=TensorRow.SPIKE_FACTOR,
    option_offset=Rates.CLIP_SPIKES,
)
_PULL_BACK = Stage(pull_back, 0, ModelRow.SLOW_DUE, TensorRow.SLOW, Rates.SLOW_ALPHA, salt=1)
_REWRITE_GRAD = Stage(rewrite_grad, 0, ModelRow.RESCALED)
_ALONE = {
    Action.CLIP: _REWRITE_GRAD,
    Action.SHARE: _REWRITE_GRAD._replace(roles=Role.SHARES),
    Action.SYNC: Stage(identity, Role.SYNCS | Role.ANY_RATE, salt=3),
    Action.PULL_BACK: _PULL_BACK._replace(roles=Role.AVERAGES, gate=ModelRow.ACTIVE),
}


def list_launches(
    plan: Plan, kind: StepKind, counters: DeviceCounters, inputs: StepInputs
) -> LaunchList:
    partitions = Partitions(plan, kind, counters)
    passes = Passes(plan, kind, partitions, inputs)
    updates = kind.action is Action.UPDATE
    rule_reads_norm = updates and any(traits_of(rule).reads_norm for rule in set(plan.rules))

    # 1. `sumsq` reads the gradients, if anything depends on their norm.
    if kind.clips or kind.shares or rule_reads_norm:
        partitions.add_squares()
    # 2. `decide` runs the policy: who is clipped, who skips, and what is due.
    partitions.decide()
    if rule_reads_norm and kind.shares:
        passes.measure_shared_norm()
    # 3. `measure` takes each tensor's own norm, where that is clipped against its history.
    if updates and (clipped := [n for n, c in enumerate(plan.classes) if c.storage.clips_spikes]):
        passes.run_on_each_tensor(_FIND_SPIKES, clipped)
    # Prodigy's sums run over a whole model, so they are complete before any tensor is updated.
    if updates:
        passes.measure_models(_UPDATE)
    # 4. `prepare` and `update` scale, share, apply the rule, sync and average, in one pass.
    if not updates:
        passes.run(_ALONE[kind.action])
    elif kind.pulls_back:
        passes.run(_UPDATE)
        passes.run(_PULL_BACK._replace(roles=AFTER_RULE))
    else:
        passes.run(_UPDATE._replace(roles=_UPDATE.roles | AFTER_RULE))
    # 5. With no clip, a GradScaler's user expects to find the gradients unscaled.
    if kind.unscales:
        passes.run_on_each_tensor(_REWRITE_GRAD)
    return partitions.launches
