"""The rules that the native kernels are built for."""

from importlib import import_module

from .definition import Rule
from .tuned import TUNED

_FAMILIES = "stages spikes adam momentum aggmo layerwise a2grad ranger classic recent muon prodigy"


def _rules_of(family: str) -> list[Rule]:
    module = import_module(f".{family}", __package__)
    return [value for value in vars(module).values() if isinstance(value, Rule)]


# A family may import another's rule, which is listed once.
_GENERAL = dict.fromkeys(rule for family in _FAMILIES.split() for rule in _rules_of(family))
COMPILED = (*_GENERAL, *TUNED.values())
