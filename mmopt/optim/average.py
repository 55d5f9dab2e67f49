"""Puts the moving average of the weights in the model, and takes it out again."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private
from ..plan.storage import AVERAGE, AVERAGE_WEIGHT
from ..plan.tensors import Groups, State, is_sharded, local


def averages_of(groups: Groups, state: State) -> dict[Tensor, Tensor]:
    """By parameter. One that has never been part of a step is its own average, and is left out."""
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


@torch.no_grad()
def write_weights(params: Sequence[Tensor], values: Iterable[Tensor]) -> None:
    """This works in place, because graphs, stacks and FSDP2 hold the addresses."""
    if sharded := list(filter(is_sharded, params)):
        torch_private.reshard_fsdp2_modules()
        torch.autograd.graph.increment_version(sharded)
    for param, value in zip(params, values, strict=True):
        local(param).copy_(local(value))
    torch.clear_autocast_cache()


class Swap:
    """Keeps a copy of the trained weights, and of a model's buffers, while averages are shown."""

    def __init__(self, averages: dict[Tensor, Tensor], model: nn.Module | None) -> None:
        self._averages = averages
        self._buffers = [
            (module, name, buffer)
            for module in (() if model is None else model.modules())
            for name, buffer in module.named_buffers(recurse=False)
        ]
        tensors = [*averages, *(buffer for _, _, buffer in self._buffers)]
        self._own = {tensor: local(tensor).detach().clone() for tensor in tensors}

    def show(self) -> None:
        write_weights(list(self._averages), self._averages.values())

    def put_back(self) -> None:
        """A second call does nothing."""
        # An expanded buffer cannot be written, so only those that have changed are.
        for module, name, buffer in self._buffers:
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
            if buffer in self._own and torch.equal(local(buffer), self._own[buffer]):
                del self._own[buffer]
        write_weights(list(self._own), self._own.values())
        self._own, self._buffers = {}, []


@torch.no_grad()
def state_dict_with(averages: dict[Tensor, Tensor], model: nn.Module) -> dict[str, Any]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"ema_state_dict takes the model, not a {type(model).__name__}")
    saved = model.state_dict(keep_vars=True)
    tensors = {value for value in saved.values() if isinstance(value, Tensor)}
    averaged = averages.keys() & set(model.parameters())
    if (averages and not averaged) or averaged - tensors:
        raise ValueError(
            "this model's state_dict does not hold the parameters that the optimizer averages: "
            "pass the model that it trains, or save inside ema_weights()"
        )
    copies = {tensor: tensor.detach().clone() for tensor in tensors}  # Tied weights stay tied.
    for param in averaged:
        local(copies[param]).copy_(local(averages[param]))
    for key, value in saved.items():
        saved[key] = copies[value] if isinstance(value, Tensor) else copy.deepcopy(value)
    return saved
