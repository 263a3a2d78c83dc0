"""Import once, and compiled code logs what eager code logs, without graph breaks."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from compile_safe_log._install import activate_on_import, install, is_installed, uninstall
from compile_safe_log._version import VERSION as __version__  # noqa: F401

if TYPE_CHECKING:
    from compile_safe_log._breaks import GraphBreakReport, count_graph_breaks
    from compile_safe_log._deferred import deferred
    from compile_safe_log._late import flush
    from compile_safe_log._layers import log_layers
    from compile_safe_log._recorder import FlightRecorder, TraceId
    from compile_safe_log._setup import get_flight_recorder, setup_logging, teardown_logging

__all__ = [
    "FlightRecorder",
    "GraphBreakReport",
    "TraceId",
    "count_graph_breaks",
    "deferred",
    "flush",
    "get_flight_recorder",
    "install",
    "is_installed",
    "log_layers",
    "setup_logging",
    "teardown_logging",
    "uninstall",
]

# Loaded on first use, to keep the import light.
_HOMES = {
    "FlightRecorder": "_recorder",
    "GraphBreakReport": "_breaks",
    "TraceId": "_recorder",
    "count_graph_breaks": "_breaks",
    "deferred": "_deferred",
    "flush": "_late",
    "get_flight_recorder": "_setup",
    "log_layers": "_layers",
    "setup_logging": "_setup",
    "teardown_logging": "_setup",
}

if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name

    def __getattr__(name: str) -> object:
        if name == "handlers":
            return importlib.import_module(f"{__name__}.handlers")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


activate_on_import()
del activate_on_import
