"""Turn what is written to a terminal into the lines that are worth keeping."""

from __future__ import annotations

import logging
import re
from collections import deque

NAMES = {1: "stdout", 2: "stderr"}
LEVEL = logging.INFO  # a stream has none, and libraries write progress to stderr

_LONGEST = 1_000_000  # a longer line is kept in pieces
_CURSOR_UP = re.compile(r"\x1b\[([0-9]{0,4})[AF]")
_TERMINAL_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_BAR = re.compile(r"%\||it/s|s/it|/s\]|\u2501")


class Lines:
    """One stream. A line that is drawn over, as a progress bar is, keeps only its last state."""

    def __init__(self) -> None:
        self.unfinished: dict[int, bytearray] = {}  # by writer, so that threads do not mix
        self.encoding = "utf-8"
        self._rows_up = 0
        self._finished_bars: deque[str] = deque(maxlen=100)

    def feed(self, data: bytes, writer: int = 0) -> list[str]:
        pending = self.unfinished.pop(writer, None) or bytearray()
        pending += data
        whole: list[bytearray] = []
        if b"\n" in data:
            *whole, pending = pending.split(b"\n")
        elif len(pending) > _LONGEST:
            del pending[: max(0, pending.rstrip(b"\r").rfind(b"\r"))]
            if len(pending) > _LONGEST // 2:
                whole, pending = [pending], bytearray()
        if pending:
            self.unfinished[writer] = pending
        kept = []
        for line in whole:
            text = line.decode(self.encoding, "backslashreplace")
            if self._rows_up or not text.isprintable():
                text = self._as_seen(text)
            if len(text) > _LONGEST:
                kept += [text[at : at + _LONGEST] for at in range(0, len(text), _LONGEST)]
            elif text and not text.isspace():
                kept.append(text)
        return kept

    def finish(self) -> list[str]:
        self._rows_up = 0
        return [text for writer in list(self.unfinished) for text in self.feed(b"\n", writer)]

    def _as_seen(self, text: str) -> str:
        # Stacked bars end their lines, and then move back up to draw them again.
        rows_up = self._rows_up + sum(int(rows or 1) for rows in _CURSOR_UP.findall(text))
        self._rows_up = max(0, rows_up - 1)
        text = _TERMINAL_CODE.sub("", text).rstrip("\r").rpartition("\r")[2]
        if "\b" in text:
            text = _erase(text)
        if rows_up and _BAR.search(text):
            if "100%" not in text or text in self._finished_bars:
                return ""
            self._finished_bars.append(text)
        return text


def _erase(text: str) -> str:
    kept: list[str] = []
    for character in text.rstrip("\b"):
        if character != "\b":
            kept.append(character)
        elif kept:
            kept.pop()
    return "".join(kept)
