"""Refuses a norm or a sum where a wrapper shows the optimizer only part of the model.

A DTensor says how it is sharded, so its sums are completed. These wrappers hand over plain tensors,
and are known by the marks that they leave or by their place in the call stack.
"""

import sys
import traceback
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from ..plan.tensors import Groups, parameters_of
from ..rules.definition import Group, Rule
from ..rules.trace import trace


class Wrapper(NamedTuple):
    name: str
    how_to_clip: str


_ZERO = Wrapper("ZeroRedundancyOptimizer", "call clip_grad_norm_ on all parameters before step()")
_FSDP1 = Wrapper("FSDP1", "call the FSDP module's own clip_grad_norm_, or use fully_shard")
_DEEPSPEED = Wrapper("DeepSpeed's ZeRO", "set gradient_clipping in DeepSpeed's configuration")


def _has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def is_called_by_dcp() -> bool:
    """Whether torch.distributed.checkpoint is the caller. Its calls look like any others."""
    return is_called_from("torch.distributed.checkpoint")


def is_called_from(package: str) -> bool:
    return package in sys.modules and any(
        frame.f_globals.get("__name__", "").startswith(package)
        for frame, _ in traceback.walk_stack(None)
    )


def _holds_shards(params: Iterable[Tensor]) -> bool:
    return _has_peers() and any(getattr(param, "_fsdp_flattened", False) for param in params)


def find_wrapper(groups: Groups) -> Wrapper | None:
    """The wrapper that hides part of the model, if any. To be called from within a step."""
    if is_called_from("deepspeed.runtime.zero"):
        return _DEEPSPEED
    if _holds_shards(parameters_of(groups)):
        return _FSDP1
    if _has_peers() and is_called_from("torch.distributed.optim.zero_redundancy_optimizer"):
        return _ZERO
    return None


def partial_clip(wrapper: Wrapper) -> RuntimeError:
    return RuntimeError(
        f"under {wrapper.name} mmopt sees only part of the gradients, so it cannot clip their "
        f"norm: {wrapper.how_to_clip}"
    )


def check_clipped(params: Iterable[Tensor]) -> None:
    if _holds_shards(params):
        raise partial_clip(_FSDP1)


def check_rules(groups: Groups, rule_of: Callable[[Group], Rule], wrapper: Wrapper | None) -> None:
    for group in groups:
        rule, params = rule_of(group), group["params"]
        program = trace(rule)
        # SWATS switches a whole group when any one of its tensors settles.
        if wrapper and (program.needs_norm or rule.name == "swats"):
            raise RuntimeError(
                f"{rule.name} looks at all the gradients, and under {wrapper.name} it sees only "
                "part of them: use DDP, or another rule"
            )
        # FSDP1 joins tensors into flat ones even on a single rank.
        is_flat = any(getattr(param, "_is_flat_param", False) for param in params)
        if (rule.whole or rule.applied_by or program.sums) and (
            wrapper is _DEEPSPEED or is_flat or _holds_shards(params)
        ):
            remedy = "DDP" if rule.whole else "fully_shard or DDP"
            raise RuntimeError(
                f"{rule.name} needs each tensor whole, and {(wrapper or _FSDP1).name} flattens and "
                f"cuts them: use {remedy}, or a rule that works element by element, such as AdamW"
            )
