"""Updates tensors during the backward pass, in batches, and frees their gradients."""

import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from .. import torch_private
from ..engine import Action, Engine, Grads, StepConfig, StepInputs
from ..engine.signals import deferred_signals
from ..plan.storage import AVERAGE
from ..plan.tensors import parameters_of
from ..plan.workspace import is_capturing
from ..rules.trace import trace
from .base import FusedOptimizer
from .shards import has_peers

_BATCHES = 64
_LEAST_BATCH, _LARGEST_BATCH = 1 << 20, 1 << 26
"""Elements. A batch is a 64th of the model within these limits, plus the tensor that fills it."""
_WITH_GRADIENTS = StepConfig(Action.UPDATE, visits_idle=False)
_THE_REST = StepConfig(Action.UPDATE)
_alive: "weakref.WeakSet[BackwardSteps]" = weakref.WeakSet()


def refusal(problem: str, way_out: str) -> RuntimeError:
    return RuntimeError(f"with step_in_backward {problem}: {way_out}, or turn step_in_backward off")


def no_slow_step() -> RuntimeError:
    return refusal("Lookahead cannot add its slow step", "use an optimizer that it has not wrapped")


@torch_private.outside_dynamo
def _hook(owner: weakref.ref[Any], param: Tensor) -> None:
    if (optimizer := owner()) is not None:
        optimizer._in_backward.take(optimizer, param)


def _snapshot(value: Any) -> Any:
    """It stays equal until an option is replaced, or edited in place."""
    if isinstance(value, Tensor):
        return id(value), torch_private.version_of(value)
    return tuple(map(_snapshot, value)) if isinstance(value, tuple | list) else value


def _options_of(optimizer: FusedOptimizer) -> list[dict[str, Any]]:
    return [
        {key: len(value) if key == "params" else _snapshot(value) for key, value in group.items()}
        for group in optimizer.param_groups
    ]


