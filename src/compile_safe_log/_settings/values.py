"""Read values the way people type them: any case, stray spaces, quotes and separators."""

from __future__ import annotations

import re
from typing import NamedTuple

_QUOTES = "\"'`\u2018\u2019\u201c\u201d"
_TRUE = ("1", "true", "yes", "on", "y", "t")
_FALSE = ("0", "false", "no", "off", "n", "f", "")


class SettingError(ValueError):
    """A variable or an argument has a value that cannot be used."""


class Setting(NamedTuple):
    """One setting in force, as `doctor` shows it."""

    name: str
    value: str
    source: str


def unquote(text: str) -> str:
    """Strip spaces, and the quotes that env files and job scripts leave in a value."""
    return re.sub(rf"\A[\s\ufeff{_QUOTES}]+|[\s{_QUOTES}]+\Z", "", text)


def split_list(text: str) -> list[str]:
    """Split on commas, semicolons and line ends. A list pasted from Python works too."""
    text = unquote(text)
    if text[:1] + text[-1:] in ("[]", "()", "{}"):
        text = text[1:-1]
    return [item for part in re.split(r"[,;\n]", text) if (item := unquote(part))]


def parse_switch(name: str, text: str) -> bool:
    word = unquote(unquote(text).rstrip(",;")).lower()
    if word not in _TRUE + _FALSE:
        raise SettingError(
            f"{name}={text!r} is neither on nor off. "
            "Use 1, true, yes or on; or 0, false, no, off or an empty value."
        )
    return word in _TRUE
