"""What the writer and the reader of log files must agree on. See docs/log-formats.md."""

from __future__ import annotations

import datetime
import logging
import re
import time

from compile_safe_log._terminal import printable

VERSION = 1
HEADER = "# compile-safe-log text"
CONTINUATION = "  | "
MAX_LINE = 16_000_000  # characters; `logs` reads no further in a file with a longer one

LEVEL_NUMBERS = {
    "DEBUG": logging.DEBUG,
    "INFO": logging.INFO,
    "WARNING": logging.WARNING,
    "ERROR": logging.ERROR,
    "CRITICAL": logging.CRITICAL,
}
LEVEL_NAMES = {number: name for name, number in LEVEL_NUMBERS.items()}


def level_label(number: int, name: str = "") -> str:
    """A level as one word. A custom level carries its number, which a reader cannot look up."""
    if number in LEVEL_NAMES:
        return LEVEL_NAMES[number]
    return f"{name if re.fullmatch('[A-Za-z_]+', name) else 'LEVEL'}({number})"


def number_label(number: int | None) -> str:
    return "?" if number is None else str(number)


def fold(text: str) -> str:
    """Mark each line after the first as a continuation, so that none can pass for a record."""
    if text.isprintable():
        return text
    lines = text.replace("\r\n", "\n").split("\n")
    return f"\n{CONTINUATION}".join(map(printable, lines))


class Timestamps:
    """Converts between seconds and `2026-03-01T09:30:00.000250Z`, remembering the last second."""

    def __init__(self) -> None:
        self._last = (0, "1970-01-01T00:00:00")

    def format(self, seconds: float) -> str:
        whole, micro = divmod(round(seconds * 1e6), 1_000_000)
        last = self._last
        if whole != last[0]:
            last = self._last = whole, time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(whole))
        return f"{last[1]}.{micro:06d}Z"

    def parse(self, text: str) -> float:
        """Raises `ValueError` for a date that does not exist."""
        if text[:19] != self._last[1]:
            whole = datetime.datetime.fromisoformat(f"{text[:19]}+00:00").timestamp()
            self._last = int(whole), text[:19]
        return self._last[0] + float(text[19:-1])
