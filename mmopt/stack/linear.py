"""Linear layers of all members at once, and whole perceptrons.

`inputs @ weight.mT` would give the weight's gradient transposed, and autograd would copy it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .columns import Column

_functorch: Any = torch._C._functorch

_RECYCLED_BYTES = 1 << 20
"""From this size, the page faults of a fresh gradient can take longer than its product."""
_ELEMENTWISE = (
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Softplus),
    *(nn.Tanh, nn.Sigmoid, nn.Dropout, nn.Identity),
)


def batched_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Each argument has the members along its first axis."""
    if inputs.dim() == 3:
        return _times_columns(weight, inputs.mT, bias).mT
    rows = inputs.reshape(len(inputs), inputs.shape[1:-1].numel(), inputs.shape[-1])
    outputs = _Linear.apply(*_autocast(rows, weight, bias), True)
    return outputs.view(*inputs.shape[:-1], weight.shape[1])


def _times_columns(weight: Tensor, columns: Tensor, bias: Tensor | None) -> Tensor:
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
    return weight.nbytes >= _RECYCLED_BYTES and weight.is_cpu and weight.requires_grad


def _room(weight: Tensor, grad: Tensor) -> Tensor | None:
    """The memory of the weight's last gradient, if nothing holds that any more."""
    if not (_recycles(weight) and weight.is_leaf) or torch.is_grad_enabled():
        return None
    if _functorch.is_legacy_batchedtensor(grad) or _functorch.is_functorch_wrapped_tensor(grad):
        return None
    if "room" not in vars(weight):
        room = torch.empty_like(weight, memory_format=torch.contiguous_format)
        vars(weight)["room"] = room, _holders(room)
    room, when_free = vars(weight)["room"]
    return room.detach() if _holders(room) == when_free else None


def _holders(tensor: Tensor) -> int:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata)


def _autocast(*tensors: Any) -> tuple[Any, ...]:
    """What autocast would hand a matrix product."""
    if not torch._C._is_any_autocast_enabled():
        return tensors
    if not torch.is_autocast_enabled(device := tensors[0].device.type):
        return tensors
    narrow = torch.get_autocast_dtype(device)
    kinds = (torch.float32, torch.float16, torch.bfloat16)
    return tuple(t.to(narrow) if t is not None and t.dtype in kinds else t for t in tensors)


class Perceptron:
    """A Sequential of Linear layers and activations. Small ones spend half their pass in vmap."""

    def __init__(self, module: nn.Module, columns: Mapping[str, Column]) -> None:
        number = {path: index for index, path in enumerate(columns)}
        self._layers = [
            (layer, number.get(f"{name}.weight"), number.get(f"{name}.bias"))
            for name, layer in module._modules.items()
        ]

    @staticmethod
    def suits(module: Any, columns: Mapping[str, Column]) -> bool:
        if type(module) is not nn.Sequential or not module or type(module[0]) is not nn.Linear:
            return False
        # A tied or common tensor has no column under its own name.
        return (
            all(type(layer) in (nn.Linear, *_ELEMENTWISE) for layer in module)
            and not any("forward" in vars(layer) for layer in (module, *module))
            and all(
                f"{name}.{key}" in columns or getattr(layer, key) is None
                for name, layer in module._modules.items()
                if type(layer) is nn.Linear
                for key in ("weight", "bias")
            )
        )

    def __call__(self, operands: Sequence[Tensor], inputs: Tensor) -> Tensor:
        """`inputs` is a batch of vectors, or one batch for each member."""
        hidden, is_fresh = inputs.mT.expand(len(operands[0]), -1, -1), False
        for layer, weight, bias in self._layers:
            if weight is not None:
                added = None if bias is None else operands[bias]
                hidden = _times_columns(operands[weight], hidden, added)
            elif is_fresh and type(layer) is nn.ReLU:
                hidden = hidden.relu_()
            else:
                hidden = layer.forward(hidden)  # type: ignore[union-attr]
            is_fresh = weight is not None
        return hidden.mT.contiguous()
