"""Adam, AdamW and SGD through torch's own one-pass operators, where a formula would take nine."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..plan.storage import COUNT
from ..plan.tensors import is_plain, same_layout
from ..rules.adam import adam, adamw
from ..rules.definition import Group, Rule
from ..rules.momentum import sgd
from ..rules.tuned import TUNED
from . import alike
from .member import Member, piece_size
from .norm import batches
from .prepare import GroupFacts, Task

_DECOUPLED = (adamw, TUNED[adamw])
_ADAM = (*_DECOUPLED, adam, TUNED[adam])


def _adam(rule: Rule, group: Group, lists: Sequence[list[Tensor]], steps: Any, **rest: Any) -> None:
    params, grads, first, second, *peaks = lists
    decoupled = rule in _DECOUPLED or group["decoupled_weight_decay"]
    (torch._fused_adamw_ if decoupled else torch._fused_adam_)(
        *(params, grads, first, second, peaks[0] if peaks else [], steps),
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        eps=float(group["eps"]),
        amsgrad=bool(peaks),
        **rest,
    )


def _common(group: Group) -> dict[str, Any]:
    return {"weight_decay": float(group["weight_decay"]), "maximize": bool(group["maximize"])}


def step_piece(task: Task, param: Tensor, grad: Tensor, slots: list[Tensor | None]) -> bool:
    """False, with nothing done, unless torch has an operator for this rule on this piece."""
    tensors = [tensor for tensor in (param, grad, *slots) if tensor is not None]
    # The operator walks raw memory, and does not check that its operands lie alike.
    if task.member.group.get("cautious_decay"):
        return False
    if task.rule not in _ADAM or not all(
        is_plain(t) and t.is_cpu and t.is_contiguous() for t in tensors
    ):
        return False
    step = torch.scalar_tensor(task.count, dtype=torch.float32, device="cpu")
    group = task.member.group
    _adam(task.rule, group, [[t] for t in tensors], [step], lr=task.facts.lr, **_common(group))
    torch.autograd.graph.increment_version(param)  # the operator does not
    return True


def takes_group(rule: Rule, group: Group, facts: GroupFacts) -> bool:
    """Whether `step_lists` can stand in for all of the stage, for members that suit it."""
    numbers = [value for key in rule.options if key != "lr" for value in _items(group[key])]
    if group.get("cautious_decay") or any(isinstance(v, Tensor) and not v.is_cpu for v in numbers):
        return False
    is_plain_sgd = rule is sgd and not group["dampening"] and not facts.on_host
    return (
        rule in _ADAM or is_plain_sgd or alike.takes_group(rule, facts)
    ) and facts.present is not False


def _items(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple | list) else [value]


def takes_member(member: Member, facts: GroupFacts) -> bool:
    storage, param, grad = member.home.storage, member.param, member.grad
    if grad is None or not storage.dtype == storage.state_dtype == grad.dtype == torch.float32:
        return False
    if storage.coded or storage.averages or param is not member.owner or not is_plain(param):
        return False
    if storage.counts and member.entries[COUNT].dtype != torch.float32:
        return False
    if member.home.rule.whole and not alike.takes_member(member):
        return False
    fits_cache = not (facts.on_host and facts.factors) or param.numel() <= piece_size(param.device)
    is_built = param.is_cpu or param.is_cuda
    dense = param.is_contiguous() and grad.is_contiguous()
    return (
        is_built
        and fits_cache
        and is_plain(grad)
        and dense
        and all(
            same_layout(param, member.entries[slot.key])
            for slot in member.home.rule.slots
            if slot.key in member.entries
        )
    )


def step_lists(members: Sequence[Member], facts: GroupFacts) -> None:
    """Counts and updates the members of one group, in a few calls for all."""
    rule, group, device = members[0].home.rule, members[0].group, members[0].param.device
    if rule.whole:
        alike.step_batches(members, facts)
        return
    keys = [slot.key for slot in rule.slots if slot.exists(group)]
    lr = facts.lr.float() if isinstance(facts.lr, Tensor) else facts.lr
    rest = {"lr": lr, **_common(group)}
    if isinstance(facts.present, Tensor):
        rest["found_inf"] = (~facts.present).float()
    if rule is not sgd:
        counts = [member.entries[COUNT] for member in members]
        if isinstance(facts.present, Tensor):
            torch._foreach_add_(counts, facts.present.float(), alpha=1)
        else:
            torch._foreach_add_(counts, 1)
    # They would scale gradients in place, and let NaN into weights at a rate of 0. So they get
    # copies, a bounded number at a time.
    copies = facts.factors or facts.writable is False
    limit = piece_size(device) * (1 if facts.on_host else 8) if copies else 2**62
    for batch in batches(members, (member.param.numel() for member in members), limit):
        grads: Any = [member.grad for member in batch]
        for factor in facts.factors:
            grads = torch._foreach_mul(
                grads, factor.float() if isinstance(factor, Tensor) else factor
            )
        params = [m.param.clone() if facts.writable is False else m.param for m in batch]
        lists = [params, grads, *([m.entries[k] for m in batch] for k in keys)]
        if rule is sgd:
            options: Any = {
                "momentum": float(group["momentum"]),
                "nesterov": bool(group["nesterov"]),
            }
            buffers = lists[2] if keys else []
            torch._fused_sgd_(
                params, grads, buffers, dampening=0, is_first_step=False, **options, **rest
            )
        else:
            _adam(rule, group, lists, [member.entries[COUNT] for member in batch], **rest)
        torch.autograd.graph.increment_version(lists[0])
