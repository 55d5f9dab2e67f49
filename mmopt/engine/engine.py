"""One optimizer's steps: the guard, a new plan if that is needed, and the launches."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..plan.guard import GuardResult
from ..plan.layout import ModelArgs, Need, NoGrad, Scaling, TensorRow
from ..plan.plan import Placing, Plan
from ..plan.structure import StepInputs
from ..plan.tensors import local
from ..plan.workspace import is_capturing
from . import native
from .choice import assign
from .config import Action, StepConfig, StepKind
from .counters import DeviceCounters
from .launch_list import Commit, LaunchList
from .launches import list_launches
from .slow_path import SlowPath, drop_idle_averages

_NEEDS = {
    Action.UPDATE: Need.GRAD | Need.RULE | Need.MASTER | Need.AVERAGE,
    Action.CLIP: Need.GRAD | Need.WRITES_GRAD,
    Action.SHARE: Need.GRAD | Need.WRITES_GRAD,
    Action.SYNC: Need.MASTER | Need.ANY_RATE,
    Action.PULL_BACK: Need.MASTER | Need.SLOW | Need.AVERAGE,
}
# Looking up an enum's member takes as long as the guard spends on a tensor.
_SYNC, _SLOW, _WRITES_GRAD = map(int, (Need.SYNC, Need.SLOW, Need.WRITES_GRAD))
_UPDATE, _CLIP = Action.UPDATE, Action.CLIP


class _Interceptor(threading.local):
    """Not a ContextVar, whose value autograd's threads would keep alive after a backward pass."""

    run: Callable[..., None] | None = None


_interceptor = _Interceptor()


@contextmanager
def intercepting(run: Callable[..., None]) -> Iterator[None]:
    """In this block `run` stands in for `Engine.run`, and has to keep alive what it captures."""
    outer, _interceptor.run = _interceptor.run, run
    try:
        yield
    finally:
        _interceptor.run = outer


def is_intercepting() -> bool:
    return _interceptor.run is not None


class PreparedStep(NamedTuple):
    """A step that has been checked and planned, and of which nothing has run."""

    launches: LaunchList
    inputs: StepInputs
    found: GuardResult
    write_back: Sequence[tuple[Tensor, Tensor]]
    """The gradients that are to be written and had to be copied, each with its copy."""


class NeedsWarmUp(RuntimeError):
    """A step cannot be captured until one like it has run."""


def _refuse_capture() -> None:
    if is_capturing():
        raise NeedsWarmUp(
            "this step has to create state or tables, which a CUDA graph cannot hold: "
            "run one step on the same parameters before capturing"
        )


