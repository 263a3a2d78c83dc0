"""The places where Dynamo is watched. They are patched only while somebody is counting."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch

from compile_safe_log import _decisions
from compile_safe_log._dynamo.counting.events import CounterError, FrameOutcome
from compile_safe_log._dynamo.counting.frame import FrameWatch
from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.lookup import missing
from compile_safe_log._dynamo.internals.patches import Original, Patches, SeamChangedError

Listener = Callable[[FrameOutcome], None]

# These belong to whoever is counting, which works with the package uninstalled too.
_lock = threading.RLock()
_listeners: list[Listener] = []
_patches = Patches()
_thread = threading.local()


def subscribe(listener: Listener) -> None:
    """Call `listener` with the outcome of each frame that any thread compiles from now on."""
    with _lock:
        if not _listeners:
            _patch()
            _decisions.observers.append(_on_decision)
            _decisions.fault_observers.append(_on_fault)
        _listeners.append(listener)


def unsubscribe(listener: Listener) -> None:
    """Stop telling a listener about compilations."""
    with _lock:
        _listeners.remove(listener)
        if not _listeners:
            _decisions.observers.remove(_on_decision)
            _decisions.fault_observers.remove(_on_fault)
            _patches.undo()


def has_seen_code() -> bool:
    """Return whether Dynamo has been given a frame since it was last reset."""
    return bool(getattr(names.input_codes, "seen", False))


def _patch() -> None:
    try:
        if lacks := missing.get("counter"):
            raise SeamChangedError(f"it has no {', '.join(lacks)}")
        signature = inspect.signature(getattr(names.COMPILE.owner, names.COMPILE.name))
        if "one_graph" not in signature.parameters:
            raise SeamChangedError(f"{names.COMPILE.name}() has no parameter 'one_graph'")
        _patches.wrap(names.COMPILE, lambda original, _: _compile(original, signature))
        _patches.wrap(names.ATTEMPT, _attempt)
        _patches.wrap(names.RECOMPILE_CAUSES, _recompile_causes)
        _patches.wrap(names.CREATE_ERROR, _create_error)
        _patches.wrap(names.FAIL_SPECULATION, _fail_speculation)
        _patches.wrap(names.CUT_GRAPH, _cut_graph)
        _patches.wrap(names.RUN_BACKEND, _call_backend)
    except (SeamChangedError, AttributeError) as error:
        _patches.undo()
        raise CounterError(
            f"Graph breaks cannot be counted on torch {torch.__version__}: Dynamo has changed "
            f"({error}). Upgrade compile-safe-log, or use a release of torch that it supports."
        ) from error


def _tell(event: str, *details: Any) -> None:
    """Pass an event to this thread's watch. A failure spoils the count, never the compilation."""
    watch = getattr(_thread, "watch", None)
    if watch is not None:
        try:
            getattr(watch, event)(*details)
        except Exception as error:
            watch.outcome.blind_spot = f"{event}: {error!r}"


def _on_decision(decision: _decisions.Decision) -> None:
    if decision.mode == "native":
        _tell("left_native", decision)


def _on_fault(cause: str) -> None:
    _tell("package_failed", cause)


def _compile(original: Original, signature: inspect.Signature) -> Any:
    given = signature.bind(*original.args, **original.kwargs).arguments
    outer = getattr(_thread, "watch", None)  # a backend may compile, too
    watch = _thread.watch = FrameWatch(given["code"], given["globals"], given["one_graph"])
    try:
        result = original()
    except BaseException as error:
        _tell("finished", error)
        raise
    else:
        _tell("finished", None)
        return result
    finally:
        _thread.watch = outer
        for listener in tuple(_listeners):
            listener(watch.outcome)


def _attempt(original: Original) -> Any:
    _tell("attempt_started")
    try:
        return original()
    except BaseException as error:
        _tell("attempt_failed", error)
        raise


def _recompile_causes(original: Original) -> Any:
    causes = original()
    if not original.kwargs.get("skip_logging"):  # torch 2.9 asks again, under other settings
        _tell("recompiling", causes)
    return causes


def _create_error(original: Original, error: BaseException) -> None:
    original()
    _tell("error_created", error)


def _fail_speculation(original: Original) -> Any:
    _tell("speculation_failed")
    return original()


def _cut_graph(original: Original) -> Any:
    _tell("graph_cut", (*original.args, *original.kwargs.values()))
    return original()


def _call_backend(original: Original) -> Any:
    compiled = original()
    _tell("graph_compiled")
    return compiled
