"""A fused `clip_grad_norm_`."""

import threading
import warnings
from collections.abc import Iterable
from types import GeneratorType

import torch
from torch import Tensor

from ..plan.structure import Structure
from ..plan.tensors import working_dtype
from ..rules.stages import rewrite_grad
from ..step.request import Action, Request
from ..step.stepper import Stepper, Subject
from . import shards

_PLANS_KEPT = 1024


_STRUCTURE = Structure([rewrite_grad])


class _Steppers(threading.local):
    """By a guess at the parameter list. Each checks its own plan, and keeps no tensor alive."""

    def __init__(self) -> None:
        self._recent: dict[tuple[int, int, str], Stepper] = {}

    def find(self, params: list[Tensor], backend: str) -> Stepper:
        key = (len(params), id(params[0]), backend)
        if key not in self._recent:
            shards.check_clipped(params)
            if len(self._recent) >= _PLANS_KEPT:
                self._recent = {k: kept for k, kept in self._recent.items() if kept.captured}
            self._recent[key] = Stepper(backend)
        return self._recent[key]


_steppers = _Steppers()


@torch._disable_dynamo
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """Scales gradients in place to a total norm of at most `max_norm`; returns the norm before.

    It replaces `torch.nn.utils.clip_grad_norm_`, which it calls for norms other than the 2-norm.
    Gradients that are within the limit are read once, and not written.
    """
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if float(norm_type) != 2 and params:
        shards.check_clipped(params)
        return torch.nn.utils.clip_grad_norm_(
            params, max_norm, norm_type, error_if_nonfinite, foreach
        )
    if not (max_norm := float(max_norm)) >= 0:
        raise ValueError(f"max_norm must not be negative or NaN, and is {max_norm}")
    if not params:
        if isinstance(parameters, GeneratorType):
            warnings.warn("`parameters` is an empty generator, so nothing is clipped", stacklevel=3)
        return torch.tensor(0.0)
    stepper = _steppers.find(params, backend)
    request = Request(Action.CLIP, (max_norm,), skips=error_if_nonfinite)
    stepper.run(Subject([{"params": params}], {}, lambda: _STRUCTURE), request)
    norm = stepper.ledger.norms(working_dtype(params[0].dtype))[0]
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"the total norm of the gradients is non-finite ({norm.item()}), so they cannot be "
            "clipped; error_if_nonfinite=False scales them by it anyway"
        )
    return norm
