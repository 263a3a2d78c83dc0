"""`compile-safe-log report`: merge the files that `run --json` wrote."""

from __future__ import annotations

import argparse
import contextlib
import glob
import os
import sys
from pathlib import Path
from typing import Any

from compile_safe_log._breaks import GraphBreakReport
from compile_safe_log._breaks.text import wants_colour
from compile_safe_log._cli import verdict
from compile_safe_log._cli.errors import CommandError
from compile_safe_log._cli.report_files import as_job, read_folder, read_report, tagged_files
from compile_safe_log._terminal import print_lines


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "report",
        help="merge graph-break reports, and point out ranks that differ",
        description="Merge the files that `run --json` wrote, and point out ranks that differ.",
        allow_abbrev=False,
    )
    verdict.add_arguments(parser)
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="a report of up to 16 MB, a folder of them, or the path that --json gave to all ranks",
    )
    parser.set_defaults(handler=_report)


def _report(args: argparse.Namespace) -> int:
    judge = verdict.Judge(args)
    by_file: dict[str, tuple[Path, GraphBreakReport]] = {}  # a file named twice counts once
    for word in args.paths:
        for path, report in _read(os.path.expanduser(word)).items():
            by_file.setdefault(os.path.realpath(path), (path, report))
    reports = dict(by_file.values())
    job = as_job(reports)
    stream = sys.stdout if args.output_format == "text" else sys.stderr
    has_failed = any(report.unfinished for report in reports.values())
    ruling = judge.rule(job, wants_colour(stream), has_failed=has_failed, gaps=job.absent_ranks())
    with contextlib.redirect_stdout(stream):
        print_lines([ruling.text])
    print_lines(ruling.for_ci)
    return ruling.status


def _read(word: str) -> dict[Path, GraphBreakReport]:
    if os.path.isdir(word):
        if reports := read_folder(Path(word)):
            return reports
        raise CommandError(
            f"the folder {word!r} holds no graph-break report. "
            "Write one with `compile-safe-log run --json`."
        )
    # Windows shells leave a pattern to the program.
    paths = [Path(word)] if os.path.exists(word) else [*map(Path, sorted(glob.glob(word)))]
    paths += tagged_files(Path(word))
    return {path: read_report(path) for path in paths or [Path(word)]}
