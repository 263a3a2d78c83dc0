"""Catch what Python writes to stdout and stderr, and keep the relay told of the rest."""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import multiprocessing.util
import os
import re
import signal
import sys
import threading
import weakref
from types import FrameType
from typing import Any, Protocol

from compile_safe_log._ranks.capture import lines, link, wire
from compile_safe_log._ranks.capture.libraries import Libraries
from compile_safe_log._ranks.capture.lines import make_record
from compile_safe_log._ranks.identity import lifetime, placement
from compile_safe_log._ranks.identity.launchers import Placement
from compile_safe_log._ranks.writing import routing
from compile_safe_log._ranks.writing.console import showing
from compile_safe_log._ranks.writing.file_handler import RankFileHandler
from compile_safe_log._terminal import speaker, warn

_tracker = placement.tracker
_RANK_PREFIX = re.compile(r"\[rank\d+\]:")  # torch.distributed puts it before a traceback's lines


class Ring(Protocol):
    """The flight recorder, as far as this layer may know it."""

    _capacity: int

    def handle(self, record: logging.LogRecord) -> bool: ...

    def _path(self) -> str | None: ...


class _Failing(threading.local):
    """Python is about to print this thread's exception, which the file has already."""

    lines: frozenset[str] | None = None


class _Stream:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.lines = lines.Lines(getattr(sys.stdout, "encoding", None) or "utf-8")
        self.is_shown = True
        self.outlet: wire.Outlet | None = None
        self.identity: tuple[int, ...] = ()
        self.is_redirected = False


