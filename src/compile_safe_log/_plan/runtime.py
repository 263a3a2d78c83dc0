"""What a plan's statements may use, as `k`. Their globals are the user's, so they use no others.

Saved code calls these by name, so every name must stay.
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import json
import logging
import math
import os
import pprint
import sys
import warnings
from collections.abc import Iterator, Sequence
from types import FunctionType, TracebackType
from typing import Any

from compile_safe_log import _state
from compile_safe_log._plan.rewind import ABSENT, Rewind, store
from compile_safe_log._plan.stand_ins import RUNNER_FILE, forwarder
from compile_safe_log._policy.leaves import logger_under
from compile_safe_log._settings.mode_rules import MODE, current_rules
from compile_safe_log._settings.values import SettingError

__all__ = ["builtins", "collections", "json", "math", "os", "pprint", "warnings"]
__all__ += ["ABSENT", "Rewind", "store"]

loaded = sys.modules.__getitem__
set_field = object.__setattr__


def numpy() -> Any:
    """Return NumPy, which the program has loaded."""
    return sys.modules["numpy"]


def size(*lengths: int) -> Any:
    """Return a `torch.Size`."""
    return sys.modules["torch"].Size(lengths)


def dtensor(local: Any, mesh: Any, placements: Any, shape: Any, stride: Any) -> Any:
    """Put a DTensor together again from a copy of its local part."""
    return sys.modules["torch.distributed.tensor"].DTensor.from_local(
        local, mesh, placements, run_check=False, shape=shape, stride=stride
    )


def instance(
    kind: Any, attributes: dict[str, object], base: Any = object, contents: Any = ()
) -> Any:
    """Rebuild an object that was made while tracing, without running its `__init__` again."""
    made = base.__new__(kind)
    if issubclass(base, dict):
        for key, item in contents.items():
            base.__setitem__(made, key, item)
    elif base in (list, set):
        base.__init__(made, contents)
    for name, value in attributes.items():
        object.__setattr__(made, name, value)
    return made


@contextlib.contextmanager
def autocast(*states: tuple[str, bool, Any]) -> Iterator[None]:
    """Run a block with autocast as it was at a call."""
    with contextlib.ExitStack() as stack:
        for device, is_enabled, dtype in states:
            stack.enter_context(sys.modules["torch"].autocast(device, dtype, is_enabled))
        yield


def unpack(values: Any, count: int) -> tuple[Any, ...]:
    """Return the items of a value, and raise as Python would if there are too many or too few."""
    items = tuple(values)
    if len(items) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(items)}")
    return items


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
    own = [index for index, frame in enumerate(frames) if frame.startswith(f'"{RUNNER_FILE}"')]
    if own:
        record.stack_info = "\n  File ".join([heading, *frames[own[-1] + 1 :]])
    return True


def escaped(filename: str, line: int) -> None:
    """Report an exception that a `try` would have caught, and leave its call native from now on."""
    _state.raising_sites.add((filename, line))
    _state.log.exception(
        "The deferred call at %s:%d raised after the graph had run, too late for the `try` around "
        "it: this step went on as if it had not. The call is left to PyTorch from now on.",
        filename,
        line,
    )


def check_answer(logger: Any, query: str, args: tuple[object, ...], compiled_as: object) -> None:
    """Say so when a level has changed under code that has no guards to notice it."""
    answer = getattr(logger, query)(*args)
    if answer != compiled_as:
        call = f"{query}({', '.join(map(repr, args))})"
        message = (
            f"{call} of the logger {logger.name!r} is now {answer!r}, but code that was compiled "
            f"without guards still takes it to be {compiled_as!r}, and logs accordingly. "
            "Compile again, or remove the check."
        )
        _state.report_once((logger.name, call), message, logging.ERROR)


@_state.cached  # so that it costs nothing after a process's first step
def check_rules(compiled_under: str) -> None:
    """Say so when saved code is loaded under other settings than it was compiled with."""
    try:
        now = str(current_rules())
    except SettingError as error:
        now = f"that cannot be read ({error})"
    if now != compiled_under:
        files = sorted(_state.loaded_files)
        places = (f"{os.path.basename(f)} in the folder {os.path.dirname(f)}" for f in files)
        _state.log.warning(
            "Saved code was compiled with %s=%s, and goes on logging that way, not by this "
            "process's setting %s. To change that, delete %s, and compile again.",
            *(MODE, compiled_under, now, " or ".join(places) or "the file or cache that holds it"),
        )
