"""Decides for each call whether it is batched or loops."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_private
from .binding import Binding
from .calls import Call, Unbatchable, merged
from .capture import LOCK, Captures, Trace
from .columns import Columns, requires_grad
from .naming import plainly
from .pausing import Pauses
from .perceptron import as_perceptron
from .storage import Storage
from .watch import Opaque, Watch

_ONE_MEMBER = "one member runs faster by itself"
_MOST_SELF_EDITS = 3
"""A forward pass may fill a cache or two. One that always edits its module is not tried again."""


class Pass(NamedTuple):
    """The stack's result is `finish(program(*inputs))`."""

    program: Callable[..., Any]
    inputs: Sequence[Any]
    finish: Callable[[Any], Any]


class _Findings:
    """What is known about the members until one is edited."""

    def __init__(self, members: dict[str, Any], storage: Storage) -> None:
        self.members, self.columns = members, storage.columns()
        self.perceptron = as_perceptron(list(members.values()), self.columns)
        self.watch = Watch(members, [*self.columns.values()])
        self.parameters = list(
            {id(p): p for m in members.values() for p in m.parameters()}.values()
        )
        self.bindings: dict[Any, Binding] = {}
        self.refusals: dict[Any, str] = {}


class Batcher(Opaque):
    """All that a stack has worked out from its members, which remain the truth."""

    def __init__(self) -> None:
        self.storage, self.pauses, self._captures = Storage(), Pauses(), Captures()
        self.reason: str | None = None
        self._warned = {_ONE_MEMBER}
        self.forget()

    def __reduce__(self) -> tuple[Any, ...]:
        return Batcher, ()

    def forget(self) -> None:
        self._findings: list[_Findings] = []
        """The last two, newest first, so that going between train() and eval() costs nothing."""
        self._self_edits: dict[bool, list[str]] = {False: [], True: []}
        """By mode, the reasons for the latest loops, if each of them has edited a member."""

    def _current(self, members: dict[str, Any]) -> _Findings:
        for age, findings in enumerate(self._findings):
            if findings.members is members and findings.watch.holds():
                if age:
                    self._findings.reverse()
                return findings
        self._findings = [plainly(_Findings, members, self.storage), *self._findings[:1]]
        return self._findings[0]

    def parameters(self, stack: Any) -> list[Tensor]:
        """Those of the members, and any that a subclass has registered on the stack."""
        with LOCK:
            return [*self._current(stack._modules).parameters, *stack.parameters(recurse=False)]

    def prepare(self, members: dict[str, Any], call: Call, training: bool) -> Pass:
        """The batched pass, which has not run yet, or else one that returns a loop's result."""
        self_edits = self._self_edits[training]
        if reason := _unbatchable_context():
            return self._fall_back(members, call, reason)
        if len(self_edits) >= _MOST_SELF_EDITS:
            return self._fall_back(members, call, self_edits[-1])
        with LOCK:
            findings = self._current(members)
            try:
                batched = self._batched(findings, call)
            except Unbatchable as error:
                reason = str(error)
            else:
                self.reason = None
                self_edits.clear()
                return batched
        looped = self._fall_back(members, call, reason)
        # Bad input has raised by now, and is no reason to loop again.
        findings.refusals[call.kind()] = reason
        self_edits[:] = [] if findings.watch.holds() else [*self_edits, reason]
        return looped

    def loop(self, members: dict[str, Any], call: Call) -> Any:
        results, calls = [], [call.row(row)[0] for row in range(len(members))]
        for (name, member), own in zip(members.items(), calls, strict=True):
            with self.pauses.around(name, member):
                results.append(member(*own.args, **own.kwargs))
        return merged(results)

    def _fall_back(self, members: dict[str, Any], call: Call, reason: str) -> Pass:
        # The members' `__torch_function__` takes time. A loop needs it only if forward() could ask
        # autograd for their gradients from an earlier batched pass.
        columns = (column for findings in self._findings for column in findings.columns.values())
        if torch.is_grad_enabled() and any(column.has_bypassed_members for column in columns):
            result = self.loop(members, call)
        else:
            result = plainly(self.loop, members, call)
        self.reason = reason
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"this Stack runs its members in a loop, because {reason}", stacklevel=4)
        return Pass(tuple, (), lambda _: result)

    def _batched(self, findings: _Findings, call: Call) -> Pass:
        if (perceptron := findings.perceptron) and _is_one_matrix(call):
            operands = [column and column.operand() for column in perceptron.columns]
            return Pass(perceptron, (*call.args, *operands), self.storage.check_before_backward)
        if len(findings.members) == 1:
            raise Unbatchable(_ONE_MEMBER)
        if findings.refusals and (reason := findings.refusals.get(call.kind())):
            raise Unbatchable(reason)
        own, wholes = call.row(0)
        with torch_private.without_validation():
            trace, binding = plainly(self._bind, findings, own)
        program, inputs = binding.program(trace, wholes)
        remembered = self.pauses.remember(inputs[index] for index in trace.graph.updated)

        def finish(outputs: Sequence[Any]) -> Any:
            self.pauses.restore(remembered)
            return trace.filled(list(map(self.storage.check_before_backward, outputs)))

        return Pass(program, inputs, finish)

    def _bind(self, findings: _Findings, call: Call) -> tuple[Trace, Binding]:
        """What the first member would do with its call, once all others are known to do so too."""
        first = next(iter(findings.members.values()))
        # A forward pass may ask whether a weight trains, and freezing one is no edit to a module.
        trains = _who_trains(findings.columns)
        if trace := self._captures.first.recall(first, call):
            binding = findings.bindings.get((trace.graph, trains))
            if binding and binding.holds(trace, call):
                return trace, binding
        traces = self._captures.trace_all(findings.members, call)
        members, trace = list(findings.members.values()), traces[0][1]
        binding = Binding(members, traces, findings.columns, findings.watch.tensors)
        if binding.draws() and not (torch.is_grad_enabled() or torch.is_inference_mode_enabled()):
            # If this pass is recomputed with gradients, that has to be batched too.
            with torch.enable_grad():
                self._captures.first.trace(first, call)
        findings.bindings[trace.graph, trains] = binding
        return trace, binding


def _who_trains(columns: Columns) -> tuple[Any, ...]:
    """Each member's `requires_grad`, for the columns in which they differ."""
    found = (tuple(map(requires_grad, c.members)) for c in columns.values() if c.needs_members)
    return tuple(flags for flags in found if len(set(flags)) > 1)


def _is_one_matrix(call: Call) -> bool:
    if len(call.args) != 1 or call.kwargs or type(inputs := call.args[0]) is not Tensor:
        return False
    return inputs.dim() == 2 + call.has_rows and inputs.layout is torch.strided


def _unbatchable_context() -> str | None:
    if torch.jit.is_tracing() or torch_private.is_in_transform():
        return "the stack is inside torch.func, forward-mode AD or torch.jit.trace: call it outside"
    if torch_private.has_global_module_hooks():
        return "there is a hook on all modules: remove it"
    return None
