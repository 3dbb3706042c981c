"""Turns SIGINT and SIGTERM into a request to stop between steps."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def deferred_signals(on_signal: Callable[[int], None]) -> Iterator[None]:
    """Calls `on_signal(number)` in place of the usual handlers, and puts those back afterwards.

    A second Ctrl-C is not deferred, so that a stuck run can be ended. Python delivers signals to
    the main thread only, so on any other this does nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    seen, process = set(), os.getpid()

    def handle(number: int, _frame: object) -> None:
        if number == signal.SIGTERM and os.getpid() != process:
            # A data loader's forked worker inherits this handler, but must still be killable.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if number == signal.SIGINT and number in seen:
            raise KeyboardInterrupt
        seen.add(number)
        on_signal(number)

    previous = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def pass_on(number: int) -> None:
    """Gives a deferred signal to its usual handler, which may end the process there and then."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # absent, broken or closed
            stream.flush()
    signal.raise_signal(number)
