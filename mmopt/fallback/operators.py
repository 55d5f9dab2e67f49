"""Adam, AdamW and SGD through torch's one-pass operators, where their formulas take up to nine."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import filterfalse
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor

from ..plan.layout import Rates
from ..plan.plan import LaunchClass
from ..plan.storage import COUNT
from ..plan.tensors import is_plain, is_plain_type, is_sharded
from ..rules.adam import adam, adamw
from ..rules.definition import Group, Rule
from ..rules.momentum import sgd
from ..rules.tuned import TUNED
from ..torch_private import fused_operator
from .bundle import piece_size
from .member import Member, Number

_DECOUPLED = (adamw, TUNED[adamw])
_ADAM = (*_DECOUPLED, adam, TUNED[adam])


def _operator(rule: Rule, options: Group, numbers: Sequence[Any], on_host: bool) -> Any:
    """None if torch has no operator for this. On a CPU, SGD's formula is as fast."""
    if options.get("differentiable") or any(isinstance(number, Tensor) for number in numbers):
        return None
    if rule in _ADAM and not options.get("cautious_decay"):
        decoupled = rule in _DECOUPLED or options["decoupled_weight_decay"]
        return fused_operator("adamw" if decoupled else "adam")
    return fused_operator("sgd") if rule is sgd and not (on_host or options["dampening"]) else None


def _call(operator: Any, options: Group, lists: Sequence[Any], counts: Any, **more: Any) -> None:
    """`lists` are the weights, the gradients and each slot. SGD has no `counts`."""
    more |= {"weight_decay": float(options["weight_decay"]), "maximize": bool(options["maximize"])}
    if counts is None:
        more |= {"momentum": float(options["momentum"]), "nesterov": bool(options["nesterov"])}
        operator(*[*lists, []][:3], dampening=0, is_first_step=False, **more)
    else:
        beta1, beta2 = map(float, options["betas"])
        more |= {"eps": float(options["eps"]), "amsgrad": len(lists) == 5}
        operator(*[*lists, []][:5], counts, beta1=beta1, beta2=beta2, **more)
    torch.autograd.graph.increment_version(lists[0])  # The operators do not.


def step_arrays(
    rule: Rule, options: Group, numbers: Sequence[Number], loaded: Sequence[Any]
) -> bool:
    """Updates a weight and its slots, as loaded. Returns False if no operator can.

    `numbers` are the rate, the count and the options.
    """
    if rule not in _ADAM or not (operator := _operator(rule, options, numbers, on_host=True)):
        return False
    tensors = [tensor for tensor in loaded if tensor is not None]
    # The operators walk raw memory, and do not check that their operands lie alike.
    if not all(each.is_cpu and each.is_contiguous() and is_plain(each) for each in tensors):
        return False
    count = torch.scalar_tensor(numbers[1], dtype=torch.float32, device="cpu")
    _call(operator, options, [[tensor] for tensor in tensors], [count], lr=numbers[0])
    return True


def step_lists(members: Sequence[Member]) -> list[Member]:
    """Does all of an update for tensors with no peers. Returns those that it cannot take."""
    alike = defaultdict(list)
    for member in members:
        alike[member.option_set, id(member.launch_class)].append(member)
    return [left for some in alike.values() for left in _step_list(some)]


def _step_list(members: list[Member]) -> list[Member]:
    kind, options = members[0].launch_class, members[0].option_set.options
    flags, numbers, given, on_host = members[0].option_set.settings
    operator = _operator(kind.rule, options, given[len(Rates) :], on_host)
    # At a rate of 0 the operators would let a NaN into the weights.
    if not operator or not _is_float32(kind) or flags.moves is False:
        return members
    factors = [f for f in (numbers.prescale, numbers.scale) if isinstance(f, Tensor) or f != 1]
    one = torch.ones((), dtype=torch.float32, device=kind.device)
    factors = [f.to(one) if isinstance(f, Tensor) else one * f for f in factors]
    # The operators would scale gradients in place, so they get copies, a bounded number at a time.
    limit = piece_size(kind.device) * (1 if kind.device.type == "cpu" else 8) if factors else 2**62
    keys = ["param", "grad", *(slot.key for slot in kind.rule.slots if slot.exists(options))]
    keys += [] if kind.rule is sgd else [COUNT]
    taken = [
        member
        for member in members
        if (grad := member.tensors["grad"]) is not None
        and (grad.numel() <= limit or grad.is_cuda)
        and not (member.rows or is_sharded(member.owner))
    ]
    tensors_of = itemgetter(*keys)
    if not _are_raw_float32([each for member in taken for each in tensors_of(member.tensors)]):
        taken = [member for member in taken if _are_raw_float32(tensors_of(member.tensors))]

    active, lr = flags.active, numbers.lr
    more = {"lr": lr.float() if isinstance(lr, Tensor) else lr}
    if isinstance(active, Tensor):
        more["found_inf"] = 1 - (one := active.float())
    for run in _runs(taken, limit):
        lists: list[Any] = [[member.tensors[key] for member in run] for key in keys]
        for factor in factors:
            lists[1] = torch._foreach_mul(lists[1], factor)
        counts = None if kind.rule is sgd else lists.pop()
        if counts:
            torch._foreach_add_(counts, one, alpha=1)
        _call(operator, options, lists, counts, **more)
    return list(filterfalse(set(taken).__contains__, members))


def _are_raw_float32(tensors: Sequence[Tensor]) -> bool:
    """The operators walk raw memory, and do not check that their operands lie alike."""
    return (
        all(map(is_plain_type, set(map(type, tensors))))
        and set(map(attrgetter("dtype"), tensors)) <= {torch.float32}
        and all(map(Tensor.is_contiguous, tensors))
        and not any(map(Tensor.is_neg, tensors))
    )


def _is_float32(kind: LaunchClass) -> bool:
    storage = kind.storage
    is_simple = not (
        storage.coded or storage.averages or storage.clips_spikes
    ) and kind.device.type in ("cpu", "cuda")
    return is_simple and storage.dtype == storage.state_dtype == torch.float32


def _runs(members: Sequence[Member], limit: int) -> Iterator[Sequence[Member]]:
    """Runs that reach `limit` elements with their last member."""
    start = elements = 0
    for end, member in enumerate(members, 1):
        if (elements := elements + member.tensors["grad"].numel()) >= limit or end == len(members):
            yield members[start:end]
            start, elements = end, 0
