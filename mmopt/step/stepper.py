"""One optimizer's steps: keeps its plan and its lists of launches, and runs the one that is due."""

import threading
import warnings
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backend import native
from ..backend.choice import assign
from ..backend.interface import Live
from ..backend.workspace import is_capturing, is_host
from ..plan.guard import Findings
from ..plan.layout import NoGrad, Scaling, Seen, TensorRow, Wants
from ..plan.plan import Plan, repeated
from ..plan.structure import Stacked, Structure
from ..plan.tensors import Groups, State, local, parameters_of
from .builder import ProgramBuilder
from .exchange import Exchange
from .ledger import Ledger, out_of_step, ranks_are_apart
from .mending import Mending, Unstackable
from .program import Commit, Program
from .request import Action, Outline, Request

Grads = list[Tensor | None]

_WANTS = {
    Action.UPDATE: Wants.RULE | Wants.MASTER | Wants.AVERAGE,
    Action.CLIP: int(Wants.WRITES_GRAD),
    Action.SHARE: int(Wants.WRITES_GRAD),
    Action.SYNC: Wants.MASTER | Wants.ANY_RATE,
    Action.PULL_BACK: Wants.MASTER | Wants.SLOW | Wants.AVERAGE,
}
_SYNC, _SLOW, _WRITES_GRAD = map(int, (Wants.SYNC, Wants.SLOW, Wants.WRITES_GRAD))
_HAS_GRAD, _MIXED_GRAD, _OTHER_TENSOR = map(int, Seen)


class Subject(NamedTuple):
    """What a step works on."""

    groups: Groups
    state: State
    structure: Callable[[], Structure]
    """Called only for a new plan."""
    grads: Grads | None = None
    """For each guarded tensor, in place of `.grad`."""
    stacked: Stacked | None = None
    """`state` is then by these tensors. Another list of positions makes a new plan."""


class Ready(NamedTuple):
    """A step that has been checked and planned, and of which nothing has run."""

    program: Program
    live: Live
    found: Findings
    originals: list[tuple[Tensor, Tensor]]
    """Gradients that are to be written and were copied, each with its copy."""


