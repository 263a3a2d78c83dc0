"""Collect the records of one of `compare`'s runs, and find where two runs first differ."""

from __future__ import annotations

import itertools
import json
import logging
import math
import os
import re
import threading
from collections.abc import Callable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import wrapt

from compile_safe_log._breaks import sections, text
from compile_safe_log._breaks.entries import Entry

_NOT_THE_PROGRAMS = ("torch", "compile_safe_log", "filelock")
_NUMBER = re.compile(r"\s*([-+]?\d+(?:\.\d*)?(?:e[-+]?\d{1,3})?)\s*")  # tensors pad theirs
_VARYING = re.compile(
    r"""
    ,\s+(grad_fn=<[^>]*>|requires_grad=True)  # a deferred tensor is a detached copy
    | \b0x[0-9a-f]{6,}
    | \b\d{4}-\d\d-\d\d(T|\b) | (?<![\d:])(\d{1,2}:)?\d\d:\d\d\b([.,]\d+)? | \b1\d{9}\.\d+
    | (?<![\w.])\d+(\.\d*)?(e-\d+)?\ ?([nuµm]?s|(milli)?sec(ond)?s?|minutes?|[a-z]*/s(ec)?)\b
    | (time|took|elapsed|duration|latency|/s|sec(ond)?)['"]?[=:\ ]+\d+\.\d+(e-\d+)?(\ ?[nuµm]?s\b)?
    """,
    re.VERBOSE | re.IGNORECASE,
)
_NOISE = 1e-6  # what is left of a sum that should be zero


class Record(NamedTuple):
    process: str
    is_main_thread: bool
    filename: str
    lineno: int
    origin: str
    """The level and the logger."""
    message: str


def collect(path: Path, process: Callable[[], str]) -> None:
    """Add a line to the file for each record that this process, or a fork of it, logs."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def call_handlers(wrapped: Any, logger: logging.Logger, args: Any, kwargs: Any) -> Any:
        if logger.name.partition(".")[0] not in _NOT_THE_PROGRAMS:
            record = args[0] if args else kwargs["record"]
            try:
                message = record.getMessage()
            except Exception as error:  # the program's handlers report it
                message = f"{record.msg} ({type(error).__name__})"
            writer = process(), threading.current_thread() is threading.main_thread()
            origin = f"{record.levelname} {record.name}"
            line = json.dumps([*writer, record.pathname, record.lineno, origin, message])
            os.write(descriptor, f"{line}\n".encode())
        return wrapped(*args, **kwargs)

    wrapt.wrap_function_wrapper(logging.Logger, "callHandlers", call_handlers)
    # Else Inductor draws a seed for each graph, and removing a break changes what dropout drops.
    wrapt.register_post_import_hook(
        lambda config: setattr(config, "fallback_random", True), "torch._inductor.config"
    )


def read(path: Path) -> list[Record]:
    """Return the records by process. Other threads keep no order, so theirs are sorted."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []  # the last may be cut short
    return sorted(
        (Record(*json.loads(line)) for line in lines),
        key=lambda it: (it.process, [] if it.is_main_thread else [it.origin, *_pieces(it.message)]),
    )


def first_difference(
    ours: Sequence[Record], theirs: Sequence[Record], titles: Sequence[str], tolerance: float
) -> list[str]:
    """Return the lines that show the first pair of records that differ, if there is one."""
    for number, (one, other) in enumerate(itertools.zip_longest(ours, theirs), start=1):
        if not (one and other and _are_alike(one, other, tolerance)):
            rows = [[title, *_show(it)] for title, it in zip(titles, (one, other), strict=True)]
            return [f"The first difference is in record {number}:", *text.table(rows)]
    return []


def _show(record: Record | None) -> tuple[str, str]:
    if record is None:
        return "", "(no more records)"
    line, _ = sections.place(Entry(filename=record.filename, lineno=record.lineno, function=""))
    process = "" if record.process == "main" else f" in {record.process}"
    return line + process, f"{record.origin}: {record.message}"


def _pieces(message: str) -> list[str]:
    """Return the words and the numbers in turn, without addresses and times."""
    return _NUMBER.split(_VARYING.sub("", message))


def _are_alike(one: Record, other: Record, tolerance: float) -> bool:
    ours, theirs = _pieces(one.message), _pieces(other.message)
    if (one.process, one.origin, ours[::2]) != (other.process, other.origin, theirs[::2]):
        return False
    return all(_are_close(a, b, tolerance) for a, b in zip(ours[1::2], theirs[1::2], strict=True))


def _are_close(one: str, other: str, tolerance: float) -> bool:
    """Return whether two numbers are equal, or are floats that differ only by rounding."""
    places = [Decimal(it).as_tuple().exponent for it in (one, other) if re.search(r"\.\d|e", it)]
    if not places:
        return Decimal(one) == Decimal(other)
    # The last printed digit may be off by one, unless it is most of the number: 0.1 is not 0.2.
    digit = min(1.01 * float(f"1e{min(places)}"), abs(float(one)) / 20)
    return math.isclose(float(one), float(other), rel_tol=tolerance, abs_tol=max(digit, _NOISE))
