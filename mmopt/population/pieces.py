"""Cuts a shape into pieces, so that temporaries stay in cache, or at least stay bounded."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Piece(NamedTuple):
    where: tuple[Any, ...]
    """An index into the leading axes, which suits any strides; empty for the whole tensor."""
    first: int
    """The row-major number of its first element."""
    shape: tuple[int, ...]

    def of(self, tensor: Tensor) -> Tensor:
        return tensor[self.where] if self.where else tensor


def pieces(shape: Sequence[int], limit: float) -> Iterator[Piece]:
    if math.prod(shape) <= limit:
        yield Piece((), 0, tuple(shape))
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= limit)
    rest = tuple(shape[axis + 1 :])
    rows = int(limit) // math.prod(rest)
    first = 0
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], rows):
            size = (min(rows, shape[axis] - start), *rest)
            yield Piece((*outer, slice(start, start + rows)), first, size)
            first += math.prod(size)
