"""Run something in each process that `multiprocessing` spawns, before the program loads there.

A forked child has all that its parent had. A spawned one gets only the data that `multiprocessing`
prepares for it, so the calls travel in that, along with the child's place in the job.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable
from multiprocessing import process, spawn
from pathlib import Path
from typing import Any

import wrapt

from compile_safe_log._ranks.identity import launchers, placement

Call = Callable[[], object]

PACKAGE_HOME = str(Path(__file__).parents[3])

_makers: dict[str, Callable[[], Call]] = {}
_starting = threading.local()


def send(name: str, make_call: Callable[[], Call]) -> None:
    """For each child, `make_call` runs here, and what it returns is pickled and called there."""
    _watch_starts()
    _makers[name] = make_call


def stop_sending(name: str) -> None:
    _makers.pop(name, None)


class _OnArrival:
    """Makes its call when it is unpickled."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


@functools.cache
def _watch_starts() -> None:
    wrapt.wrap_function_wrapper(process.BaseProcess, "start", _start)
    wrapt.wrap_function_wrapper(spawn, "get_preparation_data", _prepare)


def _start(wrapped: Any, child: Any, args: Any, kwargs: Any) -> Any:
    _starting.process = child
    try:
        return wrapped(*args, **kwargs)
    finally:
        _starting.process = None


def _prepare(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    data = wrapped(*args, **kwargs)
    if not _makers:
        return data
    # The child restores `sys.path` only after unpickling, which is too late to find the package.
    path = [*data.get("sys_path", sys.path), PACKAGE_HOME]
    find_package = _OnArrival(exec, "import sys; sys.path[:] = path", {"path": path})
    child = getattr(_starting, "process", None)
    heritage = placement.tracker.heritage(None if child is None else launchers.spawn_index(child))
    # A fork server hands on the environment that it was started with.
    variables = {k: v for k, v in os.environ.items() if k.startswith("_COMPILE_SAFE_LOG_")}
    calls = [make_call() for make_call in list(_makers.values())]
    arrive = _OnArrival(_arrive, heritage, variables, calls)
    return {**data, "compile_safe_log": (find_package, arrive)}


def _arrive(heritage: placement.Heritage, variables: dict[str, str], calls: list[Call]) -> None:
    os.environ.update(variables)
    placement.tracker.inherit(heritage)
    for call in calls:
        call()
