"""One optimizer's steps: works out what is due, and runs the list of launches for that."""

import threading
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backend.interface import Live
from ..backend.workspace import is_capturing
from ..plan.layout import Scaling, Seen, Wants
from ..plan.plan import Plan
from ..plan.tensors import Groups, parameters_of
from .builder import ProgramBuilder
from .interrupts import Uninterrupted
from .ledger import Ledger
from .planner import Grads as Grads
from .planner import Planner
from .planner import Subject as Subject
from .program import Commit, Program
from .request import Action, Outline, Request

_WANTS = {
    Action.UPDATE: Wants.RULE | Wants.MASTER | Wants.AVERAGE,
    Action.CLIP: int(Wants.WRITES_GRAD),
    Action.SHARE: int(Wants.WRITES_GRAD),
    Action.SYNC: Wants.MASTER | Wants.ANY_RATE,
    Action.PULL_BACK: Wants.MASTER | Wants.SLOW | Wants.AVERAGE,
}
# Looking up an enum's member takes as long as the guard spends on a tensor.
_SYNC, _SLOW, _WRITES_GRAD = map(int, (Wants.SYNC, Wants.SLOW, Wants.WRITES_GRAD))
_HAS_GRAD, _MIXED_GRAD = int(Seen.GRAD), int(Seen.MIXED_GRAD)
_UPDATE, _CLIP = Action.UPDATE, Action.CLIP


class Ready(NamedTuple):
    """A step that has been checked and planned, and of which nothing has run."""

    program: Program
    live: Live
    held: list[Any]
    written: list[Tensor]
    has_grad: int
    copied: list[tuple[Tensor, Tensor]]
    """Gradients that are to be written and had to be copied, each with its copy."""


def _due(request: Request) -> tuple[bool, bool, bool]:
    """Whether the policy may find sharing, sync or the slow step due. The last word is its own."""
    update, schedule = request.update, request.schedule

    def may_be_due(every: int, offset: int = 0) -> bool:
        return every > 0 and (update < 0 or (update - offset) % every == 0)

    shares = schedule.sharing_ratio > 0 and may_be_due(schedule.share_every)
    syncs = schedule.sync_ratio > 0 and may_be_due(schedule.sync_every)
    return shares, syncs, may_be_due(schedule.slow_every, 1)


def _without_gradients(subject: Subject) -> Subject:
    """For a step that reads none. A frozen tensor that has one trains, so it keeps a stand-in."""
    params = subject.stacked.tensors if subject.stacked else parameters_of(subject.groups)
    pairs = zip(params, subject.grads or [param.grad for param in params], strict=True)
    marks = [None if p.requires_grad or grad is None else p.detach() for p, grad in pairs]
    return subject._replace(grads=marks)


class Stepper:
    def __init__(self, backend: str, ledger: Ledger | None = None) -> None:
        self._planner, self.ledger = Planner(backend), ledger or Ledger()
        self.captured: list[tuple[Plan, Program]] = []
        """Replays read their tables, whatever plan comes next."""
        self.expects_gradients = True
        """Until the first update."""
        self.shows_average = False
        """Kept here, since a wrapper such as Fabric's would take an attribute of the optimizer."""
        self.lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with no plan, since a plan holds addresses."""
        return Stepper, (self._planner.backend, self.ledger)

    @property
    def plan(self) -> Plan | None:
        return self._planner.plan

    def forget_plan(self) -> None:
        self._planner.plan = None

    def run(self, subject: Subject, request: Request, commit: Commit = ()) -> None:
        """A call that raises has changed nothing. `commit` runs along with the launches."""
        with self.lock:
            self.launch(ready := self.prepare(subject, request), commit)
            if request.action is _UPDATE:
                if self.expects_gradients:
                    self._note_first_update(ready)
                self.ledger.report()

    def launch(self, ready: Ready, commit: Commit = ()) -> None:
        program, live, held, written, _, copied = ready
        torch._C._increment_version(written)  # kernels write behind autograd's back
        program.run(live, held, commit)
        for original, copy in copied:
            original.detach().copy_(copy)

    def prepare(self, subject: Subject, request: Request) -> Ready:
        """Raises if the step would, and creates the state that it would."""
        action, limits, scale, found_inf, averages, skips, weights, update, schedule, salt = request
        clips = limits.count(None) < len(limits)
        unscales = action is _UPDATE and not clips and type(scale) is not float
        shares, syncs, pulls_back = _due(request) if update else (False, False, False)
        wants = _WANTS[action] | _SYNC * syncs | _SLOW * pulls_back | _WRITES_GRAD * unscales
        if action is not _UPDATE and not wants & _WRITES_GRAD:
            subject = _without_gradients(subject)
        plan, found, grads, copied = self._planner.read(subject, wants)
        held, written, _, _, _, _, on_device, seen = found

        spread = plan.structure.process_group is not None
        if not (plan.buckets or spread):
            shares = syncs = False
        meets = spread and (shares or syncs or not self.ledger.ranks_have_met)
        if type(scale) is not float and isinstance(scale, Tensor):
            on_device.append((Scaling.GRAD_SCALE, scale))
            scale = 1.0
        if type(found_inf) is not float and isinstance(found_inf, Tensor):
            on_device.append((Scaling.FOUND_INF, found_inf))
            found_inf = 0.0
        mark = meets and 1 + hash((action, update, schedule, self.ledger.common_settings)) % 1000003
        records = action is _UPDATE or action is _CLIP
        header = update, records, clips, skips, *schedule, salt, mark
        plan.args.fill(header, scale, found_inf, weights, limits)

        mixed = seen & _MIXED_GRAD != 0
        outline = action, clips, shares, syncs, pulls_back, unscales, meets, mixed, averages
        program = plan.programs.get(outline)
        if program is None or (program.is_stale and program.is_stale()):
            program = self._build(plan, Outline(*outline), subject.groups)
        if program.on_cuda and is_capturing():
            if program.waits:
                raise RuntimeError(f"this step cannot be captured in a CUDA graph: {program.waits}")
            self.captured.append((plan, program))
        copied = copied if wants & _WRITES_GRAD else []
        live = Live(subject.groups, subject.state, grads, on_device)
        return Ready(program, live, held, written, seen & _HAS_GRAD, copied)

    def _note_first_update(self, ready: Ready) -> None:
        self.expects_gradients = False
        if not ready.has_grad and parameters_of(ready.live.groups):
            warnings.warn(
                "the first step() found no gradient, so nothing was updated. Call backward() "
                "first, and make the optimizer on the parameters that the model now has.",
                stacklevel=2,
            )

    def _build(self, plan: Plan, outline: Outline, groups: Groups) -> Program:
        with Uninterrupted(), torch.inference_mode(False):
            self.ledger.rename(plan.structure.models)
            program = ProgramBuilder(plan, outline, self.ledger, groups).program
        if not is_capturing():  # tables made in a capture are filled only by its replays
            plan.programs[outline] = program
        return program
