"""A population's calls on the core: an update, with or without a window; sharing; sync."""

from functools import partial
from typing import Any

from ..engine import Action, Commit, Grads, Schedule, StepConfig, StepInputs
from ..engine.signals import deferred_signals
from ..plan.tensors import parameters_of
from ..plan.workspace import is_capturing
from . import accumulation, saving
from .base import Population


def _subject(optimizer: Population, grads: Grads | None = None) -> StepInputs:
    return StepInputs.of(
        optimizer.param_groups, optimizer._unseen_state, optimizer._structure, grads
    )


def _run(
    optimizer: Population, request: StepConfig, commit: Commit = (), grads: Grads | None = None
) -> None:
    inputs = _subject(optimizer, grads)
    if optimizer._stack is not None and grads is None:
        stacked, rows = optimizer._stack.step_gradients(inputs.params)
        inputs = inputs._replace(grads=stacked, grad_rows=rows)
    optimizer._engine.step(inputs, request, commit)


def _next_request(optimizer: Population, scaling: tuple[Any, Any], on_device: bool) -> StepConfig:
    action, limits, _, _, _, skips, weights, _, schedule, *_ = optimizer._usual_request()
    update = -1 if on_device else optimizer._updates + 1
    averages, salt = optimizer._averages, optimizer.manual_syncs
    return StepConfig(action, limits, *scaling, averages, skips, weights, update, schedule, salt)


def _update(optimizer: Population, request: StepConfig, grads: Grads | None = None) -> None:
    if optimizer.state_is_placeholder:
        saving.drop_placeholder_state(optimizer)
    changes = {
        "_updates": optimizer._updates + 1,
        "_counts_on_device": request.update < 0,
        "_has_clipped": optimizer._has_clipped or optimizer._limits is not None,
        "current_accumulation_step": 0,
    }
    commit = [partial(vars(optimizer).update, changes)]
    if grads is not None:
        commit += accumulation.window_resets(optimizer.state)
    _run(optimizer, request, commit, grads)


def _refuse_replaced_members(members: dict[str, Any], models: dict[str, Any]) -> None:
    for name, member in members.items():
        if models.get(name, member) is not member:
            raise RuntimeError(
                f"the stack's member {name!r} was replaced, so it would never train: call the "
                f"optimizer's remove_model({name!r}), then add_model({name!r}, the new one)"
            )


def step(optimizer: Population) -> None:
    if optimizer._stack is not None and optimizer._stack._modules != optimizer._models:
        _refuse_replaced_members(optimizer._stack._modules, optimizer._models)
    accumulates = optimizer.gradient_accumulation_steps > 1 or optimizer.current_accumulation_step
    capturing = is_capturing()
    if capturing and (accumulates or optimizer.process_group is not None):
        cause = "gradient_accumulation_steps" if accumulates else "process_group"
        raise RuntimeError(
            f"with {cause} the host decides what each step() does, so it cannot be captured in a "
            "CUDA graph: call it outside the graph"
        )
    if accumulates:
        with deferred_signals():
            _accumulate(optimizer)
    else:
        on_device = capturing or optimizer._counts_on_device
        _update(optimizer, _next_request(optimizer, optimizer._scaling(), on_device))


def _accumulate(optimizer: Population) -> None:
    groups, state = optimizer.param_groups, optimizer.state
    optimizer._no_sync_guard.check(groups)
    params = parameters_of(groups)
    request = _next_request(optimizer, (1.0, 0.0), optimizer._counts_on_device)  # sums are unscaled
    pairs = zip(params, accumulation.sums(params, state), strict=True)
    grads = [total if param.grad is None else param.grad for param, total in pairs]
    optimizer._engine.prepare(_subject(optimizer, grads), request)  # raises if the update would
    grad_scale, found_inf = optimizer._scaling()
    accumulation.take_gradients(optimizer.rule_of, groups, state, grad_scale, found_inf)
    if optimizer.current_accumulation_step + 1 < optimizer.gradient_accumulation_steps:
        optimizer.current_accumulation_step += 1
    else:
        optimizer._engine.expects_gradients &= (
            not found_inf
        )  # overflows may have emptied the window
        _update(optimizer, request, accumulation.sums(params, state))


def _by_hand(optimizer: Population, action: Action, schedule: Schedule) -> StepConfig:
    weights, update = optimizer._usual_request().weights, optimizer._updates + 1
    request = StepConfig(action, [None] * len(weights), weights=weights, schedule=schedule)
    return request._replace(update=update, salt=optimizer.manual_syncs + 1)


def share(optimizer: Population) -> None:
    schedule = Schedule(optimizer.sharing_ratio, 1, optimizer.reduction == "sum")
    _run(optimizer, _by_hand(optimizer, Action.SHARE, schedule))


def sync(optimizer: Population) -> None:
    request = _by_hand(
        optimizer, Action.SYNC, Schedule(sync_ratio=optimizer.sync_ratio, sync_every=1)
    )
    commit = partial(vars(optimizer).update, manual_syncs=optimizer.manual_syncs + 1)
    _run(optimizer, request, [commit])
