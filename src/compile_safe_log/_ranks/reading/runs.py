"""Find a run's files, in a log folder and in its archive."""

from __future__ import annotations

import contextlib
import os
from os.path import join
from typing import BinaryIO, NamedTuple

from compile_safe_log._ranks.file_names import (
    FileName,
    Suffix,
    archive_name,
    archived_run,
    files_in,
)
from compile_safe_log._settings.ranks import parse_count
from compile_safe_log._settings.values import SettingError, unquote

_WHAT = {"log": "log files", "ring": "flight recorder files"}
_HINT = {
    "log": "Name the folder given to setup_logging() or --log-dir.",
    "ring": "Turn the recorder on with setup_logging(..., flight_recorder=N) or --flight-recorder.",
}


class StoredFile:
    """A file that its writer may rename, or a new launch archive, while it is being read."""

    def __init__(self, directory: str, name: FileName) -> None:
        self.name = name
        self.path = join(directory, str(name))
        self._directory = directory

    def open(self) -> BinaryIO:
        try:
            return open(self.path, "rb")
        except FileNotFoundError:
            homes = self._directory, join(self._directory, archive_name(self.name.run))
            found = {
                name: join(home, str(name))
                for home in homes
                for name in _list(home)
                if name[1:] == self.name[1:]  # all but the rank
            }
            if self.name not in found and len(found) != 1:
                raise
            self.path = found.get(self.name) or found.popitem()[1]
            return open(self.path, "rb")


class Run(NamedTuple):
    number: int
    files: list[StoredFile]
    unarchived: list[int]  # other runs with files in the folder itself


def _list(directory: str) -> list[FileName]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return files_in(os.listdir(directory))
    return []


def parse_run(text: str) -> int:
    """Read 2, "run2" or "run_2"."""
    return parse_count("--run", unquote(text).rstrip("/").removeprefix("run").removeprefix("_"))


def find_run(directory: str, number: int | None, suffix: Suffix) -> Run:
    """The run with this number, or the latest."""
    directory = os.path.expanduser(directory)
    try:
        names = os.listdir(directory)
        here = files_in(names)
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
        name: StoredFile(home, name)
        for home, listing in listings
        for name in listing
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


def describe_ranks(ranks: list[int]) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {describe_numbers(sorted(ranks))}"
