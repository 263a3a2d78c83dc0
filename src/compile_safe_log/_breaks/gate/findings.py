"""What a gate is about: each break and each function left to eager, under a key that lasts."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from compile_safe_log._breaks import places
from compile_safe_log._breaks.counts import Counts
from compile_safe_log._breaks.entries import FrameEvent, GraphBreak

BREAK, FALLBACK, RECOMPILE_LIMIT = "break", "fallback", "recompile-limit"
TITLES = {BREAK: "Graph break", FALLBACK: "Left to eager", RECOMPILE_LIMIT: "Recompile limit"}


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


def findings_in(report: Counts) -> list[Finding]:
    """Functions first, once each however many of their frames fell back; then lines."""
    root = places.project_root()

    def key(entry: GraphBreak | FrameEvent, kind: str, source: str = "") -> Key:
        path = entry.path or places.relative_path(entry.filename, root)
        return Key(path, entry.qualname or entry.function, kind, source).tidied()

    functions: dict[Key, FrameEvent] = {}
    for event in sorted(report.fallbacks, key=lambda item: (item.filename, item.lineno)):
        kind = RECOMPILE_LIMIT if event.cause.startswith("the recompile limit") else FALLBACK
        functions.setdefault(key(event, kind), event)
    lines = sorted(report.breaks, key=lambda item: (item.filename, item.lineno))
    return [
        *(Finding(*pair) for pair in functions.items()),
        *(Finding(key(item, BREAK, item.source), item) for item in lines),
    ]


def compare(found: Sequence[Finding], known: Iterable[Key]) -> tuple[list[Finding], list[Key]]:
    """The findings that no key accounts for, and the keys left over. A key serves only once."""
    unused: dict[tuple[str, ...], list[Key]] = collections.defaultdict(list)
    for key in known:
        unused[_likeness(key)].append(key)
    new = list(found)
    for matches in (Key.__eq__, _is_same_place):
        candidates, new = new, []
        for finding in candidates:
            keys = unused[_likeness(finding.key)]
            if match := next((key for key in keys if matches(key, finding.key)), None):
                keys.remove(match)
            else:
                new.append(finding)
    return new, sorted(key for keys in unused.values() for key in keys)


def _likeness(key: Key) -> tuple[str, ...]:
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
