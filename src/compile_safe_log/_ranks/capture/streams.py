"""Store what Python writes to stdout and stderr, and keep the relay told where the rest goes."""

from __future__ import annotations

import contextlib
import io
import logging
import multiprocessing.util
import os
import re
import sys
import threading
import time
import weakref
from functools import partial
from types import FrameType
from typing import Any

from compile_safe_log._ranks.capture.libraries import Libraries
from compile_safe_log._ranks.capture.lines import LEVEL, NAMES, Lines
from compile_safe_log._ranks.capture.link import PATIENCE, Link, Route, identity, inherited_route
from compile_safe_log._ranks.capture.tap import Tap
from compile_safe_log._ranks.identity import lifetime, placement
from compile_safe_log._ranks.interruptions import is_signal_handler
from compile_safe_log._ranks.wrapping import Wrappers
from compile_safe_log._ranks.writing import routing
from compile_safe_log._ranks.writing.console import showing
from compile_safe_log._ranks.writing.file_handler import RankFileHandler
from compile_safe_log._ranks.writing.formatter import make_record
from compile_safe_log._terminal import speaker, warn

_tracker = placement.tracker
_RANK_PREFIX = re.compile(r"\[rank\d+\]:")  # torch.distributed puts it before a traceback's lines


class Capture(lifetime.Listener):
    def __init__(self, router: routing.Router) -> None:
        self._router, self._wrappers = router, Wrappers()
        self._libraries = Libraries(router, self._wrappers, self._tell_relay)
        self._wrote_through = weakref.WeakKeyDictionary[io.TextIOWrapper, bool]()
        self._taps = weakref.WeakSet[Tap]()
        self._routes: dict[tuple[int, ...], Route] = {}  # by the file that a descriptor leads to
        self._lines: dict[int, Lines] = {}
        self._shown: list[int] = []
        self._last_drawn = b""
        self._link: Link | None = None
        self._files: RankFileHandler | None = None
        self._ring: Any = None  # a flight recorder, which is of a higher layer
        self._placement: object = None
        multiprocessing.util.register_after_fork(self, Capture._follow)

    def start(self, files: RankFileHandler | None, ring: logging.Handler | None) -> None:
        """Called again, it changes where the output goes."""
        if self._link:
            self._link.drain()
        self._files, self._ring = files, ring
        if files:
            files._on_new_header = self._tell_relay
        if not self._lines:
            self._lines = {fd: Lines() for fd in NAMES}
            self._routes = {identity(fd): inherited_route(fd) for fd in NAMES}
            self._tap_standard_streams()
            self._router.on_stream = self._notice
            self._libraries.start()
            for name in filter(vars(os).get, ("execv", "execve", "_exit", "fsync", "fdatasync")):
                wrap = self._wrap_sync if "sync" in name else self._wrap_departure
                self._wrappers.add(os, name, wrap)
                new = getattr(os, name)
                new.__module__, new.__qualname__, new.__name__ = "os", name, name  # for `pickle`
            lifetime.listen(self)
        self._follow()

    def stop(self) -> None:
        if not self._lines:
            return
        self._finish()
        lifetime.stop_listening(self)
        self._libraries.is_active = False
        self._wrappers.remove()
        self._router.on_stream = self._ring = None
        for tap in self._taps:
            tap.remove()
        for stream, wrote_through in self._wrote_through.items():
            with contextlib.suppress(OSError, ValueError):
                stream.reconfigure(write_through=wrote_through)
        self._taps.clear()
        self._wrote_through.clear()
        self._tell_relay()
        if self._link:
            self._link.give_back()
        self._routes, self._lines, self._link, self._files = {}, {}, None, None

    def _tap_standard_streams(self) -> None:
        for stream in (sys.__stdout__, sys.__stderr__, sys.stdout, sys.stderr):
            self._tap(stream)

    def _tap(self, stream: object, *, only_at_relay: bool = False) -> None:
        """Other kinds of stream are wrappers, and what they pass on arrives at one of these."""
        if not isinstance(stream, io.TextIOWrapper) or stream in self._wrote_through:
            return
        with contextlib.suppress(OSError, ValueError):
            self._wrote_through[stream] = stream.write_through
            fd, buffer = stream.fileno(), stream.buffer
            route = self._routes.get(identity(fd))
            if route and (route.mark or not only_at_relay):
                stream.reconfigure(write_through=True)
                if "write" not in vars(buffer):
                    fd = fd if fd in NAMES else 2 if stream is sys.stderr else 1
                    self._taps.add(Tap(buffer, self._find_route, partial(self._hear, fd)))

    def _notice(self, stream: object) -> None:
        """A handler may have a new stream on the same pipe, and the relay would store its text."""
        if isinstance(stream, io.TextIOWrapper) and stream not in self._wrote_through:
            record, showing.record = showing.record, None  # what the stream holds is not of it
            self._tap(stream, only_at_relay=True)
            showing.record = record

    def _find_route(self, descriptor: int) -> Route | None:
        """Return None if the program has redirected the descriptor."""
        if showing.record is None:  # which has looked the rank up already
            _tracker.refresh()
        if _tracker.placement is not self._placement:
            self._follow()
        return self._routes.get(identity(descriptor))

    def _hear(self, fd: int, data: bytes, caller: FrameType | None) -> bool:
        """Store the lines that `data` ends, and return whether the console gets it."""
        if speaker.is_package or not (lines := self._lines.get(fd)):
            return True
        if showing.record is not None and not _interrupts_a_handler(caller):
            return self._router.may_show(showing.record)
        if not data.isascii():
            stream = getattr(sys, NAMES[fd])
            lines.encoding = stream.encoding if type(stream) is io.TextIOWrapper else lines.encoding
        writer, known = threading.get_ident(), showing.failure if fd == 2 else None
        finished = lines.feed(data, writer)
        if self._ring and not finished and data != self._last_drawn and data.strip():
            self._last_drawn = data  # a progress bar ends no line, and shows that the rank gets on
            self._ring._note_progress()
        for text in finished:
            if not known or _RANK_PREFIX.sub("", text, 1).strip() not in known:
                place = (caller.f_code.co_filename, caller.f_lineno) if caller else ("<exit>", 0)
                self._store(make_record(NAMES[fd], LEVEL, text, *place))
        if link := self._link:
            rest = lines.unfinished.get(writer)
            link.pipes[fd].last_words = bytes(rest[-4095:]) if rest else b""
        if fd in self._shown or fd == 1:
            return fd in self._shown
        is_reason = known is not None or _gives_reason(caller)
        return is_reason and self._passes("python", logging.CRITICAL)

    def _store(self, record: logging.LogRecord) -> None:
        for sink in self._router.sinks:
            sink.handle(record)

    def _passes(self, name: str, level: int) -> bool:
        probe = make_record(name, level, "", "")
        return self._libraries.is_debugging or bool(self._router.gate.filter(probe))

    def _follow(self) -> None:
        """The rank is new. A worker shares its parent's relay, until it becomes another rank."""
        if not self._lines:
            return
        self._placement = placement.current()
        self._tell_relay()
        if self._link is None and not _tracker.is_worker():
            try:
                if not (sys.__stdout__ and sys.__stderr__):  # its number may be a file's by now
                    raise OSError("stdout or stderr is closed")
                is_merged = identity(1) == identity(2) and len(self._shown) == 2
                self._link = Link(is_merged, self._on_lines)
                self._tell_relay()
                self._routes.update(self._link.take_over())
            except (OSError, RuntimeError) as error:
                self._drop_link()
                warn(f"only Python's output is captured, as the relay did not start: {error}.")

    def _drop_link(self) -> None:
        link, self._link = self._link, None
        self._routes = {file: Route(route.mark) for file, route in self._routes.items()}
        if link:
            link.close()

    def _tell_relay(self) -> None:
        self._shown = [fd for fd, name in NAMES.items() if self._passes(name, LEVEL)]
        if link := self._link:
            state = {
                "told": time.time(),  # the file may be a new one under the old name
                "log": self._files and self._files._share(),
                "format": getattr(self._files and self._files.formatter, "_kind", "text"),
                "ring": self._ring and self._ring._path(),
                "fields": {"process": os.getpid(), "_placement": _tracker.placement},
                "shown": self._shown,
                "shows_errors": self._passes("python", logging.CRITICAL),
            }
            link.tell(state)

    def _on_lines(self, native: list[tuple[float, str, str]]) -> None:
        """The relay has put these lines in the file. Only the rank may write its ring."""
        self._find_route(1)  # which notices a new rank
        if files := self._files:
            files._share()
        for created, name, text in native if (ring := self._ring) else ():
            record = make_record(name, LEVEL, text, "<native>")
            record.created = created
            ring.handle(record)

    def _wrap_departure(self, wrapped: Any) -> Any:
        """`exec` and `_exit` run no exit handler, and the relay may still have output."""

        def depart(*args: Any, **kwargs: Any) -> Any:
            with self._link.stepping_aside(self._shown) if self._link else contextlib.nullcontext():
                return wrapped(*args, **kwargs)

        return depart

    def _wrap_sync(self, wrapped: Any) -> Any:
        """A pipe cannot be synced, though the file that it stands for can."""

        def sync(fd: Any) -> None:
            route = self._routes.get(identity(fd.fileno() if hasattr(fd, "fileno") else fd))
            if not (route and route.mark) or (fd := route.wait()):
                wrapped(fd)

        return sync

    def _finish(self) -> None:
        self._tap_standard_streams()  # which empties one that the program has laid over a buffer
        for tap in self._taps:
            with contextlib.suppress(OSError, ValueError):  # Python's own last flush will say so
                tap.call("flush")
        for fd, lines in self._lines.items():
            if self._link:
                self._link.pipes[fd].last_words = b""
            for text in lines.finish():
                self._store(make_record(NAMES[fd], LEVEL, text, "<exit>"))
        if self._link:
            self._link.drain()

    def after_fork(self) -> None:
        for lines in self._lines.values():
            lines.unfinished.clear()
        for tap in self._taps:
            tap.lock = threading.RLock()
        self._drop_link()

    def on_failure(self, failure: lifetime.Failure) -> None:
        self._tap_standard_streams()
        text = f"{failure.summary}\n{failure.traceback}"  # `sys.exit` prints its message alone
        showing.failure = frozenset(map(str.strip, text.splitlines()))

    def on_exit(self) -> None:
        if self._link:
            self._link.patience = min(self._link.patience, PATIENCE)
        # A stream that the program has laid over stderr still holds the reason for the exit.
        before, showing.failure = showing.failure, showing.failure or frozenset()
        self._tap(sys.stderr)
        showing.failure = before
        self._finish()


def _gives_reason(frame: FrameType | None) -> bool:
    """Whether the writer is Python itself or `argparse`, which use stderr to say why they exit."""
    while frame is not None and "write" in frame.f_code.co_name:  # a wrapper around the stream
        frame = frame.f_back
    return frame is None or frame.f_globals.get("__name__") == "argparse"


def _interrupts_a_handler(frame: FrameType | None) -> bool:
    """Whether a signal handler prints while a record is being shown, and so says something new."""
    if frame is None or frame.f_code.co_name in ("emit", "_write"):
        return False
    while frame is not None and frame.f_globals is not vars(routing):
        if is_signal_handler(frame):
            return True
        frame = frame.f_back
    return False
