"""The queue of calls that are made once their values have reached the host.

There is one for the process, so that the calls of a backward pass, which has a thread of its own on
a GPU, stay in order. Saved plans call `reach`, `called_at` and `stamp_loguru` by name.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import contextvars
import functools
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from compile_safe_log import _state
from compile_safe_log._ranks.threads import start_unlisted
from compile_safe_log._ranks.wrapping import Wrappers

MOST_PLANS = 256
MOST_BYTES = 256 << 20
_SMALL = MOST_BYTES // MOST_PLANS
_QUIET_SECONDS = 1.0
_PATIENCE_SECONDS = 20.0  # where a device that hangs must not hold the program up for good
_ORIGIN = "created", "msecs", "relativeCreated", "thread", "threadName", "taskName"


class Event(Protocol):
    """The end of a copy to the host."""

    def query(self) -> bool: ...
    def synchronize(self) -> None: ...


class _Entry(NamedTuple):
    make: Callable[[], object]
    events: Sequence[Event]
    size: int
    context: contextvars.Context
    queued_at: float


class _Queue(collections.deque[_Entry]):
    def __init__(self) -> None:
        super().__init__()
        self.lock = threading.RLock()  # held while calls are made
        self.is_delivering = self.is_watched = False


_queue = _Queue()
_blank_record = contextvars.ContextVar[logging.LogRecord | None]("blank_record", default=None)
# The values of the plan that is running its other statements, and whom to tell how far it is.
progress = contextvars.ContextVar[tuple[object, Callable[..., None]] | None]("plan", default=None)
wrappers = Wrappers()


def flush() -> None:
    """Make the calls that the mode `late` has queued, and wait for their values if need be."""
    if _queue or _queue.is_delivering:  # another thread may be making the last of them
        _deliver(len(_queue) + 1)


def flush_briefly() -> None:
    """Do as `flush` does, but give up on a device or a handler that hangs."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (_queue or _queue.is_delivering) and time.monotonic() < deadline:
        if _blank_record.get() is not None:  # this is one of the queued calls
            return
        deliver_arrived()
        time.sleep(0.001 * bool(_queue or _queue.is_delivering))


def deliver_arrived() -> bool:
    """Make the calls that need no wait. Return whether any are left."""
    if _queue:
        _deliver(0)
    return bool(_queue)


def submit(make: Callable[[], object], events: Sequence[Event], size: int) -> None:
    """Queue calls, to be made with this moment's time, thread and context variables."""
    if not _queue.is_watched:
        _watch()
    context = contextvars.copy_context()
    context.run(_blank_record.set, logging.LogRecord("", 0, "", 0, "", (), None))
    _queue.append(_Entry(make, events, size, context, time.monotonic()))
    if len(_queue) > MOST_PLANS or (size > _SMALL and _bytes_queued() > MOST_BYTES):
        _deliver(1)


def flush_before(paths: Iterable[str]) -> None:
    """Have these functions, written "module:name", make the queued calls before they run."""
    for path in paths:
        module, _, rest = path.partition(":")
        *owners, name = rest.split(".")
        with contextlib.suppress(KeyError, AttributeError):  # not loaded, or not in this release
            wrappers.add(functools.reduce(getattr, owners, sys.modules[module]), name, _flushing)


def stop() -> None:
    """Make the queued calls, and take the wrappers off."""
    flush_briefly()
    wrappers.remove()
    _queue.is_watched = False


def reach(index: int, is_in_order: bool) -> None:
    """Note that a plan has come to a statement. Make the earlier calls if it must follow them."""
    if is_in_order:
        flush()
    # A call of the plan may run other compiled code, whose plan has values of its own.
    if (plan := progress.get()) is not None and plan[0] is sys._getframe(1).f_locals["v"]:
        plan[1](index, is_in_order)


def called_at() -> float:
    """Return the time of the call that is being made."""
    return time.time() if (blank := _blank_record.get()) is None else blank.created


def stamp_loguru(record: dict[str, Any]) -> None:
    """Give a record of loguru's the time and the thread of its call."""
    if (blank := _blank_record.get()) is not None:
        now = record["time"]
        record["time"] = now.fromtimestamp(blank.created, now.tzinfo)
        record["elapsed"] -= now - record["time"]
        record["thread"] = type(record["thread"])(blank.thread, blank.threadName)


def _deliver(least: int) -> None:
    """Make `least` entries' calls whatever the wait, and then those that need none."""
    queue = _queue
    # The caller may be a handler, with a lock for which the thread that is delivering waits.
    if not queue.lock.acquire(timeout=_PATIENCE_SECONDS if least else 0):
        return
    was_delivering, queue.is_delivering = queue.is_delivering, True
    try:
        while queue and not was_delivering and (entry := queue[0]):
            try:
                for event in entry.events:
                    if not event.query():
                        if least <= 0:
                            return
                        event.synchronize()
                queue.popleft()
                entry.context.run(entry.make)
            except Exception:
                if queue and queue[0] is entry:
                    queue.popleft()
                _state.log.exception(
                    "A late call, or the device that had its values, raised after its step had "
                    "ended. The rest of that graph's calls are not made."
                )
            least -= 1
    finally:
        queue.is_delivering = was_delivering
        queue.lock.release()


def _bytes_queued() -> int:
    return sum(entry.size for entry in list(_queue))


def _watch() -> None:
    """Arrange for the calls of a job that falls quiet, hangs or ends."""
    _queue.is_watched = True
    wrappers.add(logging.LogRecord, "__init__", _stamping)
    flush_before(["sys:excepthook"])
    _start_once(os.getpid())


@functools.cache
def _start_once(_process: int) -> None:
    import multiprocessing.util

    atexit.register(_at_exit)
    # A forked worker of `multiprocessing` ends without `atexit`.
    multiprocessing.util.Finalize(None, _at_exit, exitpriority=100)
    start_unlisted(_serve_quiet_job)


def _serve_quiet_job() -> None:
    while True:
        time.sleep(_QUIET_SECONDS)
        with contextlib.suppress(IndexError):  # the queue is empty
            if time.monotonic() - _queue[0].queued_at > _QUIET_SECONDS:
                deliver_arrived()


def _at_exit() -> None:
    flush_briefly()
    if _queue:
        _state.log.error("The calls of %d graphs are lost: their values never came.", len(_queue))
        _queue.clear()


def _flushing(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def flush_first(*args: Any, **kwargs: Any) -> Any:
        flush_briefly()
        return function(*args, **kwargs)

    return flush_first


def _stamping(initialize: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialize)
    def stamp(record: logging.LogRecord, *args: Any, **kwargs: Any) -> None:
        initialize(record, *args, **kwargs)
        if (blank := _blank_record.get()) is not None:
            fields = vars(blank)
            vars(record).update({name: fields[name] for name in _ORIGIN if name in fields})

    return stamp


def _forget_parents_calls() -> None:
    global _queue
    _queue = _Queue()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_calls)
