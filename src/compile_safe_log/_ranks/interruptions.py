"""Tell the program's signal handlers, which can run amid any of our code, from that code."""

from __future__ import annotations

import signal
import traceback
from types import FrameType


def is_signal_handler(frame: FrameType) -> bool:
    """Whether `frame` runs an installed handler, or holds the frame that it has interrupted."""
    handlers = (getattr(each, "func", each) for each in map(signal.getsignal, range(1, 32)))
    if any(getattr(each, "__code__", None) is frame.f_code for each in handlers):
        return True
    values = (
        each[-1] if type(each) is tuple and each else each for each in frame.f_locals.values()
    )
    return frame.f_back is not None and any(each is frame.f_back for each in values)


def pass_on_interruption(error: BaseException) -> None:
    """Raise `error` again if a signal handler raised it. Its `TimeoutError` is an `OSError` too."""
    if any(is_signal_handler(frame) for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error
