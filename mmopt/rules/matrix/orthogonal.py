"""The Newton-Schulz iteration on a batch of matrices: X <- aX + (bG + cG^2)X, with G = XX'.

Every step multiplies X by a polynomial in G. For an oblong X it is cheaper to carry the small
matrices G and Q, the product of those polynomials, and to multiply X once. But G's rounding errors
grow by a^2 at each step, so before they can reach 1 the iteration restarts from X.
"""

from functools import cache

import torch
from torch import Tensor

from ..muon import Iteration

_LONGEST_RUN = 5
_OBLONG = 1.5
"""The ratio of the sides beyond which runs of any length save products."""
_LEAST_NARROW_SIDE = 128
"""Smaller products on a CPU are bound by memory and calls, which a conversion only adds to."""


@cache
def _cpu_multiplies_bfloat16() -> bool:
    """Without these instructions torch emulates bfloat16, many times slower than float32."""
    return bool(torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported())  # type: ignore[no-untyped-call]


def product_dtype(device: torch.device, side: int) -> torch.dtype:
    """The fastest type for matrices with this shorter side. It never depends on a timing, so a run
    repeats. Values stay near 1, where float16 has three more bits than bfloat16."""
    if device.type == "cuda":
        return torch.float16
    is_large = device.type == "cpu" and side >= _LEAST_NARROW_SIDE
    return torch.bfloat16 if is_large and _cpu_multiplies_bfloat16() else torch.float32


@cache
def _runs(steps: int, slope: float, dtype: torch.dtype, is_oblong: bool) -> list[int]:
    """The number of steps between restarts. The shortest run comes first, where G is smallest."""
    rounding = torch.finfo(dtype).eps / 2
    safe = [n for n in range(_LONGEST_RUN + 1) if rounding ** (1 / max(1, 2 * n)) * slope <= 1]
    longest = max([1, *safe]) if is_oblong else 1
    return [steps % longest] * (steps % longest > 0) + [longest] * (steps // longest)


def _polynomial(gram: Tensor, steps: int, a: float, b: float, c: float) -> Tensor:
    """What that many steps multiply X by."""
    term = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    product = term.clone()
    product.diagonal(0, 1, 2).add_(a)
    for _ in range(steps - 1):
        half = torch.baddbmm(gram, term, gram, beta=a)
        gram = torch.baddbmm(half, half, term, beta=a)
        term = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        product = torch.baddbmm(product, term, product, beta=a)
    return product


def orthogonalise_(matrices: Tensor, iteration: Iteration, dtype: torch.dtype) -> None:
    """Overwrites a float32 tensor of three axes. Products are taken in `dtype`."""
    (a, b, c), eps, steps, factor = iteration
    _, rows, columns = matrices.shape
    is_tall = rows > columns
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp_(min=eps)
    x = torch.div(matrices, norms, out=torch.empty_like(matrices, dtype=dtype))
    spare = matrices if dtype == matrices.dtype else torch.empty_like(x)
    runs = _runs(steps, abs(a), dtype, max(rows, columns) > _OBLONG * min(rows, columns))
    for number, run in enumerate(runs, 1):
        gram = torch.bmm(x.mT, x) if is_tall else torch.bmm(x, x.mT)
        if run == 1:  # added to the diagonal, `a` would round away the rest
            small, kept = torch.baddbmm(gram, gram, gram, beta=b, alpha=c), a
        else:
            small, kept = _polynomial(gram, run, a, b, c), 0.0
        scale = 1.0
        if number == len(runs) and spare is matrices:
            scale, factor = factor, scale
        pair = (x, small.mT) if is_tall else (small, x)
        # With beta at 0 its first argument is not read, and this one is not copied either.
        first = x if kept else spare
        x, spare = torch.baddbmm(first, *pair, beta=kept * scale, alpha=scale, out=spare), x
    if x is not matrices:
        matrices.copy_(x)
    if factor != 1:
        matrices.mul_(factor)
