"""Finds where torch keeps a tensor's shape and address, so the guard can see a change by itself.

Asking torch takes 90 ns a tensor, which was most of a step on small ones. The guard still asks
whenever these words differ from last time. If they cannot be found, or miss any of the changes that
are tried here, it always asks.
"""

import ctypes
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

INLINE_AXES = 5
TAIL_WORDS = 4
"""After the strides: the offset, the size, the dtype and device, and the dispatch keys."""


class Records(NamedTuple):
    """Indices of 64-bit words."""

    tensor: int
    """In the Python object: the address of torch's record of the tensor."""
    storage: int
    """In that record: the address of the storage's."""
    sizes: int
    """There too. The number of axes comes before them, and the strides and the tail after."""
    data: int
    """In the storage's record, as is the next."""
    nbytes: int


def _words(address: int, count: int, first: int = 0) -> list[int]:
    return [ctypes.c_int64.from_address(address + 8 * i).value for i in range(first, first + count)]


def _index(address: int, value: int, within: int) -> int:
    return next(i for i in range(within) if _words(address, 1, i) == [value])


def _seen(records: Records, tensor: Tensor) -> list[int]:
    """What csrc/guard/glance.h reads."""
    (record,) = _words(id(tensor), 1, records.tensor)
    (storage,), (axes,) = _words(record, 1, records.storage), _words(record, 1, records.sizes - 1)
    runs = [(axes, 0), (axes, INLINE_AXES), (TAIL_WORDS, 2 * INLINE_AXES)]
    seen = [word for count, at in runs for word in _words(record, count, records.sizes + at)]
    return [axes, *seen, *_words(storage, 1, records.data), *_words(storage, 1, records.nbytes)]


def _changes(square: Tensor) -> list[Tensor]:
    """Each differs from `square` in one way."""
    return [
        *(square.T, square[:6], square[..., None], square.view(torch.int32), square._neg_view()),
        *(square.as_strided((7, 7), (9, 1), 1), torch.empty(7, 9, device="cpu")[:, :7]),
    ]


@cache
def find() -> Records | None:
    with torch._C._DisableTorchDispatch(), torch.inference_mode(False):
        square = torch.empty(7, 9, dtype=torch.float32, device="cpu")[:, :7]
        storage = square.untyped_storage()
        try:
            records = Records(
                _index(id(square), square._cdata, 4),
                _index(square._cdata, storage._cdata, 4),
                _index(square._cdata, 7, 12),
                _index(storage._cdata, storage.data_ptr(), 4),
                _index(storage._cdata, storage.nbytes(), 8),
            )
        except StopIteration:
            return None
        if _words(square._cdata, 1, records.sizes - 1) != [2]:
            return None
        before, probe = _seen(records, square), square.detach()
        for changed in _changes(square):
            probe.data = square
            unchanged = _seen(records, probe)
            probe.data = changed
            if _seen(records, probe) == unchanged:
                return None
        storage.resize_(0)
        return records if _seen(records, square) != before else None
