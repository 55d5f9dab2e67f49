"""A fused `clip_grad_norm_`."""

import warnings
from collections.abc import Iterable
from functools import lru_cache
from types import GeneratorType

import torch
from torch import Tensor

from .. import torch_private
from ..engine import Action, Engine, StepConfig, StepInputs, Structure
from ..plan.tensors import working_dtype
from ..rules.stages import rewrite_grad
from . import shards

_STRUCTURE = Structure(lambda options: rewrite_grad)
_captured: set[Engine] = set()
"""These stay alive, since a CUDA graph's replays read their tables."""


@lru_cache(256)
def _engine_for(length: int, first_id: int, backend: str) -> Engine:
    """A program may clip many models in turn. The guard checks that the list is the same."""
    return Engine(backend)


@torch_private.outside_dynamo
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

    def structure() -> Structure:
        shards.check_clipped(params)
        return _STRUCTURE

    inputs = StepInputs(params, [{}] * len(params), {}, structure, "parameter {}".format)
    engine = _engine_for(len(params), id(params[0]), backend)
    with engine.lock:
        engine.step(inputs, StepConfig(Action.CLIP, (max_norm,), skips=error_if_nonfinite))
        norm = engine.counters.norms(working_dtype(params[0].dtype))[0]
    if engine.is_captured:
        _captured.add(engine)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"the total norm of the gradients is non-finite ({norm.item()}), so they cannot be "
            "clipped; error_if_nonfinite=False scales them by it anyway"
        )
    return norm