class Engine:
    def __init__(
        self, backend: str, names: Sequence[str] = ("",), counters: DeviceCounters | None = None
    ) -> None:
        self.backend, self.counters = backend, counters or DeviceCounters(names)
        self.plan: Plan | None = None
        self.expects_gradients = True
        """True until the first update, which warns if it finds none."""
        self.lock = threading.RLock()
        self.buffers: dict[Any, Tensor] = {}
        """Muon's scratch memory. Engines that take turns may share it."""
        self._captured: dict[int, object] = {}
        """By id: the tables and the state that captured graphs point at. They stay alive here, so
        that a replay never writes freed memory."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with no plan, since a plan holds addresses."""
        return Engine, (self.backend, (), self.counters)

    def forget_plan(self) -> None:
        self.plan = None

    @property
    def is_captured(self) -> bool:
        """Whether a CUDA graph has captured a step since `release_graphs`."""
        return bool(self._captured)

    def release_graphs(self) -> None:
        """The caller promises that no graph captured so far will be replayed again."""
        for kept in self._captured.values():
            if isinstance(kept, LaunchList):
                kept.release_captures()
        self._captured = {}

    def step(self, inputs: StepInputs, config: StepConfig, commit: Commit = ()) -> None:
        """A call that raises has changed nothing. `commit` runs along with the launches."""
        (_interceptor.run or Engine.run)(self, inputs, config, commit)

    def run(self, inputs: StepInputs, config: StepConfig, commit: Commit) -> None:
        with self.lock:
            self.launch(self.prepare(inputs, config), commit)
            if config.action is _UPDATE:
                if self.expects_gradients:
                    self._warn_of_no_gradients(inputs)
                self.report(inputs, config)

    def report(self, inputs: StepInputs, config: StepConfig) -> None:
        """Warns of what has been skipped, and raises if training has stopped."""
        if self.counters.has_flags():
            self.counters.report(inputs, config.paused)

    def launch(self, step: PreparedStep, commit: Commit = ()) -> None:
        torch.autograd.graph.increment_version(step.found.written)  # Autograd sees no kernel.
        step.launches.run(step.inputs, step.found, commit)
        for grad, copy in step.write_back:
            grad.detach().copy_(copy)

    def prepare(self, inputs: StepInputs, config: StepConfig) -> PreparedStep:
        """Raises if the step would, and creates the state that it would."""
        action, update, schedule = config.action, config.update, config.schedule
        clips = config.limits.count(None) < len(config.limits)
        is_scaled = action is _UPDATE and type(config.grad_scale) is not float
        unscales = is_scaled and not clips
        # Each model's norm tells which of them makes a GradScaler skip the others.
        clips |= len(config.limits) > 2 and isinstance(config.found_inf, Tensor)
        shares, syncs, pulls_back = schedule.may_be_due(update) if update else (False,) * 3
        needs = _NEEDS[action] | _SYNC * syncs | _SLOW * pulls_back | _WRITES_GRAD * unscales
        if not config.visits_idle:
            needs |= Need.ONLY_WITH_GRAD

        write_back: Sequence[tuple[Tensor, Tensor]] = ()
        plan = self.plan
        found: GuardResult | None = plan.guard.read(inputs, needs, False) if plan else None
        if plan and found and not plan.storage_holds(inputs.options):
            found = None
        if not (plan and found) or found.suspects or found.stateless or found.overlapping:
            # State that is made in inference mode could never be updated outside it.
            with torch.inference_mode(False):
                plan, inputs, found, write_back = self._slow_path(inputs, needs, found)

        spans_ranks = plan.process_group is not None
        if not (plan.buckets or spans_ranks):
            shares = syncs = False
        checks_ranks = spans_ranks and (shares or syncs or not self.counters.ranks_are_checked)
        self._write_header(plan, config, clips, checks_ranks, found.on_device)
        flags = clips, shares, syncs, pulls_back, unscales, checks_ranks, found.mixed_grads
        kind = action, *flags
        launches = plan.cache.get(kind)
        if launches is None or (launches.is_stale and launches.is_stale()):
            launches = self._list_launches(plan, StepKind(*kind), inputs)
        if launches.on_cuda and is_capturing():
            if launches.waits:
                raise RuntimeError(
                    f"this step cannot be captured in a CUDA graph: {launches.waits}"
                )
            if not is_intercepting():
                self._captured |= {id(x): x for x in (plan, launches, *found.state_tensors)}
        return PreparedStep(launches, inputs, found, write_back)

    def _slow_path(
        self, inputs: StepInputs, needs: int, found: GuardResult | None
    ) -> tuple[Plan, StepInputs, GuardResult, list[tuple[Tensor, Tensor]]]:
        """Places the tensors if the plan is outdated, checks the suspects, and makes state."""
        plan, inputs = self.plan, inputs.unstacked()
        if plan is None or found is None:
            plan = self._place(inputs, frozenset())
            found = self._read(plan, inputs, needs, checked=False)
        if needs & Need.GRAD:  # The step keeps these gradients, whatever other threads do.
            inputs = inputs._replace(grads=list(inputs.grads) if inputs.grads else found.grads)

        slow = SlowPath(plan, inputs, needs)
        slow.make_state(slow.check(found.suspects), found.stateless)
        if is_capturing() and slow.changes_state():
            _refuse_capture()
        slow.commit()
        if plan is not self.plan and needs & Need.RULE:
            drop_idle_averages(inputs)
        grads: Any = inputs.grads
        write_back = [(grads[at], copy) for at, copy in slow.grad_copies.items()]
        for at, copy in slow.grad_copies.items():
            grads[at] = copy

        if found.suspects or found.stateless:
            found = self._read(plan, inputs, needs, checked=True)
        if unfused := slow.unfused + found.overlapping:  # Blocks would race where tensors overlap.
            plan = self._place(inputs, plan.unfused | {id(inputs.params[at]) for at in unfused})
            found = self._read(plan, inputs, needs, checked=True)
        if found.stateless or found.overlapping or set(found.suspects) - set(slow.left_alone):
            raise _changed_meanwhile()
        if slow.left_alone:
            plan.args.rows[slow.left_alone, TensorRow.GRAD] = NoGrad.IDLE
        self.plan = plan
        return plan, inputs, found, write_back if needs & _WRITES_GRAD else []

    def _place(self, inputs: StepInputs, unfused: frozenset[int]) -> Plan:
        _refuse_capture()
        is_named = self.backend not in ("auto", "torch")
        types = {local(param).device.type for param in inputs.params} if is_named else set()
        backend_for = partial(assign, self.backend, types)
        trained = self.plan.trained if self.plan else ()
        return Plan(
            inputs, Placing(backend_for, native.guard_type(), trained, unfused, self.buffers)
        )

    @staticmethod
    def _read(plan: Plan, inputs: StepInputs, needs: int, checked: bool) -> GuardResult:
        if (found := plan.guard.read(inputs, needs, checked)) is None:
            raise _changed_meanwhile()
        return found

    def _write_header(
        self,
        plan: Plan,
        config: StepConfig,
        clips: bool,
        checks_ranks: bool,
        on_device: list[tuple[int, Tensor]],
    ) -> None:
        action, scale, found_inf = config.action, config.grad_scale, config.found_inf
        if type(scale) is not float and isinstance(scale, Tensor):
            on_device.append((Scaling.GRAD_SCALE, scale))
            scale = 1.0
        if type(found_inf) is not float and isinstance(found_inf, Tensor):
            on_device.append((Scaling.FOUND_INF, found_inf))
            found_inf = 0.0
        checksum = 0
        if checks_ranks:
            agreed = action, config.update, config.schedule, self.counters.common_settings
            checksum = 1 + hash(agreed) % 1000003
        records = action is _UPDATE or action is _CLIP
        header = (
            config.update,
            records,
            clips,
            config.skips,
            *config.schedule,
            config.salt,
            checksum,
        )
        plan.args.fill(header, scale, found_inf, config.weights, config.limits, config.paused)

    def _list_launches(self, plan: Plan, kind: StepKind, inputs: StepInputs) -> LaunchList:
        with torch.inference_mode(False):
            self.counters.rename(plan.models)
            launches = list_launches(plan, kind, self.counters, inputs)
        if not is_capturing():  # Tables that are made in a capture are filled only by its replays.
            plan.cache[kind] = launches
        return launches

    def _warn_of_no_gradients(self, inputs: StepInputs) -> None:
        self.expects_gradients = False
        if inputs.params and self.plan and not self.plan.args.models[:, ModelArgs.HAS_GRAD].any():
            warnings.warn(
                "the first step() found no gradient, so nothing was updated. Call backward() "
                "first, and make the optimizer on the parameters that the model now has.",
                stacklevel=2,
            )


def _changed_meanwhile() -> RuntimeError:
    return RuntimeError("another thread changed the optimizer's tensors during step(): use a lock")
