"""`compile-safe-log compare`: run a program once in each mode, and show what the package does."""

from __future__ import annotations

import argparse
import collections
import math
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
from compile_safe_log._cli import compare_worker, program, records
from compile_safe_log._cli.errors import CommandError
from compile_safe_log._cli.report_files import as_job, read_folder
from compile_safe_log._cli.verdict import FAILED
from compile_safe_log._settings.values import unquote
from compile_safe_log._terminal import print_lines, printable

_MODES = ("native", "drop", "defer")
_EAGER = "eager"
# DeepSpeed's variables would blur the modes.
_UNSET = ("DISABLE_LOGS_WHILE_COMPILING", "LOGGER_METHODS_TO_EXCLUDE_FROM_DISABLE")
_LINES_OF_OUTPUT = 15


class _Run(NamedTuple):
    report: Counts
    records: list[records.Record]
    status: int
    output: str


_ROWS: dict[str, Callable[[_Run], int]] = {
    "graphs": lambda run: run.report.graphs,
    "graph breaks": lambda run: len(run.report.breaks),
    "  from logging": lambda run: len(run.report.logging_breaks),
    "recompilations": lambda run: run.report.times_recompiled,
    "  due to logging": lambda run: sum(e.count for e in run.report.recompilations if e.is_logging),
    "frames left to eager": lambda run: run.report.frames_left_to_eager,
    "log records": lambda run: len(run.records),
}


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "compare",
        help="run a program in each mode, and compare graphs, breaks and records",
        description="Run a program three times, in native, drop and defer mode, and compare. "
        "Each mode replaces COMPILE_SAFE_LOG_MODE and DeepSpeed's two variables. The program gets "
        "no input, and its output is shown only if it fails. It runs again if defer logs other "
        "records than native, to see whether it repeats itself, and without the compiler if it "
        "fails in native mode alone.",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS]",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help=f"exit with status {FAILED} unless defer is shown to log the same records",
    )
    parser.add_argument(
        "--tolerance",
        type=_fraction,
        default=1e-3,
        metavar="FRACTION",
        help="how far two floats in a record may differ, relative to their size (default: 0.001)",
    )
    program.add_arguments(parser)
    parser.set_defaults(handler=_compare)


def _fraction(word: str) -> float:
    try:
        value = float(unquote(word))
    except ValueError:
        value = math.nan
    if not 0 <= value < 1:
        raise argparse.ArgumentTypeError(f"{word!r} is not from 0 to below 1. Use, say, 0.01.")
    return value


def _compare(args: argparse.Namespace) -> int:
    target = program.Program.from_arguments(args)
    runs = {mode: _measure(target, mode) for mode in _MODES}
    are_same, finding = _verify(target, runs, args.tolerance)
    print_lines([_render(runs, finding, text.wants_colour(sys.stdout))])
    # A failure in native mode alone is a finding: fullgraph=True refuses a log line there.
    if runs["drop"].status or runs["defer"].status:
        return 1
    return FAILED if args.check and not are_same else 0


def _verify(
    target: program.Program, runs: dict[str, _Run], tolerance: float
) -> tuple[bool, list[str]]:
    """Return whether defer is shown to log the right records, and the lines that say so."""
    unsure = "Cannot tell whether defer logs the same, because"
    mode, expected, found = "native", runs["native"], runs["defer"]
    if found.status:
        return False, [f"{unsure} the program failed in that mode."]
    if expected.status:
        mode, expected = _EAGER, _measure(target, _EAGER)
    if expected.status:
        return False, [f"{unsure} the program fails in native mode, and in eager mode too."]
    if not expected.records and not found.records:
        return False, [f"{unsure} the program wrote no record through `logging`."]
    shown = records.first_difference(expected.records, found.records, (mode, "defer"), tolerance)
    if not shown and found.report.nothing_compiled:
        return False, [f"{unsure} nothing was compiled."]
    if not shown:
        same = sections.counted(len(found.records), "record")
        return True, [f"defer logs the same {same} as {mode}, in the same order."]
    again = _measure(target, mode).records
    if varied := records.first_difference(expected.records, again, (mode, "again"), tolerance):
        advice = "Set a seed, as with torch.manual_seed(0), and log nothing else that varies."
        return False, [f"{unsure} two runs in {mode} mode differ.", advice, *varied]
    return False, [f"defer does not log the same as {mode}.", *shown]


def _measure(target: program.Program, mode: str) -> _Run:
    print(f"Running {printable(target.target)} in {mode} mode...", file=sys.stderr)
    environment = {name: value for name, value in os.environ.items() if name not in _UNSET}
    if mode == _EAGER:
        mode, environment["TORCHDYNAMO_DISABLE"] = "native", "1"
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
        return _Run(job.figures, records.read(folder / compare_worker.RECORDS), status, tail)


def _render(runs: dict[str, _Run], finding: list[str], colour: bool) -> str:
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
    blocks += [*text.blocks(tables, colour), *text.titled({"Records": finding}, colour)]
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
