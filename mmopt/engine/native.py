"""The `cpu` and `cuda` backends: one compiled module each, with the same interface."""

import importlib
from functools import cache
from typing import Any

import torch

from ..codegen.cpp import digest
from ..plan import guard
from ..rules.definition import Rule
from ..rules.stages import identity
from .kernels import Context


@cache
def load(name: str) -> tuple[Any, str | None]:
    """The module of the `cpu` or `cuda` backend, or None and the reason."""
    try:
        module = importlib.import_module(f"mmopt._{name}")
    except ModuleNotFoundError:
        tool = "nvcc" if name == "cuda" else "a C++ compiler"
        return None, f"it was not built, as {tool} was not found when mmopt was installed"
    except ImportError as error:
        return None, f"it was built but does not load ({error}): reinstall mmopt on this machine"
    if digest(identity) not in module.digests:
        return None, "it was built from another version of the source: reinstall mmopt"
    return module, None


def guard_type() -> Any:
    return (load("cpu")[0] or guard).Guard


@cache
def probe(device: torch.device) -> str | None:
    """Why the CUDA module cannot run on a GPU, found by launching an empty kernel there."""
    module = load("cuda")[0]
    try:
        with torch.cuda.device(device):
            module.probe(device.index, torch.cuda.current_stream().cuda_stream)
    except RuntimeError as error:
        if "cudaErrorInsufficientDriver" not in str(error):
            return f"this build does not cover {device} or its driver ({error}): reinstall mmopt"
        major = module.toolkit.partition(".")[0]
        return (
            f"it was built by nvcc {major}, which needs a driver for CUDA {major}, and this one is "
            "older: update the driver, or reinstall mmopt with CUDA_HOME set to an older toolkit"
        )
    return None


def launcher(backend: str, rule: Rule, fields: dict[str, int], context: Context) -> Any:
    return load(backend)[0].Launcher(digest(rule), fields)
