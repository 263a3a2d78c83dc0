"""What a gate is about: each break, fallback and recompilation, under a key that lasts."""

from __future__ import annotations

import collections
import dataclasses
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from compile_safe_log._breaks import places
from compile_safe_log._breaks.counts import Counts
from compile_safe_log._breaks.entries import FrameEvent, GraphBreak
from compile_safe_log._breaks.sections import counted

BREAK, FALLBACK, RECOMPILE_LIMIT = "break", "fallback", "recompile-limit"
RECOMPILATION = "recompilation"
TITLES = {
    BREAK: "Graph break",
    FALLBACK: "Left to eager",
    RECOMPILE_LIMIT: "Recompile limit",
    RECOMPILATION: "Recompilation",
}


class Key(NamedTuple):
    """An entry of a baseline. Field names are part of its format."""

    path: str
    function: str
    kind: str
    source: str = ""
    """The line that breaks. The other kinds are about a whole function."""

    def tidied(self) -> Key:
        return self._replace(source=" ".join(self.source.split()))


class Finding(NamedTuple):
    key: Key
    entry: GraphBreak | FrameEvent


def findings_in(report: Counts, members: Iterable[Counts] = ()) -> list[Finding]:
    """Return each function that fell back, each line that broke, and then each recompilation.

    A function counts as recompiled as often as in any one of `members`: the ranks, or the tests.
    """
    root = places.project_root()

    def key(entry: GraphBreak | FrameEvent, kind: str, source: str = "") -> Key:
        path = entry.path or places.relative_path(entry.filename, root)
        return Key(path, entry.qualname or entry.function, kind, source).tidied()

    functions: dict[Key, FrameEvent] = {}
    for event in sorted(report.fallbacks, key=lambda item: (item.filename, item.lineno)):
        kind = RECOMPILE_LIMIT if event.cause.startswith("the recompile limit") else FALLBACK
        functions.setdefault(key(event, kind), event)
    again: dict[Key, list[FrameEvent]] = {}
    for member in members:
        own = collections.defaultdict(list)
        for event in member.recompilations:
            own[key(event, RECOMPILATION)].append(event)
        for name, events in own.items():
            again[name] = max(again.get(name, []), events, key=_times)
    lines = sorted(report.breaks, key=lambda item: (item.filename, item.lineno))
    return [
        *(Finding(*pair) for pair in functions.items()),
        *(Finding(key(item, BREAK, item.source), item) for item in lines),
        *(each for name, events in again.items() for each in _recompilations(name, events)),
    ]


def _times(events: Iterable[FrameEvent]) -> int:
    return sum(event.count for event in events)


def _recompilations(key: Key, events: Sequence[FrameEvent]) -> list[Finding]:
    """Return equal findings, one for each recompilation, so that each needs an entry."""
    cause = f"{counted(_times(events), 'time')}, last cause: {events[-1].cause}"
    return [Finding(key, dataclasses.replace(events[-1], cause=cause))] * _times(events)


def compare(found: Sequence[Finding], known: Iterable[Key]) -> tuple[list[Finding], list[Key]]:
    """Return the findings that no key accounts for, and the keys left over. Each serves once."""
    unused: dict[tuple[str, ...], list[Key]] = collections.defaultdict(list)
    for key in known:
        unused[_likeness(key)].append(key)
    new = list(found)
    for matches in (Key.__eq__, _is_same_place):
        candidates, new = new, []
        for finding in candidates:
            keys, wanted = unused[_likeness(finding.key)], _composed(finding.key)
            if match := next((key for key in keys if matches(_composed(key), wanted)), None):
                keys.remove(match)
            else:
                new.append(finding)
    return new, sorted(key for keys in unused.values() for key in keys)


def _composed(key: Key) -> Key:
    """Spell each accent as one character: macOS may store a file's name with two."""
    return Key(*(unicodedata.normalize("NFC", field) for field in key))


def _likeness(key: Key) -> tuple[str, ...]:
    key = _composed(key)
    return key.kind, key.source, _parts(key.path)[-1], key.function.rpartition(".")[2]


def _is_same_place(one: Key, other: Key) -> bool:
    """One name may end the other: src/lib/model.py in a checkout is lib/model.py once installed."""
    pairs = (
        (_parts(one.path), _parts(other.path)),
        (one.function.split("."), other.function.split(".")),
    )
    return all(a[-len(b) :] == b or b[-len(a) :] == a for a, b in pairs)


def _parts(path: str) -> list[str]:
    return re.split(r"[/\\]", path)
