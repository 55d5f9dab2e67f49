"""Delivers a real signal at a chosen moment of a call."""

import inspect
import signal
import sys
from contextlib import contextmanager


@contextmanager
def signal_at(moment, number=signal.SIGINT, handler=signal.default_int_handler):
    """Python runs handlers as a function starts and as a built-in returns. This counts those
    moments from 1, in the list that it yields, and sends the signal at the one given."""
    passed = [0]

    def count(frame, event, _):
        is_ours = frame.f_code.co_filename == __file__ or "contextlib" in frame.f_code.co_filename
        starts = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if (starts or event == "c_return") and not is_ours:
            passed[0] += 1
            if passed[0] == moment:
                sys.setprofile(None)
                signal.raise_signal(number)

    before = signal.signal(number, handler)
    try:
        sys.setprofile(count)
        yield passed
        sys.setprofile(None)
        if moment and passed[0] < moment:  # a warm cache, or no garbage to collect, made it shorter
            signal.raise_signal(number)
    finally:
        sys.setprofile(None)
        signal.signal(number, before)
