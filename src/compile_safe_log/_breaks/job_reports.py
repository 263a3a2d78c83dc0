"""The reports of a job's processes, seen as one."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence

from compile_safe_log._breaks import text
from compile_safe_log._breaks.entries import GraphBreak, combine
from compile_safe_log._breaks.report import GraphBreakReport, budget_failures
from compile_safe_log._terminal import printable

_Member = int | str
"""A rank, or the name of a process that has none."""


def is_only_a_launcher(parent: GraphBreakReport) -> bool:
    """A process whose workers do all the compiling is no outlier, and fails no budget."""
    return parent.rank is None and parent.nothing_compiled and not parent.fallbacks


class Job:
    def __init__(self, reports: Mapping[str, GraphBreakReport]) -> None:
        groups: dict[_Member, list[GraphBreakReport]] = {}
        for name, report in reports.items():
            groups.setdefault(name if report.rank is None else report.rank, []).append(report)
        self._members = {who: _merge(group, operator.add) for who, group in groups.items()}
        self._world_size = max((report.world_size or 0 for report in reports.values()), default=0)
        # Ranks run the same code, so adding up their counts would only multiply them.
        self.total = _merge(list(self._members.values()), max)

    def absent_ranks(self) -> str:
        """A sentence about the ranks that left no report, or nothing."""
        present = sorted(who for who in self._members if isinstance(who, int))
        edges = [-1, *(rank for rank in present if rank < self._world_size), self._world_size]
        gaps = [range(low + 1, high) for low, high in itertools.pairwise(edges) if high > low + 1]
        return f"No report from {_name_ranks(gaps)}, of {self._world_size}." if gaps else ""

    def budget_failures(self, max_breaks: int | None, max_logging_breaks: int | None) -> list[str]:
        failures = budget_failures(self.total, max_breaks, max_logging_breaks)
        idle = [who for who, report in self._members.items() if report.nothing_compiled]
        has_budget = (max_breaks, max_logging_breaks) != (None, None)
        if has_budget and idle and not self.total.nothing_compiled:
            failures.append(f"The budget does not pass, because {_name(idle)} compiled nothing.")
        return failures

    def render(self, *, colour: bool) -> str:
        seen_in = self._seen_in if len(self._members) > 1 else None
        body = text.render(self.total, colour=colour, seen_in=seen_in)
        if not seen_in and not any(isinstance(who, int) for who in self._members):
            return body
        alike: dict[object, list[_Member]] = {}
        for who, report in self._members.items():
            alike.setdefault((text.summary(report), _lines(report)), []).append(who)
        if len(alike) == 1:
            return f"{printable(_name(self._members))}: {body}"
        rows = [
            [_name(group), text.summary(self._members[group[0]])]
            for group in sorted(alike.values(), key=len, reverse=True)
        ]
        return "\n\n".join([body, *text.titled({"Processes differ": text.table(rows)}, colour)])

    def _seen_in(self, item: GraphBreak) -> str:
        line = item.filename, item.lineno
        members = [who for who, report in self._members.items() if line in _lines(report)]
        return "all" if len(members) == len(self._members) else _name(members)


def _merge(reports: Sequence[GraphBreakReport], add: Callable[[int, int], int]) -> GraphBreakReport:
    return GraphBreakReport(
        graphs=functools.reduce(add, (report.graphs for report in reports), 0),
        breaks=combine((item for report in reports for item in report.breaks), add),
        recompilations=combine((item for report in reports for item in report.recompilations), add),
        fallbacks=combine((item for report in reports for item in report.fallbacks), add),
        deferred=combine((item for report in reports for item in report.deferred), add),
        dropped=combine((item for report in reports for item in report.dropped), add),
        package_faults=combine((item for report in reports for item in report.package_faults), add),
    )


def _lines(report: GraphBreakReport) -> frozenset[tuple[str, int]]:
    return frozenset((item.filename, item.lineno) for item in report.breaks)


def _name(members: Iterable[_Member]) -> str:
    members = list(members)
    runs: list[range] = []
    for rank in sorted(who for who in members if isinstance(who, int)):
        start = runs.pop().start if runs and runs[-1].stop == rank else rank
        runs.append(range(start, rank + 1))
    others = [who for who in members if isinstance(who, str)]
    return ", ".join([_name_ranks(runs), *others] if runs else others)


def _name_ranks(runs: Sequence[range]) -> str:
    spans = [f"{run[0]}" if run[0] == run[-1] else f"{run[0]}-{run[-1]}" for run in runs]
    return f"{'rank' if runs[0][0] == runs[-1][-1] else 'ranks'} {', '.join(spans)}"
