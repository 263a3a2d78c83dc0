"""A report as versioned JSON. Readers ignore keys they do not know, so keys can be added."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from compile_safe_log._breaks.counts import Counts
from compile_safe_log._breaks.entries import CallSite, FrameEvent, GraphBreak

FORMAT = "compile-safe-log/graph-breaks"
VERSION = 1

_LISTS = {
    "breaks": GraphBreak,
    "recompilations": FrameEvent,
    "fallbacks": FrameEvent,
    "deferred": CallSite,
    "dropped": CallSite,
    "package_faults": FrameEvent,
    "second_runs": FrameEvent,
}
# Some tools drop nulls, and the first release did not write the others.
_OPTIONAL: dict[str, Any] = {
    "rank": None,
    "is_logging": False,
    "world_size": None,
    "package_faults": [],
    "second_runs": [],
    "unmatched_rules": [],
    "unfinished": False,
    "advice": "",
    "path": "",
    "qualname": "",
}
_KINDS: dict[str, tuple[tuple[type, ...], str]] = {
    "str": ((str,), "text"),
    "bool": ((bool,), "true or false"),
    "int": ((int,), "a whole number, 0 or more"),
    "int | None": ((int, type(None)), "a whole number, 0 or more, or null"),
    "list": ((list,), "a list"),
}
_AGAIN = "Write it again with `compile-safe-log run --json`."


class NotAReportError(ValueError):
    """Valid JSON that was never meant to be a report."""


def dumps(report: Counts) -> str:
    fields = {field.name: getattr(report, field.name) for field in dataclasses.fields(report)}
    document = {"format": FORMAT, "version": VERSION, **fields}
    return json.dumps(document, indent=2, default=vars) + "\n"


def read_fields(text: str | bytes) -> dict[str, Any]:
    document = _parse(text)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise NotAReportError(
            f'not a graph-break report: it lacks "format": "{FORMAT}". '
            "Use a file from `compile-safe-log run --json`."
        )
    version = _field(document, "version", "int")
    if version > VERSION:
        raise ValueError(
            f"the report has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade compile-safe-log."
        )
    lists: dict[str, Any] = {
        name: [
            _entry(kind, row, f"{name}[{index}].")
            for index, row in enumerate(_field(document, name, "list"))
        ]
        for name, kind in _LISTS.items()
    }
    return {
        "graphs": _field(document, "graphs", "int"),
        "rank": _field(document, "rank", "int | None"),
        "world_size": _field(document, "world_size", "int | None"),
        "unmatched_rules": list(map(str, _field(document, "unmatched_rules", "list"))),
        "unfinished": _field(document, "unfinished", "bool"),
        **lists,
    }


def _parse(text: str | bytes) -> Any:
    if not text.strip():
        raise ValueError(f"the report is empty. {_AGAIN}")
    try:
        # Given bytes, json finds the encoding: PowerShell saves UTF-16, Notepad may add a BOM.
        return json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the report is damaged, or not JSON ({error}). {_AGAIN}") from None


def _entry(kind: Any, row: Any, where: str) -> Any:
    row = row if isinstance(row, dict) else {}
    fields = dataclasses.fields(kind)
    return kind(**{field.name: _field(row, field.name, str(field.type), where) for field in fields})


def _field(row: dict[str, Any], name: str, kind: str, where: str = "") -> Any:
    if name not in row and name not in _OPTIONAL:
        raise ValueError(f"the report is damaged: {where}{name} is missing. {_AGAIN}")
    value = row.get(name, _OPTIONAL.get(name))
    if isinstance(value, float) and value.is_integer():  # JSON has one kind of number
        value = int(value)
    types, expected = _KINDS[kind]
    if type(value) not in types or (type(value) is int and value < 0):
        raise ValueError(
            f"the report is damaged: {where}{name} is {value!r:.60}, not {expected}. {_AGAIN}"
        )
    return value
