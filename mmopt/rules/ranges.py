"""The values that an option may take. A rule gives them as annotations in its signature."""

import math
from typing import Annotated, NamedTuple, TypeAlias

from .language import Pair, Value


class Range(NamedTuple):
    """`words` completes "must be". On a tuple, it holds for each item."""

    words: str
    low: float
    high: float = math.inf
    excludes: tuple[float, ...] = (-math.inf, math.inf)
    integer: bool = False


class UpTo(NamedTuple):
    """Marks a tuple of any length from 1 to `items`. The formula reads the rest as `ABSENT`."""

    items: int


class OrNone:
    """Marks a number that may be None, which the formula reads as `ABSENT`."""


ABSENT = -1.0

ANY = Range("a number", -math.inf, excludes=())
FINITE = Range("a finite number", -math.inf)
NOT_NEGATIVE = Range("a finite number that is not negative", 0)
POSITIVE = Range("a finite number above 0", 0, excludes=(0, math.inf))
LIMIT = Range("a number above 0", 0, excludes=(0,))
FRACTION = Range("from 0 to 1", 0, 1)
DECAY = Range("at least 0 and below 1", 0, 1, excludes=(1,))
COUNT = Range("an integer of 1 or more", 1, integer=True)
COUNT_OR_ZERO = Range("an integer of 0 or more", 0, integer=True)

Finite: TypeAlias = Annotated[Value, FINITE]
NotNegative: TypeAlias = Annotated[Value, NOT_NEGATIVE]
Positive: TypeAlias = Annotated[Value, POSITIVE]
Limit: TypeAlias = Annotated[Value, LIMIT]
Fraction: TypeAlias = Annotated[Value, FRACTION]
Decay: TypeAlias = Annotated[Value, DECAY]
Count: TypeAlias = Annotated[Value, COUNT]
Betas: TypeAlias = Annotated[Pair, DECAY]
