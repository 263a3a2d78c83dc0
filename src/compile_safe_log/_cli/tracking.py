"""Count in a program's process, and in the processes below it.

Workers leave through `os._exit` or a signal, with no chance to report. So each process saves its
report whenever it changes, and the first process collects its descendants' files at the end.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import wrapt

from compile_safe_log._breaks import GraphBreakReport
from compile_safe_log._breaks.counter import Counter
from compile_safe_log._breaks.job_reports import is_only_a_launcher
from compile_safe_log._breaks.places import project_root
from compile_safe_log._cli import records, subprocesses
from compile_safe_log._cli.errors import CommandError
from compile_safe_log._cli.report_files import read_folder, tagged, write_report
from compile_safe_log._dynamo.counting.events import CounterError
from compile_safe_log._ranks.identity import children, placement

_INVITATION = "invitation"


def _unused_folder() -> Path:
    return Path(tempfile.gettempdir(), f"compile-safe-log-{os.urandom(8).hex()}")


@dataclasses.dataclass(frozen=True)
class Plan:
    """Where one process saves what it counts."""

    json_path: Path | None = None
    records_path: Path | None = None
    """A file to which every process adds the records that it logs."""
    spool: Path = dataclasses.field(default_factory=_unused_folder)
    root: str = dataclasses.field(default_factory=project_root)
    follows_subprocesses: bool = False
    lineage: tuple[int, ...] = ()
    """(2, 1) is the first child of the first process's second child, by fork or multiprocessing.

    (0, 3) is the third process of the whole run that was started in another way.
    """

    def for_child(self, number: int) -> Plan:
        return dataclasses.replace(self, lineage=(*self.lineage, number))

    @property
    def name(self) -> str:
        return f"child{'.'.join(map(str, self.lineage))}" if self.lineage else "main"


class Tracker:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._counter = Counter(self._save, plan.root)
        self._numbers = itertools.count(1)
        self._forking = 0
        self._is_done = False

    def start(self) -> None:
        # The program may set variables that torch reads on import, so it must import torch first.
        wrapt.register_post_import_hook(self._attach, "torch._dynamo")
        children.send(f"counter {self._plan.spool}", self._start_of_child)
        os.register_at_fork(before=self._before_fork, after_in_child=self._after_fork)
        if self._plan.records_path is not None:
            records.collect(self._plan.records_path, lambda: self._plan.name)
        if self._plan.follows_subprocesses:
            if not self._plan.lineage:
                _invite(self._plan)
            subprocesses.reach(self._plan.spool)

    def finish(self, *, has_failed: bool) -> dict[str, GraphBreakReport] | None:
        """The reports of this process and its descendants. A forked child gets None."""
        self._counter.stop()
        if self._plan.lineage:
            return None
        self._save(unfinished=has_failed)
        self._is_done = True
        spool = self._plan.spool
        try:
            failures = [path.read_text(encoding="utf-8") for path in spool.glob("*.failed")]
            if failure := self._counter.failure or next(iter(failures), None):
                raise CommandError(str(failure))
            others = {path.stem: report for path, report in read_folder(spool).items()}
        finally:
            shutil.rmtree(spool, ignore_errors=True)
        own = self._counter.report
        return others if others and is_only_a_launcher(own) else {"main": own, **others}

    def _attach(self, _: object) -> None:
        try:
            if not self._is_done:
                self._counter.start()
        except CounterError as error:  # raised here, it would fail the program's import
            self._counter.failure = error
            self._save()

    def _start_of_child(self) -> children.Call:
        return functools.partial(_start_in_child, self._plan.for_child(next(self._numbers)))

    def _before_fork(self) -> None:
        self._forking = next(self._numbers)

    def _after_fork(self) -> None:
        self._plan = self._plan.for_child(self._forking)
        self._numbers = itertools.count(1)
        self._counter.clear()

    def _save(self, *, unfinished: bool = True) -> None:
        plan, report = self._plan, self._counter.report
        stamp_rank(report)
        report.unfinished = unfinished and not plan.lineage  # the first process speaks for all
        try:
            if plan.lineage:
                plan.spool.mkdir(mode=0o700, exist_ok=True)
                write_report(plan.spool / f"{plan.name}.json", report)
                if self._counter.failure is not None:
                    failed = plan.spool / f"{plan.name}.failed"
                    failed.write_text(str(self._counter.failure), encoding="utf-8")
            if plan.json_path is not None:
                path = tagged(plan.json_path, plan.name) if plan.lineage else plan.json_path
                if self._counter.failure is None:
                    write_report(path, report)
                else:
                    path.unlink(missing_ok=True)  # its counts would be too low
        except OSError as error:  # a full disk must not end the training
            print(f"compile-safe-log: cannot save the report: {error}", file=sys.stderr)


def stamp_rank(report: GraphBreakReport) -> GraphBreakReport:
    if (numbers := _rank_and_size())[0] is not None:
        report.rank, report.world_size = numbers
    return report


def _rank_and_size() -> tuple[int | None, int | None]:
    rank, _, world_size = placement.current()
    return (None, None) if rank is None or world_size == 1 else (rank, world_size)


def _invite(plan: Plan) -> None:
    try:
        plan.spool.mkdir(mode=0o700)
        terms = [plan.json_path, plan.root, *_rank_and_size()]
        (plan.spool / _INVITATION).write_text(json.dumps(terms, default=str), encoding="utf-8")
    except OSError as error:
        raise CommandError(
            f"--subprocesses cannot write to {str(plan.spool)!r}: {error.strerror}. "
            "Set TMPDIR to another folder."
        ) from None


def join(spool: Path) -> None:
    """Count this process towards the `run --subprocesses` that owns the spool."""
    try:
        json_path, root, *first_process = json.loads((spool / _INVITATION).read_bytes())
        with open(spool / "arrivals", "ab", buffering=0) as arrivals:
            arrivals.write(b".")  # an append is atomic, so its end is a number of our own
            lineage = 0, arrivals.tell()
    except FileNotFoundError:  # that run is over, or is on another machine
        return
    plan = Plan(
        json_path=json_path and Path(json_path),
        spool=spool,
        root=root,
        follows_subprocesses=True,
        lineage=lineage,
    )
    Tracker(plan).start()
    if _rank_and_size() not in (tuple(first_process), (None, None)):
        # A rank that goes on to compile nothing must not be overlooked.
        write_report(spool / f"{plan.name}.json", stamp_rank(GraphBreakReport()))


def _start_in_child(plan: Plan) -> None:
    Tracker(plan).start()
