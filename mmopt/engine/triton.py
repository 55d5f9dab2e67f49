"""The `triton` backend: generic kernels, into which a rule's printed functions are inlined."""

import importlib
from functools import cache
from typing import Any

import torch

from ..rules.definition import Rule
from .kernels import Context


@cache
def load() -> tuple[Any, str | None]:
    """The module that launches the kernels, or None and the reason."""
    try:
        return importlib.import_module("mmopt.triton_kernels.launch"), None
    except ImportError as error:
        return None, f"Triton does not import ({error})"


@cache
def probe(device: torch.device) -> str | None:
    """Why Triton cannot run on a GPU, found by launching an empty kernel there."""
    try:
        with torch.cuda.device(device):
            load()[0].probe()
    except Exception as error:  # a missing C compiler, an old GPU: each has its own type
        return f"Triton cannot launch a kernel on {device} ({error})"
    return None


def launcher(rule: Rule, fields: dict[str, int], context: Context) -> Any:
    return load()[0].Launcher(rule, fields, context)
