"""Linear layers of all members at once.

`inputs @ weight.mT` would give the weight's gradient transposed, and autograd would copy it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..torch_private import count_holders, has_storage
from .rows import Operand, Rows, rows_of

_RECYCLED_BYTES = 1 << 20
"""From this size, the page faults of a fresh gradient can take longer than its product."""


def linear(size: int, input: Operand, weight: Any, bias: Any = None) -> Any:
    inputs = rows_of(size, input)
    if not (isinstance(weight, Rows) or isinstance(bias, Rows)):
        return functional.linear(inputs, weight, bias)
    weight, bias = rows_of(size, weight), None if bias is None else rows_of(size, bias)
    if weight.dim() != 3 or (bias is not None and bias.dim() != 2):
        return None
    # Inductor would copy activations to undo the two transposes.
    if inputs.dim() == 3 and not torch.compiler.is_compiling():
        return times_columns(weight, inputs.mT, bias).mT
    rows = inputs.reshape(len(inputs), inputs.shape[1:-1].numel(), inputs.shape[-1])
    outputs = _Linear.apply(*_autocast(rows, weight, bias), True)
    return outputs.view(*inputs.shape[:-1], weight.shape[1])


def times_columns(weight: Tensor, columns: Tensor, bias: Tensor | None) -> Tensor:
    """With a sample in each column, torch's own derivative has the weight's layout."""
    if _recycles(weight):
        return _Linear.apply(*_autocast(columns, weight, bias), False)
    return weight.bmm(columns) if bias is None else bias.unsqueeze(2).baddbmm(weight, columns)


class _Linear(torch.autograd.Function):
    """Samples are rows or columns, and stay so: activations are slow on a mix of the two."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Any, in_rows: bool) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        ctx.in_rows = in_rows
        factors = (inputs, weight.mT) if in_rows else (weight, inputs)
        if bias is None:
            return torch.bmm(*factors)
        return bias.unsqueeze(1 if in_rows else 2).baddbmm(*factors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        of_inputs = of_weight = of_bias = None
        if ctx.needs_input_grad[0]:
            of_inputs = grad.bmm(weight.conj()) if ctx.in_rows else weight.mH.bmm(grad)
        if ctx.needs_input_grad[1]:
            factors = (grad.mT, inputs.conj()) if ctx.in_rows else (grad, inputs.mH)
            of_weight = torch.bmm(*factors, out=_room(weight, grad))
        if ctx.needs_input_grad[2]:
            of_bias = grad.sum(1 if ctx.in_rows else 2)
        return of_inputs, of_weight, of_bias, None


def _recycles(weight: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return False
    return weight.nbytes >= _RECYCLED_BYTES and weight.is_cpu and weight.requires_grad


def _room(weight: Tensor, grad: Tensor) -> Tensor | None:
    """The memory of the weight's last gradient, if nothing holds that any more."""
    if not (_recycles(weight) and weight.is_leaf) or torch.is_grad_enabled():
        return None
    if not has_storage(grad):  # it is a batch of gradients
        return None
    if "room" not in vars(weight):
        room = torch.empty_like(weight, memory_format=torch.contiguous_format)
        vars(weight)["room"] = room, count_holders(room)
    room, when_free = vars(weight)["room"]
    return room.detach() if count_holders(room) == when_free else None


def _autocast(*tensors: Any) -> tuple[Any, ...]:
    """What autocast would hand a matrix product."""
    if not torch.is_autocast_enabled(device := tensors[0].device.type):
        return tensors
    narrow = torch.get_autocast_dtype(device)
    kinds = (torch.float32, torch.float16, torch.bfloat16)
    return tuple(t.to(narrow) if t is not None and t.dtype in kinds else t for t in tensors)
