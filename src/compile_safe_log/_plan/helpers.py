"""What a plan's statements may use, as `k`. Their globals are the user's, so they use no others."""

from __future__ import annotations

import builtins
import contextlib
import json
import logging
import math
import pprint
import sys
import warnings
from collections.abc import Iterator, Sequence
from types import FunctionType, TracebackType
from typing import Any

from compile_safe_log._plan.stand_ins import PROGRAM_FILE, forwarder
from compile_safe_log._policy.callees import logger_under

__all__ = ["builtins", "json", "math", "pprint", "warnings"]

_log = logging.getLogger("compile_safe_log")

# Call sites that raised under a `try` which could no longer catch it. They compile as native.
raising_sites: set[tuple[str, int]] = set()
_stale_answers: set[tuple[str, str]] = set()


def numpy() -> Any:
    return sys.modules["numpy"]


def size(*lengths: int) -> Any:
    return sys.modules["torch"].Size(lengths)


def dtensor(local: Any, mesh: Any, placements: Any, shape: Any, stride: Any) -> Any:
    return sys.modules["torch.distributed.tensor"].DTensor.from_local(
        local, mesh, placements, run_check=False, shape=shape, stride=stride
    )


def exception(
    kind: type[BaseException],
    args: tuple[object, ...],
    attributes: dict[str, object],
    frames: Sequence[tuple[str, str, int]],
) -> BaseException:
    """Rebuild an exception that was raised while tracing. `frames` start where it was raised."""
    # A class of the user's has had its `__init__` traced; running that again would garble `args`.
    error = kind(*args) if kind.__module__ == "builtins" else kind.__new__(kind, *args)
    for name, value in attributes.items():
        setattr(error, name, value)
    for filename, name, line in frames:
        frame = FunctionType(forwarder(filename, name, name, line), {})(sys._getframe)
        error.__traceback__ = TracebackType(error.__traceback__, frame, -1, line)
    return error


@contextlib.contextmanager
def eager_stack(receiver: object) -> Iterator[None]:
    """Cut `stack_info` down to the stand-in frames, which repeat the stack as eager code has it."""
    logger: Any = logger_under(receiver)
    filters = logger.filters
    logger.filters = [_cut_stack, *filters]  # a new list: another thread may be walking the old one
    try:
        yield
    finally:
        filters[:] = [item for item in logger.filters if item is not _cut_stack]
        logger.filters = filters


def _cut_stack(record: logging.LogRecord) -> bool:
    heading, *frames = (record.stack_info or "").split("\n  File ")
    own = [index for index, frame in enumerate(frames) if frame.startswith(f'"{PROGRAM_FILE}"')]
    if own:
        record.stack_info = "\n  File ".join([heading, *frames[own[-1] + 1 :]])
    return True


def escaped(filename: str, line: int) -> None:
    raising_sites.add((filename, line))
    _log.exception(
        "The deferred call at %s:%d raised after the graph had run, too late for the `try` around "
        "it: this step went on as if it had not. The call is left to PyTorch from now on.",
        filename,
        line,
    )


def check_answer(logger: Any, query: str, args: tuple[object, ...], compiled_as: object) -> None:
    """Say so when a level has changed under code that has no guards to notice it."""
    answer = getattr(logger, query)(*args)
    call = f"{query}({', '.join(map(repr, args))})"
    if answer != compiled_as and (logger.name, call) not in _stale_answers:
        _stale_answers.add((logger.name, call))
        _log.error(
            "%s of the logger %r is now %r, but code that was compiled without guards still takes "
            "it to be %r, and logs accordingly. Compile again, or remove the check.",
            *(call, logger.name, answer, compiled_as),
        )
