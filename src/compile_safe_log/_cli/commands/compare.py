"""`compile-safe-log compare`: run a program once in each mode, and show what the package does."""

from __future__ import annotations

import argparse
import collections
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from compile_safe_log._breaks import sections, text
from compile_safe_log._breaks.counts import Counts
from compile_safe_log._breaks.entries import GraphBreak
from compile_safe_log._cli import compare_worker, program
from compile_safe_log._cli.errors import CommandError
from compile_safe_log._cli.report_files import as_job, read_folder
from compile_safe_log._terminal import print_lines, printable

_MODES = ("native", "drop", "defer")
# DeepSpeed's variables would blur the modes.
_UNSET = ("DISABLE_LOGS_WHILE_COMPILING", "LOGGER_METHODS_TO_EXCLUDE_FROM_DISABLE")
_LINES_OF_OUTPUT = 15


class _Run(NamedTuple):
    report: Counts
    records: int
    status: int
    output: str


_ROWS: dict[str, Callable[[_Run], int]] = {
    "graphs": lambda run: run.report.graphs,
    "graph breaks": lambda run: len(run.report.breaks),
    "  from logging": lambda run: len(run.report.logging_breaks),
    "recompilations": lambda run: run.report.times_recompiled,
    "  due to logging": lambda run: sum(e.count for e in run.report.recompilations if e.is_logging),
    "frames left to eager": lambda run: run.report.frames_left_to_eager,
    "log records": lambda run: run.records,
}


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "compare",
        help="run a program in each mode, and compare graphs, breaks and records",
        description="Run a program three times, in native, drop and defer mode, and compare. "
        "It gets no input, and its output is shown only if it fails.",
        usage="%(prog)s (SCRIPT | -m MODULE) [ARGS]",
        allow_abbrev=False,
    )
    program.add_arguments(parser)
    parser.set_defaults(handler=_compare)


def _compare(args: argparse.Namespace) -> int:
    target = program.Program.from_arguments(args)
    runs = {}
    for mode in _MODES:
        print(f"Running {printable(target.target)} in {mode} mode...", file=sys.stderr)
        runs[mode] = _measure(target, mode)
    print_lines([_render(runs, text.wants_colour(sys.stdout))])
    # A failure in native mode alone is a finding: fullgraph=True refuses a log line there.
    return 1 if runs["drop"].status or runs["defer"].status else 0


def _measure(target: program.Program, mode: str) -> _Run:
    environment = {name: value for name, value in os.environ.items() if name not in _UNSET}
    with tempfile.TemporaryDirectory(prefix="compile-safe-log-") as name:
        folder = Path(name)
        with (folder / "output").open("w+", errors="backslashreplace") as output:
            status = subprocess.call(
                [sys.executable, "-u", "-m", compare_worker.__name__, name, *target.words],
                env={**environment, "COMPILE_SAFE_LOG_MODE": mode},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
            output.seek(0)
            tail = "".join(collections.deque(output, maxlen=_LINES_OF_OUTPUT))
        if (refusal := folder / compare_worker.REFUSAL).exists():
            raise CommandError(refusal.read_text(encoding="utf-8"))
        job = as_job(read_folder(folder))
        tally = folder / compare_worker.TALLY
        return _Run(job.figures, tally.stat().st_size if tally.exists() else 0, status, tail)


def _render(runs: dict[str, _Run], colour: bool) -> str:
    rows = dict(_ROWS)
    if any(run.status for run in runs.values()):
        rows["exit status"] = lambda run: run.status
    body = [[name, *(f"{value(run):6}" for run in runs.values())] for name, value in rows.items()]
    heading, *lines = text.table([["", *(f"{mode:>6}" for mode in runs)], *body])
    blocks = ["\n".join([text.paint(heading, text.BOLD, colour), *lines])]

    native, defer = runs["native"], runs["defer"]
    if any(run.report.nothing_compiled and not run.status for run in runs.values()):
        blocks.append(text.paint(sections.NOTHING_COMPILED, text.YELLOW, colour))
    remaining = set(map(_line, defer.report.breaks))
    removed = [item for item in native.report.breaks if _line(item) not in remaining]
    tables = [
        # A run that stopped early did not remove the breaks that it never reached.
        sections.of_breaks(
            "Breaks that defer removes", [] if defer.status else removed, brief=True
        ),
        sections.of_breaks("Breaks that remain", defer.report.breaks),
    ]
    blocks += text.blocks(tables, colour)
    failures: dict[str, list[str]] = {}
    for mode, run in runs.items():
        if run.status:
            failures.setdefault(run.output, []).append(mode)
    for output, modes in failures.items():
        title = f"The program failed in {', '.join(modes)} mode. Its last output:"
        last_lines = [printable(line) for line in output.splitlines()] or ["(none)"]
        blocks += text.titled({title: last_lines}, colour)
    return "\n\n".join(blocks)


def _line(item: GraphBreak) -> tuple[str, int]:
    return item.filename, item.lineno
