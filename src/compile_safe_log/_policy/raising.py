"""Judge whether a log call can raise, which matters inside a `try` that would catch it."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator

from compile_safe_log._policy import bytecode


def handlers_of(logger: logging.Logger | None) -> Iterator[logging.Handler]:
    while logger is not None:
        yield from logger.handlers
        logger = logger.parent if logger.propagate else None


def why_it_may_raise(family: str, function: object, logger: logging.Logger | None) -> str | None:
    """A sign that the call can raise. Without one, it is taken not to."""
    if family == "deferred":
        return "a deferred function can raise"
    if family == "warnings" and any(action == "error" for action, *_ in warnings.filters):
        return "a warnings filter turns warnings into errors"
    if family == "structlog":
        return "a structlog processor can raise"
    if family != "accelerate" and _raises(function):
        return "the function raises exceptions"
    if logger is not None and not all(map(_is_harmless_filter, logger.filters)):
        return "a filter of the logger can raise"
    for handler in handlers_of(logger):
        if not all(map(_is_harmless_filter, handler.filters)):
            return "a filter of a handler can raise"
        if _raises(handler.emit) or _raises(handler.handle):
            return f"the handler {type(handler).__name__} raises exceptions"
    return None


def _is_trusted(module_name: str) -> bool:
    return module_name.partition(".")[0] in ("logging", "compile_safe_log")


def _is_harmless_filter(item: object) -> bool:
    return isinstance(item, logging.Filter) and _is_trusted(item.filter.__module__)


def _raises(target: object) -> bool:
    function = bytecode.python_function(target)
    if function is None or _is_trusted(str(function.__module__)):
        return False
    return bytecode.has_raise(function.__code__)
