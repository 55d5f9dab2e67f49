"""What a rule declares: its formula, its options and its state."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Literal, TypeAlias, TypeVar, get_origin

from .ranges import OrNone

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
    """The first value: a number, the name of an option, or `"param"` for a copy of the weight."""
    when: str | Callable[[Group], bool] | None = None
    """The slot exists while this option, or this test of the group, is true. Otherwise it reads as
    0 and takes no memory. A test may look only at options' truth, strings, lengths and None."""
    shape: tuple[int, ...] | None = None
    """A whole-tensor rule may give a shape other than the parameter's. It keeps full precision."""
    deferred: bool = False
    """A whole-tensor rule may create the entry itself, when it first needs it."""
    positive: bool = False
    """The slot is never negative, so its 8-bit form never rounds a positive value to 0."""
    wide: bool | str = False
    """The slot is kept out of 8 bits: always, or while the named option is on."""

    def exists(self, group: Group) -> bool:
        if self.when is None:
            return True
        return bool(group[self.when] if isinstance(self.when, str) else self.when(group))

    def is_wide(self, group: Group) -> bool:
        """A slot that starts as a copy of the parameter is always wide."""
        wide = group[self.wide] if isinstance(self.wide, str) else self.wide
        return bool(wide) or self.start == "param"


@dataclass(frozen=True)
class Scalar(Slot):
    """A state entry with one value per tensor."""

    plain: bool = False
    """It is saved as a Python number, because the class being replaced keeps one."""


@dataclass(frozen=True)
class ModelScalar(Scalar):
    """One value for a whole model, which is kept in its groups and not in the state.

    A rule that has one takes every `total()` over all of the model's tensors.
    """

    def exists(self, group: Group) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class Rule:
    """An update rule. The formula's keyword parameters are its options and their defaults."""

    formula: Formula
    state: tuple[Slot, ...] = ()
    counts: bool | tuple[str, ...] | None = True
    """Whether `state["step"]` is kept: always, or while all the named options are on. Stochastic
    rounding keeps it regardless. None marks a stage, which leaves that key to the tensor's rule."""
    narrow_count: bool = False
    """The count is float32 and stops at 2^24, as in torch's class. Stochastic rounding widens it,
    since its noise must differ at every step."""
    refuses: Mapping[str, Callable[[Group], Any]] = field(default_factory=dict)
    """Maps an error's message to a test for options that do not go together."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """The class being replaced adds these keys to a group, though they are not arguments."""
    sparse: Callable[[Group], bool] | None = None
    """The rule takes sparse gradients, and this says whether it may skip the rows they lack."""
    rateless: bool = False
    """`lr` is accepted and has no effect, even at 0."""
    whole: Callable[[tuple[int, ...], Group], Sequence[Slot]] | None = None
    """The formula is torch code over whole tensors, and this gives its slots for a shape."""
    waits: bool = False
    """The formula reads tensor values on the host."""
    stores_grad: bool = False
    """The new `x.grad` is stored: in `.grad` by a stage, and in a buffer by Muon."""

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
            takes_none = self.annotation(option.name, OrNone) is not None
            takes_none = takes_none or option.name in self.choices
            if option.default is None and not (self.whole or never_seen or takes_none):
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
        """False only of the stage that rewrites gradients."""
        return not (self.stores_grad and self.counts is None)

    def __deepcopy__(self, memo: Any) -> Rule:
        return self

    def __reduce__(self) -> Any:
        """A rule is pickled by name, as a function is."""
        return pkgutil.resolve_name, (f"{self.formula.__module__}:{self.name}",)

    @cached_property
    def parameters(self) -> list[inspect.Parameter]:
        try:
            signature = inspect.signature(self.formula, eval_str=True)
        except NameError:  # an annotation that only a type checker can resolve
            signature = inspect.signature(self.formula)
        return list(signature.parameters.values())[1:]

    def annotation(self, option: str, kind: type[Kind]) -> Kind | None:
        """What `Annotated` says of an option, such as its `Range`."""
        return next((note for note in self._notes.get(option, ()) if isinstance(note, kind)), None)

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
    def model_scalars(self) -> tuple[Scalar, ...]:
        return tuple(slot for slot in self.state if isinstance(slot, ModelScalar))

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
