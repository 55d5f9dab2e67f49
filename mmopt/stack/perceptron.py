"""The direct path, for a Sequential of torch's own Linear layers and activations."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from .calls import PLAIN
from .columns import Column, Columns, ids_of
from .linear import times_columns
from .rows import Numbers, Rows, dropout
from .watch import HOOKS, attributes

_ELEMENTWISE = (
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Softplus),
    *(nn.Tanh, nn.Sigmoid, nn.Identity),
)


class Perceptron:
    """It needs no capture, and keeps a sample in each column from the first layer to the last."""

    def __init__(self) -> None:
        self.layers: list[nn.Module] = []
        """The first member's."""
        self.columns: list[Column | None] = []
        """The weight and the bias of each Linear layer, in turn."""
        self.rates: list[float | Numbers] = []
        """That of each Dropout layer."""

    def __call__(self, inputs: Tensor, *operands: Any) -> Tensor:
        """`inputs` is a batch of vectors, or one for each member. Each column has an operand."""
        size, tensors, rates = len(operands[0]), iter(operands), iter(self.rates)
        hidden, is_fresh = inputs.mT.expand(size, -1, -1), False
        for layer in self.layers:
            if type(layer) is nn.Linear:
                hidden = times_columns(next(tensors), hidden, bias=next(tensors))
            elif type(layer) is nn.Dropout:
                hidden = dropout(size, Rows(hidden), next(rates), layer.training)
            elif is_fresh and type(layer) is nn.ReLU:
                hidden = hidden.relu_()
            else:
                hidden = layer.forward(hidden)
            is_fresh = type(layer) is nn.Linear
        return hidden.mT.contiguous()


def as_perceptron(members: Sequence[Any], columns: Columns) -> Perceptron | None:
    first = members[0]
    if any(type(m) is not nn.Sequential or len(m) != len(first) for m in members):
        return None
    if not (len(first) and type(first[0]) is nn.Linear and _are_alike(members)):
        return None
    found = Perceptron()
    for layers in zip(*members, strict=True):
        kind = type(layers[0])
        if kind not in (nn.Linear, nn.Dropout, *_ELEMENTWISE) or not _are_alike(layers):
            return None
        found.layers.append(layers[0])
        if kind is nn.Dropout:
            rates = [float(layer.p) for layer in layers]
            found.rates.append(Numbers(rates) if len(set(rates)) > 1 else rates[0])
        elif kind is nn.Linear:
            for tensors in zip(*((layer.weight, layer.bias) for layer in layers), strict=True):
                column = columns.get(ids_of(tensors))
                if column is None and any(tensor is not None for tensor in tensors):
                    return None
                found.columns.append(column)
    return found


def _are_alike(layers: Sequence[nn.Module]) -> bool:
    """Whether they have one class, no hooks and equal plain attributes, but for dropout's rate."""
    settings = [attributes(layer) | {"p": None} for layer in layers]
    return all(
        type(layer) is type(layers[0])
        and not any(map(vars(layer).get, HOOKS))
        and all(isinstance(value, PLAIN) for value in own.values())
        and own == settings[0]
        for layer, own in zip(layers, settings, strict=True)
    )
