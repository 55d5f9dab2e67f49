"""The formulas, and the language to write one in. Nothing here imports torch or triton."""

from .definition import Operands, Rule, Scalar, Slot, rule
from .language import (
    Pair,
    Value,
    divides,
    exp,
    log,
    maximum,
    minimum,
    mix,
    sign,
    sqrt,
    total,
    where,
)
from .ranges import Betas, Count, Decay, Finite, Fraction, Limit, NotNegative, Positive, Range

__all__ = [
    "Betas",
    "Count",
    "Decay",
    "Finite",
    "Fraction",
    "Limit",
    "NotNegative",
    "Operands",
    "Pair",
    "Positive",
    "Range",
    "Rule",
    "Scalar",
    "Slot",
    "Value",
    "divides",
    "exp",
    "log",
    "maximum",
    "minimum",
    "mix",
    "rule",
    "sign",
    "sqrt",
    "total",
    "where",
]
