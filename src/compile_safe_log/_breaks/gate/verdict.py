"""Decide whether a job passes, and say why."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from compile_safe_log._breaks import sections, text
from compile_safe_log._breaks.entries import GraphBreak
from compile_safe_log._breaks.gate.baseline import Accepted, Baseline
from compile_safe_log._breaks.gate.budget import Budget
from compile_safe_log._breaks.gate.findings import FALLBACK, RECOMPILE_LIMIT, Finding, Key, compare
from compile_safe_log._breaks.job_reports import Job
from compile_safe_log._breaks.sections import Row, Section, counted
from compile_safe_log._terminal import printable

_MOST_NAMED = 5
_NO_BASELINE = Accepted([], version=1)  # under which recompilations are left to the budget


@dataclasses.dataclass
class Verdict:
    job: Job
    new: list[Finding]
    """What the baseline does not hold. With no baseline, that is all that was found."""
    mended: list[Key] = dataclasses.field(default_factory=list)
    has_baseline: bool = False
    failures: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    def changes(self) -> list[Section]:
        """How the job differs from the baseline."""
        new = [Row(*_describe(finding)) for finding in self.new if self.has_baseline]
        mended = [Row([*key[:3], sections.quote(key.source)]) for key in self.mended]
        both = [
            Section("Not in the baseline", ["line", "function", "kind", "source or cause"], new),
            Section("Mended since the baseline", Key._fields, mended),
        ]
        return [section for section in both if section.rows]

    def blocks(self, colour: bool = False) -> list[str]:
        """The verdict as paragraphs of text, the failures last."""
        sentences = [
            *map(printable, self.notes),
            *(text.paint(printable(failure), text.RED, colour) for failure in self.failures),
        ]
        return list(filter(None, [*text.blocks(self.changes(), colour), "\n".join(sentences)]))


@dataclasses.dataclass(frozen=True)
class Gate:
    budget: Budget = dataclasses.field(default_factory=Budget)
    baseline: Baseline | None = None
    accepted: Accepted = _NO_BASELINE

    @classmethod
    def accepting(cls, job: Job, budget: Budget, baseline: Baseline) -> Gate:
        """The gate as it will be once the baseline is written from this job."""
        return cls(budget, baseline, Accepted([found.key for found in Accepted([]).findings(job)]))

    def require(self, job: Job) -> Verdict:
        """For one test, which sees only a part of what a baseline holds."""
        __tracebackhide__ = True
        verdict = self.judge(job, is_whole=False)
        if verdict.failures:
            blocks = [*reversed(verdict.blocks()), job.render(colour=False)]
            raise AssertionError("\n\n".join(blocks))
        return verdict

    def judge(self, job: Job, *, gaps: str = "", is_whole: bool = True) -> Verdict:
        """`gaps` names reports that are missing. A job that is not whole proves nothing mended."""
        new, unused = compare(self.accepted.findings(job), self.accepted.keys)
        new = list(dict.fromkeys(new))  # a function's recompilations are shown as one
        verdict = Verdict(job, new, has_baseline=self.baseline is not None)
        verdict.failures += self.budget.overruns(job.figures)
        verdict.notes += filter(None, [gaps])
        doubt = job.who_compiled_nothing() or (gaps and "reports are missing")
        if doubt and (self.budget or self.baseline):
            gate = "budget" if self.budget else "baseline"
            verdict.failures.append(f"The {gate} does not pass, because {doubt}.")
        if self.baseline is not None:
            verdict.mended = unused if is_whole and not doubt else []
            _speak_of_baseline(verdict, self.baseline)
            if self.accepted.version == 1 and job.total.recompilations and not verdict.failures:
                verdict.notes.append(
                    f"{self.baseline.name} has format version 1, which allows any number of "
                    f"recompilations. Run with {self.baseline.update_flag} to limit them too."
                )
        elif self.budget and self.budget.max_fallbacks is None and not verdict.failures:
            verdict.notes += _mention_fallbacks(new)
        return verdict


def _speak_of_baseline(verdict: Verdict, baseline: Baseline) -> None:
    if verdict.new:
        verdict.failures.append(
            f"{counted(len(verdict.new), 'new finding')}, not in {baseline.name}. "
            f"Mend the code, or accept it with {baseline.update_flag}."
        )
    elif not verdict.failures:
        verdict.notes.append(f"Nothing new since {baseline.name}.")
    # A new fallback hides the breaks after it, which are not mended for that.
    if any(finding.key.kind in (FALLBACK, RECOMPILE_LIMIT) for finding in verdict.new):
        verdict.mended = []
    if verdict.mended:
        verdict.notes.append(
            f"{counted(len(verdict.mended), 'finding')} mended. "
            f"Run with {baseline.update_flag}, so that none can come back unnoticed."
        )


def _mention_fallbacks(findings: Sequence[Finding]) -> list[str]:
    """A function that falls back lowers the number of breaks, so a pass may be bad news."""
    names = [
        f"{key.function} ({sections.place(entry)[0]})"
        for key, entry in findings
        if not isinstance(entry, GraphBreak)
    ]
    if not names:
        return []
    listed = ", ".join(names[:_MOST_NAMED]) + (", ..." if names[_MOST_NAMED:] else "")
    return [
        f"Within budget, but with {counted(len(names), 'function')} left to eager, where later "
        f"breaks are not counted: {listed}."
    ]


def _describe(finding: Finding) -> tuple[list[str], list[tuple[str, str]]]:
    key, entry = finding
    cells = [sections.place(entry)[0], key.function, key.kind]
    if isinstance(entry, GraphBreak):
        return [*cells, sections.quote(entry.source)], sections.notes_on(entry)
    return [*cells, sections.quote(entry.cause)], []
