"""The package's own console handler, and how to tell other handlers that write there."""

from __future__ import annotations

import io
import logging
import logging.handlers
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TextIO

# They write to the console without being a StreamHandler on it.
_CONSOLE_CLASSES = ("RichHandler", "ABSLHandler", "TqdmLoggingHandler", "TqdmHandler")


class _Showing(threading.local):
    """What this thread is passing on. The files have it already, so it must not come back."""

    record: logging.LogRecord | None = None
    text: str | None = None  # set where a new record may repeat it
    failure: frozenset[str] | None = None  # the lines of why it ends, which Python is to print


showing = _Showing()


def repeats(record: logging.LogRecord, text: str) -> bool:
    """Whether a record only says `text` again, unlike one from a signal handler."""
    try:
        message = record.getMessage().strip()
    except Exception:
        return False
    return message in text or any(line in message for line in text.splitlines() if line.strip())


class ConsoleHandler(logging.Handler):
    """Writes to stderr when the router finds that no other handler shows a record."""

    def __init__(self, offer: Callable[[logging.LogRecord], None]) -> None:
        super().__init__()
        self._offer = offer
        self.first_stream: TextIO | None = sys.stderr
        self.writer: int | None = None  # the thread that is in a write
        self._loop: object = None  # a stderr that turns what it is given into records

    def handle(self, record: logging.LogRecord) -> bool:
        self._offer(record)
        return False

    def show(self, record: logging.LogRecord) -> None:
        if record.levelno >= self.level and (not self.filters or self.filter(record)):
            with self.lock:  # type: ignore[union-attr]
                self.emit(record)

    def note_loop(self) -> None:
        self._loop = sys.stderr

    def emit(self, record: logging.LogRecord) -> None:
        outer = self.writer, showing.record, showing.text
        is_nested = self.writer == threading.get_ident()
        try:
            text = self.format(record)
            is_plain = type(sys.stderr) is io.TextIOWrapper and "write" not in vars(sys.stderr)
            self.writer, showing.record = threading.get_ident(), record
            showing.text = None if is_plain else text
            if not is_nested and sys.stderr is not self._loop:
                _write(sys.stderr, text)  # which may turn out to be a loop
            if is_nested or sys.stderr is self._loop:
                is_safe = not is_nested and self.first_stream is not self._loop
                _write(self.first_stream if is_safe else sys.__stderr__, text)
        except RecursionError:
            raise
        except Exception:
            if not is_nested:
                self.handleError(record)
        finally:
            self.writer, showing.record, showing.text = outer


def _write(stream: TextIO | None, text: str) -> None:
    if stream is not None:
        stream.write(text + "\n")  # in one piece, as ranks share a terminal
        stream.flush()


def writes_to_console(handler: logging.Handler) -> bool:
    if not isinstance(handler, logging.StreamHandler) or isinstance(handler, logging.FileHandler):
        return type(handler).__name__ in _CONSOLE_CLASSES
    stream = handler.stream
    if stream is sys.stderr or stream is sys.stdout:
        return True
    try:
        return stream.fileno() in (1, 2)
    except (AttributeError, OSError, ValueError):
        return False


def handlers_behind(handler: logging.Handler) -> Iterator[logging.Handler]:
    """Those that a queue or a buffer in this process will hand its records to."""
    if isinstance(handler, logging.handlers.MemoryHandler) and handler.target:
        yield handler.target
    elif isinstance(handler, logging.handlers.QueueHandler):
        for thread in threading.enumerate():
            owner = getattr(getattr(thread, "_target", None), "__self__", None)
            if isinstance(owner, logging.handlers.QueueListener) and owner.queue is handler.queue:
                yield from owner.handlers
