"""Merge the logs of a run by time, and show a line that many ranks share once."""

from __future__ import annotations

import heapq
import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from compile_safe_log._ranks import formats
from compile_safe_log._ranks.reading.log_reader import NO_TIME, Entry, LogReader
from compile_safe_log._ranks.reading.runs import StoredFile, describe_ranks

_ORIGIN = re.compile(r"(\S*) (.{0,300}?):([0-9]{1,9}): ").match

_READ_BUDGET = 16 << 20  # bytes, over all files

# How long a line waits for the other ranks' copies, and how much may wait at once.
_WINDOW_SECONDS = 30.0
_WINDOW_BYTES = 32 << 20
_LINE_BYTES, _COPY_BYTES = 1500, 100  # roughly what Python needs for each, besides the text


def by_process(files: list[StoredFile]) -> dict[tuple[int | None, str], list[StoredFile]]:
    parts: dict[tuple[int | None, str], list[StoredFile]] = {}
    for file in sorted(files, key=lambda file: file.name.part):
        parts.setdefault((file.name.rank, file.name.token), []).append(file)
    return parts


def chunk_size(logs: int) -> int:
    return max(2048, min(65536, _READ_BUDGET // max(1, logs)))


def open_logs(files: list[StoredFile], note: Callable[[str], None]) -> list[LogReader]:
    logs = by_process(files).values()
    return [LogReader(parts, chunk_size(len(logs)), note) for parts in logs]


def by_time(logs: Iterable[Iterable[Entry]]) -> Iterator[Entry]:
    return heapq.merge(*logs, key=attrgetter("time"))


@dataclass(slots=True)
class Line:
    """An entry, and the ranks that logged the same."""

    entry: Entry
    ranks: list[int]
    last_time: float
    position: int = 0

    @classmethod
    def of(cls, entry: Entry) -> Line:
        return cls(entry, [] if entry.rank is None else [entry.rank], entry.time)


@dataclass(slots=True)
class _Repeats:
    """The waiting lines that have one text. A rank's nth copy belongs to the nth of them."""

    lines: deque[Line] = field(default_factory=deque)
    released: int = 0
    next_of_rank: dict[int, int] = field(default_factory=dict)


def collapse(entries: Iterable[Entry], *, is_cut: bool = False) -> Iterator[Line]:
    """A shared line stands where its first copy does. One rank's repeats are never merged.

    Logs that are cut start at different copies of a repeated line. There a copy passes over the
    lines that stand before one which its rank has joined already.
    """
    reached: dict[int, int] = {}
    waiting: deque[Line] = deque()
    by_text: dict[tuple[str, str], _Repeats] = {}
    size = 0
    for position, entry in enumerate(entries):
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
        if is_cut and repeats.released + len(repeats.lines) > 1:
            passed = reached.get(entry.rank, 0)
            while index < len(repeats.lines) and repeats.lines[index].position < passed:
                index += 1
        repeats.next_of_rank[entry.rank] = repeats.released + index + 1
        size += _COPY_BYTES
        if index < len(repeats.lines):
            line = repeats.lines[index]
            line.ranks.append(entry.rank)
            line.last_time = entry.time
            reached[entry.rank] = reached[line.ranks[0]] = line.position
        else:
            line = Line(entry, [entry.rank], entry.time, position)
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


def render_json(entries: Iterable[Entry]) -> Iterator[str]:
    """With the keys of a JSON log, as far as the entry has them."""
    timestamps = formats.Timestamps()
    for entry in entries:
        origin = _ORIGIN(entry.text) if entry.levelno is not None else None
        fields = {
            "version": formats.VERSION,
            "time": None,
            "level": entry.level.partition("(")[0],
            "levelno": entry.levelno,
            "rank": None,
            "local_rank": entry.local_rank,
            "world_size": entry.world_size,
            "logger": origin and origin[1],
            "file": origin and origin[2],
            "line": origin and int(origin[3]),
            "message": entry.text[origin.end() :] if origin else entry.text,
            **(json.loads(entry.json, parse_constant=str) if entry.json else {}),
        }
        fields["time"] = None if entry.time == NO_TIME else timestamps.format(entry.time)
        fields["rank"] = entry.rank
        yield json.dumps(fields)
