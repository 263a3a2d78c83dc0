"""`compile-safe-log run`: run an unchanged program with the package active, and report on it."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import sys
from pathlib import Path
from typing import Any, TextIO

from compile_safe_log._breaks import GraphBreakReport
from compile_safe_log._breaks.job_reports import Job
from compile_safe_log._breaks.text import wants_colour
from compile_safe_log._cli import logging_flags, program, verdict
from compile_safe_log._cli.errors import CommandError
from compile_safe_log._cli.report_files import is_replaceable, tagged, tagged_files, write_report
from compile_safe_log._cli.tracking import Plan, Tracker, stamp_rank
from compile_safe_log._install import log_layers_when_compiled
from compile_safe_log._settings import layers
from compile_safe_log._settings.mode_rules import current_rules
from compile_safe_log._terminal import own_words, print_lines


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a program with the package active, and report its graph breaks",
        description="Run an unchanged program with the package active. The report goes to stderr.",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS]",
        allow_abbrev=False,
    )
    verdict.add_arguments(parser)
    parser.add_argument(
        "--json",
        metavar="PATH",
        help="also save the report (in a folder, as graph-breaks.json); ranks add .rank<N> to the "
        "name, and workers .child<N>",
    )
    parser.add_argument(
        "--subprocesses",
        action="store_true",
        help="activate the package in every Python process below the program, and count them too",
    )
    parser.add_argument(
        "--log-layers",
        metavar="STEPS",
        help="log the layers of the outermost compiled module this often, and name the first NaN",
    )
    logging_flags.add_arguments(parser)
    program.add_arguments(parser)
    parser.set_defaults(handler=_run)


def _run(args: argparse.Namespace) -> int:
    variables = logging_flags.as_variables(args)  # first: one may have taken the script's name
    if args.log_layers is not None:
        layers.parse_interval("--log-layers", args.log_layers)  # so that an error names the flag
        variables[layers.LAYERS] = args.log_layers
    target = program.Program.from_arguments(args)
    current_rules()  # a bad setting is refused now, not at the program's first compilation
    judge = verdict.Judge(args)
    if args.update_baseline and stamp_rank(GraphBreakReport()).rank is not None:
        raise CommandError(
            "--update-baseline: this is one rank of a job, and each would overwrite the others. "
            "Start the launcher under `run --subprocesses`, or use --json and then `report`."
        )
    json_path = None if args.json is None else _claim(args.json)
    logging_flags.apply(variables)
    if layers.interval():
        log_layers_when_compiled()
    streams = sys.stdout, sys.stderr  # the program may replace them
    tracker = Tracker(Plan(json_path, follows_subprocesses=args.subprocesses))
    tracker.start()
    ending = target.run()
    reports = tracker.finish(has_failed=bool(ending))
    with own_words():
        status = 0 if reports is None else _announce(judge, Job(reports), bool(ending), *streams)
    if isinstance(ending, KeyboardInterrupt):
        # Python ends by SIGINT after this, as shells expect. The traceback is already printed.
        sys.excepthook = lambda *_: None
        raise ending
    return ending or status


def _announce(
    judge: verdict.Judge, job: Job, has_failed: bool, stdout: TextIO, stderr: TextIO
) -> int:
    is_gone = contextlib.suppress(AttributeError, OSError, ValueError)  # closed, or a broken pipe
    colour = False
    with is_gone:
        sys.stdout.flush()  # the report comes last where both streams go to one file
    with is_gone:
        colour = wants_colour(stderr)
    ruling = judge.rule(job, colour, has_failed=has_failed)
    with is_gone:
        stderr.write(f"\n{ruling.text}\n")  # in one piece, as ranks share a terminal
        stderr.flush()
    if ruling.for_ci:
        with is_gone, contextlib.redirect_stdout(stdout):
            print_lines(["", *ruling.for_ci])  # the program may have left a line unfinished
    return ruling.status


def _claim(word: str) -> Path:
    """Write an empty report now, so that a bad path fails before the program starts."""
    if word == "-":
        raise CommandError("--json '-': stdout belongs to the program. Name a file.")
    given = Path(os.path.abspath(os.path.expanduser(word)))
    if not word or word.endswith(os.sep) or given.is_dir():
        given /= "graph-breaks.json"
    empty = stamp_rank(GraphBreakReport(unfinished=True))
    path = given if empty.rank is None else tagged(given, f"rank{empty.rank}")
    try:
        if path.exists() and not is_replaceable(path):
            raise CommandError(
                f"--json {word!r} would overwrite something that is not a graph-break report. "
                "Choose another path."
            )
        write_report(path, empty)
        for leftover in filter(is_replaceable, _leftovers(given, path, empty)):
            leftover.unlink(missing_ok=True)
    except OSError as error:
        raise CommandError(
            f"cannot write --json {word!r}: {error.strerror}. Choose another path."
        ) from None
    return path


def _leftovers(given: Path, own: Path, report: GraphBreakReport) -> list[Path]:
    """An earlier run's files that this one will not replace, and that `report` would merge in.

    Each has one process that clears it, and none can belong to a rank that is running now.
    """
    found = list(tagged_files(own))
    if report.rank == 0:
        size = report.world_size or math.inf
        found += [
            given,
            *(p for p, rank in tagged_files(given).items() if rank is None or rank >= size),
        ]
    return found
