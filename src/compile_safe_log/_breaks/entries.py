"""The rows of a report. Field names are part of the JSON format."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar


@dataclasses.dataclass(frozen=True, kw_only=True)
class Entry:
    filename: str
    lineno: int
    function: str
    count: int = 1

    def _key(self) -> Hashable:
        """Entries with one key are one row."""
        return self.filename, self.lineno

    def _detail(self) -> int:
        """Of entries with one key, the first that says the most is kept."""
        return 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlacedEntry(Entry):
    """It also has the names by which a baseline knows it. They follow from the other fields."""

    path: str = dataclasses.field(default="", compare=False)
    """Relative to the project, or to site-packages."""
    qualname: str = dataclasses.field(default="", compare=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GraphBreak(PlacedEntry):
    """A source line that broke the graph. `count` is how many compilations it interrupted."""

    source: str
    reason: str
    is_logging: bool = False
    """In a log call, `print` or `warnings.warn`, or in a value or a test that only one needs."""
    why: str = ""
    """Why a log call was left to PyTorch, or the line of a logging branch that does more."""
    advice: str = ""

    def _detail(self) -> int:
        is_vague = self.why in ("", IN_ARGUMENTS, IN_TEST, NOT_HANDLED)
        return self.is_logging + (not is_vague)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FrameEvent(PlacedEntry):
    """A frame that was compiled again, fell back to eager, or was compiled without this package."""

    cause: str
    is_logging: bool = False
    """Of a recompilation: what changed is read only by a log call, or by the test around one."""
    advice: str = ""

    def _key(self) -> Hashable:
        return self.filename, self.lineno, self.function, self.cause


@dataclasses.dataclass(frozen=True, kw_only=True)
class CallSite(Entry):
    """A log call that was deferred or dropped. `count` is how often it was traced, not run."""

    callee: str

    def _key(self) -> Hashable:
        return self.filename, self.lineno, self.callee


# What can be said of a logging break when the package gave no reason of its own.
IN_ARGUMENTS = "PyTorch had to compute an argument of the log call outside the graph"
IN_TEST = "PyTorch had to compute the test around the log call outside the graph"
NOT_HANDLED = "compile_safe_log does not know this kind of log call"

EntryT = TypeVar("EntryT", bound=Entry)


def combine(
    entries: Iterable[EntryT], add: Callable[[int, int], int] = operator.add
) -> list[EntryT]:
    """One entry for each key, in order of first appearance, with the counts added up."""
    rows: dict[Hashable, EntryT] = {}
    for entry in entries:
        if known := rows.get(entry._key()):
            best = entry if entry._detail() > known._detail() else known
            entry = dataclasses.replace(best, count=add(known.count, entry.count))
        rows[entry._key()] = entry
    return list(rows.values())
