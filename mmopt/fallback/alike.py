"""torch's Adafactor on small tensors: those of one shape go through its formula as one batch."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from ..plan.storage import COUNT
from ..rules.definition import Operands, Rule
from ..rules.matrix.adafactor import torchadafactor
from .member import Member, piece_size
from .prepare import GroupFacts

_SMALL = 1 << 14
"""Elements. Beyond this, copying a tensor in and out costs more than the calls that it saves."""


def takes_group(rule: Rule, facts: GroupFacts) -> bool:
    return rule is torchadafactor and facts.on_host and facts.writable is True


def takes_member(member: Member) -> bool:
    return member.param.ndim > 0 and 0 < member.param.numel() <= _SMALL


def step_batches(members: Sequence[Member], facts: GroupFacts) -> None:
    """Counts and updates the members of one group."""
    by_shape = defaultdict(list)
    for member in members:
        by_shape[member.param.shape].append(member)
    for shape, alike in by_shape.items():
        most = piece_size(alike[0].param.device) // shape.numel()
        for start in range(0, len(alike), most):
            _step_batch(alike[start : start + most], facts)


def _step_batch(batch: Sequence[Member], facts: GroupFacts) -> None:
    rule, group, shape = batch[0].home.rule, batch[0].group, tuple(batch[0].param.shape)
    keys = [COUNT, *(slot.key for slot in rule.slots_for(shape, group))]
    stored = {key: [member.entries[key] for member in batch] for key in keys}
    stored["param"] = [member.param for member in batch]
    stacks = {key: torch.stack(tensors) for key, tensors in stored.items()}
    grads: Any = [member.grad for member in batch]
    x = Operands(**stacks, grad=torch.stack(grads))
    x.step = stacks[COUNT].add_(1).view(-1, *[1] * len(shape))
    for factor in facts.factors:
        x.grad.mul_(factor)
    rule.formula(x, facts.lr, *(group[key] for key in rule.options if key != "lr"))
    for key, tensors in stored.items():
        torch._foreach_copy_(tensors, stacks[key].unbind())
