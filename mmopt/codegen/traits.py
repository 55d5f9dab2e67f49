"""What the generic kernels need to know of a rule at compile time."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import compress
from typing import NamedTuple

from ..rules.definition import Rule
from ..rules.language import Node, in_order
from ..rules.trace import trace


class Traits(NamedTuple):
    options: int
    coefs: int
    slots: int
    scalars: int
    sums: int
    measure_reads: int
    """These two have a bit for the parameter, for the gradient and for each slot."""
    update_reads: int
    optional_slots: int
    """These four have a bit for each slot."""
    stored_slots: int
    """A wide slot that the rule leaves as it is need not be stored."""
    coded_slots: int
    positive_slots: int
    writes_param: bool
    stores_grad: bool
    reads_grad: bool
    """Such a rule runs on the tensors that have a gradient, and any other on all that can train."""
    reads_norm: bool
    does_anything: bool


def _reads(roots: Sequence[Node]) -> int:
    first_bit = {"param": 0, "grad": 1, "slot": 2}
    return sum({1 << first_bit[n.op] + int(n.value) for n in in_order(roots) if n.op in first_bit})


def _bits(flags: Iterable[object]) -> int:
    return sum(bool(flag) << index for index, flag in enumerate(flags))


@cache
def traits_of(rule: Rule) -> Traits:
    program = trace(rule)
    slots = () if rule.whole else rule.slots
    codable = [slot.wide is not True and slot.start != "param" for slot in slots]
    is_stored = [codable[i] or (n.op, n.value) != ("slot", i) for i, n in enumerate(program.slots)]
    stored = [node for node in (program.param, program.grad) if node is not None]
    stored += compress(program.slots, is_stored)
    reads = _reads([*stored, *program.sums])
    return Traits(
        options=len(program.options),
        coefs=len(program.coefs),
        slots=len(program.slots),
        scalars=len(program.scalars),
        sums=len(program.sums),
        measure_reads=_reads(program.sums),
        update_reads=_reads(stored),
        optional_slots=_bits(slot.when for slot in slots),
        stored_slots=_bits(is_stored),
        coded_slots=_bits(codable),
        positive_slots=_bits(slot.positive for slot in slots),
        writes_param=program.param is not None,
        stores_grad=program.grad is not None,
        reads_grad=rule.counts is not None or bool(reads & 2),
        reads_norm=program.needs_norm,
        does_anything=rule.counts is not None or bool(reads),
    )
