"""Hear that the process forked, failed or is exiting, however it was started."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.process
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import wrapt

from compile_safe_log._ranks.identity import launchers
from compile_safe_log._ranks.identity.failures import Failure as Failure
from compile_safe_log._ranks.identity.failures import describe
from compile_safe_log._ranks.wrapping import Wrappers

# It runs a child's target, prints what that raises, and calls no hook.
_BOOTSTRAP = vars(multiprocessing.process.BaseProcess)["_bootstrap"].__code__
_UNASSIGNED_TOOL_IDS = (4, 3)  # of sys.monitoring


class Listener:
    """Subclasses override what they need. They are held weakly."""

    def after_fork(self) -> None:
        """Called in the child."""

    def on_failure(self, failure: Failure) -> None:
        """Called for each thread that fails, and at most once for the process."""

    def on_exit(self) -> None:
        """Not called when a signal or `os._exit` ends the process."""


class _Hooks:
    def __init__(self) -> None:
        self.listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
        self._wrappers = Wrappers()
        self._follows_child = self._follows_hydra = self._failed = self._exited = False
        atexit.register(self._exit)
        multiprocessing.util.register_after_fork(self, _Hooks._follow_child)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def add(self, listener: Listener) -> None:
        self.listeners.add(listener)
        if not self._follows_child and launchers.multiprocessing_parent() is not None:
            self._follow_child()

    def watch_failures(self) -> None:
        self._wrappers.add(sys, "excepthook", lambda hook: partial(self._uncaught, hook))
        self._wrappers.add(threading, "excepthook", lambda hook: partial(self._thread_failed, hook))
        if not self._follows_hydra:
            self._follows_hydra = True
            wrapt.register_post_import_hook(self._follow_hydra, "hydra._internal.utils")

    def unwatch_failures(self) -> None:
        if all(type(each).on_failure is Listener.on_failure for each in self.listeners):
            self._wrappers.remove()

    def _follow_child(self) -> None:
        if not self.listeners:
            return
        self._follows_child = True
        # A child that `multiprocessing` forks skips atexit.
        multiprocessing.util.Finalize(None, self._exit, exitpriority=-1)
        if sys.version_info >= (3, 12):
            # From 3.12.4 on, finalizers run when the exception is already gone. These events are
            # for that one function's lines, and cost the program nothing.
            monitoring, line = sys.monitoring, sys.monitoring.events.LINE
            free = [tool for tool in _UNASSIGNED_TOOL_IDS if monitoring.get_tool(tool) is None]
            if free and __name__ not in map(monitoring.get_tool, _UNASSIGNED_TOOL_IDS):
                monitoring.use_tool_id(free[0], __name__)
                monitoring.register_callback(free[0], line, self._check_child)
                monitoring.set_local_events(free[0], _BOOTSTRAP, line)

    def _check_child(self, *event: object) -> None:
        _, error, frames = sys.exc_info()
        # A forked child also inherits whatever exception its parent was handling.
        if frames is not None and frames.tb_frame.f_code is _BOOTSTRAP:
            self.fail(error)

    def _follow_hydra(self, module: ModuleType) -> None:
        """Hydra asks this question only when it is about to print an exception and exit."""

        def ask(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
            self.fail(sys.exc_info()[1])
            return wrapped(*args, **kwargs)

        if hasattr(module, "is_under_debugger"):
            wrapt.wrap_function_wrapper(module, "is_under_debugger", ask)

    def _tell(self, event: Callable[[Listener], None]) -> None:
        for listener in list(self.listeners):
            with contextlib.suppress(OSError):
                event(listener)

    def _after_fork(self) -> None:
        self._follows_child = self._failed = self._exited = False
        self._tell(lambda listener: listener.after_fork())

    def _uncaught(self, hook: Any, kind: object, error: BaseException, frames: object) -> None:
        try:
            self.fail(error)
        finally:
            hook(kind, error, frames)

    def _thread_failed(self, hook: Any, arguments: threading.ExceptHookArgs) -> None:
        try:
            if (failure := describe(arguments.exc_value)) and failure.exit_status is None:
                named = failure._replace(thread=arguments.thread.name if arguments.thread else "?")
                self._tell(lambda listener: listener.on_failure(named))
        finally:
            hook(arguments)

    def fail(self, error: BaseException | None) -> None:
        # At a prompt, an exception ends nothing.
        if not self._failed and not hasattr(sys, "ps1") and (failure := describe(error)):
            self._failed = True
            self._tell(lambda listener: listener.on_failure(failure))

    def _exit(self) -> None:
        if self._exited:
            return
        self._exited = True
        self._check_child()
        self.fail(getattr(sys, "last_value", None))  # in case someone has replaced the hook
        self._tell(lambda listener: listener.on_exit())


_hooks = _Hooks()


def listen(listener: Listener) -> None:
    """Safe to repeat."""
    _hooks.add(listener)
    if type(listener).on_failure is not Listener.on_failure:
        _hooks.watch_failures()


def stop_listening(listener: Listener) -> None:
    _hooks.listeners.discard(listener)
    _hooks.unwatch_failures()


def report_exit(request: SystemExit) -> None:
    """Python tells no hook of `sys.exit`, so whoever catches it last must."""
    _hooks.fail(request)
