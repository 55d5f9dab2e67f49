"""Passes a setting that is assigned on Accelerate's wrapper on to the optimizer inside it.

The wrapper has such properties for torch's own attributes, and would keep any other to itself.
"""

import sys
from collections.abc import Iterable
from typing import Any


def _forwarded(name: str) -> property:
    def is_ours(wrapper: Any) -> bool:
        return name in getattr(wrapper.optimizer, "_per_optimizer", ())

    def read(wrapper: Any) -> Any:
        if is_ours(wrapper):
            return getattr(wrapper.optimizer, name)
        if name not in vars(wrapper):
            raise AttributeError(name)
        return vars(wrapper)[name]

    def write(wrapper: Any, value: Any) -> None:
        if is_ours(wrapper):
            setattr(wrapper.optimizer, name, value)
        else:
            vars(wrapper)[name] = value

    return property(read, write)


def forward_settings(names: Iterable[str]) -> None:
    if wrapper := getattr(sys.modules.get("accelerate.optimizer"), "AcceleratedOptimizer", None):
        for name in names:
            if not hasattr(wrapper, name):
                setattr(wrapper, name, _forwarded(name))
