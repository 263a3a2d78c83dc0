"""Bring every record to the files, and to the console once, whoever else has set up logging.

Handlers on the root logger are not enough. transformers, DeepSpeed and PyTorch turn `propagate`
off, perhaps long after set-up, and `dictConfig` removes the root's handlers. So the router wraps
`Logger.callHandlers`, which each record passes through exactly once, and changes no logger.
"""

from __future__ import annotations

import logging
import sys
import weakref
from collections.abc import Callable
from typing import Any

from compile_safe_log._ranks.identity.placement import stamp

# They write to the console without being a StreamHandler on it.
_CONSOLE_CLASSES = ("RichHandler", "ABSLHandler", "TqdmLoggingHandler", "TqdmHandler")
# Telemetry that PyTorch sends to a NullHandler: elastic events, collectives and checkpoints.
_TORCH_EVENTS = ("torchelastic-events-null", "c10d-NullHandler-")


class ConsoleHandler(logging.Handler):
    """Writes to stderr when the router finds that no other handler shows a record."""

    def handle(self, record: logging.LogRecord) -> bool:
        return False

    def show(self, record: logging.LogRecord) -> None:
        if record.levelno >= self.level:
            super().handle(record)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if (stream := sys.stderr) is not None:
                # One write, so that the lines of ranks that share a terminal stay whole.
                stream.write(self.format(record) + "\n")
                stream.flush()
        except RecursionError:
            raise
        except Exception:
            self.handleError(record)


def _writes_to_console(handler: logging.Handler) -> bool:
    if isinstance(handler, logging.StreamHandler) and not isinstance(handler, logging.FileHandler):
        consoles = (sys.stderr, sys.stdout, sys.__stderr__, sys.__stdout__)
        return any(handler.stream is console for console in consoles)
    return type(handler).__name__ in _CONSOLE_CLASSES


def _is_torch_side_channel(logger: logging.Logger) -> bool:
    """PyTorch turns `propagate` off to mute an artifact, and to keep traces and events apart."""
    name = logger.name
    return (name.startswith("torch.") and ".__" in name) or name.startswith(_TORCH_EVENTS)


class Router:
    """Sends records to `sinks` and the console, and applies `gate` to every console handler."""

    def __init__(self) -> None:
        self.console = ConsoleHandler()
        self.sinks: tuple[logging.Handler, ...] = ()
        self.gate = logging.Filter()
        self._gated: weakref.WeakSet[logging.Handler] = weakref.WeakSet()
        self._wrapper: Callable[..., None] | None = None
        self._wrapped = logging.Logger.callHandlers
        self._active = False

    def filter(self, record: logging.LogRecord) -> bool:
        """The router itself is the filter on the handlers, so `gate` can change under them."""
        return bool(self.gate.filter(record))

    def install(self) -> None:
        self._active = True
        logging.root.addHandler(self.console)
        if self._wrapper is not None:
            return
        wrapped = self._wrapped = logging.Logger.callHandlers
        is_stdlibs = getattr(wrapped, "__globals__", None) is vars(logging)

        def callHandlers(logger: logging.Logger, record: logging.LogRecord) -> None:
            # Another library's wrapper underneath must see every record.
            if not self._active or self._route(logger, record) or not is_stdlibs:
                wrapped(logger, record)

        self._wrapper = logging.Logger.callHandlers = callHandlers  # type: ignore[method-assign,assignment]

    def uninstall(self) -> None:
        self._active = False
        logging.root.removeHandler(self.console)
        for handler in list(self._gated):
            handler.removeFilter(self)
        self._gated.clear()
        # If someone has wrapped it since, as Sentry does, ours stays underneath and does nothing.
        if logging.Logger.callHandlers is self._wrapper:
            logging.Logger.callHandlers = self._wrapped  # type: ignore[method-assign]
            self._wrapper = None

    def _route(self, logger: logging.Logger, record: logging.LogRecord) -> bool:
        """Returns whether `logging` has anything left to do."""
        stamp(record)
        handlers = logger.handlers
        while logger.propagate and logger.parent is not None:
            logger = logger.parent
            if logger.handlers:
                handlers = handlers + logger.handlers if handlers else logger.handlers
        reaches_root = logger is logging.root
        if not reaches_root and _is_torch_side_channel(logger):
            return True
        has_others = len(handlers) != 1 or handlers[0] is not self.console
        shown = has_others and self._others_show(handlers, record)
        # Bridges and queues hand a record to a second logger, perhaps in another process.
        fields: dict[str, Any] = record.__dict__
        was_shown = fields.get("_shown")
        fields["_shown"] = was_shown or shown or reaches_root
        if was_shown is None:
            for sink in self.sinks:
                if record.levelno >= sink.level and sink not in handlers:
                    sink.handle(record)
        if reaches_root and not shown and not was_shown and self.gate.filter(record):
            self.console.show(record)
        return has_others

    def _others_show(self, handlers: list[logging.Handler], record: logging.LogRecord) -> bool:
        """Gates each console handler on the way."""
        if not handlers and logging.lastResort:
            handlers = [logging.lastResort]
        shown = False
        for handler in handlers:
            if handler is not self.console and self._gate_if_console(handler):
                # A console handler on the root logger replaces ours, along with its level.
                shown = shown or record.levelno >= handler.level or handler in logging.root.handlers
        return shown

    def _gate_if_console(self, handler: logging.Handler) -> bool:
        if self in getattr(handler, "filters", ()):
            return True
        if not _writes_to_console(handler):
            return False
        # Not addFilter, whose test and append let two threads add it twice.
        handler.filters = [*(other for other in handler.filters if other is not self), self]
        self._gated.add(handler)
        return True
