"""A verdict as the workflow commands that GitHub Actions turns into annotations."""

from __future__ import annotations

import re

from compile_safe_log._breaks import sections
from compile_safe_log._breaks.entries import GraphBreak
from compile_safe_log._breaks.gate.findings import TITLES, Finding
from compile_safe_log._breaks.gate.verdict import Verdict
from compile_safe_log._terminal import printable

# The runner takes a line for a command if it starts with the first, or holds the second anywhere.
_COMMAND_MARK = re.compile(r"(^[^\S\n]*:)(:)|(##)(\[)", re.MULTILINE)
_MOST_SHOWN = 10  # of each level, in one step


def render(verdict: Verdict, *, are_tolerated: bool) -> list[str]:
    """`are_tolerated`: a budget allows the findings, so they are only warnings."""
    level = "warning" if are_tolerated else "error"
    lines = [_annotation(level, finding) for finding in verdict.new]
    if not lines:  # a failure that has no line of code must still show
        lines = [f"::error title=Graph breaks::{_escape(cause)}" for cause in verdict.failures]
    elif (more := len(lines) - _MOST_SHOWN) > 0:
        lines.append(
            f"::notice title=Graph breaks::GitHub shows {_MOST_SHOWN} of these {len(lines)} "
            f"findings. See the job's log for {more} more."
        )
    return lines


def defuse(text: str) -> str:
    """Make the table safe for the job's log, where source text could read as a command."""
    return _COMMAND_MARK.sub(r"\1\3\\\2\4", text)


def _annotation(level: str, finding: Finding) -> str:
    key, entry = finding
    if isinstance(entry, GraphBreak):
        message = [sections.quote(entry.source), *map(" ".join, sections.notes_on(entry))]
    else:
        message = [sections.quote(entry.cause)]
    title = f"{TITLES[key.kind]} in {key.function}"
    place = f"file={_escape(key.path, ':,')},line={entry.lineno},title={_escape(title, ':,')}"
    return f"::{level} {place}::{'%0A'.join(map(_escape, message))}"


def _escape(text: str, separators: str = "") -> str:
    return re.sub(f"[%{separators}]", lambda found: f"%{ord(found[0]):X}", printable(text))
