"""`compile-safe-log logs`: the ranks' files as one log."""

from __future__ import annotations

import argparse
import functools
import os
import re
import signal
import sys
import time
from collections import deque
from collections.abc import Iterable
from itertools import islice
from typing import Any

from compile_safe_log._cli.errors import CommandError
from compile_safe_log._ranks.file_names import Suffix
from compile_safe_log._ranks.reading import follow, merge, runs
from compile_safe_log._ranks.reading.log_reader import NO_TIME, Entry, LogReader
from compile_safe_log._settings import ranks as settings
from compile_safe_log._terminal import print_lines, warn

_LEAD_IN = 20  # records before a tail, in which the ranks' logs fall into step


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "logs",
        help="merge the ranks' log files by time",
        description="Merge the ranks' log files by time. Exits with 1 if a file had to be skipped.",
        allow_abbrev=False,
    )
    add_run_arguments(parser, "the log folder, or one log file")
    add = parser.add_argument
    add("--ranks", default="all", help="such as 0,3,8-15 or -1 or local:0")
    add("--level", default="0", help="the lowest level to show, such as WARNING")
    add("--grep", metavar="REGEX", help="only records whose logger, place or message matches")
    add("--since", metavar="WHEN", help="such as 10min, or 2026-03-01T09:30 in UTC")
    add("-n", "--tail", metavar="N", help="only the last N records")
    add("-f", "--follow", action="store_true", help="go on showing new records, until Ctrl-C")
    add("--no-collapse", action="store_true", help="show each rank's copy of a shared line")
    add("--json", action="store_true", help="print one JSON object for each rank's record")
    parser.set_defaults(handler=_show_logs)


def add_run_arguments(parser: argparse.ArgumentParser, what: str = "the log folder") -> None:
    parser.add_argument("directory", metavar="DIR", help=what)
    parser.add_argument("--run", metavar="K", help="the run to read (default: latest)")


def chosen_run(args: argparse.Namespace, suffix: Suffix) -> runs.Run:
    number = None if args.run is None else runs.parse_run(args.run)
    run = runs.find_run(args.directory, number, suffix)
    if number is None and run.unarchived:
        others = runs.describe_numbers(run.unarchived)
        warn(f"reading run {run.number}. For the other files in this folder, use --run {others}.")
    return run


class _View:
    """What the options select of a run, and how they show it."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._ranks = settings.parse_ranks("--ranks", args.ranks)
        self._includes = functools.lru_cache(maxsize=8192)(self._ranks.includes)
        self._level = settings.parse_level("--level", args.level)
        self._tail = None if args.tail is None else settings.parse_count("--tail", args.tail)
        self._since = NO_TIME
        if args.since is not None:
            self._since = settings.parse_moment("--since", args.since, time.time())
        try:
            self._search = None if args.grep is None else re.compile(args.grep, re.MULTILINE).search
        except (OverflowError, RecursionError, re.error) as error:
            raise CommandError(
                f"--grep={args.grep!r} is not a regular expression: {error}. "
                "Put a backslash before a sign that stands for itself."
            ) from None
        self._as_json, self._collapses = args.json, not (args.json or args.no_collapse)
        self._present: list[int] = []
        self.has_skipped = False

    def choose(self, run: runs.Run) -> runs.Run:
        self._present = sorted({file.name.rank for file in run.files if file.name.rank is not None})
        files = [
            file
            for file in run.files
            if self._ranks.everyone
            or not file.name.token
            or (file.name.rank is not None and self._includes(file.name.rank, None, None))
        ]
        return run._replace(files=files)

    def _world_size(self, stated: int | None) -> int:
        return max(stated or 0, self._present[-1] + 1 if self._present else 1)

    def _is_wanted(self, entry: Entry) -> bool:
        return (
            (entry.levelno is None or entry.levelno >= self._level)
            and entry.time >= self._since
            and (
                self._ranks.everyone
                or self._includes(entry.rank, entry.local_rank, self._world_size(entry.world_size))
            )
            and (self._search is None or self._search(entry.text) is not None)
        )

    def show(self, logs: list[LogReader], *, is_first: bool) -> bool:
        """False once nobody reads the output."""
        tail = self._tail if is_first else None
        surplus, is_cut = [0] * len(logs), False
        if tail is not None or (is_first and self._since > NO_TIME):
            count = sys.maxsize if tail is None else tail + _LEAD_IN
            found = [log.start_near_end(self._is_wanted, count, self._since) for log in logs]
            if is_cut := any(log.is_cut for log in logs):
                surplus = found  # the ranks' copies of a repeated line pair up by their number
        for log in logs:
            log.keeps_json = self._as_json
        entries = merge.by_time(
            islice(filter(self._is_wanted, log), extra, None)
            for log, extra in zip(logs, surplus, strict=True)
        )
        lines: Iterable[merge.Line] = (
            merge.collapse(entries, is_cut=is_cut)
            if self._collapses
            else map(merge.Line.of, entries)
        )
        if tail is not None:
            lines = deque(lines, maxlen=min(tail, sys.maxsize))
        is_read = print_lines(
            merge.render_json(line.entry for line in lines)
            if self._as_json
            else merge.render(lines)
        )
        for log in logs:
            while log.skipped:
                self.has_skipped = True
                warn(log.skipped.pop(0))
        return is_read

    def point_out_absent_ranks(self, run: runs.Run, logs: list[LogReader]) -> None:
        if not logs:
            has = runs.describe_ranks(self._present) if self._present else "no known rank"
            warn(f"--ranks {self._ranks} matches no file. Run {run.number} has {has}.")
            return
        size = self._world_size(max(log.world_size or 0 for log in logs))
        wanted = [range(size if self._present else 0)]
        if not self._ranks.everyone:
            wanted = [
                each if each.start >= 0 else range(size + each.start, size + each.stop)
                for each in self._ranks.global_ranks
            ]
        if absent := runs.describe_absent(wanted, self._present):
            nameless = any(log.parts[0].name.rank is None for log in logs)
            warn(
                f"run {run.number} has no file for rank{'' if absent.isdigit() else 's'} {absent}"
                + (", though it has some of unknown rank." if nameless else ".")
            )


def _show_logs(args: argparse.Namespace) -> int:
    view, place = _View(args), os.path.expanduser(args.directory)
    if args.follow:
        return _follow(args, view, place)
    is_file = os.path.isfile(place)
    run = runs.single_file(place, with_later_parts=False) if is_file else chosen_run(args, "log")
    logs = merge.open_logs(view.choose(run).files, warn)
    if view.show(logs, is_first=True) and not (is_file and logs):
        view.point_out_absent_ranks(run, logs)
    return int(view.has_skipped)


def _follow(args: argparse.Namespace, view: _View, place: str) -> int:
    # What waiting cannot mend is refused now.
    settings.refuse_url("DIR", place)
    number = None if args.run is None else runs.parse_run(args.run)
    is_file = os.path.isfile(place)
    if is_file:
        runs.single_file(place, with_later_parts=False)
    is_first = True

    def find() -> runs.Run:
        nonlocal is_first
        try:
            if is_file or os.path.isfile(place):
                return view.choose(runs.single_file(place, with_later_parts=True))
            return view.choose(runs.find_run(place, number, "log"))
        except ValueError:
            is_first = False  # all that comes after a wait is new
            raise

    try:
        for logs in follow.rounds(place, find, warn):
            if not view.show(logs, is_first=is_first):
                break
            is_first = False
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return int(view.has_skipped)
