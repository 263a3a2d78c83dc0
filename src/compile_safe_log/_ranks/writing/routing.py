"""Bring every record to the files, and to the console once, whoever else has set up logging.

Handlers on the root logger are not enough. transformers, DeepSpeed and PyTorch turn `propagate`
off, perhaps long after set-up, and `dictConfig` removes the root's handlers. So the router wraps
the methods that records pass through, and changes no logger and no handler.
"""

from __future__ import annotations

import logging
import sys
import threading
from collections.abc import Callable, Container
from typing import Any

from compile_safe_log._ranks.identity.placement import stamp
from compile_safe_log._ranks.wrapping import Wrappers
from compile_safe_log._ranks.writing.console import (
    ConsoleHandler,
    handlers_behind,
    repeats,
    showing,
    writes_to_console,
)

# Telemetry that PyTorch sends to a NullHandler: elastic events, collectives and checkpoints.
_TORCH_EVENTS = ("torchelastic-events-null", "c10d-NullHandler-")

# Bridges and queues hand a record on, perhaps to another process, so it carries its own state.
# `_shown` is absent until the files have it, then false or true, or this if our console showed it.
_BY_US = "by compile_safe_log"


def _is_torch_side_channel(logger: logging.Logger) -> bool:
    """PyTorch turns `propagate` off to mute an artifact, and to keep traces and events apart."""
    name = logger.name
    return (name.startswith("torch.") and ".__" in name) or name.startswith(_TORCH_EVENTS)


class Router:
    """Sends records to `sinks` and the console, and applies `gate` to every console handler."""

    def __init__(self) -> None:
        self.console = ConsoleHandler(self._receive)
        self.sinks: tuple[logging.Handler, ...] = ()
        self.gate = logging.Filter()
        self.on_stream: Callable[[object], None] | None = None  # before a handler writes to it
        self._wrappers = Wrappers()
        self._call_handlers: object = None
        self._active = False

    def install(self) -> None:
        self._active = True
        self.console.first_stream = sys.stderr
        logging.root.addHandler(self.console)
        self._wrappers.add(logging.Logger, "callHandlers", self._wrap_call_handlers)
        self._wrappers.add(logging.Logger, "filter", self._wrap_filter)
        self._wrappers.add(logging.Handler, "handle", self._wrap_handle)

    def uninstall(self) -> None:
        self._active = False
        logging.root.removeHandler(self.console)
        self._wrappers.remove()

    def may_show(self, record: logging.LogRecord) -> bool:
        return record.__dict__.get("_shown") != _BY_US and bool(self.gate.filter(record))

    def store(self, record: logging.LogRecord, others: Container[logging.Handler] = ()) -> None:
        """Give the record to the sinks, less those among `others`, unless they have had it."""
        fields = record.__dict__
        if "_shown" not in fields:
            fields["_shown"] = False
            if showing.text is None or not repeats(record, showing.text):
                for sink in self.sinks:
                    if record.levelno >= sink.level and sink not in others:
                        sink.handle(record)

    def _wrap_call_handlers(self, wrapped: Any) -> Any:
        is_stdlibs = getattr(wrapped, "__globals__", None) is vars(logging)

        def callHandlers(logger: logging.Logger, record: logging.LogRecord) -> None:
            if not self._active:
                wrapped(logger, record)
            # Another library's wrapper underneath must see every record.
            elif self._route(logger, record) or not is_stdlibs:
                _while_showing(wrapped, logger, record)

        self._call_handlers = callHandlers
        return callHandlers

    def _wrap_filter(self, wrapped: Any) -> Any:
        """The last step that a logger with its own `callHandlers`, as mmengine's, still takes."""

        def filter(logger: logging.Logger, record: logging.LogRecord) -> Any:
            kept = wrapped(logger, record)
            is_usual = type(logger).callHandlers is self._call_handlers
            if (not is_usual or "callHandlers" in logger.__dict__) and kept and self._active:
                record = kept if isinstance(kept, logging.LogRecord) else record
                handlers, last = _chain(logger)
                if not _is_torch_side_channel(last) and not self._is_own_echo(record):
                    stamp(record)
                    self.store(record, handlers)
            return kept

        return filter

    def _wrap_handle(self, wrapped: Any) -> Any:
        """Queues, buffers and such loggers call handlers where no logger shows them."""

        def handle(handler: logging.Handler, record: logging.LogRecord) -> Any:
            if not self._active:
                return wrapped(handler, record)
            if "_shown" not in record.__dict__ and showing.record is not record:
                caller = sys._getframe(1).f_locals.get("self")
                if isinstance(caller, logging.Logger):  # with a `handle` of its own
                    self.store(record, _chain(caller)[0])
            if self.on_stream and isinstance(handler, logging.StreamHandler):
                self.on_stream(handler.stream)
            if writes_to_console(handler):
                if not self.may_show(record):
                    return False
                if "_shown" in record.__dict__:
                    record.__dict__["_shown"] = True
            return _while_showing(wrapped, handler, record)

        return handle

    def _route(self, logger: logging.Logger, record: logging.LogRecord) -> bool:
        """Returns whether `logging` has anything left to do."""
        stamp(record)
        handlers, last = _chain(logger)
        reaches_root = last is logging.root
        if not reaches_root and _is_torch_side_channel(last):
            return True
        if self.console.writer is not None and self._is_own_echo(record):
            self.console.note_loop()
            return False
        self.store(record, handlers)
        # With no handler at all, ours stands in for the last resort of `logging`.
        has_others = handlers != [self.console] if handlers else not reaches_root
        if has_others and _others_show(handlers, record):
            record.__dict__["_shown"] = record.__dict__["_shown"] or True
        elif reaches_root:
            self._offer(record)
        return has_others

    def _is_own_echo(self, record: logging.LogRecord) -> bool:
        """Whether stderr has been pointed at a logger, which now hands our own line back."""
        is_writing = self.console.writer == threading.get_ident()
        return is_writing and showing.text is not None and repeats(record, showing.text)

    def _receive(self, record: logging.LogRecord) -> None:
        """What reaches our console as a plain handler may have passed none of the wrappers."""
        self.store(record, logging.root.handlers)
        self._offer(record)

    def _offer(self, record: logging.LogRecord) -> None:
        """Show the record, unless that has been done or this rank may not."""
        fields = record.__dict__
        if not fields.get("_shown") and self.gate.filter(record):
            self.console.show(record)
            fields["_shown"] = _BY_US


def _while_showing(method: Any, owner: object, record: logging.LogRecord) -> Any:
    outer, showing.record = showing.record, record
    try:
        return method(owner, record)
    finally:
        showing.record = outer


def _chain(logger: logging.Logger) -> tuple[list[logging.Handler], logging.Logger]:
    """The handlers that a record of this logger reaches, and the last logger on its way."""
    handlers = logger.handlers
    while logger.propagate and logger.parent is not None:
        logger = logger.parent
        if logger.handlers:
            handlers = handlers + logger.handlers if handlers else logger.handlers
    return handlers, logger


def _others_show(handlers: list[logging.Handler], record: logging.LogRecord) -> bool:
    if not handlers and logging.lastResort:
        handlers = [logging.lastResort]
    for handler in handlers:
        for each in (handler, *handlers_behind(handler)):
            # A console handler on the root logger replaces ours, along with its level.
            if writes_to_console(each) and (
                record.levelno >= max(handler.level, each.level) or handler in logging.root.handlers
            ):
                return True
    return False
