"""What a rule declares: its formula, its options and its state."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any, TypeAlias

Group: TypeAlias = Mapping[str, Any]
Formula: TypeAlias = Callable[..., None]
StatePath: TypeAlias = tuple[Any, ...]


class Operands(SimpleNamespace):
    """One tensor as a formula sees it. Assigning to `param` or to a state key stores the value.

    It has `param`, `grad`, `step` (1 on the tensor's first update), `grad_norm` (over all of the
    model's gradients) and an attribute for each state key.
    """


@dataclass(frozen=True)
class Slot:
    """A state entry with a value per element."""

    key: str
    start: float | str = 0.0
    """A number, the name of an option, or `"param"` for a copy of the parameter."""
    when: str | None = None
    """An option that must be on. While it is off the slot reads as 0 and takes no memory."""
    item: tuple[str, int] | None = None
    """An option and an index: the entry is a dict, and that value is this slot's key in it."""
    shape: tuple[int, ...] | None = None
    """For whole-tensor rules: a shape other than the parameter's. Kept in full precision."""
    deferred: bool = False
    """For whole-tensor rules: the formula creates the entry when it first needs it."""
    positive: bool = False
    """Never negative, as a second moment. Its 8-bit form never rounds a positive value to 0."""
    wide: bool = False
    """Too delicate for 8 bits. So is any slot that starts as a copy of the parameter."""

    @property
    def name(self) -> str:
        return self.key if self.item is None else f"{self.key}_{self.item[1]}"

    def path(self, group: Group) -> StatePath | None:
        """The keys that lead to the entry in a parameter's state, or None if `group` has none."""
        if self.when is not None and not group[self.when]:
            return None
        if self.item is None:
            return (self.key,)
        option, index = self.item
        return (self.key, group[option][index]) if index < len(group[option]) else None


@dataclass(frozen=True)
class Scalar(Slot):
    """A state entry with one value per tensor."""

    plain: bool = False
    """Saved as a Python number, because the class being replaced keeps one."""


@dataclass(frozen=True, eq=False)
class Rule:
    """An update rule. The formula's keyword parameters are its options and their defaults."""

    formula: Formula
    state: tuple[Slot, ...] = ()
    counts: bool | tuple[str, ...] | None = True
    """Whether `state["step"]` is kept: always, or while all the named options are on. Stochastic
    rounding keeps it regardless, except under None, which leaves the key to another rule."""
    narrow_count: bool = False
    """The count is float32, as in torch's class, and stops at 2^24 as it does there. Stochastic
    rounding widens it regardless, since its noise must differ at every step."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """Group keys that the class being replaced adds, though they are not arguments."""
    sparse: Callable[[Group], bool] | None = None
    """Accepts sparse gradients, and says whether rows that have none may be skipped."""
    rateless: bool = False
    """`lr` is accepted and has no effect, even at 0."""
    whole: Callable[[tuple[int, ...], Group], Sequence[Slot]] | None = None
    """Marks torch code over whole tensors, which is not traced, and gives its slots by shape."""
    waits: bool = False
    """The formula reads tensor values on the host."""
    stores_grad: bool = False
    """What the formula assigns to `x.grad` is written to `.grad`. Only mmopt's own stages do so."""
    to_saved: Callable[[dict[str, Any], Group], dict[str, Any]] | None = None
    """Gives a parameter's entries the form that they have in a checkpoint."""
    from_saved: Callable[[dict[str, Any], Group], dict[str, Any]] | None = None
    """The reverse. Neither changes the dict that it is given."""
    remake: tuple[Callable[..., Rule], tuple[Any, ...]] | None = None
    """For a rule that a function makes: that function and its arguments, for pickle."""

    @property
    def name(self) -> str:
        return self.formula.__name__

    def __deepcopy__(self, memo: Any) -> Rule:
        return self

    def __reduce__(self) -> Any:
        """Pickled by name, as a function is."""
        return self.remake or (pkgutil.resolve_name, (f"{self.formula.__module__}:{self.name}",))

    @cached_property
    def parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.formula).parameters.values())[1:]

    @cached_property
    def options(self) -> dict[str, Any]:
        return {parameter.name: parameter.default for parameter in self.parameters}

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        return tuple(slot for slot in self.state if not isinstance(slot, Scalar))

    @cached_property
    def scalars(self) -> tuple[Scalar, ...]:
        return tuple(slot for slot in self.state if isinstance(slot, Scalar))

    @cached_property
    def switches(self) -> tuple[str, ...]:
        """The options that decide which state entries exist."""
        named = [slot.when for slot in self.state] + [s.item[0] for s in self.state if s.item]
        named += self.counts if isinstance(self.counts, tuple) else ()
        if self.whole:  # its slots may hang on any flag, or on an option being None
            named += [k for k, v in self.options.items() if v is None or isinstance(v, bool)]
        return tuple(dict.fromkeys(name for name in named if name not in (None, "lr") and name))

    def slots_for(self, shape: tuple[int, ...], group: Group) -> Sequence[Slot]:
        return self.whole(shape, group) if self.whole else self.slots

    def keeps_count(self, group: Group) -> bool:
        if isinstance(self.counts, tuple):
            return all(group[option] for option in self.counts)
        return bool(self.counts)


def rule(*state: str | Slot, **traits: Any) -> Callable[[Formula], Rule]:
    """Turns a formula into a `Rule`. A string declares a `Slot` that starts at zero."""
    slots = tuple(Slot(entry) if isinstance(entry, str) else entry for entry in state)
    return lambda formula: Rule(formula, slots, **traits)
