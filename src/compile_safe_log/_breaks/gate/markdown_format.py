"""A verdict and its report as GitHub's Markdown, for a job summary."""

from __future__ import annotations

import re
from collections.abc import Iterable

from compile_safe_log._breaks.gate.verdict import Verdict
from compile_safe_log._breaks.sections import Section
from compile_safe_log._terminal import printable


def render(verdict: Verdict) -> list[str]:
    job = verdict.job
    # Even these sentences hold the names of the user's files and functions.
    sentences = [job.headline(), *verdict.failures, *verdict.notes]
    lines = [f"## Graph breaks{': failed' if verdict.failures else ''}", ""]
    lines += ["```text", *(f"- {printable(sentence)}" for sentence in sentences), "```"]
    for section in (*verdict.changes(), *job.sections()):
        lines += ["", f"### {section.title}", "", *_table(section)]
    return lines


def _table(section: Section) -> list[str]:
    has_notes = any(row.notes for row in section.rows)
    header = [*(section.header or [""] * len(section.rows[0].cells)), *["notes"] * has_notes]
    lines = [_row(header), _row("---" for _ in header)]
    for cells, notes in section.rows:
        remarks = "<br>".join(f"{label} {_code(note)}" for label, note in notes)
        lines.append(_row([*map(_code, cells), *[remarks] * has_notes]))
    return lines


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _code(text: str) -> str:
    """Only in a code span is nothing a tag, a link, a mention or an emoji."""
    text = printable(text).strip().replace("|", r"\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " * ("`" in text)
    return f"{fence}{pad}{text}{pad}{fence}" if text else ""
