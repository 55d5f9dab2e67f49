"""The calls that the stand-in's library has beyond CUDA's."""

import ctypes
from contextlib import contextmanager
from ctypes import c_bool, c_int, c_int64, c_void_p

import torch
from torch.utils._python_dispatch import _disable_current_modes

PINNED, PAGEABLE = -1, -2


class Counts(ctypes.Structure):
    """`copies` include fills. `waits` are the host's, for a stream, an event or a device."""

    _fields_ = [("kernels", c_int64), ("copies", c_int64), ("waits", c_int64)]


def _function(name, result, *arguments):
    return ctypes.CFUNCTYPE(result, *arguments)((f"standin_{name}", ctypes.CDLL(None)))


_Callback = ctypes.CFUNCTYPE(None, c_int64)
_submit = _function("submit", None, c_void_p, _Callback, c_int64)
_deferred = []

counts = _function("counts", ctypes.POINTER(Counts))().contents
place_of = _function("place_of", c_int, c_void_p)
launch = _function("launch", c_int, c_void_p)
launched_on = _function("launched_on", c_void_p)
is_idle = _function("is_idle", c_bool, c_void_p)
stall = _function("stall", None, c_void_p)


@_Callback
def _run_deferred(number):
    with _disable_current_modes(), torch.inference_mode(), torch.autocast("cpu", enabled=False):
        _deferred[number]()


def submit(stream, work):
    """Runs `work` in its turn on the stream: now, when something waits, or at each replay."""
    if is_idle(stream):
        work()
    else:
        _deferred.append(work)
        _submit(stream, _run_deferred, len(_deferred) - 1)


@contextmanager
def counting():
    """Gives counts that, once the block has ended, are those of the calls made in it."""
    before, made = Counts.from_buffer_copy(counts), Counts()
    yield made
    for name, _ in Counts._fields_:
        setattr(made, name, getattr(counts, name) - getattr(before, name))
