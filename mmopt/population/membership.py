"""Copies, removes and adds a population's models. Each call checks all before it changes any."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from ..plan.tensors import Groups, State, parameters_of, placement
from .base import Population
from .groups import Override, holdings, make_groups, read_options
from .holders import live_instances
from .matching import bucket_keys
from .models import all_tensors, read_model, rereadable
from .regrouping import regrouped
from .rescheduling import follow_groups, join_schedule, scheduler_types
from .settings import COMMON, checked_limit, normalised


def _holders(optimizer: Population) -> tuple[list[State], list[Any]]:
    """The states of the optimizer and of wrappers such as Lookahead, and the schedulers."""
    states: dict[int, State] = {id(optimizer.state): optimizer.state}
    schedulers = []
    for found in live_instances(Optimizer, *scheduler_types()):
        is_optimizer = isinstance(found, Optimizer)
        holder = found if is_optimizer else getattr(found, "optimizer", None)
        if getattr(holder, "param_groups", None) is not optimizer.param_groups:
            continue
        if is_optimizer:
            states[id(found.state)] = found.state
        else:
            schedulers.append(found)
    return list(states.values()), schedulers


def _model(optimizer: Population, name: str) -> Any:
    if name not in optimizer._models:
        raise ValueError(f"there is no model {name!r} here, only {list(optimizer._models)}")
    return optimizer._models[name]


def _check_members_may_change(optimizer: Population) -> None:
    if "_models" not in vars(optimizer):
        raise RuntimeError("a wrapper cannot change the models: call the optimizer inside it")
    if optimizer.process_group is not None:
        raise RuntimeError(
            "models cannot join or leave a population that has a process_group: "
            "make a new optimizer on every rank"
        )


def _outline(tensor: Tensor | None) -> Any:
    return "absent" if tensor is None else (tuple(tensor.shape), *(placement(tensor) or ()))


def copy_model(optimizer: Population, source: str, target: str) -> None:
    theirs, mine = (all_tensors(_model(optimizer, name)) for name in (source, target))
    for name in theirs | mine:
        if (a := _outline(theirs.get(name))) != (b := _outline(mine.get(name))):
            raise ValueError(
                f"only a model of the same architecture can be copied: {name!r} is {a} in "
                f"{source!r}, and {b} in {target!r}"
            )
    pairs = {name: (theirs[name], mine[name]) for name in mine if theirs[name] is not mine[name]}
    common = set(parameters_of([g for g in optimizer.param_groups if g["model_name"] is None]))
    if held := [name for name, (_, tensor) in pairs.items() if tensor in common]:
        raise ValueError(
            f"{held[0]!r} of {target!r} is common to several models, which a copy would change too"
        )
    with torch.no_grad():
        for original, tensor in pairs.values():
            tensor.copy_(original)
    trained = set(parameters_of(optimizer.param_groups))
    for state in _holders(optimizer)[0]:
        for original, tensor in pairs.values():
            state.pop(tensor, None)
            # The next step converts it to the target's device, layout and 16-bit options.
            if original in state and tensor in trained:
                state[tensor] = tree_map_only(Tensor, Tensor.clone, state[original])
    optimizer._members_changed()


def remove_model(optimizer: Population, name: str) -> None:
    _check_members_may_change(optimizer)
    model = _model(optimizer, name)
    models = {other: model for other, model in optimizer._models.items() if other != name}
    if not models:
        raise ValueError(f"{name!r} is the last model: add another before removing it")
    weights = normalised({other: optimizer._weights[other] for other in models}, models)
    if optimizer._stack is not None and optimizer._stack._modules.get(name) is model:
        optimizer._stack.remove(name)
    del optimizer._bucket_map.keys[name]
    if isinstance(limits := optimizer._limits, Mapping):
        optimizer._limits = {other: limit for other, limit in limits.items() if other != name}
    _change_members(optimizer, models, weights, [])


def add_model(optimizer: Population, name: str, model: Any, options: dict[str, Any]) -> None:
    _check_members_may_change(optimizer)
    named = read_model(name, model := rereadable(model))
    if name in optimizer._models:
        raise ValueError(f"there is already a model {name!r}: choose another name, or remove it")
    limits = optimizer._limits
    if "clip_grad_norm" in options:
        limit = checked_limit(options.pop("clip_grad_norm"))
        if limit != limits:
            names = [*optimizer._models, COMMON]
            known = zip(names, optimizer._clip_limits(), strict=True)
            limits = {other: v for other, v in (*known, (name, limit)) if v is not None}
    own = Override(
        f"{name}.*", name, read_options("add_model", options, optimizer._group_options())
    )
    held = set(parameters_of(optimizer.param_groups))
    fresh = holdings({name: [(key, param) for key, param in named if param not in held]})
    groups, _ = make_groups(fresh, [*optimizer._overrides, own], optimizer.defaults)
    for group in groups:
        optimizer._check_models_group(optimizer._filled(group), optimizer.backend)
        if not all(param.is_leaf or param.retains_grad for param in group["params"]):
            raise ValueError(f"a parameter of {name!r} is not a leaf tensor, so it cannot train")
    if (match := optimizer._match.match) is None:
        raise RuntimeError("`match` was lost in pickling: define it at the top level of a module")
    keys = bucket_keys(match, name, model, named)
    models = optimizer._models | {name: model}
    # At the mean weight, which leaves every other model's default lr_factor as it is.
    mean = math.fsum(optimizer._weights.values()) / len(optimizer._weights)
    weights = normalised(optimizer._weights | {name: mean}, models)
    if optimizer._stack is not None and optimizer._stack._modules.get(name) is not model:
        optimizer._stack.add(name, model)
    optimizer._bucket_map.keys[name], optimizer._limits = keys, limits
    _change_members(optimizer, models, weights, groups)


def _change_members(
    optimizer: Population, models: dict[str, Any], weights: dict[str, float], joining: Groups
) -> None:
    states, schedulers = _holders(optimizer)
    groups, before = optimizer.param_groups, list(optimizer.param_groups)
    sources = [(position, 1.0) for position in range(len(before))]
    for group in joining:
        optimizer._append_group(group)
        sources.append(join_schedule(groups[-1], before, schedulers, optimizer.defaults["lr"]))
    held = set(parameters_of(groups))
    tensors = holdings({name: read_model(name, model) for name, model in models.items()})
    options = optimizer._group_options()
    arranged = regrouped(groups, tensors, weights, optimizer._overrides, options)
    groups[:] = [group for _, group in arranged]  # in place, for the wrappers that hold the list

    for param in held.difference(parameters_of(groups)):
        for state in states:
            state.pop(param, None)
    for scheduler in schedulers:
        follow_groups(scheduler, len(before), [sources[i] for i, _ in arranged], list(models))
    optimizer._models = models
    optimizer._weights.clear()
    optimizer._weights.update(weights)
    optimizer._losses.keep_for(models)
    optimizer._members_changed()
