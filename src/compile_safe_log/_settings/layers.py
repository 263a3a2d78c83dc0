"""The variable that applies `log_layers` to a program with no change to its code."""

from __future__ import annotations

import os

from compile_safe_log._settings.values import SettingError, unquote

LAYERS = "COMPILE_SAFE_LOG_LAYERS"


def parse_interval(name: str, text: str) -> int:
    """Return the number of steps between records, or 0 for off. `name` is for the error."""
    word = unquote(text).strip().lower()
    if word in ("", "off"):
        return 0
    if not word.replace("_", "").isdecimal():
        raise SettingError(
            f"{name}={text!r} is not a number of steps. Use a whole number, such as 100, or `off`."
        )
    return int(word.replace("_", ""))


def interval() -> int:
    """Return the variable's number of steps, or 0 if it is not set."""
    return parse_interval(LAYERS, os.environ.get(LAYERS, ""))
