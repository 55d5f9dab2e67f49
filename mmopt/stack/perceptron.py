"""The direct path, for a Sequential of torch's own Linear layers and activations."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from .calls import PLAIN
from .columns import Column
from .linear import times_columns
from .rows import Numbers, Rows, dropout
from .watch import HOOKS, attributes

_ELEMENTWISE = (
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Softplus),
    *(nn.Tanh, nn.Sigmoid, nn.Identity),
)


class Perceptron:
    """It needs no capture, and keeps a sample in each column from the first layer to the last."""

    def __init__(self, layers: list[tuple[Any, ...]], columns: list[Column]) -> None:
        self._layers, self.columns = layers, columns

    @staticmethod
    def of(members: Sequence[Any], columns: Sequence[Column]) -> "Perceptron | None":
        first = members[0]
        if any(type(m) is not nn.Sequential or len(m) != len(first) for m in members):
            return None
        if not (len(first) and type(first[0]) is nn.Linear and _are_alike(members)):
            return None
        by_members = {tuple(map(id, column.members)): column for column in columns}
        layers: list[tuple[Any, ...]] = []
        used: list[Column] = []
        for own in zip(*members, strict=True):
            kind, settings = type(own[0]), list[Any]([None, None])
            if kind not in (nn.Linear, nn.Dropout, *_ELEMENTWISE) or not _are_alike(own):
                return None
            if kind is nn.Dropout:
                rates = [float(layer.p) for layer in own]
                settings = [Numbers(rates) if len(set(rates)) > 1 else rates[0], own[0].training]
            for slot, key in enumerate(("weight", "bias") if kind is nn.Linear else ()):
                tensors = [getattr(layer, key) for layer in own]
                if column := by_members.get(tuple(map(id, tensors))):
                    settings[slot] = len(used)
                    used.append(column)
                elif any(tensor is not None for tensor in tensors):
                    return None
            layers.append((own[0], *settings))
        return Perceptron(layers, used)

    def __call__(self, inputs: Tensor, *operands: Tensor) -> tuple[Tensor]:
        """`inputs` is a batch of vectors, or one batch for each member."""
        size = len(operands[0])
        hidden, is_fresh = inputs.mT.expand(size, -1, -1), False
        for layer, first, second in self._layers:
            if type(layer) is nn.Linear:
                bias = None if second is None else operands[second]
                hidden = times_columns(operands[first], hidden, bias)
            elif type(layer) is nn.Dropout:
                hidden = dropout(size, Rows(hidden), first, second)
            elif is_fresh and type(layer) is nn.ReLU:
                hidden = hidden.relu_()
            else:
                hidden = layer.forward(hidden)
            is_fresh = type(layer) is nn.Linear
        return (hidden.mT.contiguous(),)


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
