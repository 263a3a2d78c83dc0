"""The compilations that `doctor` tries. Each returns what it saw, or raises."""

from __future__ import annotations

import functools
import logging
import logging.handlers
from collections.abc import Callable

import torch

import compile_safe_log
from compile_safe_log._breaks import GraphBreakReport, count_graph_breaks
from compile_safe_log._breaks.sections import summary

_log = logging.getLogger("doctor")


def _logs(x: torch.Tensor) -> torch.Tensor:
    x = x + 1
    _log.info("sum %s", x.sum())
    return x * 2


def _branches(x: torch.Tensor) -> torch.Tensor:
    return x + 1 if x.sum() > 0 else x - 1


def _two_steps(
    function: Callable[[torch.Tensor], torch.Tensor], mode: str
) -> tuple[GraphBreakReport, list[str]]:
    compile_safe_log.install(
        mode, disable_logs=False, exclude_methods=""
    )  # not the user's settings
    torch.compiler.reset()
    handler = logging.handlers.BufferingHandler(capacity=100)
    _log.handlers, _log.propagate = [handler], False
    _log.setLevel(logging.INFO)
    compiled = torch.compile(function, backend="aot_eager")  # needs no C++ compiler
    inputs = [torch.ones(2), torch.full((2,), 2.0)]
    with count_graph_breaks() as report:
        results = [compiled(x) for x in inputs]
    messages = [record.getMessage() for record in handler.buffer]
    if report.nothing_compiled:
        raise AssertionError("nothing was compiled. Is TORCHDYNAMO_DISABLE set?")
    if not all(map(torch.equal, results, map(function, inputs))):
        raise AssertionError("the results differ from eager")
    return report, messages


def _check_mode(mode: str, expected: list[str]) -> str:
    report, messages = _two_steps(_logs, mode)
    if (report.graphs, report.breaks) != (1, []):
        raise AssertionError(f"expected one graph and no break, got {summary(report)}")
    if messages != expected:
        raise AssertionError(f"expected the records {expected}, got {messages}")
    return f"one graph, no break, {len(messages)} of 2 records"


def _check_counter() -> str:
    report, _ = _two_steps(_branches, "defer")
    found = [item.lineno - _branches.__code__.co_firstlineno for item in report.breaks]
    if found != [1]:
        raise AssertionError(f"expected the one planted break, got {summary(report)}")
    return "found a planted break at its line"


CHECKS: dict[str, Callable[[], str]] = {
    "counter": _check_counter,
    "defer": functools.partial(_check_mode, "defer", ["sum tensor(4.)", "sum tensor(6.)"]),
    "drop": functools.partial(_check_mode, "drop", []),
}
