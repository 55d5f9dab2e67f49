"""Decides for each call whether it is batched, and gets the batched pass ready."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_private
from .binding import Binding, Captures
from .calls import Call, Unbatchable, map_leaves
from .capture import LOCK, Trace, without_validation
from .columns import requires_grad
from .graph import Output
from .naming import plainly
from .pausing import Pauses
from .perceptron import Perceptron
from .storage import Storage
from .watch import Opaque, Watch

ONE_MEMBER = "one member runs faster by itself"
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
        self.perceptron = Perceptron.of(list(members.values()), self.columns)
        self.watch = Watch(members, self.columns, deep=self.perceptron is None)
        self.parameters = list(
            {id(p): p for m in members.values() for p in m.parameters()}.values()
        )
        self.bindings: dict[Any, Binding] = {}
        self.refusals: dict[Any, str] = {}


class Batcher(Opaque):
    """All that a stack has worked out from its members, which remain the truth."""

    def __init__(self) -> None:
        self.storage, self.pauses = Storage(), Pauses()
        self.reason: str | None = None
        self.warned = {ONE_MEMBER}
        self._captures: Captures | None = None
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

    def prepare(self, members: dict[str, Any], call: Call, training: bool) -> Pass | str:
        """The batched pass, or the reason to loop. Nothing is computed or changed yet."""
        if reason := _unbatchable_context():
            return reason
        with LOCK:
            if len(reasons := self._self_edits[training]) >= _MOST_SELF_EDITS:
                return reasons[-1]
            findings = self._current(members)
            if findings.perceptron and _is_one_matrix(call):
                operands = [column.operand() for column in findings.perceptron.columns]
                return Pass(findings.perceptron, (call.args[0], *operands), self._finish_direct)
            if len(members) == 1:
                return ONE_MEMBER
            if findings.refusals and call.kind() in findings.refusals:
                return findings.refusals[call.kind()]
            try:
                with without_validation():
                    found = self._captured(findings, members, call)
            except Unbatchable as error:
                return str(error)
            reasons.clear()
            return found

    def may_run_plainly(self) -> bool:
        """Whether a loop can spare the members their `__torch_function__`, which takes time."""
        bypassed = (c.has_bypassed_members for found in self._findings for c in found.columns)
        return not (torch.is_grad_enabled() and any(bypassed))

    def note_loop(self, call: Call, training: bool, reason: str) -> None:
        """After a loop has run. Bad input has raised by then, and is no reason to loop again."""
        reasons = self._self_edits[training]
        if self._findings and len(reasons) < _MOST_SELF_EDITS and not _unbatchable_context():
            self._findings[0].refusals[call.kind()] = reason
            reasons[:] = [] if self._findings[0].watch.holds() else [*reasons, reason]

    def _captured(self, findings: _Findings, members: dict[str, Any], call: Call) -> Pass:
        captures = self._captures = self._captures or Captures()
        first, (own, wholes) = next(iter(members.values())), call.row(0)
        # A forward pass may ask whether a weight trains, and freezing one is no edit to a module.
        mixed = [column for column in findings.columns if column.needs_members]
        trains = plainly(_who_trains, mixed) if mixed else ()
        trace = plainly(captures.first.recall, first, own)
        binding = findings.bindings.get((trace.graph, trains)) if trace else None
        if not (trace and binding and plainly(binding.holds, trace, own)):
            traces = plainly(captures.trace_all, members, own)
            trace, held = traces[0][1], findings.watch.tensors
            binding = Binding(list(members.values()), traces, findings.columns, held)
            if binding.draws() and not (
                torch.is_grad_enabled() or torch.is_inference_mode_enabled()
            ):
                # If this pass is recomputed with gradients, that has to be batched too.
                with torch.enable_grad():
                    plainly(captures.first.trace, first, own)
            findings.bindings[trace.graph, trains] = binding
        program, inputs = binding.program(trace, wholes)
        remembered = self.pauses.remember(inputs[index] for index in trace.graph.updated)
        return Pass(program, inputs, partial(self._finish, trace, remembered))

    def _finish(self, trace: Trace, remembered: Any, outputs: Sequence[Any]) -> Any:
        self.pauses.restore(remembered)
        self._watch_backward(outputs)
        returned = iter(outputs[len(trace.graph.nodes[-1].args[0]) :])

        def fill(leaf: Any) -> Any:
            if type(leaf) is Output:
                return outputs[leaf.index]
            return next(returned) if isinstance(leaf, Tensor) else leaf

        return map_leaves(fill, trace.result)

    def _finish_direct(self, outputs: Sequence[Tensor]) -> Tensor:
        self._watch_backward(outputs)
        return outputs[0]

    def _watch_backward(self, outputs: Sequence[Any]) -> None:
        for output in outputs:
            if isinstance(output, Tensor) and output.requires_grad:
                # A view that is changed in place gets a new node, but its base keeps the old one.
                node: Any = torch_private.base_of(output).grad_fn or output.grad_fn
                node.register_prehook(self.storage.note_writes)


def _who_trains(columns: Sequence[Any]) -> tuple[Any, ...]:
    found = (tuple(map(requires_grad, column.members)) for column in columns)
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
