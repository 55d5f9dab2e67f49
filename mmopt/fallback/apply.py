"""Applies a rule to one piece of one member."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..codegen.numbers import evaluate
from ..codegen.torch_ops import schedule
from ..plan.layout import Role
from ..plan.storage import AVERAGE
from ..rules.definition import Operands, Slot
from ..rules.language import Node
from ..rules.trace import trace
from . import operators
from .member import Piece, put
from .prepare import Task

_KNOWN = {0.0: 0, 1.0: 1}


def _number_maker(dtype: torch.dtype) -> Any:
    return lru_cache(256)(lambda value: torch.scalar_tensor(value, dtype=dtype, device="cpu"))


_NUMBERS = {dtype: _number_maker(dtype) for dtype in (torch.float32, torch.float64)}


def _store(
    task: Task, piece: Piece, param: Any, slots: list[tuple[Slot, Any, Any]], loaded: Tensor
) -> None:
    """`slots` has each one's new value and the one that was loaded. Work done in place stays."""
    member = task.member
    in_place = member.home.storage.dtype.itemsize > 2 and param is loaded
    noise = task.noise(piece, 1 + len(slots))
    if (
        param is not None
        and task.writable is not False
        and not (in_place and member.owner is loaded)
    ):
        member.store_param(piece, param, noise[0], _both(task.steps, task.writable))
    wide = member.home.storage.state_dtype.itemsize > 2
    for (slot, new, old), bits in zip(slots, noise[1:], strict=True):
        stays = new is old and wide and slot.key not in member.home.storage.coded
        if old is not None and new is not None and not stays:
            member.store_slot(slot, piece, new, bits, task.steps)


def _both(steps: Any, writable: Any) -> Any:
    return writable if steps is True or steps is writable else steps & writable


def run_traced(task: Task, piece: Piece, grad: Any, measures: bool) -> list[Any]:
    """Returns the terms of the rule's sums if it `measures`; else stores the rule's results."""
    member, program = task.member, trace(task.rule)
    param, slots = member.load_param(piece), [member.load_slot(s, piece) for s in task.rule.slots]
    if task.facts.on_host:
        own = param if measures or task.writable else param.clone()
        if not measures and grad is not None and operators.step_piece(task, own, grad, slots):
            results: list[Any] = [own, None, *slots]
        else:
            known = tuple(map(_KNOWN.get, task.coefs))
            run = schedule(program, measures, known, tuple(slot is not None for slot in slots))
            results = run(own, grad, slots, task.coefs, _NUMBERS[member.dtype])
    else:

        def leaf(node: Node) -> Any:
            if node.op == "coef":
                coef = task.coefs[int(node.value)]
                return coef.to(param.device) if isinstance(coef, Tensor) else coef
            value = (
                slots[int(node.value)]
                if node.op == "slot"
                else param
                if node.op == "param"
                else grad
            )
            # Autograd keeps operands, and the stores would overwrite them.
            return 0 if value is None else value.clone() if torch.is_grad_enabled() else value

        results = evaluate(program.sums if measures else program.outputs, leaf, member.dtype)
        results = [r.clone() if any(r is old for old in (param, *slots)) else r for r in results]
    if measures:
        return results
    if program.grad is not None:
        buffered = task.facts.stage.roles & Role.TO_BUFFER
        put(member.of(task.buffer if buffered else member.grad, piece), results[1], task.steps)  # type: ignore[arg-type]
    stored = list(zip(task.rule.slots, results[2:], slots, strict=True))
    _store(task, piece, None if program.param is None else results[0], stored, param)
    return results


def run_whole(task: Task, grad: Tensor) -> None:
    """The formula works in place, on copies wherever its stores may turn out to be unwanted."""
    member, rule = task.member, task.rule
    declared = rule.slots_for(tuple(member.owner.shape), member.group)
    param, loaded = member.load_param(None), [member.load_slot(slot, None) for slot in declared]
    numbers, slots = [task.facts.rate, task.count], loaded
    if not task.facts.on_host:
        numbers = [
            torch.as_tensor(n, dtype=torch.float64).to(grad.device)
            if isinstance(n, Tensor)
            else grad.new_full((), n, dtype=torch.float64)
            for n in numbers
        ]
    if task.steps is not True or torch.is_grad_enabled():
        slots = [None if slot is None else slot.clone() for slot in loaded]
    rate, count = numbers
    own = param if task.writable is True else param.clone()
    x = Operands(param=own, grad=grad, step=count, group=member.group, rate=rate)
    (named := vars(x)).update(zip((slot.key for slot in declared), slots, strict=True))
    lr, *options = map(member.group.__getitem__, rule.options)
    rule.formula(x, None if lr is None else lr * rate, *options)

    stored = []
    for slot, old in zip(declared, loaded, strict=True):
        if old is None and slot.deferred and named[slot.key] is not None:
            dtype = member.home.storage.state_dtype
            old = member.entries[slot.key] = torch.empty_like(member.owner, dtype=dtype)
        stored.append((slot, named[slot.key], old))
    _store(task, None, x.param, stored, param)
    for scalar in rule.scalars:
        put(member.entries[scalar.key], named[scalar.key], task.steps)


def run_average(task: Task, piece: Piece) -> None:
    member, rate = task.member, task.average_rate
    mean = member.of(member.entry(AVERAGE), piece)
    rate = rate.to(mean) if isinstance(rate, Tensor) else rate
    with torch.no_grad():
        put(mean, mean + rate * (member.load_param(piece) - mean), task.present)
