"""What a rank and its relay share: a page of memory, and pipes in which text may be marked."""

from __future__ import annotations

import ctypes
import os
import select
import time
from collections.abc import Iterable, Iterator
from typing import Any

# A child cannot reach the console but through the pipe. It puts a random mark and one of these
# before and after the text that it has stored itself, which the relay then only passes on.
STORED, RAW = b"s", b"r"


class Progress(ctypes.Structure):
    """How far the relay is with one pipe. Each field has one writer."""

    _fields_ = (
        ("begun", ctypes.c_uint64),  # rounds, each of which takes all that the pipe holds
        ("done", ctypes.c_uint64),
        ("is_broken", ctypes.c_bool),  # the console's reader has gone
        ("is_released", ctypes.c_bool),  # the rank has then let go of the pipe's reading end
        ("last_words", ctypes.c_char * 4096),  # the line that Python has begun
    )
    # Kept here, since Python clears this module before its last flush, and tests replace `sleep`.
    _poll: Any = vars(select).get("poll")  # Windows has none, and imports this module too
    _sleep: Any = time.sleep

    def wait(self, reader: int, patience: float) -> bool:
        """Return True once all that the pipe holds now is passed on, or False after `patience`."""
        pipe, last = self._poll(), self.begun + 1
        pipe.register(reader, 1)  # POLLIN
        # A round begins before it reads, so the pipe must be asked first.
        while self.done < last and (pipe.poll(0) or self.done != self.begun):
            if (patience := patience - 0.0003) < 0:
                return False
            self._sleep(0.0003)
        return True


class Page(ctypes.Structure):
    """Shared memory, which is cheap to write and can be read after the writer's death."""

    _fields_ = (
        ("seen", ctypes.c_uint64),  # native lines that the relay has stored
        ("taken", ctypes.c_uint64),  # those of them that the rank has put in its ring
        ("state", ctypes.c_char * 65536),  # JSON: where lines are stored, and whether shown
        ("pipes", Progress * 3),  # by descriptor
    )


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


def write_marked(descriptor: int, mark: bytes, data: bytes) -> None:
    """Write text that is stored already, in pieces that no other writer can come between."""
    size = select.PIPE_BUF - 2 * len(mark) - 2
    for at in range(0, len(data), size):
        write_all(descriptor, b"".join((mark, STORED, data[at : at + size], mark, RAW)))


def split_marked(reads: Iterable[bytes], mark: bytes) -> Iterator[list[tuple[bytes, bytes]]]:
    """For each read, and once more at the end, yield the pieces of text, each after its kind."""
    kind, rest = RAW, b""
    for data in reads:
        data = rest + data
        at = data.rfind(mark[:1], -len(mark))  # what may be the start of a mark must wait
        data, rest = (data[:at], data[at:]) if mark.startswith(data[at:]) else (data, b"")
        pieces = [(piece[:1], piece[1:]) for piece in (kind + data).split(mark)]
        kind = pieces[-1][0]
        yield pieces
    yield [(kind, rest)]
