"""Merge the logs of a run by time, and show a line that many ranks share once."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from compile_safe_log._ranks import formats
from compile_safe_log._ranks.reading.log_reader import NO_TIME, Entry, LogReader
from compile_safe_log._ranks.reading.runs import StoredFile, describe_ranks

_READ_BUDGET = 16 << 20  # bytes, over all files

# How long a line waits for the other ranks' copies, and how much may wait at once.
_WINDOW_SECONDS = 30.0
_WINDOW_BYTES = 32 << 20
_LINE_BYTES, _COPY_BYTES = 1500, 100  # roughly what Python needs for each, besides the text


def open_logs(files: list[StoredFile], note: Callable[[str], None]) -> list[LogReader]:
    by_process: dict[tuple[int | None, str], list[StoredFile]] = {}
    for file in sorted(files, key=lambda file: file.name.part):
        by_process.setdefault((file.name.rank, file.name.token), []).append(file)
    chunk_size = max(4096, min(65536, _READ_BUDGET // max(1, len(by_process))))
    return [LogReader(parts, chunk_size, note) for parts in by_process.values()]


def by_time(logs: Iterable[Iterable[Entry]]) -> Iterator[Entry]:
    return heapq.merge(*logs, key=attrgetter("time"))


@dataclass(slots=True)
class Line:
    """An entry, and the ranks that logged the same."""

    entry: Entry
    ranks: list[int]
    last_time: float

    @classmethod
    def of(cls, entry: Entry) -> Line:
        return cls(entry, [] if entry.rank is None else [entry.rank], entry.time)


@dataclass(slots=True)
class _Repeats:
    """The waiting lines that have one text. A rank's nth copy belongs to the nth of them."""

    lines: deque[Line] = field(default_factory=deque)
    released: int = 0
    next_of_rank: dict[int, int] = field(default_factory=dict)


def collapse(entries: Iterable[Entry]) -> Iterator[Line]:
    """A shared line stands where its first copy does. One rank's repeats are never merged."""
    waiting: deque[Line] = deque()
    by_text: dict[tuple[str, str], _Repeats] = {}
    size = 0
    for entry in entries:
        while waiting and (
            size > _WINDOW_BYTES or entry.time - waiting[0].entry.time > _WINDOW_SECONDS
        ):
            line = waiting.popleft()
            size -= _LINE_BYTES + len(line.entry.text) + _COPY_BYTES * len(line.ranks)
            if line.ranks:
                key = line.entry.level, line.entry.text
                repeats = by_text[key]
                repeats.lines.popleft()
                repeats.released += 1
                if not repeats.lines:
                    del by_text[key]
            yield line
        if entry.rank is None:
            waiting.append(Line.of(entry))
            size += _LINE_BYTES + len(entry.text)
            continue
        key = entry.level, entry.text
        repeats = by_text.get(key) or by_text.setdefault(key, _Repeats())
        index = max(repeats.next_of_rank.get(entry.rank, 0) - repeats.released, 0)
        repeats.next_of_rank[entry.rank] = repeats.released + index + 1
        size += _COPY_BYTES
        if index < len(repeats.lines):
            line = repeats.lines[index]
            line.ranks.append(entry.rank)
            line.last_time = entry.time
        else:
            line = Line.of(entry)
            repeats.lines.append(line)
            waiting.append(line)
            size += _LINE_BYTES + len(entry.text)
    yield from waiting


def render(lines: Iterable[Line]) -> Iterator[str]:
    timestamps = formats.Timestamps()
    for line in lines:
        entry = line.entry
        if len(line.ranks) > 1:
            spread = line.last_time - entry.time
            who = describe_ranks(line.ranks) + (f" over {spread:.0f}s" if spread >= 1 else "")
        else:
            who = f"rank {formats.number_label(entry.rank)}"
        time = "?" if entry.time == NO_TIME else timestamps.format(entry.time)
        yield f"{time} {entry.level} [{who}] {formats.fold(entry.text)}"
