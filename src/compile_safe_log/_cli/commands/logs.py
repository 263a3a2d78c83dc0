"""`compile-safe-log logs`: the ranks' files as one log."""

from __future__ import annotations

import argparse
from typing import Any

from compile_safe_log._ranks.file_names import Suffix
from compile_safe_log._ranks.reading import merge, runs
from compile_safe_log._ranks.reading.log_reader import Entry
from compile_safe_log._settings.ranks import parse_level, parse_ranks
from compile_safe_log._terminal import print_lines, warn


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "logs",
        help="merge the ranks' log files by time",
        description="Merge the ranks' log files by time. Exits with 1 if a file had to be skipped.",
        allow_abbrev=False,
    )
    add_run_arguments(parser)
    parser.add_argument("--ranks", default="all", help="such as 0,3,8-15 or -1 or local:0")
    parser.add_argument("--level", default="0", help="the lowest level to show, such as WARNING")
    parser.add_argument(
        "--no-collapse", action="store_true", help="show each rank's copy of a shared line"
    )
    parser.set_defaults(handler=_show_logs)


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="the log folder")
    parser.add_argument("--run", metavar="K", help="the run to read (default: the latest)")


def chosen_run(args: argparse.Namespace, suffix: Suffix) -> runs.Run:
    number = None if args.run is None else runs.parse_run(args.run)
    run = runs.find_run(args.directory, number, suffix)
    if number is None and run.unarchived:
        others = runs.describe_numbers(run.unarchived)
        warn(f"reading run {run.number}. For the other files in this folder, use --run {others}.")
    return run


def _show_logs(args: argparse.Namespace) -> int:
    ranks, level = parse_ranks("--ranks", args.ranks), parse_level("--level", args.level)
    run = chosen_run(args, "log")
    present = sorted({file.name.rank for file in run.files if file.name.rank is not None})
    least_world_size = max(present, default=0) + 1

    def is_wanted(entry: Entry) -> bool:
        world_size = max(entry.world_size or 0, least_world_size)
        return (entry.levelno is None or entry.levelno >= level) and ranks.includes(
            entry.rank, entry.local_rank, world_size
        )

    files = [
        file
        for file in run.files
        if ranks.everyone
        or (file.name.rank is not None and ranks.includes(file.name.rank, None, None))
    ]
    if not files:
        warn(
            f"--ranks {ranks} matches no file. Run {run.number} has {runs.describe_ranks(present)}."
        )
    logs = merge.open_logs(files, warn)
    entries = merge.by_time(filter(is_wanted, log) for log in logs)
    print_lines(
        merge.render(map(merge.Line.of, entries) if args.no_collapse else merge.collapse(entries))
    )
    skipped = [reason for log in logs for reason in log.skipped]
    for reason in skipped:
        warn(reason)
    return 1 if skipped else 0
