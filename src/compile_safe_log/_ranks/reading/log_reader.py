"""Read one process's log, a little at a time: all of it, its end, or what is new."""

from __future__ import annotations

import json
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from itertools import dropwhile, islice
from typing import Any, NamedTuple

from compile_safe_log._ranks import formats
from compile_safe_log._ranks.reading import text as stored_text
from compile_safe_log._ranks.reading.runs import StoredFile
from compile_safe_log._ranks.reading.text import Unreadable

_TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z"
_IS_TIME = re.compile(_TIME, re.ASCII).fullmatch
_LEVEL = rf"{'|'.join(formats.LEVEL_NUMBERS)}|\w+\((-?\d{{1,9}})\)"
_TEXT_RECORD = re.compile(rf"({_TIME}) ({_LEVEL}) \[rank (\d{{1,9}}|\?)\] ", re.ASCII).match
_CONTINUES = formats.CONTINUATION.rstrip()  # editors strip the space from an empty line
_LINE_COST = 64  # roughly what Python needs for a line, besides its characters
_FIRST_LOOK = 16384  # bytes
_DISORDER_SECONDS = 1.0  # threads and the relay write slightly out of order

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
    json: str | None = None  # the line itself, if it is JSON and that was asked for


def _number(value: object) -> int | None:
    if type(value) is float and value.is_integer():  # JSON has one kind of number
        return int(value)
    return value if type(value) is int else None


def _in_utc(time: str) -> str:
    """Any ISO 8601 time that states its zone, as the writer would have spelt it."""
    pattern = "%Y-%m-%dT%H:%M:%S" + (".%f%z" if "." in time else "%z")
    moment = datetime.strptime(str(time).replace(" ", "T", 1), pattern)
    return f"{moment.astimezone(timezone.utc):%Y-%m-%dT%H:%M:%S.%f}Z"


