"""Puts the moving average of the weights in the model, and takes it out again."""

import sys
from collections.abc import Iterable, Iterator, Sequence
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
    averages = {param: entries[AVERAGE] for param, entries in found if entries.get(AVERAGE_WEIGHT)}
    for param, average in averages.items():
        if average.shape != param.shape:
            raise ValueError(
                f"a parameter of shape {tuple(param.shape)} has an average of shape "
                f"{tuple(average.shape)}: delete its state to start it afresh"
            )
    return averages


def start_afresh(state: State) -> None:
    """The next step's weights replace each average."""
    for entries in state.values():
        if AVERAGE_WEIGHT in entries:
            entries[AVERAGE_WEIGHT].zero_()


def _drop_gathered_weights() -> None:
    """After a forward pass with no backward one, FSDP2 would go on using what it had gathered."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in list(torch.distributed._composable_state._module_state_mapping):
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()


@torch.no_grad()
def write_weights(params: Sequence[Tensor], values: Iterable[Tensor]) -> None:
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
        write_weights(params, averages.values())
        yield
    finally:
        write_weights(params, own)
