"""A report as tables in a notebook."""

from __future__ import annotations

import html

from compile_safe_log._breaks import sections
from compile_safe_log._breaks.counts import Counts
from compile_safe_log._terminal import printable

_LEFT = 'style="text-align: left"'  # Jupyter aligns cells to the right


def render(report: Counts) -> str:
    tables = map(_table, sections.of_report(report))
    return "\n".join([f"<p>{html.escape(sections.headline(report))}</p>", *tables])


def _table(section: sections.Section) -> str:
    rows = ["".join(f"<th {_LEFT}>{name}</th>" for name in section.header)]
    for cells, notes in section.rows:
        rows.append("".join(f"<td {_LEFT}>{_code(cell)}</td>" for cell in cells))
        if notes:
            remarks = "<br/>".join(f"{label} {_code(note)}" for label, note in notes)
            rows.append(f'<td></td><td colspan="{len(cells) - 1}" {_LEFT}>{remarks}</td>')
    body = "".join(f"<tr>{row}</tr>\n" for row in rows if row)
    return f"<h4>{section.title}</h4>\n<table>\n{body}</table>"


def _code(text: str) -> str:
    """In a code element, a notebook does not take `$x$` for a formula."""
    return f"<code>{html.escape(printable(text))}</code>"
