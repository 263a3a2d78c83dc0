"""Warnings, loguru and structlog write text to the console, but they know its level and origin.

Only their last step is wrapped. The functions that programs call stay the libraries' own, which is
how compiled code recognises them.
"""

from __future__ import annotations

import logging
import sys
import threading
import warnings
from collections.abc import Callable
from functools import partial
from logging import LogRecord
from typing import Any

import wrapt

from compile_safe_log._policy.families import LEVELS, SYNONYMS
from compile_safe_log._ranks.capture.lines import Lines
from compile_safe_log._ranks.identity.placement import stamp
from compile_safe_log._ranks.wrapping import Wrappers
from compile_safe_log._ranks.writing.console import showing
from compile_safe_log._ranks.writing.formatter import make_record
from compile_safe_log._ranks.writing.routing import Router
from compile_safe_log._terminal import warn

_STRUCTLOG_SYNONYMS = SYNONYMS | {"msg": "info", "log": "info", "err": "error", "failure": "error"}


class Libraries:
    def __init__(self, router: Router, wrappers: Wrappers, on_pdb: Callable[[], None]) -> None:
        self.is_active = self.is_debugging = False
        self._router, self._wrappers, self._on_pdb = router, wrappers, on_pdb
        self._last = threading.local()

    def start(self) -> None:
        self.is_active = True
        self._retell(warnings, "showwarning", self._from_warning)
        for name in ("loguru", "structlog", "pdb"):
            wrapt.register_post_import_hook(self._follow, name)

    def _follow(self, module: Any) -> None:
        try:
            if self.is_active:
                getattr(self, f"_follow_{module.__name__}")(module)
        except AttributeError as error:  # raised here, it would fail the program's import
            warn(f"this {module.__name__} is captured as plain text, without levels: {error}.")

    def _retell(self, owner: object, name: str, describe: Callable[..., LogRecord | None]) -> None:
        """Take what the function writes for the record that `describe` makes of its arguments."""

        def wrap(wrapped: Any) -> Any:
            def retell(*args: Any, **kwargs: Any) -> Any:
                # A handler of `logging` may be handing its record to the library.
                is_news = self.is_active and (owner is warnings or showing.record is None)
                if not is_news or (record := describe(*args, **kwargs)) is None:
                    return wrapped(*args, **kwargs)
                stamp(record)
                self._router.store(record)
                outer = showing.record, showing.text
                try:
                    showing.record, showing.text = record, record.getMessage()
                    return wrapped(*args, **kwargs)
                finally:
                    showing.record, showing.text = outer

            return retell

        self._wrappers.add(owner, name, wrap)

    def _from_warning(
        self, message: object, category: type, filename: str, lineno: int, *_: Any, **__: Any
    ) -> LogRecord:
        text = f"{getattr(category, '__name__', category)}: {message}"
        return make_record("py.warnings", logging.WARNING, text, str(filename), lineno)

    def _follow_loguru(self, loguru: Any) -> None:
        self._retell(loguru._handler.Handler, "emit", self._from_loguru_handler)
        for sink in (loguru._simple_sinks.StreamSink, loguru._simple_sinks.CallableSink):
            self._retell(sink, "write", _from_loguru_sink)

    def _from_loguru_handler(self, _: Any, event: dict[str, Any], *__: Any) -> LogRecord:
        # Each of its handlers gets the same event. Its time names it, and holds no tensor.
        is_stored = getattr(self._last, "time", None) is event["time"]
        self._last.time = event["time"]
        return _from_loguru(event, is_stored)

    def _follow_structlog(self, structlog: Any) -> None:
        """Its processors have run by now, so what they hide stays hidden."""
        for output in (structlog.PrintLogger, structlog.WriteLogger, structlog.BytesLogger):
            for name in vars(output).keys() & {*LEVELS, *_STRUCTLOG_SYNONYMS}:
                level = LEVELS[_STRUCTLOG_SYNONYMS.get(name, name)]
                self._retell(output, name, partial(_from_structlog, level))

    def _follow_pdb(self, pdb: Any) -> None:
        """A prompt that nobody can see looks like a hang."""

        def wrap(wrapped: Any) -> Any:
            def interaction(*args: Any, **kwargs: Any) -> Any:
                before, self.is_debugging = self.is_debugging, True
                try:
                    self._on_pdb()
                    return wrapped(*args, **kwargs)
                finally:
                    self.is_debugging = before
                    self._on_pdb()

            return interaction

        self._wrappers.add(pdb.Pdb, "interaction", wrap)


def _from_loguru_sink(_: Any, message: Any) -> LogRecord | None:
    """With `enqueue=True`, another thread does the writing."""
    return _from_loguru(message.record, is_stored=True) if hasattr(message, "record") else None


def _from_loguru(event: dict[str, Any], is_stored: bool) -> LogRecord:
    level, error = event["level"], event["exception"] and tuple(event["exception"])
    name, path = event["name"] or "loguru", event["file"].path
    record = make_record(name, level.no, event["message"], path, event["line"])
    record.levelname, record.funcName, record.exc_info = level.name, event["function"], error
    record.__dict__ = {**event["extra"], **vars(record), **({"_shown": False} if is_stored else {})}
    return record


def _from_structlog(level: int, _: Any, message: str | bytes) -> LogRecord:
    data = message if isinstance(message, bytes) else str(message).encode(errors="replace")
    text = "\n".join(Lines().feed(data + b"\n"))  # without its colours
    frame = sys._getframe(2)
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] == "structlog":
        frame = frame.f_back
    return make_record("structlog", level, text, frame.f_code.co_filename, frame.f_lineno)
