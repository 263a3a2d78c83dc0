"""A finding, and the words that all kinds of them share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from compile_safe_log._ranks.reading.runs import describe_ranks
from compile_safe_log._recorder.diagnosis.process import Process
from compile_safe_log._recorder.places import Sighting, Waiting


class Finding(NamedTuple):
    kind: str
    ranks: list[int]
    message: str
    span: str | None = None
    seconds: float | None = None


def duration(seconds: float) -> str:
    seconds = max(seconds, 0.0)
    if seconds < 1:
        return f"{seconds * 1000:.1f}ms"
    if seconds < 120:
        return f"{seconds:.1f}s"
    return f"{seconds / 60:.0f}min" if seconds < 7200 else f"{seconds / 3600:.1f}h"


def whole_seconds(seconds: float) -> str:
    """The watch looks once a second."""
    return f"{seconds:.0f}s" if seconds < 120 else duration(seconds)


def group(ranks: Iterable[Process], key: Callable[[Process], object]) -> list[list[Process]]:
    groups: defaultdict[object, list[Process]] = defaultdict(list)
    for each in ranks:
        groups[key(each)].append(each)
    return list(groups.values())


def numbers(ranks: list[Process]) -> list[int]:
    return sorted(each.rank for each in ranks)


def who(ranks: list[Process], one: str = "", many: str = "") -> str:
    verb = one if len(ranks) == 1 else many
    return f"{describe_ranks(numbers(ranks))} {verb}".rstrip()


def where(sighting: Sighting) -> str:
    """Such as "load_batch (data.py:88)", or "all_reduce (train.py:120)" for a call made there."""
    _, own, inner, activity = sighting.place
    if own is None:
        return "code that has no Python frame"
    text = f"{activity.call or own.function} ({own.file}:{sighting.line})"
    if inner is not None and activity.waiting != Waiting.YES:
        text += f", inside {inner.function} ({inner.file}{f':{inner.line}' * bool(inner.line)})"
    return text
