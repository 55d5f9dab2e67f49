"""Puts the moving average of the weights in the model, and takes it out again."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ..plan.storage import AVERAGE, AVERAGE_WEIGHT
from ..plan.tensors import Groups, State, is_sharded, local


def _averages(groups: Groups, state: State) -> dict[Tensor, Tensor]:
    """By parameter. One that has never been part of a step is its own average."""
    averaged = [group for group in groups if group.get("ema_decay") is not None]
    if not averaged:
        raise RuntimeError("there is no average of the weights: pass ema_decay to the optimizer")
    found = ((param, state.get(param, {})) for group in averaged for param in group["params"])
    return {param: entries[AVERAGE] for param, entries in found if entries.get(AVERAGE_WEIGHT)}


def _drop_gathered_weights() -> None:
    """After a forward pass with no backward one, FSDP2 would go on using what it had gathered."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in list(torch.distributed._composable_state._module_state_mapping):
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()


@torch.no_grad()
def _write(params: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """In place, because graphs, stacks and FSDP2 hold the addresses."""
    if sharded := list(filter(is_sharded, params)):
        _drop_gathered_weights()
        torch.autograd.graph.increment_version(sharded)
    for param, value in zip(params, values, strict=True):
        local(param).copy_(local(value))
    torch.clear_autocast_cache()


@contextmanager
def swapped_in(groups: Groups, state: State) -> Iterator[None]:
    averages = _averages(groups, state)
    params = list(averages)
    own = [local(param).detach().clone() for param in params]
    try:
        _write(params, list(averages.values()))
        yield
    finally:
        _write(params, own)