class Capture(lifetime.Listener):
    """The streams stay the objects that they were, since handlers and libraries hold on to them.

    The `write` of the buffer under each is replaced, which also serves a stream that is laid anew
    over that buffer.
    """

    def __init__(self, router: routing.Router) -> None:
        self._router = router
        self._libraries = Libraries(router, self._tell_relay)
        self._failing = _Failing()
        self._adopted = weakref.WeakKeyDictionary[io.TextIOWrapper, bool | None]()
        self._buffers = weakref.WeakSet[Any]()
        self._streams: dict[int, _Stream] = {}
        self._link: link.Link | None = None
        self._files: RankFileHandler | None = None
        self._ring: Ring | None = None
        self._placement: Placement | None = None
        multiprocessing.util.register_after_fork(self, Capture._follow)

    def start(self, files: RankFileHandler | None, ring: Ring | None) -> None:
        """Called again, it changes where the output goes."""
        if self._link:
            self._link.wait()
        self._files, self._ring = files, ring
        if files:
            files._on_new_header = self._tell_relay
        if not self._streams:
            self._streams = {fd: _Stream(fd) for fd in (1, 2)}
            for fd, name in lines.NAMES.items():
                self._take(getattr(sys, f"__{name}__"), fd)
                self._take(getattr(sys, name), fd)
            self._use(None)
            self._router.on_stream = self._notice
            self._libraries.start()
            lifetime.listen(self)
        self._follow()

    def stop(self) -> None:
        if not self._streams:
            return
        self._finish()
        lifetime.stop_listening(self)
        self._libraries.stop()
        self._router.on_stream = None
        for buffer in self._buffers:
            vars(buffer).pop("write", None)
        for stream, wrote_through in self._adopted.items():
            with contextlib.suppress(OSError, ValueError):
                stream.reconfigure(write_through=wrote_through)
        self._buffers.clear()
        self._adopted.clear()
        self._ring = None
        self._tell_relay()
        if self._link:
            self._link.give_back()
            self._link.close()
        self._streams, self._link, self._files = {}, None, None

    def _take(self, stream: object, fd: int, *, is_direct: bool = False) -> None:
        """Other kinds of stream are wrappers, and what they pass on arrives here."""
        if not isinstance(stream, io.TextIOWrapper) or self._adopted.get(stream) is not None:
            return
        with contextlib.suppress(OSError, TypeError, ValueError):
            buffer: Any = stream.buffer
            is_direct = is_direct or _descriptor_of(stream) == fd
            if not is_direct and os.path.isfile(str(getattr(buffer, "name", ""))):
                return  # the program's own file, which must not be filtered
            self._adopted[stream] = stream.write_through
            stream.reconfigure(write_through=True)
            if buffer not in self._buffers:
                write = functools.partial(self._write, self._streams[fd], buffer.write, is_direct)
                buffer.write = write
                self._buffers.add(buffer)

    def _notice(self, stream: object) -> None:
        """A handler may have a new stream on the same pipe, and the relay would store its text."""
        if isinstance(stream, io.TextIOWrapper) and stream not in self._adopted:
            self._adopted[stream] = None
            found = _identity(_descriptor_of(stream))
            for each in self._streams.values():
                if found and found == each.identity and each.outlet and each.outlet.mark:
                    self._take(stream, each.fd, is_direct=True)
                    return

    def _write(self, stream: _Stream, plain_write: Any, is_direct: bool, data: Any) -> Any:
        try:
            data = data if type(data) is bytes else bytes(memoryview(data))
            if data != b"\n":  # `print` writes that apart from its text
                _tracker.refresh()
                if _tracker.placement is not self._placement:
                    self._follow()
                stream.is_redirected = is_direct and _identity(stream.fd) != stream.identity
            if not stream.is_redirected:
                if not self._store_and_judge(stream, data, sys._getframe(1)):
                    return len(data)
                if is_direct and stream.outlet:
                    stream.outlet.show(stream.fd, data)
                    return len(data)
        except (OSError, TypeError, ValueError):
            pass  # the stream's own `write` will work, or will raise what the program expects
        return plain_write(data)

    def _store_and_judge(self, stream: _Stream, data: bytes, caller: FrameType) -> bool:
        """Returns whether the console gets `data`."""
        if speaker.is_package:
            return True
        if showing.record is not None and not _interrupts_a_handler(caller):
            return self._router.may_show(showing.record)
        writer = threading.get_ident()
        finished = stream.lines.feed(data, writer)
        if self._link:
            self._link.page.leave_words(stream.fd, stream.lines.unfinished.get(writer, b""))
        traceback = self._failing.lines if stream.fd == 2 else None
        for text in finished:
            if not traceback or _RANK_PREFIX.sub("", text, 1).strip() not in traceback:
                path, line = caller.f_code.co_filename, caller.f_lineno
                self._store(make_record(stream.fd, text, path, line))
        if traceback is not None:
            return self._passes("python", logging.CRITICAL) or stream.is_shown
        return stream.is_shown

    def _store(self, record: logging.LogRecord) -> None:
        for sink in self._router.sinks:
            sink.handle(record)

    def _passes(self, name: str, level: int) -> bool:
        probe = logging.LogRecord(name, level, "", 0, "", None, None)
        return self._libraries.is_debugging or bool(self._router.gate.filter(probe))

    def _follow(self) -> None:
        """The rank is new. A worker shares its parent's relay, until it becomes another rank."""
        if not self._streams:
            return
        self._placement = placement.current()
        if self._link is None and not _tracker.is_worker():
            self._start_relay()
        self._tell_relay()

    def _start_relay(self) -> None:
        try:
            self._link = link.Link(self._on_lines, self._on_loss)
        except OSError as error:
            warn(f"only Python's output is captured, as the relay did not start: {error}.")
            return
        self._tell_relay()
        self._link.take_over()
        self._use(self._link.outlets)

    def _use(self, outlets: dict[int, wire.Outlet] | None) -> None:
        with contextlib.suppress(OSError):
            outlets = outlets or link.current_outlets()
        for fd, stream in self._streams.items():
            stream.outlet, stream.identity = outlets[fd] if outlets else None, _identity(fd)

    def _tell_relay(self) -> None:
        for fd, stream in self._streams.items():
            stream.is_shown = self._passes(lines.NAMES[fd], lines.LEVEL)
        if (relay := self._link) is None:
            return
        files, ring, streams = self._files, self._ring, self._streams
        state = wire.State(
            pid=os.getpid(),
            log_path=files._share() if files else None,
            placement=_tracker.placement,
            format=getattr(files and files.formatter, "_kind", "text"),
            ring_path=ring._path() if ring else None,
            ring_capacity=ring._capacity if ring else 0,
            shown=(streams[1].is_shown, streams[2].is_shown),
        )
        relay.tell(state)

    def _on_lines(self, native: list[link.Line]) -> None:
        _tracker.refresh()
        if _tracker.placement is not self._placement:
            self._follow()
        if files := self._files:
            files._share()
        if ring := self._ring:
            for created, fd, text in native:
                record = make_record(fd, text)
                record.created = created
                ring.handle(record)

    def _on_loss(self) -> None:
        """The link's descriptors stay open, as another thread may be about to use one."""
        relay, self._link = self._link, None
        if relay:
            relay.give_back()
            self._use(None)
            warn("only Python's output is captured from here on, as the relay has been killed.")

    def _finish(self) -> None:
        for fd, stream in self._streams.items():
            if self._link:
                self._link.page.leave_words(fd, b"")
            for text in stream.lines.finish():
                self._store(make_record(fd, text, "<exit>"))
        if self._link:
            self._link.wait()

    def after_fork(self) -> None:
        for stream in self._streams.values():
            stream.lines.unfinished.clear()
        if self._link:
            self._link.close()
            self._link = None
            self._use(None)

    def on_failure(self, failure: lifetime.Failure) -> None:
        text = f"{failure.summary}\n{failure.traceback}"  # `sys.exit` prints its message alone
        self._failing.lines = frozenset(map(str.strip, text.splitlines()))

    def on_exit(self) -> None:
        """Nothing waits for the relay again, so Python's last lines go straight to the console."""
        self._finish()
        if self._link:
            self._use(self._link.console)


def _descriptor_of(stream: io.TextIOWrapper) -> int:
    with contextlib.suppress(OSError, ValueError):
        return stream.fileno()
    return -1


def _identity(descriptor: int) -> tuple[int, ...]:
    try:
        return os.fstat(descriptor)[1:3]
    except OSError:
        return ()


def _interrupts_a_handler(frame: FrameType | None) -> bool:
    """Whether a signal handler prints while a record is being shown, and so says something new."""
    if frame is None or frame.f_code.co_name in ("emit", "_write"):
        return False
    handlers = [signal.getsignal(number) for number in range(1, 32)]
    codes = [getattr(getattr(each, "func", each), "__code__", None) for each in handlers]
    while frame is not None and frame.f_globals is not vars(routing):
        if frame.f_code in codes:
            return True
        frame = frame.f_back
    return False
