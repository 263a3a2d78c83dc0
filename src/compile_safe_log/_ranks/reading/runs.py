"""Find a run's files, in a log folder and in its archive."""

from __future__ import annotations

import contextlib
import os
from bisect import bisect_left
from collections.abc import Iterable
from os.path import join
from typing import BinaryIO, NamedTuple

from compile_safe_log._ranks.file_names import FileName, Suffix, archive_name, archived_run
from compile_safe_log._settings.ranks import parse_count, refuse_url
from compile_safe_log._settings.values import SettingError, unquote

_WHAT = {"log": "log files", "ring": "flight recorder files"}
_HINT = {
    "log": "Name the folder given to setup_logging() or --log-dir.",
    "ring": "Turn the recorder on with setup_logging(..., flight_recorder=N) or --flight-recorder.",
}


class StoredFile:
    """A file that its writer may rename, or a new launch archive, while it is being read."""

    def __init__(self, directory: str, name: FileName, actual_name: str | None = None) -> None:
        self.name = name
        self.path = join(directory, actual_name or str(name))
        self.is_compressed = self.path.lower().endswith(".gz")
        self._directory = directory

    def open(self) -> BinaryIO:
        try:
            return open(self.path, "rb")
        except FileNotFoundError:
            homes = self._directory, join(self._directory, archive_name(self.name.run))
            found = {
                name: join(home, actual)
                for home in homes
                for name, actual in _list(home).items()
                if name[1:] == self.name[1:]  # all but the rank
                and actual.endswith(".gz") == self.is_compressed
            }
            if self.name not in found and len(found) != 1:
                raise
            self.path = found.get(self.name) or found.popitem()[1]
            return open(self.path, "rb")


class Run(NamedTuple):
    number: int
    files: list[StoredFile]
    unarchived: list[int]  # other runs with files in the folder itself


def _list(directory: str) -> dict[FileName, str]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return _files_in(os.listdir(directory))
    return {}


def _files_in(names: list[str]) -> dict[FileName, str]:
    """Each with its name on disk. Beside its compressed copy, a log itself is the one to read."""
    return {
        parsed: name
        for name in sorted(names, reverse=True)
        if (parsed := FileName.parse(name[:-3] if name.endswith(".log.gz") else name))
    }


def parse_run(text: str) -> int | None:
    """Read 2, "run2" or "run_2". None is the latest."""
    word = unquote(text).lower().rstrip("/")
    if word in ("latest", "last"):
        return None
    try:
        return parse_count("--run", word.removeprefix("run").removeprefix("_"))
    except SettingError:
        raise SettingError(f'--run={text!r} is not a run. Use its number, or "latest".') from None


def single_file(path: str, *, with_later_parts: bool) -> Run:
    """A log under any name. One that has no name of ours gives its rank in its lines."""
    directory, actual = os.path.split(path)
    name = next(iter(_files_in([actual])), FileName(None, 0, "", 0, "log"))
    if name.suffix != "log":
        raise SettingError(f"{path!r} is a flight recorder's file. Give its folder to `diagnose`.")
    siblings = _list(directory or ".") if with_later_parts and name.token else {}
    files = [
        StoredFile(directory or ".", other, other_actual)
        for other, other_actual in siblings.items()
        if other._replace(rank=name.rank, part=name.part) == name and other.part >= name.part
    ]
    return Run(name.run, files or [StoredFile(directory, name, actual)], [])


def find_run(directory: str, number: int | None, suffix: Suffix) -> Run:
    """The run with this number, or the latest."""
    refuse_url("DIR", directory)
    directory = os.path.expanduser(directory)
    try:
        names = os.listdir(directory)
        here = _files_in(names)
        live = {file.run for file in here}
        archived = {run for name in names if (run := archived_run(name)) is not None}
        if number is None:
            number = max(live or archived, default=None)
        if number is None:
            raise SettingError(f"{directory!r} holds no {_WHAT[suffix]}. {_HINT[suffix]}")
        # The archive is listed second, so a file that moves in between is seen at least once.
        archive = join(directory, archive_name(number))
        listings = ((directory, here), (archive, _list(archive)))
    except OSError as error:
        raise SettingError(
            f"cannot read the folder {directory!r}: {error.strerror}. {_HINT['log']}"
        ) from error
    if number not in live | archived:
        known = describe_numbers(sorted(live | archived)) or "none"
        raise SettingError(f"{directory!r} has no run {number}. Its runs are: {known}.")
    files = {
        name: StoredFile(home, name, actual)
        for home, listing in listings
        for name, actual in listing.items()
        if name.run == number and name.suffix == suffix
    }
    if not files:
        raise SettingError(f"run {number} in {directory!r} has no {_WHAT[suffix]}. {_HINT[suffix]}")
    ordered = sorted(files.values(), key=lambda file: (rank_order(file.name.rank), file.name[1:]))
    return Run(number, ordered, sorted(live - {number}))


def rank_order(rank: int | None) -> tuple[bool, int]:
    return rank is None, rank or 0


def describe_numbers(numbers: list[int]) -> str:
    """Sorted numbers as "0,2-5"."""
    spans: list[list[int]] = []
    for number in numbers:
        if spans and number <= spans[-1][1] + 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)


def describe_absent(wanted: Iterable[range], present: list[int]) -> str:
    """As "2-3,7", the wanted ranks that are not among the sorted `present`, however many."""
    gaps, start = [], 0
    for ranks in sorted(wanted, key=lambda ranks: ranks.start):
        start = max(start, ranks.start)
        inside = present[bisect_left(present, start) : bisect_left(present, ranks.stop)]
        for stop in (*inside, ranks.stop):
            if stop > start:
                gaps.append(str(start) if stop == start + 1 else f"{start}-{stop - 1}")
            start = max(start, min(stop + 1, ranks.stop))
    return ",".join(gaps)


def describe_ranks(ranks: list[int]) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {describe_numbers(sorted(ranks))}"
