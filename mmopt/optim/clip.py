"""A fused `clip_grad_norm_`."""

import threading
import warnings
from collections.abc import Iterable
from types import GeneratorType

import torch
from torch import Tensor

from ..dispatch.engine import Engine
from ..plan.block import Settings
from ..plan.layout import ReportRow
from ..plan.tensors import working_dtype
from ..rules.stages import rewrite_grad
from . import shards

_PLANS_KEPT = 1024


class _Engines(threading.local):
    """Plans by a guess at the parameter list. Each checks itself, and keeps no tensor alive."""

    def __init__(self) -> None:
        self._recent: dict[tuple[int, int, str], Engine] = {}

    def find(self, params: list[Tensor], backend: str) -> Engine:
        key = (len(params), id(params[0]), backend)
        if key not in self._recent:
            shards.check_clipped(params)
            if len(self._recent) >= _PLANS_KEPT:
                self._recent = {k: engine for k, engine in self._recent.items() if engine.captured}
            self._recent[key] = Engine(rewrite_grad, backend)
        return self._recent[key]


_engines = _Engines()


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
    engine = _engines.find(params, backend)
    engine.run([{"params": params}], {}, Settings(max_norm, sit_out=error_if_nonfinite))
    norm = engine.report(ReportRow.NORM)[0].to(working_dtype(params[0].dtype), copy=True)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"the total norm of the gradients is non-finite ({norm.item()}), so they cannot be "
            "clipped; error_if_nonfinite=False scales them by it anyway"
        )
    return norm
