"""The pytest plugin: a `graph_breaks` fixture, and a `graph_breaks` marker that sets a budget.

pytest loads this in every suite, so it lives outside the package: importing that activates it.
Nothing is imported until a test uses the fixture or the marker.
"""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from compile_safe_log import GraphBreakReport

_LIMITS = ("max_breaks", "max_logging_breaks")
_open_reports: dict[pytest.Item, GraphBreakReport] = {}


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "graph_breaks(max_breaks=None, max_logging_breaks=None): fail the test if more source "
        "lines than this break the graph, or if nothing is compiled. With neither, none may break.",
    )


@pytest.fixture
def graph_breaks(request: pytest.FixtureRequest) -> GraphBreakReport:
    """A report of what torch.compile does in this test, starting from an empty compile cache."""
    return _report_for(request.node)


@pytest.hookimpl(hookwrapper=True)  # the older form, which every pytest that loads us knows
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    marker = item.get_closest_marker("graph_breaks")
    outcome = yield
    if marker is None or outcome.excinfo is not None:
        return
    try:
        _open_reports[item].assert_within(**_budget(marker))
    except (AssertionError, ValueError) as error:
        outcome.force_exception(pytest.fail.Exception(str(error), pytrace=False))


@pytest.hookimpl(trylast=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if marker := item.get_closest_marker("graph_breaks"):
        _budget(marker)
        _report_for(item)


def _budget(marker: pytest.Mark) -> dict[str, Any]:
    budget = {**dict(zip(_LIMITS[:1], marker.args, strict=False)), **marker.kwargs}
    if len(budget) < len(marker.args) + len(marker.kwargs) or not budget.keys() <= set(_LIMITS):
        given = [*map(repr, marker.args), *(f"{k}={v!r}" for k, v in marker.kwargs.items())]
        pytest.fail(
            f"graph_breaks({', '.join(given)}) is not a budget. "
            "Use max_breaks=N, max_logging_breaks=N, or both.",
            pytrace=False,
        )
    return budget if any(limit is not None for limit in budget.values()) else {"max_breaks": 0}


def _report_for(item: pytest.Item) -> GraphBreakReport:
    if item not in _open_reports:
        import torch

        from compile_safe_log import count_graph_breaks

        torch.compiler.reset()  # code that an earlier test compiled would not be traced again
        stack = contextlib.ExitStack()
        item.addfinalizer(stack.close)
        _open_reports[item] = stack.enter_context(count_graph_breaks())
        stack.callback(_open_reports.pop, item)
    return _open_reports[item]
