"""The rules that the native kernels are built for."""

from . import (
    a2grad,
    adam,
    aggmo,
    classic,
    layerwise,
    momentum,
    muon,
    prodigy,
    ranger,
    recent,
    spikes,
    stages,
)
from .definition import Rule
from .tuned import TUNED

_FAMILIES = (
    stages,
    spikes,
    adam,
    momentum,
    aggmo,
    layerwise,
    a2grad,
    ranger,
    classic,
    recent,
    muon,
    prodigy,
)

COMPILED: tuple[Rule, ...] = tuple(
    dict.fromkeys(
        value for family in _FAMILIES for value in vars(family).values() if isinstance(value, Rule)
    )
) + tuple(TUNED.values())
