"""Sample the stacks of this process's other threads, and time how long each frame stays."""

from __future__ import annotations

import dis
import functools
import gc
import sys
import threading
import traceback
from types import CodeType, FrameType
from typing import Any

from compile_safe_log._recorder.ring.layout import MOST_FRAMES

# A method written in C has no frame, so only the line's bytecode shows `work.wait()`.
_BLOCKING_METHODS = ("wait", "synchronize", "item", "tolist", "cpu", "to", "cuda")


def current_frames() -> dict[int, FrameType]:
    # Python 3.11 can deadlock if it collects garbage in the middle of this call.
    pauses_collector = sys.version_info[:2] == (3, 11) and gc.isenabled()
    if pauses_collector:
        gc.disable()
    try:
        return sys._current_frames()
    finally:
        if pauses_collector:
            gc.enable()


def _walk(innermost: FrameType) -> list[tuple[str, int, str]]:
    steps = reversed(list(traceback.walk_stack(innermost)))
    return [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in steps]


def blocking_method(code: CodeType, offset: int) -> str | None:
    """Return the name of the method that is being called at `offset`, if it may block."""
    return next((name for name, offsets in _blocking_calls(code) if offset in offsets), None)


@functools.lru_cache(maxsize=256)
def _blocking_calls(code: CodeType) -> list[tuple[str, range]]:
    """Return each call that may block, with the offsets from its load to its call."""
    calls, loaded = [], None
    for each in dis.get_instructions(code) if {*code.co_names} & {*_BLOCKING_METHODS} else ():
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD") and each.argval in _BLOCKING_METHODS:
            loaded = each
        elif loaded and each.opname.startswith("CALL"):
            calls.append((loaded.argval, range(loaded.offset, each.offset + 1)))
            loaded = None
    return calls


class Sampler:
    """Keeps no frame, which would keep its tensors."""

    def __init__(self) -> None:
        # By thread, outermost first: each frame, since when at that line, and in that function.
        self._earlier: dict[int, list[tuple[tuple[str, int, str], float, float]]] = {}

    def sample(self, now: float) -> list[dict[str, Any]]:
        """The main thread comes first."""
        main = threading.main_thread()
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        stacks = {
            ident: (_walk(frame), frame.f_code, frame.f_lasti)
            for ident, frame in current_frames().items()
            if frame.f_globals.get("__package__") != __package__  # not a watch
        }
        earlier, self._earlier, threads = self._earlier, {}, []
        for ident in sorted(stacks, key=lambda ident: ident != main.ident):
            frames, code, offset = stacks[ident]
            at_line, in_function = [now] * len(frames), [now] * len(frames)
            for depth, (frame, line_time, time) in enumerate(earlier.get(ident, [])[: len(frames)]):
                if frame[::2] == frames[depth][::2]:
                    in_function[depth] = time
                if frame != frames[depth]:
                    break
                at_line[depth] = line_time
            self._earlier[ident] = list(zip(frames, at_line, in_function, strict=True))
            threads.append(
                {
                    "name": names.get(ident, "not started by threading")[:100],
                    "frames": frames[-MOST_FRAMES:],
                    "held": [round(now - time) for time in at_line[-MOST_FRAMES:]],
                    "stayed": [round(now - time) for time in in_function[-MOST_FRAMES:]],
                    "calls": blocking_method(code, offset),
                }
            )
        return threads
