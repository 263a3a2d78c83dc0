"""Read one process's log, a little at a time, without holding its file open."""

from __future__ import annotations

import io
import json
import os
import re
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from typing import Any, NamedTuple

from compile_safe_log._ranks import formats
from compile_safe_log._ranks.reading.runs import StoredFile

_TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z"
_IS_TIME = re.compile(_TIME, re.ASCII).fullmatch
_LEVEL = rf"{'|'.join(formats.LEVEL_NUMBERS)}|\w+\((-?\d{{1,9}})\)"
_TEXT_RECORD = re.compile(rf"({_TIME}) ({_LEVEL}) \[rank (?:\d+|\?)\] ", re.ASCII).match
_CONTINUES = formats.CONTINUATION.rstrip()  # editors strip the space from an empty line

NO_TIME = -1e18  # for what comes before a file's first record


class Entry(NamedTuple):
    """One record. A line in no known format has no level, and the time of the record before it."""

    time: float
    rank: int | None
    local_rank: int | None
    world_size: int | None
    level: str
    levelno: int | None
    text: str


class _NewerFormat(Exception):
    pass


class _Reopening(io.RawIOBase):
    """A file that is open only during each read, since a run can have thousands."""

    def __init__(self, file: StoredFile) -> None:
        self._file, self._position = file, 0
        with file.open() as stream:  # fixed now, or a running job could outpace the reader for ever
            self._end = os.fstat(stream.fileno()).st_size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with self._file.open() as stream:
            stream.seek(self._position)
            data = stream.read(min(len(buffer), self._end - self._position))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _lines(file: StoredFile, chunk_size: int, note: Callable[[str], None]) -> Iterator[str]:
    data = io.BufferedReader(_Reopening(file), chunk_size)
    # Given three bytes, it goes by the byte-order mark alone.
    for line in io.TextIOWrapper(data, json.detect_encoding(data.peek()[:3]), "backslashreplace"):
        if not line.endswith("\n") and line.strip("\0 \t"):
            note(f"{file.path} ends in the middle of a line, so its last record may be cut short.")
        yield line.removesuffix("\n")


def _number(value: object) -> int | None:
    return value if type(value) is int else None


def _in_utc(time: str) -> str:
    """Any ISO 8601 time that states its zone, as the writer would have spelt it."""
    pattern = "%Y-%m-%dT%H:%M:%S" + (".%f%z" if "." in time else "%z")
    moment = datetime.strptime(str(time).replace(" ", "T", 1), pattern)
    return f"{moment.astimezone(timezone.utc):%Y-%m-%dT%H:%M:%S.%f}Z"


class LogReader:
    """The parts of one process's log, in order. Every entry gets the rank in the file's name."""

    def __init__(
        self, parts: list[StoredFile], chunk_size: int, note: Callable[[str], None]
    ) -> None:
        self.skipped: list[str] = []
        self._parts = parts
        self._chunk_size = chunk_size
        self._note = note
        self._timestamps = formats.Timestamps()
        self._rank = parts[-1].name.rank
        self._local_rank: int | None = None
        self._world_size: int | None = None
        self._time = NO_TIME
        self._last_noted: StoredFile | None = None

    def __iter__(self) -> Iterator[Entry]:
        for file in self._parts:
            try:
                yield from self._entries(file)
            except OSError as error:
                self.skipped.append(f"cannot read {file.path}: {error.strerror}.")
            except _NewerFormat as error:
                self.skipped.append(
                    f"{file.path} has format version {error}, and this release reads version "
                    f"{formats.VERSION}. Upgrade compile-safe-log to read it."
                )

    def _entries(self, file: StoredFile) -> Iterator[Entry]:
        entry = None
        more: list[str] = []
        try:
            for line in _lines(file, self._chunk_size, self._note):
                if entry and line.startswith(_CONTINUES):
                    more.append(line[len(formats.CONTINUATION) :])
                    continue
                # A machine that loses power can leave zeros where its last writes should be.
                line = line.lstrip("\ufeff").strip("\0")
                if not line or line.isspace():
                    continue
                if entry:
                    yield _joined(entry, more)
                    entry = None
                entry = self._parse(line, file)
        except OSError:
            if entry:
                yield _joined(entry, more)
            raise
        if entry:
            yield _joined(entry, more)

    def _parse(self, line: str, file: StoredFile) -> Entry | None:
        try:
            if found := _TEXT_RECORD(line):
                number = formats.LEVEL_NUMBERS.get(found[2]) or int(found[3])
                return self._entry(found[1], found[2], number, line[found.end() :])
            if line.startswith(formats.HEADER):
                self._read_header(line)
                return None
            if line.lstrip().startswith("{"):
                return self._from_json(json.loads(line))
        except (KeyError, OverflowError, RecursionError, TypeError, ValueError):
            pass
        if file is not self._last_noted:
            self._last_noted = file
            self._note(f"{file.path} has lines in no known format. They are shown with level '?'.")
        return Entry(self._time, self._rank, self._local_rank, self._world_size, "?", None, line)

    def _entry(self, time: str, level: str, levelno: int, text: str) -> Entry:
        self._time = self._timestamps.parse(time)
        return Entry(
            self._time, self._rank, self._local_rank, self._world_size, level, levelno, text
        )

    def _read_header(self, line: str) -> None:
        fields = {key: int(value) for key, value in re.findall(r" (\w+)=([0-9]{1,9})\b", line)}
        self._read_common(fields)

    def _read_common(self, fields: dict[str, Any]) -> None:
        if fields["version"] > formats.VERSION:
            raise _NewerFormat(fields["version"])
        self._local_rank = _number(fields.get("local_rank"))
        self._world_size = _number(fields.get("world_size"))

    def _from_json(self, fields: dict[str, Any]) -> Entry:
        self._read_common(fields)
        time, levelno = fields["time"], int(fields["levelno"])
        if not _IS_TIME(time):  # a tool has rewritten the line
            time = _in_utc(time)
        origin = f"{fields['logger']} {os.path.basename(fields['file'])}:{fields['line']}"
        text = f"{origin}: {fields['message']}"
        for key in ("exception", "stack"):
            if fields.get(key):
                text = text.removesuffix("\n") + f"\n{fields[key]}"
        return self._entry(time, formats.level_label(levelno, fields["level"]), levelno, text)


def _joined(entry: Entry, more: list[str]) -> Entry:
    if more:
        entry = entry._replace(text="\n".join([entry.text, *more]))
        more.clear()
    return entry
