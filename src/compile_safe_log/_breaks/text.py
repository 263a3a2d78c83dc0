"""A report as a table for people."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import TextIO

from compile_safe_log._breaks.counts import Counts
from compile_safe_log._breaks.entries import CallSite, Entry, FrameEvent, GraphBreak
from compile_safe_log._terminal import printable

NOTHING_COMPILED = (
    "Nothing was compiled, so nothing could be counted. Is torch.compile called, and not turned "
    "off by TORCHDYNAMO_DISABLE? If the code was compiled earlier, call torch.compiler.reset()."
)
BOLD, RED, GREEN, YELLOW = "1", "31", "32", "33"
_LONGEST_QUOTE = 160


def wants_colour(stream: TextIO) -> bool:
    return not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb" and stream.isatty()


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def paint(text: str, style: str, colour: bool) -> str:
    return f"\x1b[{style}m{text}\x1b[0m" if colour else text


def render(
    report: Counts,
    *,
    colour: bool = False,
    seen_in: Callable[[GraphBreak], str] | None = None,
) -> str:
    if report.nothing_compiled:
        headline = paint(NOTHING_COMPILED, YELLOW, colour)
    else:
        headline = paint(summary(report), YELLOW if report.breaks else GREEN, colour)
    sections = {
        "Graph breaks": break_table(report.breaks, seen_in),
        "Fell back to eager": _frame_table(report.fallbacks),
        "Compiled without compile_safe_log": _frame_table(report.package_faults),
        "Recompiled": _frame_table(report.recompilations),
        "Deferred": _call_table(report.deferred),
        "Dropped": _call_table(report.dropped),
    }
    return "\n\n".join([headline, *titled(sections, colour)])


def titled(sections: dict[str, list[str]], colour: bool) -> list[str]:
    """One block of text for each section that has any lines."""
    return [
        "\n".join([paint(title, BOLD, colour), *(f"  {line}" for line in lines)])
        for title, lines in sections.items()
        if lines
    ]


def summary(report: Counts) -> str:
    breaks = counted(len(report.breaks), "graph break")
    if report.breaks:
        breaks += f" ({len(report.logging_breaks)} from logging)"
    recompilations = counted(sum(item.count for item in report.recompilations), "recompilation")
    parts = [counted(report.graphs, "graph"), breaks, recompilations]
    if frames := frames_left_to_eager(report):
        parts.append(f"{counted(frames, 'frame')} left to eager")
    return ", ".join(parts)


def frames_left_to_eager(report: Counts) -> int:
    return len({(item.filename, item.lineno, item.function) for item in report.fallbacks})


def break_table(
    breaks: Sequence[GraphBreak],
    seen_in: Callable[[GraphBreak], str] | None = None,
    *,
    brief: bool = False,
) -> list[str]:
    if not breaks:
        return []
    header = ["line", "function", "count", "kind", *(["seen in"] if seen_in else []), "source"]
    rows = [
        [
            *_place(item),
            str(item.count),
            "logging" if item.is_logging else "other",
            *([seen_in(item)] if seen_in else []),
            _quote(item.source),
        ]
        for item in breaks
    ]
    heading, *lines = table([header, *rows])
    result = [heading]
    for item, line in zip(breaks, lines, strict=True):
        notes = {"PyTorch:": _quote(item.reason), "Why:": item.why, "Fix:": item.advice}
        result.append(line)
        if not brief:
            result += [f"    {label:9}{printable(note)}" for label, note in notes.items() if note]
    return result


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(_pad, row, widths)).rstrip() for row in cells]


def _pad(cell: str, width: int) -> str:
    return cell + " " * (width - _width(cell))


def _width(cell: str) -> int:
    """Columns on a terminal: an accent takes none, and a Chinese character two."""
    shown = (char for char in cell if not unicodedata.combining(char))
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in shown)


def _frame_table(events: Sequence[FrameEvent]) -> list[str]:
    rows = [[*_place(item), str(item.count), _quote(item.cause)] for item in events]
    return table([["line", "function", "count", "cause"], *rows]) if rows else []


def _call_table(sites: Sequence[CallSite]) -> list[str]:
    rows = [[*_place(item), item.callee] for item in sites]
    return table([["line", "function", "call"], *rows]) if rows else []


def _place(entry: Entry) -> tuple[str, str]:
    path = re.sub(r".*[/\\](site|dist)-packages[/\\]", "", entry.filename)
    return f"{path.removeprefix(os.getcwd() + os.sep)}:{entry.lineno}", entry.function


def _quote(text: str) -> str:
    line = text.strip().partition("\n")[0]
    return line if len(line) <= _LONGEST_QUOTE else line[: _LONGEST_QUOTE - 3] + "..."
