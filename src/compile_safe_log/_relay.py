"""The process that stands between a rank's descriptors 1 and 2 and the console.

It appends each line to the rank's file, and passes on what the rank may show. A thread of the rank
could not do this: it needs the GIL, which the C code that fills the pipe may hold, and it dies with
the rank before it has read the last words.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import mmap
import os
import re
import select
import signal
import socket
import sys
import termios
import threading
import time
from collections import deque
from collections.abc import Iterator
from itertools import islice
from logging import LogRecord
from typing import Any

from compile_safe_log._ranks.capture import wire
from compile_safe_log._ranks.capture.lines import LEVEL, NAMES, Lines
from compile_safe_log._ranks.writing.formatter import RankFormatter, make_record
from compile_safe_log._recorder.ring.last_words import append_after_death
from compile_safe_log._recorder.ring.layout import TEXT_LIMIT
from compile_safe_log._terminal import warn

_FOR_THE_RING = 10_000  # lines that may wait for a rank that is busy
_RESIZE_MILLISECONDS = 200
# How Python and C++ begin to say why they abort. Any rank may show the second that follows.
_FATAL = re.compile(rb"Fatal Python error: |terminate called ")


class _Relay:
    def __init__(
        self, token: str, nested: list[int], rank: int, memory: int, *readers: int
    ) -> None:
        self._mark, self._nested = wire.mark_of(token), nested
        self._rank = socket.socket(fileno=rank)
        self._page = wire.Page.from_buffer(mmap.mmap(memory, 0))
        self._page.taken = self._page.seen  # what a killed relay had for the ring has gone with it
        self._readers = dict(enumerate(readers, start=1))
        self._lines = {fd: Lines() for fd in self._readers}
        self._lock = threading.Lock()
        self._news, self._all_stored = threading.Event(), threading.Event()
        self._recent: deque[LogRecord] = deque(maxlen=_FOR_THE_RING)
        self._state: dict[str, Any] = {}
        self._told, self._is_rank_gone = b"", False
        self._file: int | None = None
        self._failed: set[str] = set()
        self._follow()
        for fd, reader in self._readers.items():
            os.set_blocking(reader, False)
            if os.isatty(reader):  # it must pass bytes on unchanged
                modes = termios.tcgetattr(reader)
                modes[1] &= ~termios.OPOST
                termios.tcsetattr(reader, termios.TCSANOW, modes)
                _copy_window_size(fd, reader)

    def run(self) -> None:
        for fd in self._readers:
            threading.Thread(target=self._carry, args=(fd,)).start()
        threading.Thread(target=self._tell_rank, daemon=True).start()
        with contextlib.suppress(OSError):
            while self._rank.recv(4096):
                self._follow()
        self._is_rank_gone = True
        for fd, reader in self._readers.items():
            self._page.pipes[fd].wait(reader, patience=3.0)
        for fd in NAMES:
            self._store(fd, Lines(), self._page.pipes[fd].last_words + b"\n", "<exit>")
        for fd, lines in self._lines.items():
            self._store(fd, lines, b"\n")
        if self._state["ring"] and (untaken := self._after(self._page.taken)[1]):
            append_after_death(self._state["ring"], untaken)
        self._all_stored.set()

    def _follow(self) -> None:
        # A state that is half written does not parse, and is read again. If its file has gone
        # already, news of the next one is on its way.
        with self._lock, contextlib.suppress(OSError, ValueError):
            if (told := self._page.state) != self._told:
                self._state, self._told = json.loads(told), told
                self._formatter = RankFormatter("json" if self._state["format"] == "json" else None)
                old, path = self._file, self._state["log"]
                self._file = os.open(path, os.O_WRONLY | os.O_APPEND) if path else None
                if old is not None:
                    os.close(old)

    def _carry(self, fd: int) -> None:
        """Each pipe has a thread, so a console that takes nothing holds up only its own writers."""
        reader, progress = self._readers[fd], self._page.pipes[fd]
        pipe, is_terminal, fatal_at = select.poll(), os.isatty(reader), -1.0
        pipe.register(reader, select.POLLIN)

        def rounds() -> Iterator[bytes]:
            while not (progress.is_broken and (progress.is_released or self._is_rank_gone)):
                progress.done, data = progress.begun, b""
                while not pipe.poll(_RESIZE_MILLISECONDS if is_terminal else None):
                    _copy_window_size(fd, reader)
                progress.begun += 1
                try:
                    for _ in range(32 if is_terminal else 1):  # a terminal gives 4 kB at a time
                        data += os.read(reader, 1 << 20)
                except OSError as error:  # it is empty, or a terminal's last writer has gone
                    if not data and error.errno == errno.EAGAIN:
                        continue
                if not data:
                    return
                yield data

        for pieces in wire.split_marked(rounds(), self._mark):
            self._follow()
            raw = b"".join(text for kind, text in pieces if kind == wire.RAW)
            self._store(fd, self._lines[fd], raw)
            if fd == max(self._readers) and self._state["shows_errors"] and _FATAL.search(raw):
                fatal_at = time.monotonic()
            is_shown = fd in self._state["shown"] or time.monotonic() < fatal_at + 1
            self._show(fd, b"".join(text for kind, text in pieces if is_shown or kind != wire.RAW))
        self._store(fd, self._lines[fd], b"\n")
        progress.done = sys.maxsize
        os.close(reader)
        self._all_stored.wait()  # whoever sees the console end may go on to read the files
        os.dup2(os.open(os.devnull, os.O_WRONLY), fd)

    def _show(self, fd: int, data: bytes) -> None:
        try:
            if fd in self._nested:
                wire.write_marked(fd, self._mark, data)
            else:
                wire.write_all(fd, data)
        except BrokenPipeError:  # as when `head` has had enough
            self._page.pipes[fd].is_broken = True
            self._news.set()
        except OSError as error:
            self._warn(NAMES[fd], error)

    def _store(self, fd: int, lines: Lines, data: bytes, path: str = "<native>") -> None:
        with self._lock:
            records = [make_record(NAMES[fd], LEVEL, text, path) for text in lines.feed(data)]
            if not records:
                return
            for record in records:
                vars(record).update(self._state["fields"])
            if self._file is not None:
                text = "\n".join(map(self._formatter.format, records))
                try:
                    wire.write_all(self._file, f"{text}\n".encode("utf-8", "backslashreplace"))
                except OSError as error:
                    self._warn(repr(self._state["log"]), error)
            self._recent += records
            self._page.seen += len(records)
        self._news.set()

    def _warn(self, place: str, error: OSError) -> None:
        if place not in self._failed:
            self._failed.add(place)
            warn(
                f"output of C code or of child processes is missing from {place}: {error.strerror}."
            )

    def _after(self, number: int) -> tuple[int, list[LogRecord]]:
        """Return the last line's number, and the lines after `number` as far as they are kept."""
        with self._lock:
            seen = self._page.seen
            return seen, list(islice(reversed(self._recent), seen - number))[::-1]

    def _tell_rank(self) -> None:
        sent = self._page.taken
        with contextlib.suppress(OSError):
            while self._news.wait():
                self._news.clear()
                sent, records = self._after(sent)
                wanted = records if self._state["ring"] else []
                lines = [(each.created, each.name, each.msg[: TEXT_LIMIT + 1]) for each in wanted]
                self._rank.sendall(f"{json.dumps([sent, lines])}\n".encode())


def _copy_window_size(fd: int, reader: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.ioctl(reader, termios.TIOCSWINSZ, fcntl.ioctl(fd, termios.TIOCGWINSZ, bytes(8)))


def main() -> None:
    # Schedulers and terminals send signals to every process of a job.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    relay = _Relay(*json.loads(sys.argv[1]))
    if os.fork():  # the rank waits for this exit, and is left with no child that it does not know
        os._exit(0)
    os.chdir("/")
    threading.excepthook = lambda _: os._exit(1)  # the rank starts another
    sys.excepthook = lambda *_: os._exit(1)
    relay.run()
