"""The pytest plugin: a `graph_breaks` fixture, and a `graph_breaks` marker that sets a gate.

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
    from compile_safe_log._cli.suite_gate import SuiteGate

_UPDATE = "--graph-breaks-update-baseline"
_SELECTING = ("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "lf", "stepwise")


def pytest_addoption(parser: pytest.Parser) -> None:
    meaning = "fail a test marked graph_breaks only for findings that this file lacks"
    group = parser.getgroup("compile_safe_log")
    group.addoption("--graph-breaks-baseline", metavar="FILE", help=meaning)
    group.addoption(_UPDATE, action="store_true", help="write the baseline, if all tests pass")
    parser.addini("graph_breaks_baseline", meaning)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "graph_breaks(max_breaks=None, max_logging_breaks=None, max_fallbacks=None, "
        "max_recompilations=None, baseline=None): fail the test if it is over one of these, or if "
        "nothing is compiled. With no limit and no baseline, no line may break the graph.",
    )
    config.pluginmanager.register(_Session(config), "compile_safe_log-session")


@pytest.fixture
def graph_breaks(request: pytest.FixtureRequest) -> GraphBreakReport:
    """A report of what torch.compile does in this test, starting from an empty compile cache."""
    return _report_for(request.node)


_open_reports: dict[pytest.Item, GraphBreakReport] = {}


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


class _Session:
    """Judges each marked test where it runs, and gathers the results where pytest reports them."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._gate: SuiteGate | None = None
        self._results: dict[str, dict[str, Any]] = {}
        self._unsent: dict[pytest.Item, dict[str, Any]] = {}
        self._has_skipped = False
        self._summary: list[str] = []

    @property
    def gate(self) -> SuiteGate:
        if self._gate is None:
            from compile_safe_log._cli.suite_gate import SuiteGate

            config = self._config
            given = config.getoption("graph_breaks_baseline")
            self._gate = SuiteGate(
                root=str(config.rootpath),
                baseline=given or config.getini("graph_breaks_baseline") or None,
                folder=str(config.invocation_params.dir if given else config.rootpath),
                update_flag=_UPDATE,
                is_updating=config.getoption(_UPDATE),
            )
        return self._gate

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if marker := item.get_closest_marker("graph_breaks"):
            if refusal := self.gate.refusal(marker.args, marker.kwargs):
                pytest.fail(refusal, pytrace=False)
            _report_for(item)

    @pytest.hookimpl(hookwrapper=True)  # the older form, which every pytest that loads us knows
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, None]:
        marker = item.get_closest_marker("graph_breaks")
        outcome = yield
        if marker is None or outcome.excinfo is not None:
            return
        try:
            self._unsent[item] = self.gate.judge(_open_reports[item], marker.args, marker.kwargs)
        except (AssertionError, ValueError) as error:
            outcome.force_exception(pytest.fail.Exception(str(error), pytrace=False))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        outcome = yield
        if result := self._unsent.pop(item, None):
            outcome.get_result().graph_breaks = result  # xdist carries it from its worker

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if result := getattr(report, "graph_breaks", None):
            self._results[report.nodeid] = result
        self._has_skipped |= report.skipped and "graph_breaks" in report.keywords

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._has_skipped |= report.skipped

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        config = self._config
        is_asked = config.getoption(_UPDATE) or config.getoption("graph_breaks_baseline")
        is_idle = hasattr(config, "workerinput") or config.getoption("collectonly")
        if is_idle or not (self._results or is_asked):
            return
        is_selection = config.getoption("file_or_dir") or any(
            config.getoption(name, None) for name in _SELECTING
        )
        self._summary, is_well = self.gate.conclude(
            self._results,
            has_failed=bool(exitstatus),
            is_whole=not (is_selection or self._has_skipped),
        )
        if not is_well and not exitstatus:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._summary:
            terminalreporter.section("graph breaks")
            terminalreporter.line("\n".join(self._summary))
