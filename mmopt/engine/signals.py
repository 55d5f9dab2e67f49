"""Keeps a signal's Python handler, such as Ctrl-C's, from running in the middle of an update."""

import ctypes
import operator
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM")
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]
_sigaction = ctypes.CDLL(None).sigaction if os.name == "posix" else lambda *arguments: 0
_SIGACTION_BYTES = 256
"""No platform's `struct sigaction` is larger."""


def call_at_once(calls: Iterable[Callable[[], object]]) -> None:
    """Each call must be a built-in, or a partial of one. No bytecode runs between them then, and
    Python runs a signal's handler only between bytecodes."""
    deque(map(operator.call, calls), 0)


def _set_python_handler(number: int, handler: Any) -> None:
    """`signal.signal` alone would also replace a native handler, such as faulthandler's."""
    native = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _sigaction(number, None, native)
    try:
        signal.signal(number, handler)
    finally:
        _sigaction(number, native, None)


class deferred_signals:
    """The Python handlers of signals that come within this block run at its end."""

    _defers = False
    """Until all are swapped a handler may raise, so a signal is passed straight on."""

    def __enter__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._caught: list[tuple[int, Any]] = []
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    _set_python_handler(number, self._catch)
        self._defers = True

    def _catch(self, number: int, frame: Any) -> None:
        if self._defers:
            self._caught.append((number, frame))
        else:
            self._handlers[number](number, frame)

    def __exit__(self, *exception: object) -> None:
        self._defers = False
        for number, handler in self._handlers.items():
            _set_python_handler(number, handler)
        for number, frame in self._caught:
            self._handlers[number](number, frame)
