"""What a rank and its relay say to each other.

The rank's messages travel in the same pipes as its raw output, which keeps the two in order. Each
lies between two copies of a random mark, and is short enough to be written in one piece.
"""

from __future__ import annotations

import mmap
import os
import select
from collections.abc import Iterator
from typing import NamedTuple

RAW, STATE, SYNC = b"r", b"s", b"y"
SHOW = {1: b"1", 2: b"2"}  # text that is stored already, for that descriptor of the console

# Counters in the shared page. Each has one writer.
SEEN, TAKEN, SYNCED, SHOWN = range(4)
_WORDS_SIZE = 4096
_WORDS_AT = {1: 64, 2: 64 + _WORDS_SIZE}
PAGE_SIZE = 64 + 2 * _WORDS_SIZE


class State(NamedTuple):
    """All that the relay needs to know of the rank."""

    placement: tuple[int | None, int | None, int | None]
    pid: int
    log_path: str | None
    format: str
    ring_path: str | None
    ring_capacity: int
    shown: tuple[bool, bool]  # whether raw stdout and stderr pass the console's filter


class Page:
    """Shared memory, which is cheap to write and can be read after the writer's death."""

    def __init__(self, descriptor: int) -> None:
        self._map = mmap.mmap(descriptor, PAGE_SIZE)
        self.counters = memoryview(self._map)[:64].cast("Q")

    def leave_words(self, fd: int, words: bytes | bytearray) -> None:
        """The line that Python has begun on a stream."""
        words, at = words[1 - _WORDS_SIZE :] + b"\0", _WORDS_AT[fd]
        self._map[at : at + len(words)] = words

    def last_words(self, fd: int) -> bytes:
        return self._map[_WORDS_AT[fd] : _WORDS_AT[fd] + _WORDS_SIZE].partition(b"\0")[0]


def mark_of(token: str) -> bytes:
    return b"\xff" + token.encode()  # no UTF-8 text has that byte


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            waiter = select.poll()
            waiter.register(descriptor, select.POLLOUT)
            waiter.poll()


def send(descriptor: int, mark: bytes, kind: bytes, data: bytes = b"") -> None:
    write_all(descriptor, b"".join((mark, kind, data, mark, RAW)))


class Outlet(NamedTuple):
    """A way to the console. With a mark it leads through a relay, which must not store the text."""

    descriptor: int
    mark: bytes | None

    def show(self, fd: int, data: bytes) -> None:
        if self.mark is None:
            write_all(self.descriptor, data)
            return
        size = select.PIPE_BUF - 2 * len(self.mark) - 2
        for at in range(0, len(data), size):
            send(self.descriptor, self.mark, SHOW[fd], data[at : at + size])


class Parser:
    """Splits one pipe's bytes into raw output and whole messages."""

    def __init__(self, mark: bytes) -> None:
        self._mark = mark
        self._kind = RAW
        self._rest = b""

    def feed(self, data: bytes) -> Iterator[tuple[bytes, bytes]]:
        data, start, mark = self._rest + data, 0, self._mark
        while 0 <= (at := data.find(mark, start)) < len(data) - len(mark):
            if at > start or self._kind != RAW:
                yield self._kind, data[start:at]
            start = at + len(mark) + 1
            self._kind = data[start - 1 : start]
        if self._kind == RAW:  # all is passed on at once, but for what may be the start of a mark
            at = data.rfind(mark[:1], max(start, len(data) - len(mark)))
            end = at if at >= 0 and mark.startswith(data[at:]) else len(data)
            if end > start:
                yield RAW, data[start:end]
            start = end
        self._rest = data[start:]

    def finish(self) -> Iterator[tuple[bytes, bytes]]:
        if self._kind == RAW and self._rest:
            yield RAW, self._rest
