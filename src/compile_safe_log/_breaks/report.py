"""The report that the counter fills."""

from __future__ import annotations

import os

from compile_safe_log._breaks import html_format, json_format
from compile_safe_log._breaks.counts import Counts
from compile_safe_log._breaks.gate.baseline import Baseline
from compile_safe_log._breaks.gate.budget import Budget
from compile_safe_log._breaks.gate.verdict import Gate
from compile_safe_log._breaks.job_reports import Job
from compile_safe_log._breaks.text import render
from compile_safe_log._terminal import warn


class GraphBreakReport(Counts):
    """What Dynamo did while `count_graph_breaks()` was open. `str()` gives a table."""

    _began_warm = False  # whether Dynamo had seen any code when the block began

    def assert_within(
        self,
        *,
        max_breaks: int | None = None,
        max_logging_breaks: int | None = None,
        max_fallbacks: int | None = None,
        max_recompilations: int | None = None,
        baseline: str | os.PathLike[str] | None = None,
    ) -> None:
        """Raise AssertionError, with the table, if over budget or if nothing was compiled.

        With a `baseline` file, also raise for each finding that it does not hold. If only
        `max_recompilations` is given, a block passes in which all code was compiled already.
        """
        __tracebackhide__ = True
        budget = Budget(max_breaks, max_logging_breaks, max_fallbacks, max_recompilations)
        if baseline is not None:
            file = Baseline.at(baseline, "`compile-safe-log run --update-baseline`")
            gate = Gate(budget, file, file.read())
        elif budget:
            asks_no_more = budget == Budget(max_recompilations=max_recompilations)
            is_idle = self.nothing_compiled and not self.recompilations and not self.fallbacks
            if asks_no_more and is_idle and self._began_warm:
                return
            gate = Gate(budget)
        else:
            raise TypeError(f"assert_within() needs {', '.join(vars(budget))} or baseline.")
        verdict = gate.require(Job({"": self}))
        if baseline is None:
            for note in verdict.notes:
                warn(note)

    def to_json(self) -> str:
        return json_format.dumps(self)

    @classmethod
    def from_json(cls, text: str | bytes) -> GraphBreakReport:
        """Read what `to_json()` wrote. Raises ValueError if it is damaged, or a newer version."""
        return cls(**json_format.read_fields(text))

    def __str__(self) -> str:
        return render(self)

    def _repr_html_(self) -> str:
        return html_format.render(self)
