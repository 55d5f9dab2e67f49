"""Keeps a signal's Python handler from running in the middle of an update."""

import _signal  # the wrappers in `signal` take ten times as long
import signal
import threading
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM")
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]


class Uninterrupted:
    """Signals that come within the block are handled at its end."""

    def __enter__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._caught: list[tuple[int, Any]] = []
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if callable(_signal.getsignal(number)):
                    self._handlers[number] = _signal.signal(number, self._note)

    def _note(self, number: int, frame: Any) -> None:
        self._caught.append((number, frame))

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)
        for number, frame in self._caught:
            self._handlers[number](number, frame)
