"""What runs under a log call: the logger's filters, handlers, formatters and streams."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator

from compile_safe_log._policy import bytecode
from compile_safe_log._policy.families import LOGGING, WARNINGS
from compile_safe_log._policy.leaves import Leaf


def has_own_sink(logger: logging.Logger, *names: str) -> bool:
    """Return whether a logger makes or handles its records with methods of the user's."""
    names = names or ("makeRecord", "findCaller", "handle", "filter", "callHandlers")
    return not all(_is_trusted_function(getattr(logger, name)) for name in names)


def why_it_may_raise(leaf: Leaf, logger: logging.Logger | None) -> str | None:
    """Return a sign that the call can raise. Without one, it is taken not to."""
    if leaf.family.may_raise:
        return leaf.family.may_raise
    if leaf.family is WARNINGS and any(action == "error" for action, *_ in warnings.filters):
        return "a warnings filter turns warnings into errors"
    if logger is None:
        return None
    if not all(map(_is_trusted, logger.filters)):
        return "a filter of the logger can raise"
    if any(map(_raises, (logger.handle, logger.callHandlers, logger.makeRecord))):
        return "the logger raises exceptions"
    for handler in _handlers_of(logger):
        if not all(map(_is_trusted, handler.filters)):
            return "a filter of a handler can raise"
        if _raises(handler.emit) or _raises(handler.handle):
            return f"the handler {type(handler).__name__} raises exceptions"
    return None


def finds_caller_as_usual(leaf: Leaf) -> bool:
    """Return whether a call looks exactly `stacklevel` frames up."""
    if leaf.family is not LOGGING or leaf.logger is None:
        return leaf.family is WARNINGS
    # On Python 3.10, `_log` takes its caller for `Logger.info`.
    return leaf.name != "_log" and _is_trusted_function(leaf.logger.findCaller)


def _handlers_of(logger: logging.Logger | None) -> Iterator[logging.Handler]:
    while logger is not None:
        yield from logger.handlers
        logger = logger.parent if logger.propagate else None


def _is_trusted_module(name: object) -> bool:
    return str(name).partition(".")[0] in ("logging", "compile_safe_log")


def _is_trusted(part: object) -> bool:
    kind = part if isinstance(part, type) else type(part)
    fields = () if kind is part else getattr(part, "__dict__", {})
    is_patched = any(name in fields for name in ("emit", "format", "filter", "handle"))
    return _is_trusted_module(kind.__module__) and not is_patched


def _is_trusted_function(method: object) -> bool:
    function = getattr(method, "__func__", method)
    return _is_trusted_module(getattr(function, "__globals__", {}).get("__name__"))


def _raises(method: object) -> bool:
    function = bytecode.python_function(method)
    if function is None or _is_trusted_function(function):
        return False
    return bytecode.has_raise(function.__code__)
