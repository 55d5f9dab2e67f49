"""Which backends can run, and which one takes a device."""

import warnings
from collections.abc import Collection
from functools import cache

import torch

from ..codegen.cpp import digest
from ..rules.definition import Rule
from . import native, triton

NAMES = ("cuda", "triton", "cpu", "torch")
_PREFERRED = {"cuda": ("cuda", "triton"), "cpu": ("cpu",)}


def device_type(backend: str) -> str | None:
    """The kind of device whose tensors it takes; None for any."""
    if backend == "triton" and (kernels := triton.load()[0]) and kernels.INTERPRETED:
        return "cpu"
    return {"cuda": "cuda", "triton": "cuda", "cpu": "cpu"}.get(backend)


def why_not(
    backend: str, rule: Rule | None = None, device: torch.device | None = None
) -> str | None:
    """Why `backend` cannot run, or None if it can. No GPU is touched unless `device` is one."""
    if backend == "torch":
        return None
    module, reason = triton.load() if backend == "triton" else native.load(backend)
    if module is None:
        return reason
    if backend != "triton" and rule and not rule.whole and digest(rule) not in module.digests:
        return f"it was not built with this form of the rule {rule.name}"
    kind = device_type(backend)
    if device is not None and device.type != kind:
        return f"it takes {kind} tensors, and the parameters are on {device}"
    if kind == "cpu":
        return None
    if not torch.cuda.is_available() or (backend == "cuda" and not torch.version.cuda):
        return f"torch sees no {'NVIDIA GPU' if backend == 'cuda' else 'GPU'}"
    probe = triton.probe if backend == "triton" else native.probe
    return None if device is None else probe(device)


def why_not_here(backend: str) -> str | None:
    """The same, after a trial on the current GPU if it takes one."""
    if (reason := why_not(backend)) or device_type(backend) != "cuda":
        return reason
    return why_not(backend, device=torch.device("cuda", torch.cuda.current_device()))


def backends() -> list[str]:
    """The backends that can run in this process."""
    return [name for name in NAMES if why_not_here(name) is None]


def _refusal(backend: str, reason: str) -> RuntimeError:
    return RuntimeError(f"backend {backend!r} cannot run: {reason}. 'auto' picks one that can.")


def check_backend(backend: str, rule: Rule) -> None:
    if backend == "auto":
        return
    if backend not in NAMES:
        raise ValueError(f"backend must be 'auto' or one of {NAMES}, not {backend!r}")
    if reason := why_not(backend, rule):
        raise _refusal(backend, reason)


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def assign(backend: str, types: Collection[str], rule: Rule, device: torch.device) -> str:
    """The backend for `device`. A named one must suit some of the optimizer's device `types`."""
    kind = device_type(backend)
    if backend != "auto" and (kind in (None, device.type) or kind not in types):
        if reason := why_not(backend, rule, device):
            raise _refusal(backend, reason)
        return backend
    reasons = []
    for name in _PREFERRED.get(device.type, ()):
        if not (reason := why_not(name, rule, device)):
            return name
        reasons.append(f"{name!r} cannot run: {reason}.")
    if device.type == "cuda" and not rule.whole:
        _warn_once(
            " ".join(["mmopt falls back to the slower backend 'torch' on this GPU.", *reasons])
        )
    return "torch"
