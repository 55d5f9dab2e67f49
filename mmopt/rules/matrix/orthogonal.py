"""The Newton-Schulz iteration on a batch of matrices: X <- aX + (bG + cG^2)X, with G = XX'.

Every step multiplies X by a polynomial in G. For an oblong X it is cheaper to carry the small
matrices G and Q, the product of those polynomials, through a run of steps, and to multiply X once.
But G's rounding errors grow by a^2 at each step, so the iteration restarts from X between runs.
"""

import math
from functools import cache

import torch
from torch import Tensor

from ..muon import Iteration

_LONGEST_RUN = 5
_RESTART_ERROR = 0.1
"""How far G's errors may have grown in a run that another follows. The default polynomial diverges
from singular values 5% above its peak, and a run overshoots by about a tenth of this."""
_OBLONG = 1.5
"""The ratio of the sides beyond which runs of any length save products."""
_LEAST_NARROW_SIDE = 128
"""Smaller products on a CPU are bound by memory and calls, which a conversion only adds to."""
_ALIGNMENT = 256


@cache
def _cpu_multiplies_bfloat16() -> bool:
    """Without these instructions torch emulates bfloat16, many times slower than float32."""
    return bool(torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported())  # type: ignore[no-untyped-call]


def product_dtype(device: torch.device, side: int) -> torch.dtype:
    """The fastest type for matrices with this shorter side. It never depends on a timing, so a run
    repeats. Values stay near 1, where float16 has three more bits than bfloat16."""
    if device.type == "cuda":
        # A long sum in float16 stops growing. Sums of bfloat16 are always taken in float32.
        sums_in_float16 = torch.backends.cuda.matmul.allow_fp16_accumulation
        return torch.bfloat16 if sums_in_float16 else torch.float16
    is_large = device.type == "cpu" and side >= _LEAST_NARROW_SIDE
    return torch.bfloat16 if is_large and _cpu_multiplies_bfloat16() else torch.float32


def _rounding(dtype: torch.dtype) -> float:
    """`set_float32_matmul_precision` lets products of float32 round their operands to 16 bits."""
    precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    is_reduced = dtype == torch.float32 and precision in ("bf16", "tf32")
    return torch.finfo(torch.bfloat16 if is_reduced else dtype).eps / 2


@cache
def _runs(steps: int, slope: float, rounding: float) -> list[int]:
    """The number of steps between restarts. The last run may be longer than the others, because
    no step follows to amplify its error. The shortest comes first, where G is smallest."""

    def longest(error: float) -> int:
        lengths = range(2, _LONGEST_RUN + 1)
        return max((n for n in lengths if slope <= (error / rounding) ** (0.5 / n)), default=1)

    last, length = min(steps, longest(1)), longest(_RESTART_ERROR)
    count, rest = divmod(steps - last, length)
    return [run for run in (rest, *[length] * count, last) if run]


def _takes_runs(rows: int, columns: int, iteration: Iteration) -> bool:
    return iteration.steps > 1 and max(rows, columns) > _OBLONG * min(rows, columns)


def _temporaries(
    count: int, rows: int, columns: int, iteration: Iteration, dtype: torch.dtype, has_out: bool
) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The norms; two of X, but for the input and `out` if they can serve; and some of G's size."""
    side = min(rows, columns)
    large = [(count, rows, columns)] * ((dtype != torch.float32) + (not has_out))
    small = [(count, side, side)] * (4 if _takes_runs(rows, columns, iteration) else 2)
    return [((count, 1, 1), torch.float32), *((shape, dtype) for shape in large + small)]


