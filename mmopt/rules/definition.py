"""What a rule declares: its formula, its options and its state."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Literal, TypeAlias, TypeVar, get_origin

Group: TypeAlias = Mapping[str, Any]
Formula: TypeAlias = Callable[..., object]
Kind = TypeVar("Kind")

_OPERANDS = ("param", "grad", "step", "grad_norm")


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
    when: str | Callable[[Group], bool] | None = None
    """An option that must be on, or a test of the group that looks only at options' truth, strings,
    lengths and being None. While it is off the slot reads as 0 and takes no memory."""
    shape: tuple[int, ...] | None = None
    """For whole-tensor rules: a shape other than the parameter's. Kept in full precision."""
    deferred: bool = False
    """For whole-tensor rules: the formula creates the entry when it first needs it."""
    positive: bool = False
    """Never negative, as a second moment. Its 8-bit form never rounds a positive value to 0."""
    wide: bool | str = False
    """Too delicate for 8 bits: always, or while the named option is on."""

    def exists(self, group: Group) -> bool:
        if self.when is None:
            return True
        return bool(group[self.when] if isinstance(self.when, str) else self.when(group))

    def is_wide(self, group: Group) -> bool:
        """Also true of any slot that starts as a copy of the parameter."""
        wide = group[self.wide] if isinstance(self.wide, str) else self.wide
        return bool(wide) or self.start == "param"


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
    refuses: Mapping[str, Callable[[Group], Any]] = field(default_factory=dict)
    """Options that do not go together: an error's message, and the test that raises it."""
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
    applied_by: Rule | None = None
    """For Muon: `x.grad` goes to a buffer instead, is orthogonalised there, and is then this rule's
    gradient."""
    to_saved: Callable[[dict[str, Any], Group], dict[str, Any]] | None = None
    """Gives a parameter's entries the form that they have in a checkpoint."""
    from_saved: Callable[[dict[str, Any], Group], dict[str, Any]] | None = None
    """The reverse. Neither changes the dict that it is given."""
    remake: tuple[Callable[..., Rule], tuple[Any, ...]] | None = None
    """For a rule that a function makes: that function and its arguments, for pickle."""

    def __post_init__(self) -> None:
        keys = [*_OPERANDS, *(slot.key for slot in self.state)]
        for slot in self.state:
            if keys.count(slot.key) > 1:
                self._refuse(f"has a second {slot.key!r}: give that state another key")
            start = None if slot.start == "param" and slot not in self.scalars else slot.start
            for name in (slot.when, start):
                if isinstance(name, str) and name not in self.options:
                    self._refuse(f"has no option {name!r}, which its state {slot.key!r} names")
        for option in self.parameters:
            if option.kind not in (option.POSITIONAL_OR_KEYWORD, option.KEYWORD_ONLY):
                self._refuse(f"must take each option by its name, unlike {option}")
            never_seen = option.name == "base_lr" or (option.name == "lr" and self.rateless)
            if option.default is None and not (
                self.whole or never_seen or option.name in self.choices
            ):
                self._refuse(
                    f"has the default {option.name}=None, and a formula sees only numbers: "
                    "let 0 or math.inf mean off, and choose with where(condition, a, b)"
                )

    def _refuse(self, problem: str) -> None:
        raise TypeError(f"rule {self.name} {problem}")

    @property
    def name(self) -> str:
        return self.formula.__name__

    @property
    def moves_weights(self) -> bool:
        return not self.stores_grad or self.applied_by is not None

    def __deepcopy__(self, memo: Any) -> Rule:
        return self

    def __reduce__(self) -> Any:
        """Pickled by name, as a function is."""
        return self.remake or (pkgutil.resolve_name, (f"{self.formula.__module__}:{self.name}",))

    @cached_property
    def parameters(self) -> list[inspect.Parameter]:
        try:
            signature = inspect.signature(self.formula, eval_str=True)
        except NameError:  # an annotation that only a type checker can resolve
            signature = inspect.signature(self.formula)
        return list(signature.parameters.values())[1:]

    def annotation(self, option: str, kind: type[Kind]) -> Kind | None:
        """What `Annotated` says of an option, such as its `Range`."""
        return next((note for note in self._notes[option] if isinstance(note, kind)), None)

    @cached_property
    def _notes(self) -> dict[str, tuple[Any, ...]]:
        return {p.name: getattr(p.annotation, "__metadata__", ()) for p in self.parameters}

    @cached_property
    def options(self) -> dict[str, Any]:
        return {parameter.name: parameter.default for parameter in self.parameters}

    @cached_property
    def saved_options(self) -> frozenset[str]:
        """The options that every checkpoint of this rule has. Older ones lack `cautious_decay`."""
        return frozenset(self.options) - {"cautious_decay"}

    @cached_property
    def choices(self) -> frozenset[str]:
        """The options that are strings. One that is annotated with `Literal` may allow None."""
        return frozenset(
            p.name
            for p in self.parameters
            if isinstance(p.default, str)
            or (p.default is None and get_origin(p.annotation) is Literal)
        )

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        return tuple(slot for slot in self.state if not isinstance(slot, Scalar))

    @cached_property
    def scalars(self) -> tuple[Scalar, ...]:
        return tuple(slot for slot in self.state if isinstance(slot, Scalar))

    @cached_property
    def switches(self) -> tuple[str, ...]:
        """The options whose truth, string, length or being None picks the state or the kernel."""
        named: list[Any] = [name for slot in self.state for name in (slot.when, slot.wide)]
        named += self.counts if isinstance(self.counts, tuple) else ()
        if any(map(callable, named)):
            named += self.options
        else:
            named += [k for k, v in self.options.items() if v is None or isinstance(v, bool)]
        return tuple(dict.fromkeys(n for n in named if isinstance(n, str) and n != "lr"))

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
