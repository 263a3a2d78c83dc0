"""Start a thread that is none of the program's concern."""

from __future__ import annotations

import _thread
import os
import signal
from collections.abc import Callable


def start_unlisted(work: Callable[[], object]) -> None:
    """Run `work` in a thread that `threading` does not list, and that takes no signal.

    It must not call `threading.current_thread()`, as `logging.LogRecord` does: that lists it.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, []) if os.name == "posix" else None
    try:
        if mask is not None:  # the thread inherits the mask
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        _thread.start_new_thread(work, ())
    finally:
        if mask is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
