"""A stretch of a log file as lines of text, read without holding the file open."""

from __future__ import annotations

import gzip
import io
import json
import os
import zlib
from collections.abc import Iterator
from typing import Any

from compile_safe_log._ranks import formats
from compile_safe_log._ranks.reading.runs import StoredFile


class Unreadable(Exception):
    """The message completes a sentence that starts with the file's name."""


class _Reopening(io.RawIOBase):
    """A file that is open only during each read, since a run can have thousands."""

    def __init__(self, file: StoredFile, start: int, end: int) -> None:
        self._file, self._position, self._end = file, start, end

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = _read(self._file, self._position, min(len(buffer), self._end - self._position))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _read(file: StoredFile, start: int, count: int) -> bytes:
    with file.open() as stream:
        stream.seek(start)
        return stream.read(max(0, count))


def size_of(file: StoredFile) -> int:
    with file.open() as stream:
        return os.fstat(stream.fileno()).st_size


def is_as_written(file: StoredFile) -> bool:
    """Whether reading can start at any byte: the file is neither compressed nor UTF-16."""
    return not file.is_compressed and _encoding(_read(file, 0, 3)).startswith("utf-8")


def end_of_whole_lines(file: StoredFile, start: int, end: int) -> int:
    """Leaves out a last line that is still being written, unless that is past the limit."""
    for count in (1, 1 << 16, formats.MAX_LINE):
        first = max(start, end - count)
        if (length := _read(file, first, end - first).rfind(b"\n") + 1) or first == start:
            return first + length
    return end


def _encoding(start: bytes) -> str:
    return json.detect_encoding(start[:3])  # given three bytes, it goes by the byte-order mark


def lines(file: StoredFile, start: int, end: int, chunk_size: int) -> Iterator[str]:
    data: Any = io.BufferedReader(_Reopening(file, start, end), chunk_size)
    try:
        if file.is_compressed:
            data = gzip.GzipFile(fileobj=data)
        text = io.TextIOWrapper(data, _encoding(data.peek(3)), "backslashreplace")
        while line := text.readline(formats.MAX_LINE + 1):
            if len(line) > formats.MAX_LINE and not line.endswith("\n"):
                raise Unreadable(
                    f"has a line of more than {formats.MAX_LINE:,} characters, which is the limit, "
                    "and is read no further. Cut that line out to read the rest."
                )
            yield line
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise Unreadable(f"is not a whole gzip file, and is read no further: {error}.") from None
