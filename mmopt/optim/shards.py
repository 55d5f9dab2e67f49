"""Completes or refuses a norm or a sum where a wrapper shows the optimizer only part of the model.

A DTensor says how it is sharded, so the engine completes its sums. These wrappers hand over plain
tensors, and are known by the marks that they leave, or as the callers of the first step.
"""

import sys
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from .. import torch_private
from ..plan.tensors import Groups, parameters_of
from ..rules.definition import Group, Rule
from ..rules.muon import muon
from ..rules.trace import trace


class Wrapper(NamedTuple):
    name: str
    how_to_clip: str
    norm_group: Any = None
    """The ranks that hold the other tensors, if each tensor lies whole on one of them."""


UNKNOWN = Wrapper("", "")
"""The next step has still to look."""
_ZERO = Wrapper("ZeroRedundancyOptimizer", "give clip_grad_norm to an mmopt optimizer")
_FSDP1 = Wrapper("FSDP1", "call the FSDP module's own clip_grad_norm_, or use fully_shard")
_DEEPSPEED = Wrapper("DeepSpeed's ZeRO", "set gradient_clipping in DeepSpeed's configuration")


def has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _caller_in(package: str) -> FrameType | None:
    for frame, _ in traceback.walk_stack(None) if package in sys.modules else ():
        if frame.f_globals.get("__name__", "").startswith(package):
            return frame
    return None


def _holds_shards(params: Iterable[Tensor]) -> bool:
    return has_peers() and any(map(torch_private.is_fsdp1_shard, params))


def find_wrapper(groups: Groups) -> Wrapper | None:
    """The wrapper that hides part of the model, if any. Only a step can find ZeRO's."""
    if _caller_in("deepspeed.runtime.zero"):
        return _DEEPSPEED
    if not has_peers():
        return None
    if _holds_shards(parameters_of(groups)):
        return _FSDP1
    if frame := _caller_in("torch.distributed.optim.zero_redundancy_optimizer"):
        return _ZERO._replace(norm_group=getattr(frame.f_locals.get("self"), "process_group", None))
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
        if wrapper and rule.model_scalars:
            has_tensors = any(each["params"] and rule_of(each) is rule for each in groups)
            if not (wrapper.norm_group and has_tensors):
                raise RuntimeError(
                    f"{rule.name} adds up sums over the whole model, which this rank cannot do "
                    f"under {wrapper.name}: use fully_shard or DDP, or give "
                    "ZeroRedundancyOptimizer at least one such tensor for each rank"
                )
        # SWATS switches a whole group when any one of its tensors settles.
        if wrapper and (program.needs_norm or rule.name == "swats"):
            raise RuntimeError(
                f"{rule.name} looks at all the gradients, and under {wrapper.name} it sees only "
                "part of them: use DDP, or another rule"
            )
        needs_whole_tensors = rule.whole or rule is muon or program.sums
        clips_spikes = group.get("clip_spikes") is not None
        if (needs_whole_tensors or clips_spikes) and (
            wrapper in (_DEEPSPEED, _FSDP1) or any(map(torch_private.is_fsdp1_flat, params))
        ):
            remedy = "DDP" if rule.whole else "fully_shard or DDP"
            needy = rule.name if needs_whole_tensors else "clip_spikes"
            other = "an elementwise rule, such as AdamW" if needs_whole_tensors else "turn it off"
            raise RuntimeError(
                f"{needy} needs each tensor whole, and {(wrapper or _FSDP1).name} flattens and "
                f"cuts them: use {remedy}, or {other}"
            )