def _aligned_bytes(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def scratch_bytes(
    count: int,
    rows: int,
    columns: int,
    iteration: Iteration,
    dtype: torch.dtype,
    has_out: bool = False,
) -> int:
    """What `orthogonalise_` needs for up to `count` matrices."""
    temporaries = _temporaries(count, rows, columns, iteration, dtype, has_out)
    return sum(_aligned_bytes(*temporary) for temporary in temporaries)


def _polynomial(small: list[Tensor], steps: int, a: float, b: float, c: float) -> Tensor:
    """What that many steps multiply X by. The first of `small` is G, and all are overwritten."""
    gram, term, product, spare = small
    torch.baddbmm(gram, gram, gram, beta=b, alpha=c, out=term)
    product.copy_(term).diagonal(0, 1, 2).add_(a)
    for _ in range(steps - 1):
        torch.baddbmm(gram, term, gram, beta=a, out=spare)
        torch.baddbmm(spare, spare, term, beta=a, out=gram)
        torch.baddbmm(gram, gram, gram, beta=b, alpha=c, out=term)
        product, spare = torch.baddbmm(product, term, product, beta=a, out=spare), product
    return product


def holds_result(dtype: torch.dtype, iteration: Iteration) -> bool:
    """In float16 a result that is scaled down could underflow."""
    return dtype != torch.float16 or iteration.factor >= 1


def orthogonalise_(
    matrices: Tensor,
    iteration: Iteration,
    dtype: torch.dtype,
    scratch: Tensor,
    out: Tensor | None = None,
) -> None:
    """Overwrites a float32 tensor of three axes. Products are taken in `dtype`.

    Given `out`, of that dtype, the last product writes the result there, which saves a copy.
    It allocates no tensor: all temporaries lie in `scratch`, a uint8 tensor of `scratch_bytes`.
    """
    (a, b, c), eps, steps, factor = iteration
    count, rows, columns = matrices.shape
    views = []
    for shape, kind in _temporaries(count, rows, columns, iteration, dtype, out is not None):
        views.append(scratch[: math.prod(shape) * kind.itemsize].view(kind).view(shape))
        scratch = scratch[_aligned_bytes(shape, kind) :]
    norms, *small = views
    result = small.pop(0) if out is None else out
    other = matrices if dtype == torch.float32 else small.pop(0)

    is_tall, runs = rows > columns, [1] * steps
    if _takes_runs(rows, columns, iteration):
        runs = _runs(steps, abs(a), _rounding(dtype))
    x, spare = (other, result) if len(runs) % 2 else (result, other)  # Each run swaps them.
    # The trace of G is the squared norm, so float32 can divide G and Q by it in place of X.
    is_normalised = x is not matrices or runs[0] == 1
    if is_normalised:
        torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True, out=norms).clamp_(min=eps)
        if matrices.is_cpu and dtype != torch.float32:  # where a cast in `div` takes a temporary
            x.copy_(matrices.div_(norms))
        else:
            torch.div(matrices, norms, out=x)

    for number, run in enumerate(runs, 1):
        gram = torch.bmm(*((x.mT, x) if is_tall else (x, x.mT)), out=small[0])
        if not is_normalised:
            torch.sum(gram.diagonal(0, 1, 2), 1, out=norms.view(-1)).sqrt_().clamp_(min=eps)
            gram.nan_to_num_().div_(norms).div_(norms)  # If G has overflowed, so have the norms.
        if run == 1:  # added to the diagonal, `a` would round away the rest
            multiplier, kept = torch.baddbmm(gram, gram, gram, beta=b, alpha=c, out=small[1]), a
        else:
            multiplier, kept = _polynomial(small, run, a, b, c), 0.0
        if not is_normalised:
            multiplier, is_normalised = multiplier.div_(norms), True
        scale = 1.0
        if number == len(runs) and holds_result(dtype, iteration):
            scale, factor = factor, scale
        pair = (x, multiplier.mT) if is_tall else (multiplier, x)
        # With beta at 0 its first argument is not read, and this one is not copied either.
        first = x if kept else spare
        x, spare = torch.baddbmm(first, *pair, beta=kept * scale, alpha=scale, out=spare), x
    if out is None:
        result = matrices.copy_(result)
    if factor != 1:
        result.mul_(factor)
