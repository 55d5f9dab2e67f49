"""Applies a rule to one piece of one member."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ...codegen.torch_ops import evaluate, schedule
from ...rules.definition import Group, Operands, Rule
from ...rules.language import Node
from ...rules.trace import Program
from . import fused_adam
from .member import Member, real
from .pieces import Piece

_KNOWN = {0.0: 0, 1.0: 1}


def _number_maker(dtype: torch.dtype) -> Any:
    return lru_cache(256)(lambda value: torch.scalar_tensor(value, dtype=dtype, device="cpu"))


_NUMBERS = {dtype: _number_maker(dtype) for dtype in (torch.float32, torch.float64)}


def _operands(member: Member, piece: Piece, views: list[Any]) -> tuple[Tensor, list[Any]]:
    """The parameter and the slots in the working dtype: the stored ones, where they have it."""
    dtype = member.dtype
    param = views[0] if views[0].dtype == dtype else member.load_param(piece)
    return param, [v if v is None or v.dtype == dtype else v.to(dtype) for v in views[2:]]


def run_traced(
    program: Program, member: Member, piece: Piece, grad: Tensor, measures: bool
) -> list[Any]:
    """Returns the terms of the rule's sums if it `measures`; else stores the rule's results."""
    views = member.views(piece)
    param, slots = _operands(member, piece, views)
    if isinstance(member.steps, bool):
        if not (measures or member.writable):
            param = param.clone()
        known = tuple(map(_KNOWN.get, member.coefs))
        run = schedule(program, measures, known, tuple(slot is not None for slot in slots))
        results: list[Any] = run(param, grad, slots, member.coefs, _NUMBERS[member.dtype])
    else:

        def leaf(node: Node) -> Tensor:
            if node.op == "coef":
                return member.coefs[int(node.value)].to(grad.device, member.dtype)
            if node.op == "const" or (node.op == "slot" and slots[int(node.value)] is None):
                return grad.new_full((), node.value if node.op == "const" else 0)
            value = {"param": param, "grad": grad}.get(node.op)
            value = slots[int(node.value)] if value is None else value
            # Autograd keeps operands, and the stores would overwrite them.
            return value.clone() if torch.is_grad_enabled() else value

        results = evaluate(program.sums if measures else program.outputs, leaf)
        if not measures:
            results = [r.clone() if any(r is v for v in views) else r for r in results]
    if not measures:
        results[0] = None if program.param is None else results[0]
        results[1] = None if program.grad is None else results[1]
        member.store(piece, views, results)
    return results


def run_fused(rule: Rule, member: Member, piece: Piece, grad: Tensor, group: Group) -> bool:
    """False, with nothing done, unless torch has an operator for this rule on this piece."""
    if member.steps is not True or member.writable is not True or not fused_adam.covers(rule):
        return False
    views = member.views(piece)
    if not fused_adam.can_address([grad, views[0], *views[2:]]):
        return False
    param, slots = _operands(member, piece, views)
    fused_adam.step(rule, group, member, param, grad, slots)
    member.store(piece, views, [param, None, *slots])
    return True


def run_whole(rule: Rule, member: Member, piece: Piece, grad: Tensor, group: Group) -> None:
    """The formula works in place, on copies wherever its stores may turn out to be unwanted."""
    views = member.views(piece)
    param, slots = _operands(member, piece, views)
    numbers: list[Any] = [member.steps, member.rate, member.count]
    if member.steps is not True:
        numbers = [number.to(grad.device) for number in numbers]
        slots = [None if slot is None else slot.clone() for slot in slots]
    if member.writable is not True:
        param = param.clone()
    steps, rate, count = numbers
    keys = [path or "_absent" for path in member.record.paths[: len(slots)]]
    x = Operands(param=param, grad=grad, step=count, group=group, rate=rate)
    (named := vars(x)).update(zip(keys, slots, strict=True))
    lr, *options = map(group.__getitem__, rule.options)
    rule.formula(x, None if lr is None else lr * rate, *options)

    results = [named[key] for key in keys]
    for index, result in enumerate(results):
        if result is not None and views[2 + index] is None:  # a deferred slot
            dtype = member.record.storage.state_dtype
            member.entries[keys[index]] = torch.empty_like(member.owner, dtype=dtype)
            views[2 + index] = real(member.entries[keys[index]])
    member.store(piece, views, [x.param, None, *results])
    for index, scalar in enumerate(rule.scalars, 1):
        stored: Any = member.scalars[index]
        stored.fill_(named[scalar.key] if steps is True else named[scalar.key].where(steps, stored))
