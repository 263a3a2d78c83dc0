"""Activate compile_safe_log as Python starts, if the environment asks for that.

This lives outside the package, and reads its one switch by itself, because importing any part of
the package activates it. It runs in programs that know nothing of it, so it never raises.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import site
import sys

_ACTIVATE = "COMPILE_SAFE_LOG_ACTIVATE"
_SPOOLS = "_COMPILE_SAFE_LOG_SPOOLS"  # set by `run --subprocesses`
_ON = ("1", "true", "yes", "on", "y", "t")
_OFF = ("0", "false", "no", "off", "n", "f", "")
_PADDING = " \t\r\n\ufeff,;\"'`\u2018\u2019\u201c\u201d"

_has_started = False


def start_after_site() -> None:
    """For the .pth file, which is read before later site folders are on the path."""
    if not getattr(site.__spec__, "_initializing", False):  # a program calls site.addsitedir()
        start()
        return
    customize = site.execsitecustomize

    def customize_and_start() -> None:
        customize()
        start()

    site.execsitecustomize = customize_and_start


def start() -> None:
    global _has_started
    if _has_started:
        return
    _has_started = True
    is_asked = _is_switched_on()
    if not is_asked and not os.environ.get(_SPOOLS):
        return
    try:
        from compile_safe_log._cli import startup

        startup.start()
    except Exception as error:
        # A job also starts the system's Python, which lacks our dependencies and has no use for us.
        if is_asked or importlib.util.find_spec("torch"):
            _warn(f"could not start in {sys.executable!r}: {error!r}")


def _is_switched_on() -> bool:
    text = os.environ.get(_ACTIVATE, "")
    word = text.strip(_PADDING).lower()
    if word not in _ON + _OFF:
        _warn(f"{_ACTIVATE}={text!r} is neither on nor off, so it is ignored. Use 1 or 0.")
    return word in _ON


def _warn(message: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # stderr is gone or closed
        sys.stderr.write(f"compile-safe-log: {message}\n")
