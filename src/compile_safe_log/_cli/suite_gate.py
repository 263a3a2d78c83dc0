"""The gate of a test suite: each marked test is judged alone, and a baseline serves them all."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from compile_safe_log._breaks import GraphBreakReport
from compile_safe_log._breaks.gate.baseline import Baseline, BaselineError
from compile_safe_log._breaks.gate.budget import Budget
from compile_safe_log._breaks.gate.verdict import Gate
from compile_safe_log._breaks.job_reports import Job
from compile_safe_log._cli import baseline_update
from compile_safe_log._terminal import printable

_ARGUMENTS = (*vars(Budget()), "baseline")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SuiteGate:
    root: str
    """A marker's baseline is relative to this."""
    baseline: str | None
    folder: str
    """The suite's baseline is relative to this."""
    update_flag: str
    is_updating: bool

    def refusal(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        """Why a test with this marker should not start, if it should not."""
        if len(args) > 1 or not kwargs.keys() <= set(_ARGUMENTS[len(args) :]):
            given = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
            return (
                f"graph_breaks({', '.join(given)}) is not a budget. "
                f"Use any of {', '.join(_ARGUMENTS)}."
            )
        try:
            if baseline := self._baseline(kwargs.get("baseline")):
                (baseline_update.check_writable if self.is_updating else Baseline.read)(baseline)
        except BaselineError as error:
            return str(error)
        return ""

    def judge(
        self, report: GraphBreakReport, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Raises AssertionError, or returns plain data for `conclude`."""
        limits = dict(kwargs)
        named = limits.pop("baseline", None)
        budget, baseline = Budget(*args, **limits), self._baseline(named)
        job = Job({"": report})
        if baseline is None:
            gate = Gate(budget or Budget(max_breaks=0))
        elif self.is_updating:
            gate = Gate.accepting(job, budget, baseline)
        else:
            gate = Gate(budget, baseline, baseline.read())
        verdict = gate.require(job)
        if baseline is None:
            return {"notes": verdict.notes} if verdict.notes else {}
        return {"baseline": named and str(named), "report": report.to_json()}

    def conclude(
        self, results: Mapping[str, Mapping[str, Any]], *, has_failed: bool, is_whole: bool
    ) -> tuple[list[str], bool]:
        """The lines of the summary, and whether all went well."""
        lines = []
        reports: dict[Baseline, dict[str, GraphBreakReport]] = collections.defaultdict(dict)
        for test, result in results.items():
            lines += [printable(f"{test}: {note}") for note in result.get("notes", ())]
            if "report" in result and (baseline := self._baseline(result["baseline"])):
                reports[baseline][test] = GraphBreakReport.from_json(result["report"])
        if self.is_updating and (has_failed or not reports):
            cause = "the tests did not pass" if has_failed else "no test that ran has a baseline"
            return [*lines, f"No baseline was written, because {cause}."], False
        if not results and not has_failed:
            return ["The baseline does not pass, because no test marked graph_breaks ran."], False
        try:
            for baseline, of_tests in reports.items():
                lines += self._settle(baseline, Job(of_tests), is_whole and not has_failed)
        except BaselineError as error:
            return [*lines, str(error)], False
        return lines, True

    def _settle(self, baseline: Baseline, job: Job, is_whole: bool) -> list[str]:
        if self.is_updating:
            done = baseline_update.update(baseline, job, only_add=not is_whole)
            caveat = " Tests were chosen or skipped, so no entry is removed."
            return [printable(done + ("" if is_whole else caveat))]
        verdict = Gate(Budget(), baseline, baseline.read()).judge(job, is_whole=is_whole)
        return verdict.blocks() if verdict.mended else []

    def _baseline(self, named: str | None) -> Baseline | None:
        if named is not None:
            return Baseline.at(named, self.update_flag, self.root)
        if self.baseline is not None:
            return Baseline.at(self.baseline, self.update_flag, self.folder)
        return None
