"""Hear that the process forked, failed or is exiting, however it was started."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.util
import os
import pickle
import sys
import traceback
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import NamedTuple

from compile_safe_log._ranks.identity import launchers


class Failure(NamedTuple):
    """The exception that ended the program."""

    summary: str
    traceback: str


class Listener:
    """Subclasses override what they need. They are held weakly."""

    def after_fork(self) -> None:
        """Called in the child."""

    def on_failure(self, failure: Failure) -> None:
        """Called at most once, before `on_exit`."""

    def on_exit(self) -> None:
        """Not called when a signal or `os._exit` ends the process."""


class _Hooks:
    def __init__(self) -> None:
        self.listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
        self._previous_excepthook: Callable[..., object] | None = None
        self._exit_hooked = self._failed = self._exited = False
        atexit.register(self._exit)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def add(self, listener: Listener) -> None:
        self.listeners.add(listener)
        if not self._exit_hooked and multiprocessing.parent_process() is not None:
            # A child that `multiprocessing` forks skips atexit.
            multiprocessing.util.Finalize(None, self._exit, exitpriority=-1)
            self._exit_hooked = True

    def watch_failures(self) -> None:
        if self._previous_excepthook is None:
            self._previous_excepthook, sys.excepthook = sys.excepthook, self._excepthook

    def unwatch_failures(self) -> None:
        wanted = any(type(each).on_failure is not Listener.on_failure for each in self.listeners)
        if not wanted and self._previous_excepthook and sys.excepthook == self._excepthook:
            sys.excepthook, self._previous_excepthook = self._previous_excepthook, None

    def _tell(self, event: Callable[[Listener], None]) -> None:
        for listener in list(self.listeners):
            with contextlib.suppress(OSError):
                event(listener)

    def _after_fork(self) -> None:
        self._exit_hooked = self._failed = self._exited = False
        self._tell(lambda listener: listener.after_fork())

    def _excepthook(
        self, kind: type[BaseException], error: BaseException, frames: TracebackType | None
    ) -> None:
        try:
            self._fail(_describe(error))
        finally:
            (self._previous_excepthook or sys.__excepthook__)(kind, error, frames)

    def _fail(self, failure: Failure | None) -> None:
        # At a prompt, an exception ends nothing.
        if failure and not self._failed and not hasattr(sys, "ps1"):
            self._failed = True
            self._tell(lambda listener: listener.on_failure(failure))

    def _exit(self) -> None:
        if self._exited:
            return
        self._exited = True
        # These find the failure when someone has replaced the hook, or never calls it.
        self._fail(_describe(getattr(sys, "last_value", None)) or _spawn_failure())
        self._tell(lambda listener: listener.on_exit())


def _describe(error: BaseException | None) -> Failure | None:
    if error is None:
        return None
    summary = traceback.format_exception_only(error)[-1 if isinstance(error, SyntaxError) else 0]
    return Failure(summary.strip(), "".join(traceback.format_exception(error)).rstrip())


def _spawn_failure() -> Failure | None:
    """`mp.spawn` catches its child's exception, and leaves the traceback for the parent."""
    arguments = launchers.spawn_arguments()
    if arguments is None:
        return None
    try:
        with open(arguments[3], "rb") as file:
            text = str(pickle.load(file)).rstrip()  # written by this very process
    except Exception:
        return None
    lines = text.rpartition("Traceback (most recent call last):\n")[2].splitlines()
    return Failure(next((line for line in lines if not line.startswith(" ")), ""), text)


_hooks = _Hooks()


def listen(listener: Listener) -> None:
    """Safe to repeat. A forked child must call it again to hear of its own exit."""
    _hooks.add(listener)
    if type(listener).on_failure is not Listener.on_failure:
        _hooks.watch_failures()


def stop_listening(listener: Listener) -> None:
    _hooks.listeners.discard(listener)
    _hooks.unwatch_failures()
