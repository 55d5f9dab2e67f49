"""Muon's two passes over the elements, and how it sees a tensor as matrices.

Between the passes, engine/matrices.py orthogonalises what the first has left in `x.grad`.
"""

import math
from typing import Annotated, Literal, NamedTuple

from .definition import Group, Operands, Slot, rule
from .language import Value, mix, where
from .parts import decayed
from .ranges import FINITE, Count, NotNegative, Range

_RATE_FACTORS = {
    None: lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}
_STEPS = Range("an integer from 0 to 99", 0, 99, integer=True)

SHAPE_THE_WORK = ("ns_coefficients", "eps", "ns_steps", "split")
"""The numbers that the host acts on, where kernels read the others."""


@rule(counts=None)
def muon_update(
    x: Operands, lr: Value = 1e-3, weight_decay: Value = 0.1, cautious_decay: Value = False
) -> None:
    """Its gradient is the orthogonalised momentum, times the factor for its shape."""
    x.param = decayed(x.param, 1 - lr * weight_decay, x.grad, cautious_decay) - lr * x.grad


@rule(
    # Orthogonalising would raise rounding noise to the size of the signal.
    Slot("momentum_buffer", wide=True),
    counts=False,
    stores_grad=True,
    refuses={"Muon is not differentiable": lambda group: group.get("differentiable")},
)
def muon(
    x: Operands,
    lr: NotNegative = 1e-3,
    weight_decay: NotNegative = 0.1,
    momentum: NotNegative = 0.95,
    nesterov: Value = True,
    ns_coefficients: Annotated[tuple[Value, Value, Value], FINITE] = (3.4445, -4.775, 2.0315),
    eps: NotNegative = 1e-7,
    ns_steps: Annotated[Value, _STEPS] = 5,
    adjust_lr_fn: Literal[None, "original", "match_rms_adamw", "spectral_unclamped"] = None,
    *,
    split: Count = 1,
    extra_axes: Literal[None, "flatten", "batch"] = None,
    cautious_decay: Value = False,
) -> None:
    """Muon (Jordan and others, 2024), as `torch.optim.Muon`: momentum, made nearly orthogonal.

    `muon_groups(model)` gives it the hidden matrices, and AdamW the rest. `split` cuts each
    matrix's rows into that many matrices. A tensor of more than two axes needs `extra_axes`:
    "flatten" joins all but the first, and "batch" has a matrix in the last two.
    With `cautious_decay` an element decays only where its update already moves it toward 0.
    """
    x.momentum_buffer = mix(x.momentum_buffer, x.grad, momentum)
    x.grad = where(nesterov, mix(x.momentum_buffer, x.grad, momentum), x.momentum_buffer)


def matrix_shape(shape: tuple[int, ...], group: Group, label: str) -> tuple[int, int]:
    """Of the matrices that lie one after another in a contiguous tensor of this shape."""
    if len(shape) < 2 or (len(shape) > 2 and group["extra_axes"] is None):
        more = "give its group extra_axes='flatten' or 'batch', or " if len(shape) > 2 else ""
        raise ValueError(
            f"Muon only supports 2D parameters, and {label} has shape {shape}: {more}give its "
            "group rule='adamw'. mmopt.muon_groups(model) sorts a whole model"
        )
    rows, columns = shape[-2:]
    if group["extra_axes"] == "flatten":
        rows, columns = shape[0], math.prod(shape[1:])
    elif group["extra_axes"] not in (None, "batch"):
        raise ValueError(f"extra_axes must be 'flatten' or 'batch', not {group['extra_axes']!r}")
    if (split := float(group["split"])) < 1 or not split.is_integer() or rows % split:
        raise ValueError(f"split={split:g} does not divide the {rows} rows of {label}")
    return rows // int(split), columns


class Iteration(NamedTuple):
    """What is done to each matrix."""

    coefficients: tuple[float, ...]
    eps: float
    steps: int
    factor: float
    """Multiplies the result."""

    @staticmethod
    def of(group: Group, rows: int, columns: int) -> "Iteration":
        """Checks what the constructor has, since the group may have been edited or loaded."""
        steps, adjust = group["ns_steps"], group["adjust_lr_fn"]
        if float(steps) not in range(int(_STEPS.high) + 1):
            raise ValueError(f"ns_steps must be {_STEPS.words}, not {steps!r}")
        if adjust not in _RATE_FACTORS:
            raise ValueError(f"adjust_lr_fn must be one of {[*_RATE_FACTORS]}, not {adjust!r}")
        numbers = *group["ns_coefficients"], *map(group.get, SHAPE_THE_WORK)
        if any(not getattr(n, "is_cpu", True) or getattr(n, "requires_grad", 0) for n in numbers):
            raise TypeError(f"the host reads {SHAPE_THE_WORK}: give them as Python's numbers")
        factor = _RATE_FACTORS[adjust](max(rows, 1), max(columns, 1))
        coefficients = tuple(map(float, group["ns_coefficients"]))
        return Iteration(coefficients, float(group["eps"]), int(steps), factor)
