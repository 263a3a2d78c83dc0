"""A report as a table for people."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TextIO

from compile_safe_log._breaks import sections
from compile_safe_log._breaks.counts import Counts
from compile_safe_log._breaks.sections import Section
from compile_safe_log._terminal import printable

BOLD, RED, GREEN, YELLOW = "1", "31", "32", "33"


def wants_colour(stream: TextIO) -> bool:
    return not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb" and stream.isatty()


def paint(text: str, style: str, colour: bool) -> str:
    return f"\x1b[{style}m{text}\x1b[0m" if colour else text


def render(report: Counts) -> str:
    return "\n\n".join([sections.headline(report), *blocks(sections.of_report(report), False)])


def blocks(tables: Iterable[Section], colour: bool) -> list[str]:
    return titled({section.title: _lines(section) for section in tables if section.rows}, colour)


def titled(texts: dict[str, list[str]], colour: bool) -> list[str]:
    """One block of text for each section that has any lines."""
    return [
        "\n".join([paint(title, BOLD, colour), *(f"  {line}" for line in lines)])
        for title, lines in texts.items()
        if lines
    ]


def _lines(section: Section) -> list[str]:
    rows = [sections.Row(section.header), *section.rows] if section.header else section.rows
    lines = []
    for row, line in zip(rows, table([row.cells for row in rows]), strict=True):
        lines += [line, *(f"    {label:9}{printable(note)}" for label, note in row.notes)]
    return lines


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
