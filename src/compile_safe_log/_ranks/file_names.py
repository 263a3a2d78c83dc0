"""The names of the package's files in a log folder."""

from __future__ import annotations

import os
import re
from typing import Literal, NamedTuple

Suffix = Literal["log", "ring"]

_NUMBER = "0|[1-9][0-9]{0,8}"
_FILE = re.compile(
    rf"rank(X|{_NUMBER})\.run({_NUMBER})\.([\w-]+)(?:\.([1-9][0-9]{{0,8}}))?\.(log|ring)", re.ASCII
)
_OWN_TOKEN = re.compile("[0-9a-f]{12}")
_ARCHIVE = re.compile(rf"run_({_NUMBER})")


class FileName(NamedTuple):
    """`rank<r>.run<n>.<token>[.<part>].<suffix>`, with `X` for a rank that is not known."""

    rank: int | None
    run: int
    token: str
    part: int
    suffix: str

    def __str__(self) -> str:
        rank = "X" if self.rank is None else self.rank
        part = f".{self.part}" if self.part else ""
        return f"rank{rank}.run{self.run}.{self.token}{part}.{self.suffix}"

    @classmethod
    def parse(cls, name: str) -> FileName | None:
        found = _FILE.fullmatch(name)
        if not found:
            return None
        rank = None if found[1] == "X" else int(found[1])
        return cls(rank, int(found[2]), found[3], int(found[4] or 0), found[5])


def new_token() -> str:
    return os.urandom(6).hex()  # not `random`, which scripts seed alike on every rank


def archive_name(run: int) -> str:
    return f"run_{run}"


def archived_run(name: str) -> int | None:
    found = _ARCHIVE.fullmatch(name)
    return int(found[1]) if found else None


def own_files_in(names: list[str]) -> list[FileName]:
    """The files that the package has named, and so may move."""
    parsed = map(FileName.parse, names)
    return [file for file in parsed if file and _OWN_TOKEN.fullmatch(file.token)]
