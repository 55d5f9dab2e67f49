"""Keeps a signal's Python handler from running in the middle of an update."""

import _signal  # the wrappers in `signal` take ten times as long
import signal
import threading
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM")
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]


class Uninterrupted:
    """Signals that come within the block are handled at its end."""

    _defers = False
    """Otherwise `_note` passes a signal on: a handler may raise while the others are swapped."""

    def __enter__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._caught: list[tuple[int, Any]] = []
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)):
                    self._handlers[number] = handler
                    _signal.signal(number, self._note)
        self._defers = True

    def _note(self, number: int, frame: Any) -> None:
        if self._defers:
            self._caught.append((number, frame))
        else:
            self._handlers[number](number, frame)

    def __exit__(self, *exception: object) -> None:
        self._defers = False
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)
        for number, frame in self._caught:
            self._handlers[number](number, frame)