class LogReader:
    """The parts of one process's log, in order. Every entry gets the rank in the file's name.

    Each iteration goes on from where the last one ended. With `is_live`, a line that has no end yet
    is left for the next.
    """

    def __init__(
        self,
        parts: list[StoredFile],
        chunk_size: int,
        note: Callable[[str], None],
        *,
        is_live: bool = False,
    ) -> None:
        self.parts = parts
        self.skipped: list[str] = []
        self.keeps_json = self.is_cut = False
        self.world_size: int | None = None
        self._chunk_size = chunk_size
        self._note = note
        self._is_live = is_live
        self._timestamps = formats.Timestamps()
        self._rank: int | None = None
        self._local_rank: int | None = None
        self._time = NO_TIME
        self._first_part = 0
        self._read_to: dict[int, int | None] = {}  # by part; None once it is given up
        self._starts_within = False  # in the middle of the first part, and perhaps of a record
        self._last_noted: StoredFile | None = None

    def __iter__(self) -> Iterator[Entry]:
        # Native output can reach a part just after the next has begun, but no older part grows.
        newest = max(self._read_to, default=-1)
        files = [file for file in self.parts if file.name.part >= max(self._first_part, newest - 1)]
        if self._read_to and files and (first := files[0].name.part) > newest + 1:
            self._note(f"{first - newest - 1} part(s) before {files[0].path} were deleted unread.")
        for file in files:
            part = file.name.part
            if (start := self._read_to.get(part, 0)) is None:
                continue
            try:
                # Fixed now, or a running job could outpace the reader for ever.
                end = stored_text.size_of(file)
                if end < start:
                    self._note(f"{file.path} has become shorter, and is read from its start.")
                    start = 0
                if self._is_live and end > start and stored_text.is_as_written(file):
                    end = stored_text.end_of_whole_lines(file, start, end)
                self._read_to[part] = None if file.is_compressed else end
                is_within, self._starts_within = self._starts_within, False
                if end > start:
                    yield from self._entries(file, start, end, is_within)
            except (OSError, Unreadable) as error:
                if self._is_live and isinstance(error, FileNotFoundError):
                    continue  # rotated away, or deleted and about to be written again
                self._read_to[part] = None
                self.skipped.append(
                    f"cannot read {file.path}: {error.strerror}."
                    if isinstance(error, OSError)
                    else f"{file.path} {error}"
                )

    def start_near_end(self, counts: Callable[[Entry], bool], count: int, since: float) -> int:
        """Start somewhat before the last `count` entries that count, or before `since`.

        Ever longer stretches are tried, so the work is in proportion to what is kept. Returns how
        many entries too many lie ahead.
        """
        note, self._note = self._note, lambda _: None
        try:
            for file in reversed(self.parts):
                start, found = self._look_back(file, counts, count, since)
                if start is not None:
                    self._first_part, self._starts_within = file.name.part, start > 0
                    self._read_to[file.name.part] = start
                    self.is_cut = start > 0 or file is not self.parts[0]
                    return max(0, found - count)
                count -= found
        except (OSError, Unreadable):
            pass  # reading from the start will say so
        finally:
            self._note, self._time, self._last_noted = note, NO_TIME, None
        return 0

    def _look_back(
        self, file: StoredFile, counts: Callable[[Entry], bool], count: int, since: float
    ) -> tuple[int | None, int]:
        """Where to start in this part, or else None and how many of its entries count."""
        end = stored_text.size_of(file)
        length = _FIRST_LOOK if stored_text.is_as_written(file) else end
        if length < end:  # for the header's numbers
            deque(self._entries(file, 0, _FIRST_LOOK, False), maxlen=0)
        while True:
            start, found, is_early = max(0, end - length), 0, False
            self._time = NO_TIME
            for entry in self._entries(file, start, end, start > 0):
                found += counts(entry)
                if is_early := NO_TIME < entry.time < since - _DISORDER_SECONDS:
                    break
            if is_early or found >= count:
                return start, found
            if not start:
                return None, found
            length *= 4

    def _entries(self, file: StoredFile, start: int, end: int, is_within: bool) -> Iterator[Entry]:
        entry, size = None, 0
        more: list[str] = []
        self._rank = file.name.rank
        lines = stored_text.lines(file, start, end, self._chunk_size)
        if is_within:
            lines = dropwhile(lambda line: line.startswith(_CONTINUES), islice(lines, 1, None))
        line = "\n"
        try:
            for line in lines:
                if entry and line.startswith(_CONTINUES):
                    text = line[len(formats.CONTINUATION) :].removesuffix("\n")
                    if (size := size + len(text) + _LINE_COST) > formats.MAX_LINE:
                        yield _joined(entry, more)  # in pieces, to bound the memory
                        entry, size = entry._replace(text=text), 0
                    else:
                        more.append(text)
                    continue
                # A machine that loses power can leave zeros where its last writes should be.
                text = line.removesuffix("\n").lstrip("\ufeff").strip("\0")
                if not text or text.isspace():
                    continue
                if entry:
                    yield _joined(entry, more)
                    entry, size = None, 0
                entry = self._parse(text, file)
        except (OSError, Unreadable):
            if entry:
                yield _joined(entry, more)
            raise
        if not line.endswith("\n") and line.strip("\0 \t"):
            self._note(
                f"{file.path} ends in the middle of a line, so its last record may be cut short."
            )
        if entry:
            yield _joined(entry, more)

    def _parse(self, line: str, file: StoredFile) -> Entry | None:
        try:
            if found := _TEXT_RECORD(line):
                if not file.name.token:
                    self._rank = None if found[4] == "?" else int(found[4])
                number = formats.LEVEL_NUMBERS.get(found[2]) or int(found[3])
                return self._entry(found[1], found[2], number, line[found.end() :])
            if line.startswith(formats.HEADER):
                self._read_header(line)
                return None
            if line.lstrip().startswith("{"):
                fields = json.loads(line)
                if not file.name.token:
                    self._rank = _number(fields.get("rank"))
                entry = self._from_json(fields)
                return entry._replace(json=line) if self.keeps_json else entry
        except (KeyError, OverflowError, RecursionError, TypeError, ValueError):
            pass
        if file is not self._last_noted:
            self._last_noted = file
            self._note(f"{file.path} has lines in no known format. They are shown with level '?'.")
        return Entry(self._time, self._rank, self._local_rank, self.world_size, "?", None, line)

    def _entry(self, time: str, level: str, levelno: int, text: str) -> Entry:
        self._time = self._timestamps.parse(time)
        return Entry(
            self._time, self._rank, self._local_rank, self.world_size, level, levelno, text
        )

    def _read_header(self, line: str) -> None:
        fields = {key: int(value) for key, value in re.findall(r" (\w+)=([0-9]{1,9})\b", line)}
        self._read_common(fields)

    def _read_common(self, fields: dict[str, Any]) -> None:
        if fields["version"] > formats.VERSION:
            raise Unreadable(
                f"has format version {fields['version']}, and this release reads version "
                f"{formats.VERSION}. Upgrade compile-safe-log to read it."
            )
        self._local_rank = _number(fields.get("local_rank"))
        self.world_size = _number(fields.get("world_size"))

    def _from_json(self, fields: dict[str, Any]) -> Entry:
        self._read_common(fields)
        time, levelno = fields["time"], int(fields["levelno"])
        if not _IS_TIME(time):  # a tool has rewritten the line
            time = _in_utc(time)
        line = _number(fields["line"]) or fields["line"]
        origin = f"{fields['logger']} {os.path.basename(fields['file'])}:{line}"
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
