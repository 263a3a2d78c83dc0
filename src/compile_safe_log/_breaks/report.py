"""The report that the counter fills."""

from __future__ import annotations

from compile_safe_log._breaks import json_format
from compile_safe_log._breaks.counts import Counts
from compile_safe_log._breaks.text import counted, render


class GraphBreakReport(Counts):
    """What Dynamo did while `count_graph_breaks()` was open. `str()` gives a table."""

    def assert_within(
        self, *, max_breaks: int | None = None, max_logging_breaks: int | None = None
    ) -> None:
        """Raise AssertionError, with the table, if over budget or if nothing was compiled."""
        __tracebackhide__ = True
        if max_breaks is None and max_logging_breaks is None:
            raise TypeError("assert_within() needs max_breaks, max_logging_breaks or both.")
        if failures := budget_failures(self, max_breaks, max_logging_breaks):
            raise AssertionError("\n".join([*failures, "", str(self)]))

    def to_json(self) -> str:
        return json_format.dumps(self)

    @classmethod
    def from_json(cls, text: str | bytes) -> GraphBreakReport:
        """Read what `to_json()` wrote. Raises ValueError if it is damaged, or a newer version."""
        return cls(**json_format.read_fields(text))

    def __str__(self) -> str:
        return render(self)


def budget_failures(
    report: GraphBreakReport, max_breaks: int | None, max_logging_breaks: int | None
) -> list[str]:
    """One sentence for each way in which the report misses the budget."""
    failures = []
    for name, limit, kind, found in (
        ("max_breaks", max_breaks, "graph break", report.breaks),
        ("max_logging_breaks", max_logging_breaks, "logging break", report.logging_breaks),
    ):
        if limit is None:
            continue
        if isinstance(limit, bool) or not isinstance(limit, int) or limit < 0:
            raise ValueError(f"{name}={limit!r} is not a count. Use a whole number, 0 or more.")
        if len(found) > limit:
            failures.append(f"Over budget: {counted(len(found), kind)}, at most {limit} allowed.")
    if report.nothing_compiled and (max_breaks, max_logging_breaks) != (None, None):
        failures.append("The budget does not pass, because nothing was compiled.")
    return failures
