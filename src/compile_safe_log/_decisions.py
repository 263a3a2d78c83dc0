"""Tell observers, such as the graph-break counter, what was done with each log call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

# The callee of a decision about an `if` around log calls.
BRANCH = "branch"
# Ends the text of each guard that the package adds.
OWN_GUARD = " (for logging)"


class Decision(NamedTuple):
    """What became of one call site while Dynamo traced it.

    A "native" decision is published just before the call is handed to PyTorch, in the tracing
    thread, so the break that it causes comes next. "defer" and "drop" are published once the
    trace is final. A site is published again each time it is traced.
    """

    filename: str
    lineno: int
    function: str
    callee: str
    mode: Literal["defer", "drop", "native"]
    why: str = ""
    advice: str = ""
    rule: str = ""
    """The subject of the rule that decided, such as "info" or "logger:transformers"."""


# They belong to whoever is counting, and so outlast `uninstall()`.
observers: list[Callable[[Decision], None]] = []
fault_observers: list[Callable[[str], None]] = []
second_run_observers: list[Callable[[str, int, str, str], None]] = []


def publish(decision: Decision) -> None:
    for observer in tuple(observers):
        observer(decision)


def publish_fault(cause: str) -> None:
    """The frame that this thread is compiling is being compiled without the package."""
    for observer in tuple(fault_observers):
        observer(cause)


def publish_second_run(filename: str, lineno: int, function: str, cause: str) -> None:
    """Tell the observers that eager code is about to do a compiled step again."""
    for observer in tuple(second_run_observers):
        observer(filename, lineno, function, cause)
