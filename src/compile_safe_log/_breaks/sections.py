"""What a report says, as titled tables. A format only lays them out, and escapes the cells."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from compile_safe_log._breaks.counts import Counts
from compile_safe_log._breaks.entries import CallSite, Entry, FrameEvent, GraphBreak
from compile_safe_log._breaks.places import without_site_packages
from compile_safe_log._settings.mode_rules import MODE

NOTHING_COMPILED = (
    "Nothing was compiled, so nothing could be counted. Is torch.compile called, and not turned "
    "off by TORCHDYNAMO_DISABLE? If the code was compiled earlier, call torch.compiler.reset()."
)
_LONGEST_QUOTE = 160


class Row(NamedTuple):
    cells: Sequence[str]
    notes: Sequence[tuple[str, str]] = ()
    """Labelled remarks, shown under the row."""


class Section(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Row]


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def headline(report: Counts) -> str:
    return NOTHING_COMPILED if report.nothing_compiled else summary(report)


def summary(report: Counts) -> str:
    breaks = counted(len(report.breaks), "graph break")
    if report.breaks:
        breaks += f" ({len(report.logging_breaks)} from logging)"
    recompilations = counted(report.times_recompiled, "recompilation")
    parts = [counted(report.graphs, "graph"), breaks, recompilations]
    if frames := report.frames_left_to_eager:
        parts.append(f"{counted(frames, 'frame')} left to eager")
    return ", ".join(parts)


def of_report(report: Counts, seen_in: Callable[[GraphBreak], str] | None = None) -> list[Section]:
    """Fallbacks come first: they cost the most, and they hide the breaks that follow them."""
    sections = [
        _of_frames("Fell back to eager", report.fallbacks),
        of_breaks("Graph breaks", report.breaks, seen_in),
        _of_frames("Compiled without compile_safe_log", report.package_faults),
        _of_frames("Recompiled", report.recompilations),
        _of_frames("Steps that ran again in eager code", report.second_runs),
        _of_calls("Deferred", report.deferred),
        _of_calls("Dropped", report.dropped),
        Section(
            f"Rules in {MODE} that are unknown and matched nothing",
            (),
            [Row([rule]) for rule in report.unmatched_rules],
        ),
    ]
    return [section for section in sections if section.rows]


def of_breaks(
    title: str,
    breaks: Sequence[GraphBreak],
    seen_in: Callable[[GraphBreak], str] | None = None,
    *,
    brief: bool = False,
) -> Section:
    header = ["line", "function", "count", "kind", *(["seen in"] if seen_in else []), "source"]
    rows = [
        Row(
            [
                *place(item),
                str(item.count),
                "logging" if item.is_logging else "other",
                *([seen_in(item)] if seen_in else []),
                quote(item.source),
            ],
            () if brief else notes_on(item),
        )
        for item in breaks
    ]
    return Section(title, header, rows)


def notes_on(item: GraphBreak) -> list[tuple[str, str]]:
    notes = {"PyTorch:": quote(item.reason), "Why:": item.why, "Fix:": item.advice}
    return [(label, note) for label, note in notes.items() if note]


def _of_frames(title: str, events: Sequence[FrameEvent]) -> Section:
    rows = [
        Row([*place(it), str(it.count), quote(it.cause)], [("Fix:", it.advice)] * bool(it.advice))
        for it in events
    ]
    return Section(title, ["line", "function", "count", "cause"], rows)


def _of_calls(title: str, sites: Sequence[CallSite]) -> Section:
    rows = [Row([*place(item), item.callee]) for item in sites]
    return Section(title, ["line", "function", "call"], rows)


def place(entry: Entry) -> tuple[str, str]:
    path = without_site_packages(entry.filename).removeprefix(os.getcwd() + os.sep)
    return f"{path}:{entry.lineno}", entry.function


def quote(text: str) -> str:
    line = text.strip().partition("\n")[0]
    return line if len(line) <= _LONGEST_QUOTE else line[: _LONGEST_QUOTE - 3] + "..."
