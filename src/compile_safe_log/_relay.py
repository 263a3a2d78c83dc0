"""The process that stands between a rank's descriptors 1 and 2 and the console.

It appends each line to the rank's file, and passes on what the rank may show. A thread of the rank
could not do this: it needs the GIL, which the C code that fills the pipe may hold, and it dies with
the rank before it has read the last words.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import queue
import selectors
import signal
import socket
import sys
import termios
import threading
import time
from collections import deque
from itertools import islice
from logging import LogRecord

from compile_safe_log._ranks.capture import wire
from compile_safe_log._ranks.capture.lines import Lines, make_record
from compile_safe_log._ranks.writing.formatter import RankFormatter
from compile_safe_log._recorder.ring.last_words import append_after_death
from compile_safe_log._recorder.ring.layout import TEXT_LIMIT
from compile_safe_log._terminal import warn

_BACKLOG = 64_000_000  # bytes that may wait for a console that is not being read
_ITEM_COST = 120  # roughly what Python needs for each piece, besides its bytes
_FOR_THE_RING = 10_000  # lines that may wait for a rank that is busy
# Waking up costs more than a line does, so text that is only passing through may gather briefly.
_PAUSE, _TRICKLE = 0.001, 16384
# Schedulers and terminals send these to every process of a job.
_IGNORED = "SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGTTOU", "SIGABRT"


class _Console:
    """Written by a thread, so that a console that takes nothing holds nothing else up."""

    def __init__(self, outlets: dict[int, wire.Outlet], page: wire.Page) -> None:
        self._outlets, self._counters = outlets, page.counters
        self._waiting: queue.SimpleQueue[tuple[int, bytes] | bytes | None] = queue.SimpleQueue()
        self._added = self._written = self._left_out = 0
        self._thread = threading.Thread(target=self._write, daemon=True)
        self._thread.start()

    def show(self, fd: int, data: bytes) -> None:
        if self._added - self._written > _BACKLOG:
            self._left_out += len(data)
            return
        self._own_up()
        self._added += len(data) + _ITEM_COST
        self._waiting.put((fd, data))

    def _own_up(self) -> None:
        if count := self._left_out:
            self._left_out = 0
            notice = (
                f"\ncompile-safe-log: the console was not read, and lacks {count} bytes here.\n"
            )
            self._added += len(notice) + _ITEM_COST
            self._waiting.put((2, notice.encode()))

    def sync(self) -> None:
        self._waiting.put(wire.SYNC)

    def close(self) -> None:
        self._own_up()
        self._waiting.put(None)
        self._thread.join()

    def _write(self) -> None:
        while (item := self._waiting.get()) is not None:
            if isinstance(item, bytes):
                self._counters[wire.SYNCED] += 1
                continue
            with contextlib.suppress(OSError):  # as when `head` has had enough
                self._outlets[item[0]].show(*item)
            self._written += len(item[1]) + _ITEM_COST
            self._counters[wire.SHOWN] += 1


class _Relay:
    def __init__(self, token: str, nested: list[bool], descriptors: list[int]) -> None:
        *readers, rank, memory = descriptors
        mark = wire.mark_of(token)
        self._readers = dict(enumerate(readers, start=1))
        self._parsers = {fd: wire.Parser(mark) for fd in self._readers}
        self._lines = {fd: Lines() for fd in self._readers}
        self._outlets = {fd: wire.Outlet(fd, mark if nested[fd - 1] else None) for fd in (1, 2)}
        self._terminals = [fd for fd, reader in self._readers.items() if os.isatty(reader)]
        self._rank: socket.socket | None = socket.socket(fileno=rank)
        self._rank.setblocking(False)
        self._page = wire.Page(memory)
        self._state = wire.State((None, None, None), 0, None, "text", None, 0, (True, True))
        self._formatter = RankFormatter()
        self._file: int | None = None
        self._has_warned = self._is_trickle = False
        self._recent: deque[LogRecord] = deque(maxlen=1)
        self._seen = self._sent = 0
        self._outgoing = b""
        self._copy_window_size()

    def run(self) -> None:
        self._console = _Console(self._outlets, self._page)
        selector = self._selector = selectors.DefaultSelector()
        for fd, reader in self._readers.items():
            selector.register(reader, selectors.EVENT_READ, fd)
        assert self._rank is not None
        selector.register(self._rank, selectors.EVENT_READ, 3)
        while selector.get_map():
            ready = sorted((key.data, events) for key, events in selector.select())
            for source, events in ready:
                if source != 3:
                    self._read(source)
                elif events & selectors.EVENT_READ and len(ready) == 1:  # the pipes come first
                    self._outlive_rank()
            self._tell_rank()
            if self._is_trickle:
                self._is_trickle = False
                time.sleep(_PAUSE)
        self._console.close()

    def _copy_window_size(self) -> None:
        for fd in self._terminals:
            with contextlib.suppress(OSError):
                size = fcntl.ioctl(fd, termios.TIOCGWINSZ, bytes(8))
                fcntl.ioctl(self._readers[fd], termios.TIOCSWINSZ, size)

    def _read(self, fd: int) -> None:
        self._copy_window_size()
        try:
            data = os.read(self._readers[fd], 1 << 16)
        except OSError:  # how a terminal says that its last writer has gone
            data = b""
        shown: list[tuple[int, list[bytes]]] = []  # joined, for fewer writes
        for kind, content in self._parsers[fd].feed(data) if data else self._parsers[fd].finish():
            target = fd if kind == wire.RAW else 1 if kind == wire.SHOW[1] else 2
            if kind == wire.STATE:
                self._follow(content)
            elif kind == wire.SYNC:
                self._show(shown)
                self._console.sync()
            elif kind != wire.RAW or self._state.shown[fd - 1]:
                if not shown or shown[-1][0] != target:
                    shown.append((target, []))
                shown[-1][1].append(content)
            if kind == wire.RAW:
                self._store(fd, self._lines[fd].feed(content))
        self._is_trickle = bool(shown) and len(data) < _TRICKLE and kind != wire.RAW
        self._show(shown)
        if not data:
            self._store(fd, self._lines[fd].finish())
            self._selector.unregister(self._readers[fd])

    def _show(self, shown: list[tuple[int, list[bytes]]]) -> None:
        for fd, pieces in shown:
            self._console.show(fd, b"".join(pieces))
        shown.clear()

    def _follow(self, message: bytes) -> None:
        try:
            state = self._state = wire.State(*json.loads(message))
        except (TypeError, ValueError):  # a very long path, and another writer in the middle of it
            return
        self._formatter = RankFormatter("json" if state.format == "json" else "text")
        self._recent = deque(self._recent, max(1, min(state.ring_capacity, _FOR_THE_RING)))
        # If the file has gone already, news of the next one is on its way.
        with contextlib.suppress(OSError):
            old = self._file
            self._file = (
                os.open(state.log_path, os.O_WRONLY | os.O_APPEND) if state.log_path else None
            )
            if old is not None:
                os.close(old)

    def _store(self, fd: int, texts: list[str], path: str = "<native>") -> None:
        if not texts:
            return
        records = [make_record(fd, text, path) for text in texts]
        for record in records:
            record.process, vars(record)["_placement"] = self._state.pid, self._state.placement
        if self._file is not None:
            text = "\n".join(map(self._formatter.format, records))
            try:
                wire.write_all(self._file, f"{text}\n".encode("utf-8", "backslashreplace"))
            except OSError as error:
                if not self._has_warned:
                    self._has_warned = True
                    warn(
                        f"native output is missing from {self._state.log_path!r}: {error.strerror}."
                    )
        self._recent += records
        self._seen = self._page.counters[wire.SEEN] = self._seen + len(records)

    def _after(self, number: int) -> list[tuple[int, LogRecord]]:
        """The lines that came after the one with this number, as far as they are kept."""
        newest = islice(reversed(self._recent), self._seen - number)
        return list(zip(range(self._seen, 0, -1), newest, strict=False))[::-1]

    def _tell_rank(self) -> None:
        if self._rank is None or (not self._outgoing and self._sent == self._seen):
            return
        if not self._outgoing:
            rows = (
                f"{number} {record.created} {1 if record.name == 'stdout' else 2} "
                f"{record.msg[: TEXT_LIMIT + 1]}\n"
                for number, record in self._after(self._sent)
            )
            self._outgoing, self._sent = "".join(rows).encode(errors="replace"), self._seen
        with contextlib.suppress(OSError):
            self._outgoing = self._outgoing[self._rank.send(self._outgoing) :]
        more = selectors.EVENT_WRITE if self._outgoing or self._sent < self._seen else 0
        self._selector.modify(self._rank, selectors.EVENT_READ | more, 3)

    def _outlive_rank(self) -> None:
        assert self._rank is not None
        self._selector.unregister(self._rank)
        self._rank = None
        for fd, lines in self._lines.items():
            self._store(fd, Lines().feed(self._page.last_words(fd) + b"\n"), "<exit>")
            self._store(fd, lines.finish())
        untaken = [record for _, record in self._after(self._page.counters[wire.TAKEN])]
        if self._state.ring_path and untaken:
            append_after_death(self._state.ring_path, untaken)


def main() -> None:
    for name in _IGNORED:
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    relay = _Relay(*json.loads(sys.argv[1]))
    if os.fork():  # the rank waits for this exit, and is left with no child that it does not know
        os._exit(0)
    os.chdir("/")
    relay.run()
