"""What `run` and `report` share: the budget's flags, and the report with its exit status."""

from __future__ import annotations

import argparse

from compile_safe_log._breaks.job_reports import Job
from compile_safe_log._breaks.text import RED, paint
from compile_safe_log._settings.values import unquote
from compile_safe_log._terminal import printable

OVER_BUDGET = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, kind in (("--max-breaks", "lines"), ("--max-logging-breaks", "log lines")):
        parser.add_argument(
            flag,
            type=_count,
            metavar="N",
            help=f"exit with status {OVER_BUDGET} if more than N {kind} break the graph, "
            "or if nothing is compiled",
        )


def _count(text: str) -> int:
    if not unquote(text).isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a count. Use a whole number, 0 or more.")
    return int(unquote(text))


def judge(job: Job, args: argparse.Namespace, colour: bool, gaps: str = "") -> tuple[str, int]:
    """The report with its verdict, and the exit status that it calls for."""
    failures = job.budget_failures(args.max_breaks, args.max_logging_breaks)
    if gaps and (args.max_breaks, args.max_logging_breaks) != (None, None):
        failures.append("The budget does not pass, because reports are missing.")
    notes = "\n".join(paint(printable(note), RED, colour) for note in (gaps, *failures) if note)
    text = "\n\n".join(filter(None, [job.render(colour=colour), notes]))
    return text, OVER_BUDGET if failures else 0
