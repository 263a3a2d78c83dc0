"""Hear what a Python stream writes, and otherwise leave it as it would be without the relay."""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import operator
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from compile_safe_log._ranks.capture import wire
from compile_safe_log._ranks.capture.link import Route

_POSITIONING = "tell", "seek", "truncate"
_CALL = operator.methodcaller("__call__")


class Tap:
    """Takes over a buffer's methods, so that the stream stays the object that everyone holds.

    The calls go on to a twin of the buffer, whose file is aimed at wherever the descriptor would
    lead without capture. The twin and its file are Python's own, so buffering, errors and signals
    act as ever: no code of ours runs while the twin is locked.
    """

    def __init__(
        self,
        buffer: Any,
        find_route: Callable[[int], Route | None],
        hear: Callable[[bytes, FrameType | None], bool],
    ) -> None:
        """`hear` stores what is written, and returns whether the console gets it."""
        self._buffer, self._raw = buffer, getattr(buffer, "raw", buffer)
        self._find_route, self._hear = find_route, hear
        self._write, self._flush, self._descriptor = buffer.write, buffer.flush, buffer.fileno()
        self._is_finalizing = sys.is_finalizing  # Python clears this module before its last flush
        self._plain, self._file = (io.FileIO(self._descriptor, "w", closefd=False) for _ in "ab")
        self._twin = self._file if buffer is self._raw else io.BufferedWriter(self._file)
        self._room = 0 if buffer is self._raw else io.DEFAULT_BUFFER_SIZE
        self._gathered = 0  # the twin holds no more bytes than this
        self._route: Route | None = None
        self._site: object = ()  # the instruction that has written last, for which the route holds
        self._held = io.BytesIO()  # text on its way to a relay, which is yet to be marked
        self.lock = threading.RLock()
        buffer.write, buffer.flush = self.write, self.flush
        for name in _POSITIONING:
            vars(buffer)[name] = vars(self._raw)[name] = functools.partial(self.call, name)

    def remove(self) -> None:
        for name in ("write", "flush", *_POSITIONING):
            vars(self._buffer).pop(name, None)
            vars(self._raw).pop(name, None)
        with contextlib.suppress(OSError):
            self.call("flush")

    def write(self, data: Any) -> Any:
        if self._is_finalizing() or self._buffer.closed:
            size = self._write(data)  # no lock is safe any more, so the relay stores this
            self.flush()
            return size
        data = data if type(data) is bytes else bytes(memoryview(data))
        caller, is_end = sys._getframe().f_back, data == b"\n"
        site = caller and (caller.f_lasti, caller.f_code)
        if not is_end or site != self._site:  # or this is the second half of one `print`
            self._route = self._find_route(self._descriptor)
        route, self._site = self._route, () if is_end else site
        if route is not None and not self._hear(data, caller):
            return len(data)
        try:
            if self._gathered + len(data) < self._room:
                return self._twin.write(data)
            self._gathered = 0
            return self._pass_on(route, "write", data)
        except OSError as error:
            # A text stream gathers 8 kB, and drops it now. Only a larger buffer would keep some.
            if error.errno in (errno.EPIPE, errno.ENOSPC) and self._room <= 8192:
                self._aim(io.BytesIO())
                self._twin.flush()
            raise
        finally:
            self._gathered += min(len(data), self._room)

    def flush(self) -> None:
        if is_last := self._is_finalizing():
            self.lock = type(self.lock)()  # a daemon thread may have stopped with it
        if gathered := self._gathered:
            try:
                self._gathered = 0
                caller = None if is_last else sys._getframe().f_back
                if not is_last and self._site != (caller and (caller.f_lasti, caller.f_code)):
                    self._route = self._find_route(self._descriptor)
                self._pass_on(self._route, "flush")
            except BaseException:
                self._gathered += gathered
                raise
        self._flush()
        if is_last and self._route:
            self._route.wait()

    def call(self, name: str, *arguments: object) -> Any:
        """Call a method of the twin, aimed at where the descriptor leads now."""
        self._route = self._find_route(self._descriptor)
        return self._pass_on(self._route, name, *arguments)

    def _pass_on(self, route: Route | None, name: str, *arguments: object) -> Any:
        self._aim((route and (route.wait() or (route.mark and self._held))) or self._plain)
        result = getattr(self._twin, name)(*arguments)
        if route and self._held.tell():
            with self.lock:
                # In one step, or a signal handler that prints could send the same text again.
                text, _ = map(_CALL, (self._held.getvalue, self._held.__init__))  # type: ignore[misc]
                wire.write_marked(self._descriptor, route.mark, text)
        return result

    def _aim(self, target: io.FileIO | io.BytesIO) -> None:
        if self._file.write != target.write:
            names = "write", "seekable", *_POSITIONING
            vars(self._file).update({name: getattr(target, name) for name in names})
