"""The base of the handlers that every record of a job goes through."""

from __future__ import annotations

import logging
import sys

from compile_safe_log._ranks.interruptions import pass_on_interruption


class QuickHandler(logging.Handler):
    """Does what `logging.Handler` does for a record, in fewer calls."""

    def handle(self, record: logging.LogRecord) -> bool:
        if self.filters:
            return super().handle(record)
        with self.lock:  # type: ignore[union-attr]
            self.emit(record)
        return True

    def handleError(self, record: logging.LogRecord) -> None:
        if error := sys.exc_info()[1]:
            pass_on_interruption(error)
        super().handleError(record)
