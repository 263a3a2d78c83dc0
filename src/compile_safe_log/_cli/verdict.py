"""What `run` and `report` share: the gate's flags, and the report with its exit status."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from compile_safe_log._breaks.gate import github_format, markdown_format
from compile_safe_log._breaks.gate.baseline import Baseline, BaselineError
from compile_safe_log._breaks.gate.budget import Budget
from compile_safe_log._breaks.gate.verdict import Gate, Verdict
from compile_safe_log._breaks.job_reports import Job
from compile_safe_log._cli import baseline_update
from compile_safe_log._cli.errors import CommandError
from compile_safe_log._settings.values import unquote

FAILED = 3
_UPDATE = "--update-baseline"
_LIMITS = {
    "max_breaks": "lines that break the graph",
    "max_logging_breaks": "log lines that break the graph",
    "max_fallbacks": "frames left to eager",
    "max_recompilations": "recompilations of one rank, with its workers",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "gate", f"Exit with status {FAILED} if one of these is not met, or if nothing is compiled."
    )
    for name, what in _LIMITS.items():
        flag = f"--{name.replace('_', '-')}"
        group.add_argument(flag, type=_count, metavar="N", help=f"at most N {what}")
    group.add_argument(
        "--baseline", metavar="FILE", help="no break, fallback or recompilation that FILE lacks"
    )
    group.add_argument(_UPDATE, action="store_true", help="write FILE from this run instead")
    parser.add_argument(
        "--output-format",
        type=lambda word: unquote(word).lower(),
        choices=("text", "github", "markdown"),
        default="text",
        help="also print annotations for GitHub Actions, or a job summary, on stdout",
    )


def _count(text: str) -> int:
    if not unquote(text).isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a count. Use a whole number, 0 or more.")
    return int(unquote(text))


class Ruling(NamedTuple):
    text: str
    for_ci: list[str]
    """The lines of the `--output-format`, if it is not text."""
    status: int


class Judge:
    """Made before the program runs, so that a bad baseline is refused at once."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._format = args.output_format
        self._to_update: Baseline | None = None
        budget = Budget(**{name: getattr(args, name) for name in _LIMITS})
        self._gate = Gate(budget)
        if args.baseline is None:
            if args.update_baseline:
                raise CommandError(f"{_UPDATE} has no file to write. Add --baseline FILE.")
            return
        baseline = Baseline.at(args.baseline, _UPDATE)
        with _as_refusal():
            if args.update_baseline:
                baseline_update.check_writable(baseline)
                self._to_update = baseline
            else:
                self._gate = Gate(budget, baseline, baseline.read())

    def rule(self, job: Job, colour: bool, *, has_failed: bool, gaps: str = "") -> Ruling:
        failure = "the program did not end with status 0" if has_failed else ""
        partial = failure or (job.absent_ranks() and "not every rank has reported")
        verdict = self._gate.judge(job, gaps=gaps, is_whole=not partial)
        if self._to_update is not None:
            self._update(self._to_update, verdict, partial)
        text = "\n\n".join([job.render(colour=colour), *verdict.blocks(colour)])
        for_ci = []
        if self._format == "github":
            are_tolerated = bool(self._gate.budget) and not verdict.failures
            for_ci = github_format.render(verdict, are_tolerated=are_tolerated)
            text = github_format.defuse(text)
        elif self._format == "markdown":
            for_ci = markdown_format.render(verdict)
        return Ruling(text, for_ci, FAILED if verdict.failures else 0)

    def _update(self, baseline: Baseline, verdict: Verdict, partial: str) -> None:
        cause = partial or verdict.job.who_compiled_nothing()
        if cause or verdict.failures:
            cause = cause or "the budget is not met"
            verdict.failures.append(f"{baseline.name} was not written, because {cause}.")
            return
        with _as_refusal():
            verdict.notes.append(baseline_update.update(baseline, verdict.job))
        verdict.new = []


@contextlib.contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except BaselineError as error:
        raise CommandError(str(error)) from None