class Stepper:
    def __init__(self, backend: str, ledger: Ledger | None = None) -> None:
        self.backend, self.ledger = backend, ledger or Ledger()
        self.plan: Plan | None = None
        self.captured: list[tuple[Plan, Program]] = []
        """Replays read their tables, whatever plan comes next."""
        self.ranks_have_met = False
        self._programs: dict[tuple[Any, ...], Program] = {}
        self._exchange: Exchange | None = None
        self.expects_gradients = True
        """Until the first update."""
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with no plan, since a plan holds addresses."""
        return Stepper, (self.backend, self.ledger)

    def forget_plan(self) -> None:
        self.plan = None

    def run(self, subject: Subject, request: Request, commit: Commit = ()) -> None:
        """A call that raises has changed nothing. `commit` runs along with the launches."""
        with self._lock:
            self.launch(ready := self.prepare(subject, request), commit)
            if request.action is Action.UPDATE:
                if self.expects_gradients:
                    self._note_first_update(ready.found[6] & _HAS_GRAD)
                self.ledger.report()

    def launch(self, ready: Ready, commit: Commit = ()) -> None:
        program, live, found, originals = ready
        torch._C._increment_version(found[1])  # kernels write behind autograd's back
        program.run(live, found[0], commit)
        for original, written in originals:
            original.detach().copy_(written)

    def prepare(self, subject: Subject, request: Request) -> Ready:
        """Raises if the step would, and creates the state that it would."""
        action, limits, grad_scale, found_inf, averages, skips, weights, update, schedule, salt = (
            request
        )
        wants, updates = _WANTS[action], action is Action.UPDATE
        clips = limits.count(None) < len(limits)
        unscales = updates and not clips and isinstance(grad_scale, Tensor)
        shares = syncs = pulls_back = False
        if update:  # when the device counts, the host has to allow for anything that can be due
            share_every, sync_every, slow_every = schedule[1], schedule[4], schedule[5]
            shares = schedule.sharing_ratio > 0 and (update < 0 or not update % share_every)
            syncs = schedule.sync_ratio > 0 < sync_every and (update < 0 or not update % sync_every)
            pulls_back = slow_every > 0 and (update < 0 or not (update - 1) % slow_every)
        wants |= _SYNC * syncs | _SLOW * pulls_back | _WRITES_GRAD * unscales

        if action is Action.SYNC or action is Action.PULL_BACK:
            # No gradient is read, but a frozen tensor that has one trains. Any tensor can say so.
            params = parameters_of(subject.groups)
            marks = [None if p.requires_grad or p.grad is None else p.detach() for p in params]
            subject = subject._replace(grads=marks)
        groups, state, _, grads, stacked = subject
        plan, found, originals = self.plan, None, []
        if plan is not None and plan.stacked_positions is (stacked and stacked.positions):
            found = plan.guard.read(groups, state, stacked and stacked.tensors, grads, wants)
        if found is None or found[2] or found[3] or found[4] or found[6] & _OTHER_TENSOR:
            found, grads, originals = self._mend(subject, wants, found)
            plan = self.plan
        assert plan is not None

        spread = plan.structure.process_group is not None
        if not (plan.buckets or spread):
            shares = syncs = False
        meets = spread and (shares or syncs or not self.ranks_have_met)
        on_device = found[5]
        if isinstance(grad_scale, Tensor):
            on_device.append((Scaling.GRAD_SCALE, grad_scale))
            grad_scale = 1.0
        if isinstance(found_inf, Tensor):
            on_device.append((Scaling.FOUND_INF, found_inf))
            found_inf = 0.0
        mark = 1 + hash((action.value, update, *schedule)) % 1000003 if meets else 0
        records = updates or action is Action.CLIP
        plan.args.fill(
            (update, records, clips, skips, *schedule, salt, mark), grad_scale, found_inf
        )
        plan.args.fill_models(weights, limits)

        key = (
            action,
            clips,
            shares,
            syncs,
            pulls_back,
            unscales,
            meets,
            bool(found[6] & _MIXED_GRAD),
            averages,
        )
        program = self._programs.get(key) or self._build(plan, Outline(*key))
        if self.ledger.models.is_cuda and is_capturing():
            self._allow_capture(plan, program)
        return Ready(program, Live(groups, state, grads, on_device), found, originals)

    def _note_first_update(self, has_grad: int) -> None:
        self.expects_gradients = False
        if not has_grad and self.plan and len(self.plan.home_of):
            warnings.warn(
                "the first step() found no gradient, so nothing was updated. Call backward() first, "
                "and make the optimizer on the parameters that the model now has.",
                stacklevel=2,
            )

    def _build(self, plan: Plan, outline: Outline) -> Program:
        with torch.inference_mode(False):
            before = self.ledger.models
            meet = _meeting(weakref.ref(self), plan.structure.process_group)
            program = ProgramBuilder(plan, outline, self.ledger, self._exchange, meet).program
        if before is not self.ledger.models:
            self._programs = {}
        if not is_capturing():  # tables made in a capture are filled only by its replays
            self._programs[outline] = program
        return program

    def _allow_capture(self, plan: Plan, program: Program) -> None:
        if program.waits:
            raise RuntimeError(f"this step cannot be captured in a CUDA graph: {program.waits}")
        self.captured.append((plan, program))

    def _mend(
        self, subject: Subject, wants: int, found: Findings | None
    ) -> tuple[Findings, Grads | None, list[tuple[Tensor, Tensor]]]:
        """Brings the plan and the state up to date with what the guard has found."""
        groups, state, _, grads, stacked = subject
        params = parameters_of(groups)
        guarded = stacked.tensors if stacked else params
        settled: set[int] = set()
        untouched: list[int] = []
        originals = []
        for _ in range(16):
            plan = self.plan
            if (
                found is None
                or plan is None
                or (found[6] & _OTHER_TENSOR and plan.repeats != repeated(params))
            ):
                plan = self._new_plan(subject, params)
                settled.clear()
            else:
                unplaced, doubtful = ([s for s in each if s not in settled] for each in found[2:4])
                if not (unplaced or doubtful or found[4]):
                    break
                mending = Mending(plan, groups, state, guarded, wants)
                with torch.inference_mode(False):  # or new state could never be updated outside it
                    if unplaced or not doubtful:
                        plan.unplace(overlapping := [] if unplaced else found[4])
                        for source in self._place(
                            plan, unplaced or list(set(overlapping)), groups, params
                        ):
                            mending.check_homeless(source, _grad_of(guarded, grads, source))
                    for source in () if unplaced else doubtful:
                        mending.check(source, _grad_of(guarded, grads, source))
                if is_capturing() and mending.changes_state():
                    raise _needs_a_step()
                mending.commit()
                plan.unplace(mending.unfused)
                untouched += mending.untouched
                on_torch = (
                    s
                    for s in mending.entries
                    if plan.homes[plan.home_of[plan.first_position[s]]].backend == "torch"
                )
                settled.update(mending.untouched, on_torch if mending.entries else ())
                if not wants & ~_WRITES_GRAD and not unplaced:
                    settled.update(
                        s
                        for s in doubtful
                        if plan.homes[plan.home_of[plan.first_position[s]]].backend == "torch"
                    )
                if mending.copies:
                    grads = [tensor.grad for tensor in guarded] if grads is None else list(grads)
                for source, copy in mending.copies.items():
                    if wants & _WRITES_GRAD:
                        originals.append((grads[source], copy))  # type: ignore[index]
                    grads[source] = copy  # type: ignore[index]
            found = plan.guard.read(groups, state, stacked and stacked.tensors, grads, wants)
        else:
            if stacked:
                raise Unstackable
            raise RuntimeError(
                "the optimizer's tensors keep changing during step(), in another thread"
            )
        if untouched:
            plan.args.rows[np.isin(plan.source_of, untouched), TensorRow.GRAD] = NoGrad.IDLE
        return found, grads, originals

    def _new_plan(self, subject: Subject, params: list[Tensor]) -> Plan:
        if is_capturing():
            raise _needs_a_step()
        structure = subject.structure()
        self.plan = plan = Plan(subject.groups, structure, subject.stacked, native.guard_type())
        plan.repeats = repeated(params)
        self._programs = {}
        self.ledger.rename(structure.models)
        if plan.remotes:
            self._exchange = Exchange(plan.remotes, params[0].device, structure.process_group)
            self._place(plan, [], subject.groups, params)  # frozen members are sent too
        return plan

    def _place(
        self, plan: Plan, sources: list[int], groups: Groups, params: list[Tensor]
    ) -> list[int]:
        if is_capturing():
            raise _needs_a_step()

        @cache
        def backend_for(rule: Any, device: torch.device) -> str:
            named = self.backend not in ("auto", "torch")
            return assign(
                self.backend, rule, device, {local(p).device.type for p in params} if named else ()
            )

        self._programs = {}
        homeless = plan.place(sources, groups, params, backend_for)
        if plan.stacked_positions:
            homes = plan.home_of[plan.first_position].tolist()
            if any(home >= 0 and plan.homes[home].backend == "torch" for home in homes):
                self.plan = None
                raise Unstackable
        return homeless


def _grad_of(guarded: list[Tensor], grads: Grads | None, source: int) -> Tensor | None:
    return guarded[source].grad if grads is None else grads[source]


def _needs_a_step() -> RuntimeError:
    return RuntimeError(
        "this step has to create state or tables, which a CUDA graph cannot hold: "
        "run one step on the same parameters before capturing"
    )


def _meeting(stepper: Callable[[], Any], group: Any) -> Callable[[Tensor], None]:
    """Adds the policy's totals over the ranks. The first time, a GPU is waited for."""

    def meet(totals: Tensor) -> None:
        torch.distributed.all_reduce(totals, group=group)
        if is_host(totals.device) or not stepper().ranks_have_met:
            if ranks_are_apart(totals.tolist()):
                raise out_of_step()
            stepper().ranks_have_met = True

    return meet
