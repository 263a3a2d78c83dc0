"""Warnings, loguru and structlog write text to the console, but they know its level and origin.

Only their last step is wrapped. The functions that programs call stay the libraries' own, which is
how compiled code recognises them.
"""

from __future__ import annotations

import functools
import logging
import sys
import threading
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

import wrapt

from compile_safe_log._ranks.capture.lines import Lines
from compile_safe_log._ranks.identity.placement import stamp
from compile_safe_log._ranks.wrapping import Wrappers
from compile_safe_log._ranks.writing.console import showing
from compile_safe_log._ranks.writing.routing import Router
from compile_safe_log._terminal import warn

_STRUCTLOG_LEVELS = {
    logging.DEBUG: ("debug",),
    logging.INFO: ("info", "msg", "log"),
    logging.WARNING: ("warning", "warn"),
    logging.ERROR: ("error", "err", "exception", "failure"),
    logging.CRITICAL: ("critical", "fatal"),
}


class Libraries:
    def __init__(self, router: Router, on_debugging: Callable[[], None]) -> None:
        self.is_debugging = False
        self._on_debugging = on_debugging
        self._router = router
        self._wrappers = Wrappers()
        self._active = False
        self._last = threading.local()

    def start(self) -> None:
        self._active = True
        self._wrappers.add(warnings, "showwarning", self._wrap_warning)
        for name, hook in (
            ("loguru", self._follow_loguru),
            ("structlog", self._follow_structlog),
            ("pdb", self._follow_pdb),
        ):
            wrapt.register_post_import_hook(functools.partial(self._follow, hook), name)

    def stop(self) -> None:
        self._active = False
        self._wrappers.remove()

    def _follow(self, hook: Callable[[Any], None], module: Any) -> None:
        try:
            if self._active:
                hook(module)
        except AttributeError as error:  # raised here, it would fail the program's import
            warn(f"this {module.__name__} is captured as plain text, without levels: {error}.")

    def _retell(self, record: logging.LogRecord, call: Callable[[], Any], *, store: bool) -> Any:
        stamp(record)
        if store:
            self._router.store(record)
        with self._router.retelling(record):
            return call()

    def _is_news(self) -> bool:
        """False while a handler of `logging` hands its record to the library."""
        return self._active and showing.record is None

    def _wrap_warning(self, wrapped: Any) -> Any:
        def showwarning(
            message: Any, category: Any, filename: str, lineno: int, *rest: Any, **more: Any
        ) -> Any:
            call = functools.partial(wrapped, message, category, filename, lineno, *rest, **more)
            if not self._active:
                return call()
            text = f"{getattr(category, '__name__', category)}: {message}"
            record = _record("py.warnings", logging.WARNING, str(filename), lineno, text)
            return self._retell(record, call, store=True)

        return showwarning

    def _follow_loguru(self, loguru: Any) -> None:
        self._wrappers.add(loguru._handler.Handler, "emit", self._wrap_loguru_handler)
        for sink in (loguru._simple_sinks.StreamSink, loguru._simple_sinks.CallableSink):
            self._wrappers.add(sink, "write", self._wrap_loguru_sink)

    def _wrap_loguru_handler(self, wrapped: Any) -> Any:
        def emit(handler: Any, event: dict[str, Any], *rest: Any, **more: Any) -> Any:
            call = functools.partial(wrapped, handler, event, *rest, **more)
            if not self._is_news():
                return call()
            # Each of its handlers gets the same event. Its time names it, and holds no tensor.
            is_first = getattr(self._last, "time", None) is not event["time"]
            self._last.time = event["time"]
            return self._retell(_from_loguru(event), call, store=is_first)

        return emit

    def _wrap_loguru_sink(self, wrapped: Any) -> Any:
        """With `enqueue=True`, another thread does the writing."""

        def write(sink: Any, message: Any) -> Any:
            call = functools.partial(wrapped, sink, message)
            if not self._is_news() or not hasattr(message, "record"):
                return call()
            return self._retell(_from_loguru(message.record), call, store=False)

        return write

    def _follow_structlog(self, structlog: Any) -> None:
        """Its processors have run by now, so what they hide stays hidden."""
        for output in (structlog.PrintLogger, structlog.WriteLogger, structlog.BytesLogger):
            for level, names in _STRUCTLOG_LEVELS.items():
                for name in filter(vars(output).__contains__, names):
                    self._wrappers.add(output, name, functools.partial(self._wrap_structlog, level))

    def _wrap_structlog(self, level: int, wrapped: Any) -> Any:
        def write(output: Any, message: str | bytes) -> Any:
            call = functools.partial(wrapped, output, message)
            if not self._is_news():
                return call()
            data = message if isinstance(message, bytes) else str(message).encode(errors="replace")
            text = "\n".join(Lines().feed(data + b"\n"))  # without its colours
            caller = _caller_of("structlog", sys._getframe(1))
            record = _record("structlog", level, caller.f_code.co_filename, caller.f_lineno, text)
            return self._retell(record, call, store=True)

        return write

    def _follow_pdb(self, pdb: Any) -> None:
        """A prompt that nobody can see looks like a hang."""

        def wrap(wrapped: Any) -> Any:
            def interaction(*args: Any, **kwargs: Any) -> Any:
                before = self._set_debugging(True)
                try:
                    return wrapped(*args, **kwargs)
                finally:
                    self._set_debugging(before)

            return interaction

        self._wrappers.add(pdb.Pdb, "interaction", wrap)

    def _set_debugging(self, now: bool) -> bool:
        before, self.is_debugging = self.is_debugging, now
        self._on_debugging()
        return before


def _record(name: str, level: int, path: str, line: int, text: str, error: Any = None) -> Any:
    return logging.LogRecord(name, level, path, line, text, None, error)


def _from_loguru(event: dict[str, Any]) -> logging.LogRecord:
    level, error = event["level"], event["exception"] and tuple(event["exception"])
    name, path = event["name"] or "loguru", event["file"].path
    record: logging.LogRecord = _record(
        name, level.no, path, event["line"], event["message"], error
    )
    record.levelname, record.funcName = level.name, event["function"]
    for key, value in event["extra"].items():
        record.__dict__.setdefault(key, value)
    return record


def _caller_of(package: str, frame: FrameType) -> FrameType:
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] == package:
        frame = frame.f_back
    return frame
