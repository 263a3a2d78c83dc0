"""The places where Dynamo is watched. They are patched only while somebody is counting."""

from __future__ import annotations

import functools
import importlib
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
import wrapt

from compile_safe_log import _decisions
from compile_safe_log._dynamo.counting.events import CounterError, FrameOutcome

Listener = Callable[[FrameOutcome], None]
_Wrapper = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]

_lock = threading.RLock()
_listeners: list[Listener] = []
_patches: dict[tuple[Any, str], Any] = {}
_thread = threading.local()
_signature = functools.cache(inspect.signature)


def subscribe(listener: Listener) -> None:
    """Call `listener` with the outcome of each frame that any thread compiles from now on."""
    with _lock:
        if not _listeners:
            for owner, name, wrapper in _find_seams():
                if (owner, name) not in _patches:
                    _patches[owner, name] = wrapt.wrap_function_wrapper(owner, name, wrapper)
            _decisions.observers.append(_on_decision)
        _listeners.append(listener)


def unsubscribe(listener: Listener) -> None:
    with _lock:
        _listeners.remove(listener)
        if _listeners:
            return
        _decisions.observers.remove(_on_decision)
        for (owner, name), handle in list(_patches.items()):
            try:
                wrapt.unwrap_object(owner, name, handle, missing_ok=True)
            except wrapt.WrapperNotOutermostError:
                continue  # someone's patch calls ours, so it stays, idle until the next count
            del _patches[owner, name]


def _find_seams() -> list[tuple[Any, str, _Wrapper]]:
    try:
        from torch._dynamo import convert_frame, exc, output_graph, symbolic_convert

        importlib.import_module("compile_safe_log._dynamo.counting.frame")
        causes = "get_and_maybe_log_recompilation_reasons"
        if not hasattr(convert_frame, causes):
            causes = causes.removesuffix("s")
        seams: list[tuple[Any, str, _Wrapper]] = [
            (convert_frame, "_compile", _compile),
            (convert_frame, "transform_code_object", _attempt),
            (convert_frame, causes, _recompile_causes),
            (exc.TorchDynamoException, "__init__", _create_error),
            (symbolic_convert.SpeculationEntry, "fail_and_restart_analysis", _fail_speculation),
            (output_graph.OutputGraph, "compile_subgraph", _compile_subgraph),
            (output_graph.OutputGraph, "call_user_compiler", _call_backend),
        ]
        for owner, name, _ in seams:
            getattr(owner, name)
        for name in {"code", "one_graph"} - set(_signature(convert_frame._compile).parameters):
            raise LookupError(f"_compile() has no parameter {name!r}")
    except (AttributeError, ImportError, LookupError) as error:
        raise CounterError(
            f"Graph breaks cannot be counted on torch {torch.__version__}: Dynamo has changed "
            f"({error}). Upgrade compile-safe-log, or use a release of torch that it supports."
        ) from error
    return seams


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


def _compile(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from compile_safe_log._dynamo.counting.frame import FrameWatch

    given = _signature(wrapped).bind(*args, **kwargs).arguments
    outer = getattr(_thread, "watch", None)  # a backend may compile, too
    watch = _thread.watch = FrameWatch(given["code"], given["one_graph"])
    try:
        result = wrapped(*args, **kwargs)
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


def _attempt(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _tell("attempt_started")
    try:
        return wrapped(*args, **kwargs)
    except BaseException as error:
        _tell("attempt_failed", error)
        raise


def _recompile_causes(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    causes = wrapped(*args, **kwargs)
    if not kwargs.get("skip_logging"):  # torch 2.9 asks again, under settings not in force
        _tell("recompiling", causes)
    return causes


def _create_error(wrapped: Any, error: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    wrapped(*args, **kwargs)
    _tell("error_created", error)


def _fail_speculation(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _tell("speculation_failed")
    return wrapped(*args, **kwargs)


def _compile_subgraph(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _tell("graph_cut", (*args, *kwargs.values()))
    return wrapped(*args, **kwargs)


def _call_backend(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    compiled = wrapped(*args, **kwargs)
    _tell("graph_compiled")
    return compiled
