"""A parameter during one step, and the numbers that it has in common with others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from ..plan.plan import LaunchClass
from ..plan.tensors import is_sharded, real
from ..rules.definition import Group

Number: TypeAlias = Any
"""A float; or a tensor, if the host must not wait to learn it or it differs within a bundle."""
Flag: TypeAlias = Tensor | bool
"""A tensor where the host must not wait to learn it. Stores are then masked, not skipped."""


class Flags(NamedTuple):
    """The columns of `ModelRow` that have these names, and whether the rate is other than 0."""

    active: Flag
    rescaled: Flag
    slow_due: Flag
    gives: Flag
    share_due: Flag
    sync: Flag
    moves: Flag


class Numbers(NamedTuple):
    lr: Number
    rate: Number
    """What has been multiplied into `lr`."""
    prescale: Number
    scale: Number
    """Gradients are multiplied by these two, whose product could underflow float32."""
    weight: Number
    share: Number
    sync: Number
    update: Number


class Settings(NamedTuple):
    flags: Flags
    numbers: Numbers
    given: Sequence[Number]
    """The options: `Rates`, and then the rule's."""
    on_host: bool
    """Whether the host may read the values of the tensors."""


@dataclass(eq=False)
class OptionSet:
    """What the members with one dict of options have in common."""

    options: Group
    model: int
    read_settings: Callable[[], Settings]

    @cached_property
    def settings(self) -> Settings:
        """They exist only once the policy has run."""
        return self.read_settings()


@dataclass(slots=True, eq=False)
class Member:
    position: int
    launch_class: LaunchClass
    option_set: OptionSet
    trainable: bool
    owner: Any
    entries: dict[str, Any]
    """The parameter and its state, as the user has them."""
    tensors: dict[str, Any]
    """The dense, real and local form of "param", "grad" and each entry of its state."""
    rows: tuple[Tensor, ...] = ()
    """The indices of a sparse gradient, if `tensors` has only those rows."""

    def unwrap(self, rows_suffice: bool) -> None:
        """For a DTensor, a complex tensor, or one with a sparse gradient."""
        tensors, rule, storage = self.tensors, self.launch_class.rule, self.launch_class.storage
        if is_sharded(grad := tensors["grad"]):
            grad = grad.redistribute(self.owner.device_mesh, self.owner.placements)
        elif grad is not None and grad.is_sparse:
            skips_rows = rows_suffice and rule.sparse and rule.sparse(self.option_set.options)
            has_more = storage.master_key or storage.coded or storage.averages
            if skips_rows and not (has_more or storage.dtype.is_complex):
                grad = grad.coalesce()
                self.rows, grad = tuple(grad.indices()), grad.values()
                tensors |= {key: table[self.rows] for key, table in self._tables().items()}
            else:
                grad = grad.to_dense()
        tensors["grad"] = None if grad is None else grad.resolve_conj()
        tensors |= {key: real(value) for key, value in tensors.items() if isinstance(value, Tensor)}

    def store_rows(self) -> None:
        for key, table in self._tables().items():
            table.index_put_(self.rows, self.tensors[key])

    def _tables(self) -> dict[str, Tensor]:
        slots = (s for s in self.launch_class.rule.slots if s.exists(self.option_set.options))
        return {"param": self.owner} | {slot.key: self.entries[slot.key] for slot in slots}
