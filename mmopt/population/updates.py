"""A population's calls on the engine, and its count of them."""

from functools import partial
from typing import Any

from ..engine import Action, Engine, Schedule, StepConfig, StepInputs
from ..engine.counters import overflow_error
from ..engine.signals import deferred_signals
from ..optim.options import COUNT_OR_ZERO, check_number
from ..plan.layout import ModelRow
from ..plan.workspace import is_capturing
from ..rules.evaluate import evaluate
from ..rules.language import Node
from ..rules.policy import LEAST_SCALE, MOST_OVERFLOWS, schedule
from . import accumulation
from .accumulation import Window
from .settings import COMMON, Settings

COUNTERS = ("step_count", "current_accumulation_step", "manual_syncs")


class Updater:
    current_accumulation_step = manual_syncs = _updates = _overflows = 0
    state_is_placeholder = False
    """Whether the state was made for a distributed checkpoint, and no update has used it."""
    has_clipped = False
    _counts_on_device = False
    """Set once a CUDA graph holds the step, since the host does not see its replays."""

    def __init__(self, engine: Engine, settings: Settings, spans_ranks: bool) -> None:
        self._engine, self._settings, self._spans_ranks = engine, settings, spans_ranks

    @property
    def step_count(self) -> int:
        if is_capturing():
            raise RuntimeError(
                "step_count and get_lr_multiplier() would keep their present values in every "
                "replay of the graph: pass the number in as a GPU tensor"
            )
        if self._counts_on_device:
            return self._engine.counters.counts(ModelRow.UPDATE)[COMMON]
        return self._updates

    @step_count.setter
    def step_count(self, value: int) -> None:
        check_number("step_count", value, COUNT_OR_ZERO)
        self._updates = int(value)
        self._engine.counters.models[:, ModelRow.UPDATE].fill_(value)

    @property
    def accumulates(self) -> bool:
        return self._settings.gradient_accumulation_steps > 1 or self.current_accumulation_step > 0

    def lr_multiplier(self) -> float:
        cadence = self._settings.config.schedule
        counts = {"t": self.step_count, "warmup": cadence.warmup, "length": cadence.cosine_length}
        return evaluate([schedule(*map(Node, counts))], lambda node: counts[node.op])[0]

    def next_config(self, grad_scale: Any, found_inf: Any, slow_every: int) -> StepConfig:
        """That of the coming update. Raises if a graph is capturing a step that it cannot hold."""
        usual, capturing = self._settings.config, is_capturing()
        if capturing and (self.accumulates or self._spans_ranks):
            cause = "process_group" if self._spans_ranks else "gradient_accumulation_steps"
            raise RuntimeError(
                f"with {cause} the host decides what each step() does, so it cannot be captured in "
                "a CUDA graph: call it outside the graph"
            )
        self._publish_settings()
        cadence = usual.schedule
        return usual._replace(
            grad_scale=grad_scale,
            found_inf=found_inf,
            update=-1 if capturing or self._counts_on_device else self._updates + 1,
            schedule=cadence._replace(slow_every=slow_every) if slow_every else cadence,
            salt=self.manual_syncs,
        )

    def _publish_settings(self) -> None:
        """Gives the engine what it compares between ranks, beside the schedule."""
        if self._spans_ranks:
            weights = (weight for _, weight in sorted(self._settings.model_weights.items()))
            window = self._settings.gradient_accumulation_steps
            self._engine.counters.common_settings = window, *weights

    def update(self, inputs: StepInputs, config: StepConfig, commit: Any = ()) -> None:
        if self.state_is_placeholder:  # The run starts as it would have without the checkpoint.
            for entries in inputs.state.values():
                for key in entries.keys() - accumulation.KEYS:
                    del entries[key]
            self.state_is_placeholder = False
        changes = {
            "_updates": self._updates + 1,
            "_counts_on_device": config.update < 0,
            "has_clipped": self.has_clipped or self._settings.clip_grad_norm is not None,
            "current_accumulation_step": 0,
        }
        self._engine.step(inputs, config, [partial(vars(self).update, changes), *commit])

    def accumulate(self, inputs: StepInputs, config: StepConfig) -> None:
        """Takes the gradients, and updates if the window is full. A GradScaler is waited for."""
        scale, overflowed = float(config.grad_scale), bool(config.found_inf)
        config = config._replace(grad_scale=1.0, found_inf=0.0)  # The sums are unscaled.
        window = Window(inputs, self._settings.paused)
        pairs = zip(inputs.params, window.sums(), strict=True)
        grads = [total if param.grad is None else param.grad for param, total in pairs]
        with deferred_signals():
            self._engine.prepare(inputs._replace(grads=grads), config)  # It raises if a step would.
            culprits = window.overflowing_models() if overflowed else []
            self._overflows = self._overflows + 1 if culprits else 0
            if overflowed:
                window.drop_gradients()
            else:
                window.take_gradients(1 / scale)
            if self.current_accumulation_step + 1 < self._settings.gradient_accumulation_steps:
                self.current_accumulation_step += 1
            else:
                self._engine.expects_gradients &= not overflowed  # The window may well be empty.
                self.update(inputs._replace(grads=window.sums()), config, [window.reset])
        if culprits and (self._overflows >= MOST_OVERFLOWS or scale <= LEAST_SCALE):
            self._overflows = 0
            raise overflow_error(culprits)

    def make_state(self, inputs: StepInputs, config: StepConfig) -> None:
        """Creates every entry, for a distributed checkpoint to load into. It counts as no step."""
        self._engine.prepare(inputs, config._replace(update=1))
        for param in inputs.params:
            if param.grad is not None:  # It wants an entry even where the rule keeps nothing.
                inputs.state.setdefault(param, {})
        if self.accumulates:
            (window := Window(inputs, ())).take_gradients(1.0)
            window.reset()
        self.state_is_placeholder = True

    def share(self, inputs: StepInputs) -> None:
        usual = self._settings.config.schedule
        cadence = Schedule(sharing_ratio=usual.sharing_ratio, share_sum=usual.share_sum)
        self._engine.step(inputs, self._by_hand(Action.SHARE, cadence))

    def sync(self, inputs: StepInputs) -> None:
        cadence = Schedule(sync_ratio=self._settings.sync_ratio, sync_every=1)
        count = partial(vars(self).update, manual_syncs=self.manual_syncs + 1)
        self._engine.step(inputs, self._by_hand(Action.SYNC, cadence), [count])

    def _by_hand(self, action: Action, cadence: Schedule) -> StepConfig:
        self._publish_settings()
        usual = self._settings.config
        return usual._replace(
            action=action,
            limits=[None] * len(usual.limits),
            update=self._updates + 1,
            schedule=cadence,
            salt=self.manual_syncs + 1,
        )
