"""Turn a record into one entry of a text or JSON-lines log."""

from __future__ import annotations

import json
import logging
import os
import socket
import threading
import time
from typing import Any, Literal

from compile_safe_log._ranks import formats
from compile_safe_log._ranks.identity.placement import stamp
from compile_safe_log._settings.ranks import parse_format
from compile_safe_log._terminal import UNSAFE

_BLANK = vars(logging.LogRecord("", 0, "", 0, "", None, None))
_NOT_EXTRA = {*_BLANK, "message", "asctime", "rank", "local_rank", "world_size"}


def make_record(name: str, level: int, text: str, path: str, line: int = 0) -> logging.LogRecord:
    """Return a record with the fields that our formats use. Any thread may call this."""
    record = logging.LogRecord.__new__(logging.LogRecord)
    record.__dict__ = _BLANK.copy()
    record.name, record.levelno, record.levelname = name, level, formats.level_label(level)
    record.pathname, record.filename, record.lineno = path, path.rpartition(os.sep)[2], line
    record.msg, record.created = text, time.time()
    record.process, record.thread = os.getpid(), threading.get_ident()
    return record


class RankFormatter(logging.Formatter):
    """Format records as "text", as "json", or with a pattern that may use `%(rank)s`.

    No message can pass for another record, or send control codes to a terminal.
    """

    def __init__(
        self,
        fmt: str | None = "text",
        datefmt: str | None = None,
        style: Literal["%", "{", "$"] = "%",
        validate: bool = True,
    ) -> None:
        fmt = fmt or "text"
        if style == "%" and validate:
            fmt = parse_format("format", fmt)
        self._kind = fmt if fmt in ("text", "json") else "pattern"
        super().__init__(fmt if self._kind == "pattern" else None, datefmt, style, validate)
        self._timestamps = formats.Timestamps()
        self._host = socket.gethostname()
        self._encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=str).encode

    def format(self, record: logging.LogRecord) -> str:
        rank = (record.__dict__.get("_placement") or stamp(record))[0]
        if self._kind == "json":
            return self._format_json(record)
        if self._kind == "pattern":
            return formats.fold(super().format(record))
        if record.exc_info or record.exc_text or record.stack_info:
            body = super().format(record)
        else:
            body = record.message = record.getMessage()
        level = formats.LEVEL_NAMES.get(record.levelno)
        text = (
            f"{self._timestamps.format(record.created)} "
            f"{level or formats.level_label(record.levelno, record.levelname)} "
            f"[rank {'?' if rank is None else rank}] "
            f"{record.name} {record.filename}:{record.lineno}: {body}"
        )
        return text if text.isprintable() else formats.fold(text)

    def _format_json(self, record: logging.LogRecord) -> str:
        rank, local_rank, world_size = numbers = stamp(record)
        fields: dict[str, Any] = {
            "version": formats.VERSION,
            "time": self._timestamps.format(record.created),
            "level": record.levelname,
            "levelno": record.levelno,
            "rank": rank,
            "local_rank": local_rank,
            "world_size": world_size,
            "host": self._host,
            "pid": record.process,
            "logger": record.name,
            "file": record.pathname,
            "line": record.lineno,
            "function": record.funcName,
            "message": record.getMessage(),
        }
        if record.exc_info and not record.exc_text:
            record.exc_text = self.formatException(record.exc_info)
        if record.exc_text:
            fields["exception"] = record.exc_text
        if record.stack_info:
            fields["stack"] = self.formatStack(record.stack_info)
        given = vars(record)
        keys = [key for key in given if key not in _NOT_EXTRA and not str(key).startswith("_")]
        for key, number in zip(("rank", "local_rank", "world_size"), numbers, strict=True):
            if given.get(key, number) is not number and repr(given[key]) != repr(number):
                keys.append(key)  # the caller's own, such as the rank of a LoRA adapter
        if keys:
            fields["extra"] = {str(key): self._encodable(given[key]) for key in keys}
        line = self._encode(fields)
        if line.isprintable():
            return line
        return UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", line)

    def _encodable(self, value: object) -> object:
        """One awkward value, such as a NaN loss, must not cost the record or make bad JSON."""
        try:
            return json.loads(self._encode(value))
        except Exception:
            try:
                return str(value)
            except Exception:
                return f"<unprintable {type(value).__name__}>"
