"""The reports of a job's processes, seen as one."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence

from compile_safe_log._breaks import sections, text
from compile_safe_log._breaks.counts import Counts
from compile_safe_log._breaks.entries import GraphBreak, combine
from compile_safe_log._breaks.sections import Row, Section
from compile_safe_log._terminal import printable

_Member = int | str
"""A rank, or the name of a process that has none."""


def is_only_a_launcher(parent: Counts) -> bool:
    """A process whose workers do all the compiling is no outlier, and fails no budget."""
    return parent.nothing_compiled and not parent.fallbacks


class Job:
    def __init__(self, reports: Mapping[str, Counts]) -> None:
        groups: dict[_Member, list[Counts]] = {}
        for name, report in reports.items():
            groups.setdefault(name if report.rank is None else report.rank, []).append(report)
        self.members = {who: _merge(group, operator.add) for who, group in groups.items()}
        self._world_size = max((report.world_size or 0 for report in reports.values()), default=0)
        # Ranks run the same code, so adding up their counts would only multiply them.
        self.total = _merge(list(self.members.values()), max)
        # The cause of a recompilation names sizes, so the rows of ranks differ for the same one.
        most = max(self.members.values(), key=lambda one: one.times_recompiled, default=self.total)
        self.figures = dataclasses.replace(self.total, recompilations=most.recompilations)

    def absent_ranks(self) -> str:
        """A sentence about the ranks that left no report, or nothing."""
        present = sorted(who for who in self.members if isinstance(who, int))
        edges = [-1, *(rank for rank in present if rank < self._world_size), self._world_size]
        gaps = [range(low + 1, high) for low, high in itertools.pairwise(edges) if high > low + 1]
        return f"No report from {_name_ranks(gaps)}, of {self._world_size}." if gaps else ""

    def who_compiled_nothing(self) -> str:
        """A clause that says why the counts prove nothing, if they do not."""
        if self.total.nothing_compiled:
            return "nothing was compiled"
        idle = [who for who, report in self.members.items() if report.nothing_compiled]
        return f"{_name(idle)} compiled nothing" if idle else ""

    def headline(self) -> str:
        is_named = len(self.members) > 1 or any(isinstance(who, int) for who in self.members)
        prefix = f"{_name(self.members)}: " if is_named and len(self._alike()) == 1 else ""
        return prefix + sections.headline(self.figures)

    def sections(self) -> list[Section]:
        tables = sections.of_report(self.total, self._seen_in if len(self.members) > 1 else None)
        groups = sorted(self._alike(), key=len, reverse=True)
        rows = [Row([_name(group), sections.summary(self.members[group[0]])]) for group in groups]
        return [*tables, Section("Processes differ", (), rows)] if len(rows) > 1 else tables

    def render(self, *, colour: bool) -> str:
        style = text.YELLOW if self.total.breaks or self.total.nothing_compiled else text.GREEN
        headline = text.paint(printable(self.headline()), style, colour)
        return "\n\n".join([headline, *text.blocks(self.sections(), colour)])

    def _alike(self) -> list[list[_Member]]:
        groups: dict[object, list[_Member]] = {}
        for who, report in self.members.items():
            groups.setdefault((sections.summary(report), _lines(report)), []).append(who)
        return list(groups.values())

    def _seen_in(self, item: GraphBreak) -> str:
        line = item.filename, item.lineno
        members = [who for who, report in self.members.items() if line in _lines(report)]
        return "all" if len(members) == len(self.members) else _name(members)


def _merge(reports: Sequence[Counts], add: Callable[[int, int], int]) -> Counts:
    unmatched = [set(report.unmatched_rules) for report in reports if not report.nothing_compiled]
    return Counts(
        graphs=functools.reduce(add, (report.graphs for report in reports), 0),
        breaks=combine((item for report in reports for item in report.breaks), add),
        recompilations=combine((item for report in reports for item in report.recompilations), add),
        fallbacks=combine((item for report in reports for item in report.fallbacks), add),
        deferred=combine((item for report in reports for item in report.deferred), add),
        dropped=combine((item for report in reports for item in report.dropped), add),
        package_faults=combine((item for report in reports for item in report.package_faults), add),
        second_runs=combine((item for report in reports for item in report.second_runs), add),
        unmatched_rules=sorted(set.intersection(*unmatched)) if unmatched else [],
    )


def _lines(report: Counts) -> frozenset[tuple[str, int]]:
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
