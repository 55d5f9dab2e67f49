"""What can be wrong with a parameter or its gradient, and how an error names it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..rules.definition import Group, Rule
from ..rules.muon import muon
from .tensors import FORMATS, Groups, has_memory, is_plain, is_sharded, local

_DTYPES = (*FORMATS, torch.float64, torch.complex64, torch.complex128)


def label_of(groups: Groups, position: int) -> str:
    for number, group in enumerate(groups):
        if position < len(group["params"]):
            return label_in(group, number, position)
        position -= len(group["params"])
    raise IndexError(position)


def label_in(group: Group, number: int, index: int) -> str:
    if index >= len(group.get("param_names", ())):
        return f"parameter {index} of group {number}"
    owner = group.get("model_name")
    return repr(f"{owner}.{group['param_names'][index]}" if owner else group["param_names"][index])


def param_problem(rule: Rule, param: Any) -> tuple[type[Exception], str] | None:
    """Why a step cannot touch it, and the error to raise if one must."""
    if is_lazy(param):
        return RuntimeError, "is lazy, and has no shape yet: run the model once"
    if param.dtype not in _DTYPES or param.layout != torch.strided or param.is_meta:
        kind = f"{param.layout} {param.dtype} tensor on {param.device}"
        return TypeError, f"is a {kind}; only dense floats of 16 bits or more can train"
    if param.numel() and any(
        n > 1 and not param.stride(axis) for axis, n in enumerate(param.shape)
    ):
        return RuntimeError, "is expanded, so its elements share memory: clone() it"
    if is_sharded(param) and any(how.is_partial() for how in param.placements):
        return ValueError, "is placed as Partial: shard or replicate it"
    if rule is muon and param.is_complex():
        return RuntimeError, "is complex, and Muon does not support complex parameters: use AdamW"
    if rule.whole and is_sharded(param):
        return (
            ValueError,
            f"is a DTensor, and {rule.name} needs whole tensors: use a fused rule, or DDP",
        )
    return None


def is_freed(tensor: Tensor) -> bool:
    mine = local(tensor)
    return is_plain(mine) and not has_memory(mine)


def grad_problem(rule: Rule, param: Tensor, grad: Tensor) -> str | None:
    takes_sparse = rule.sparse is not None
    if grad.layout != torch.strided and not (takes_sparse and grad.is_sparse):
        return f"is sparse, and {rule.name} does not support sparse gradients: use SGD for it"
    if grad.shape != param.shape:
        shapes = f"{tuple(grad.shape)}, and the parameter {tuple(param.shape)}"
        return f"has shape {shapes}: run backward again"
    if local(grad).device != local(param).device or grad.is_complex() != param.is_complex():
        kinds = f"{grad.dtype} on {grad.device}, and the parameter {param.dtype} on {param.device}"
        return f"is {kinds}: run backward again"
    if is_sharded(grad) != is_sharded(param):
        return "and the parameter must both be DTensors, or neither"
    return "has had its storage freed or shrunk: set it to None" if is_freed(grad) else None
