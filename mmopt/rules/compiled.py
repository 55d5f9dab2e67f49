"""The rules that the native kernels are built for."""

from . import a2grad, adam, aggmo, classic, layerwise, momentum, ranger, recent, stages
from .definition import Rule

COMPILED: tuple[Rule, ...] = tuple(
    dict.fromkeys(
        value
        for family in (stages, adam, momentum, aggmo, layerwise, a2grad, ranger, classic, recent)
        for value in vars(family).values()
        if isinstance(value, Rule)
    )
)

FOR_BFLOAT16 = (adam.adam, adam.adamw)
"""These get a third kernel, for all-bfloat16 tensors. Others use the one that reads formats."""
