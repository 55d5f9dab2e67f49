"""An optimizer's step inside a graph: its launches are captured, and its arguments are not."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from ..engine import Action, Engine, StepConfig, StepInputs
from ..engine.engine import PreparedStep, intercepting
from ..engine.launch_list import Commit
from ..optim.base import FusedOptimizer
from ..plan.layout import Number, Rates
from ..stack.stamps import stamp_addresses, stamp_contents
from ..torch_private import note_step


def as_in_a_graph(
    optimizers: Sequence[FusedOptimizer], step: Callable[..., None]
) -> AbstractContextManager[None]:
    """Hands each step to `step`, in the form in which the device makes all the decisions."""
    populations = [optimizer._engine for optimizer in optimizers if optimizer._is_population]

    def intercept(engine: Engine, inputs: StepInputs, config: StepConfig, commit: Commit) -> None:
        if engine in populations and config.action is Action.UPDATE:
            config = config._replace(update=-1)
        step(engine, inputs, config, commit)

    return intercepting(intercept)


class CapturedStep:
    """Keeps alive all that its launches point at. `optimizer` is None for a `clip_grad_norm_`."""

    def __init__(
        self,
        optimizer: FusedOptimizer | None,
        engine: Engine,
        inputs: StepInputs,
        config: StepConfig,
    ) -> None:
        self.optimizer, self.engine, self._config = optimizer, engine, config
        self.grads = inputs.grads or [param.grad for param in inputs.params]
        self._step = step = engine.prepare(inputs, config)
        self._inputs = step.inputs._replace(grads=step.inputs.grads or self.grads)
        if len(step.launches.workspaces) > 1:
            raise RuntimeError("an optimizer has parameters on several GPUs: keep them on one")
        (self._space,) = step.launches.workspaces.values()
        assert engine.plan is not None
        self._plan = engine.plan
        self._rates = [first + Rates.LR for first in self._plan.first_number]
        self._params, self._fixed = stamp_contents((inputs.params,)), self._what_is_fixed(step)
        self._space.sends_args = False
        try:
            engine.launch(
                self._with_rates_on_device(step) if step.launches.torch_partitions else step
            )
        finally:
            self._space.sends_args = True
        self._operands = self._plan.args.operands.copy()

    def _with_rates_on_device(self, step: PreparedStep) -> PreparedStep:
        """The `torch` backend would pass a rate to its operators as a constant."""
        numbers = self._space.args.view(torch.float64)[self._plan.args.offsets["numbers"] :]
        values, given = numbers[Number.VALUE :: len(Number)], dict(step.found.on_device)
        rates = {at: given.get(at, values[at]) for at in self._rates}
        options = list(step.inputs.options)
        for position, number in enumerate(self._plan.option_set_of.tolist()):
            if self._plan.rules[number].whole and options[position]["lr"] is not None:
                options[position] = {**options[position], "lr": rates[self._rates[number]]}
        found = step.found._replace(on_device=[*(given | rates).items()])
        return step._replace(inputs=step.inputs._replace(options=options), found=found)

    def _what_is_fixed(self, step: PreparedStep) -> list[Any]:
        """All of a prepared step that a replay cannot follow."""
        plan, found = self._plan, step.found
        on_device = [(index, option.data_ptr()) for index, option in found.on_device]
        fixed = [step.launches, plan.args.rows.tobytes(), on_device]
        if step.launches.torch_partitions:  # They take tensors and constants, not the arguments.
            values = plan.args.values.copy()
            values[self._rates] = 0
            fixed += [each.tobytes() for each in (plan.args.header, plan.args.models, values)]
            fixed.append(stamp_addresses(tuple(filter(torch.is_tensor, found.state_tensors))))
        return fixed

    def send_args(self) -> bool:
        """Does the host's part of the coming step. False if the graph does not hold that step."""
        self.commit: Commit = ()
        self._is_ready = False
        if self.optimizer is None:
            self._prepare(self.engine, self._inputs, self._config, ())
        else:
            with intercepting(self._prepare):
                FusedOptimizer.step(self.optimizer)  # Hooks and subclasses are in the graph.
        return self._is_ready

    def _prepare(
        self, engine: Engine, inputs: StepInputs, config: StepConfig, commit: Commit
    ) -> None:
        if engine.plan is not self._plan or stamp_contents((inputs.params,)) != self._params:
            return
        old, static = self._config, self._inputs
        self._config = config._replace(
            grad_scale=old.grad_scale,
            found_inf=old.found_inf,
            update=min(old.update, config.update),
        )
        inputs = inputs._replace(grads=static.grads, grad_rows=static.grad_rows)
        step = engine.prepare(inputs, self._config)
        if engine.plan is self._plan and self._what_is_fixed(step) == self._fixed:
            self._plan.args.operands[:] = self._operands
            self._space.send_args()
            torch.autograd.graph.increment_version(step.found.written)
            self.commit, self._is_ready = commit, True

    def report(self) -> None:
        if self.optimizer is not None:
            note_step(self.optimizer)
            self.engine.report(self._inputs, self._config)