class BackwardSteps:
    """Each batch is a fixed run of the parameters, with an engine of its own.

    So gradients may come in any order, and some not at all, with no new plan.
    """

    def __init__(self, optimizer: FusedOptimizer) -> None:
        self._handles: dict[Tensor, RemovableHandle] = {}
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._producers: set[torch.cuda.Stream] = set()
        """The streams that have made this step's gradients and tables."""
        self._params: list[Tensor] = []
        self._positions: dict[int, int] = {}
        self._batches: list[tuple[range, Engine]] = []
        self._batch_of: list[int] = []
        self._limit = 0
        self._in_flight: list[object] = []
        """What the GPU's side streams may still be reading."""
        self._is_replaced = False
        self.reset()
        self._check_possible(optimizer)
        self.hook_parameters(optimizer)
        _alive.add(self)

    def unhook(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()
        self.join()  # A backward pass that raised may have left updates under way.

    __del__ = unhook

    def reset(self) -> None:
        self.join()
        self._producers.clear()
        self._inputs: StepInputs | None = None
        self._options: list[dict[str, Any]] = []
        """The groups as they were when this step's first gradient came."""
        self._arrived: set[int] = set()
        self._waiting: dict[int, Tensor] = {}
        """The gradients that have been taken from their parameters, and not yet applied."""
        self._waiting_size = 0

    def __reduce__(self) -> tuple[Any, ...]:
        self.refuse_if_under_way("copying the optimizer")
        return bool, (True,)  # A copy of the optimizer makes one of its own.

    def refuse_if_under_way(self, call: str) -> None:
        if self._arrived:
            raise refusal("backward() has done part of a step", f"call step() before {call}")

    def _check_possible(self, optimizer: FusedOptimizer) -> None:
        if self._is_replaced:
            raise refusal("a later optimizer has taken over these parameters", "step that one")
        if optimizer.clip_grad_norm is not None:
            raise refusal("the norm of all gradients is never known", "use clip_spikes to clip")
        if optimizer._lookahead:
            raise no_slow_step()
        if has_peers():
            raise refusal("gradients are used before ranks can average them", "use one process")
        for rule in set(map(optimizer.rule_of, optimizer.param_groups)):
            if rule.whole or rule.model_scalars or trace(rule).needs_norm:
                raise refusal(f"{rule.name} cannot run", "use a rule such as AdamW or Muon")

    def hook_parameters(self, optimizer: FusedOptimizer) -> None:
        """A tensor that is unfrozen later is updated by `step()` once, and hooked then."""
        owner, params = weakref.ref(optimizer), parameters_of(optimizer.param_groups)
        for param in self._handles.keys() - set(params):
            self._handles.pop(param).remove()
        for param in params:
            if param.requires_grad and param not in self._handles and not is_lazy(param):
                hook = partial(_hook, owner)
                self._handles[param] = param.register_post_accumulate_grad_hook(hook)
        # An earlier optimizer often lives on in a scheduler, or in Lightning's last Trainer.
        for other in _alive:
            if other is not self and not self._handles.keys().isdisjoint(other._handles):
                other.unhook()
                other._is_replaced = True

    def _begin(self, optimizer: FusedOptimizer) -> StepInputs:
        self._check_possible(optimizer)
        if is_capturing():
            raise refusal("a step cannot be captured in a CUDA graph", "run it eagerly")
        optimizer._refuse_inside_ema_weights("backward()")
        optimizer._before_update()
        owner = weakref.proxy(optimizer)  # A cycle would keep a dropped optimizer's hooks at work.
        inputs = StepInputs.of(optimizer.param_groups, optimizer.state, lambda: owner._structure())
        if list(map(id, inputs.params)) != list(map(id, self._params)):
            self._divide(inputs.params, optimizer._engine)
        self._inputs, self._options = inputs, _options_of(optimizer)
        return inputs

    def _divide(self, params: list[Tensor], main: Engine) -> None:
        """From the last parameter to the first, as gradients mostly come."""
        sizes = [0 if is_lazy(param) else param.numel() * param.requires_grad for param in params]
        self._limit = min(max(sum(sizes) // _BATCHES, _LEAST_BATCH), _LARGEST_BATCH)
        self._params, self._batches, self._batch_of = params, [], [0] * len(params)
        self._positions = {id(param): at for at, param in reversed(list(enumerate(params)))}
        end, size = len(params), 0
        for at in reversed(range(len(params))):
            self._batch_of[at], size = len(self._batches), size + sizes[at]
            if size >= self._limit or at == 0:
                engine = Engine(main.backend)
                engine.buffers = main.buffers
                self._batches.append((range(at, end), engine))
                end, size = at, 0

    def take(self, optimizer: FusedOptimizer, param: Tensor) -> None:
        """Called when the gradient of `param` is complete."""
        with optimizer._engine.lock:  # Autograd has a thread for each device.
            if (grad := param.grad) is None:  # Autograd calls the hook when it has none, too.
                return
            handle = self._handles[param]
            if next(reversed(handle.hooks_dict_ref() or ())) != handle.id:
                # A later hook has yet to see the gradient. `step()` applies it, and hooks anew.
                self._handles.pop(param).remove()
                return
            inputs = self._inputs or self._begin(optimizer)
            if (at := self._positions.get(id(param))) is None:
                return  # It has left the groups.
            if at in self._arrived:
                raise _second_gradient(inputs.label(at))
            param.grad, self._waiting[at] = None, grad
            self._arrived.add(at)
            self._waiting_size += grad.numel()
            if grad.is_cuda:
                self._producers.add(torch.cuda.current_stream(grad.device))
            if self._waiting_size >= self._limit:
                self._apply(inputs)
                if self._in_flight:  # Whatever follows backward() may use the weights.
                    torch_private.call_after_backward(self.join)

    def _apply(self, inputs: StepInputs) -> None:
        """A GPU updates on a side stream, beside the rest of the backward pass."""
        self.join()
        for number in sorted({self._batch_of[at] for at in self._waiting}):
            positions, engine = self._batches[number]
            batch = _subset(inputs, positions, list(map(self._waiting.get, positions)))
            step = engine.prepare(batch, _WITH_GRADIENTS)
            with ExitStack() as stack:
                for device in step.launches.workspaces:
                    if device.type == "cuda":
                        self._in_flight.append(step)
                        stack.enter_context(torch.cuda.stream(self._fork(device)))
                engine.launch(step, [partial(self._waiting.pop, at, None) for at in positions])
        self._waiting_size = 0

    def _fork(self, device: torch.device) -> torch.cuda.Stream:
        side = self._streams[device] = self._streams.get(device) or torch.cuda.Stream(device)
        self._producers.add(current := torch.cuda.current_stream(device))
        side.wait_stream(current)
        return side

    def join(self) -> None:
        """Has the current streams wait for all gradients and updates so far.

        Gradients are freed only after this, so no allocation has to wait for the side stream.
        """
        in_flight, self._in_flight = self._in_flight, []
        for stream in list(self._producers):
            if in_flight and (side := self._streams.get(stream.device)):
                stream.wait_stream(side)
            if (current := torch.cuda.current_stream(stream.device)) != stream:
                current.wait_stream(stream)

    def finish(self, optimizer: FusedOptimizer) -> None:
        """Updates whatever the backward pass has left, and gets ready for the next."""
        main = optimizer._engine
        with main.lock, deferred_signals():
            inputs = self._inputs or self._begin(optimizer)
            try:
                self._check_unchanged(optimizer, inputs)
                self._apply(inputs)
                self.join()
                rest = sorted(set(self._positions.values()) - self._arrived)
                if self._arrived:
                    # Experts that take turns would otherwise need a new plan at each step.
                    rest = [at for at in rest if _has_work(inputs, at)]
                    main.expects_gradients = False
                if rest:
                    main.step(_subset(inputs, rest, None), _THE_REST)
                    self.hook_parameters(optimizer)
                else:
                    main.forget_plan()  # It may take a tensor that has now trained for frozen.
            finally:
                self.reset()
            for _, engine in self._batches:
                main.counters.take_skipped_tensor(engine.counters)
            main.report(inputs, _THE_REST)

    def _check_unchanged(self, optimizer: FusedOptimizer, inputs: StepInputs) -> None:
        if "grad_scale" in vars(optimizer):
            raise refusal("a GradScaler's gradients are applied still scaled", "train in bfloat16")
        if _options_of(optimizer) != self._options:
            problem = "the groups changed between backward() and step(), too late to take effect"
            raise refusal(problem, "change them before backward()")
        for at in self._arrived:
            if inputs.params[at].grad is not None:
                raise _second_gradient(inputs.label(at))

    def backends(self) -> set[str]:
        return {name for _, e in self._batches if e.plan for name in e.plan.backends()}


def _has_work(inputs: StepInputs, at: int) -> bool:
    param, averages = inputs.params[at], inputs.options[at].get("ema_decay") is not None
    return averages or param.grad is not None or AVERAGE in inputs.state.get(param, ())


def _second_gradient(label: str) -> RuntimeError:
    return refusal(
        f"{label} got a second gradient before step(), and the first has been applied",
        "call backward() once for each step(), with no gradient accumulation, no DDP, and "
        "use_reentrant=False in activation checkpointing. If this optimizer is no longer in use, "
        "delete it and its scheduler",
    )


def _subset(inputs: StepInputs, positions: Sequence[int], grads: Grads | None) -> StepInputs:
    """Each tensor keeps its seed, so it has the bits that an ordinary step would give it."""
    return inputs._replace(
        params=[inputs.params[at] for at in positions],
        options=[inputs.options[at] for at in positions],
        structure=lambda: replace(inputs.structure(), seeds=positions),
        label=lambda index: inputs.label(positions[index]),
        grads=grads,
    )
