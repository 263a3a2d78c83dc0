"""Put a run's rings together: one process for each rank."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from compile_safe_log._ranks.identity import processes
from compile_safe_log._ranks.identity.processes import ProcessId
from compile_safe_log._ranks.reading.runs import Run, describe_ranks
from compile_safe_log._recorder.diagnosis.process import Process
from compile_safe_log._recorder.ring.layout import BEAT_SECONDS
from compile_safe_log._recorder.ring.reader import Ring, UnreadableRing, read_ring

CLOCK_SKEW = 300.0  # another host's timestamps show silence only beyond this
_MOST_READ_WHOLE = 1024  # rings


class Unreadable(NamedTuple):
    path: str
    rank: int | None
    reason: str


@dataclass
class Job:
    run: int
    read_at: float
    world_size: int
    ranks: list[Process]
    unreadable: list[Unreadable]
    notes: list[str]
    first_attempt: list[Process]  # the processes that a restart has replaced

    def missing(self) -> list[int]:
        present = {each.rank for each in self.ranks} | {each.rank for each in self.unreadable}
        return [rank for rank in range(self.world_size) if rank not in present]


def read_job(run: Run, last: int, unchanged: Iterable[Ring] = ()) -> Job:
    """Read every ring of the run but the `unchanged` ones, which have been read before."""
    known, skims = {ring.file.path: ring for ring in unchanged}, len(run.files) > _MOST_READ_WHOLE
    by_process: defaultdict[tuple[ProcessId, int], list[Ring]] = defaultdict(list)
    unreadable, notes, unranked = [], [], 0
    for file in run.files:
        try:
            ring = known.get(file.path) or read_ring(file, last, skims=skims)
        except UnreadableRing as error:
            unreadable.append(Unreadable(file.path, file.name.rank, str(error)))
            continue
        notes += [f"{file.path} {damage}." for damage in ring.damage]
        if ring.forgotten:
            notes.append(
                f"{file.path} had no room for {ring.forgotten} entries that were never retired."
            )
        if ring.status["rank"] is None:
            unranked += 1
        else:
            by_process[ring.process, ring.status["rank"]].append(ring)
    if unranked:
        notes.append(f"{unranked} ring(s) are from processes that had not learnt their rank.")
    observer = processes.identify()
    everyone = [Process(rings, observer) for rings in by_process.values()]
    heard = _outlived_sigterm(everyone, observer)
    everyone = [Process(e.rings, observer, is_heard=True) if e in heard else e for e in everyone]
    ranks, first_attempt, world_size = _current_ranks(everyone, notes)
    for attempt in (ranks, first_attempt):
        usual_time = statistics.median_high([e.beat.time for e in attempt if e.beat] or [0.0])
        for each in attempt:
            each.check_last_beat(usual_time)
    return Job(run.number, time.time(), world_size, ranks, unreadable, notes, first_attempt)


def _outlived_sigterm(everyone: list[Process], observer: ProcessId) -> set[Process]:
    """Return the processes on other hosts that still write beats after a SIGTERM."""
    doubtful = {
        each: each.beat.number
        for each in everyone
        if each.state == "terminated" and processes.is_running(each.id, observer) is None
        if each.beat and time.time() - each.beat.time < CLOCK_SKEW
    }
    if doubtful:
        time.sleep(2 * BEAT_SECONDS)
    for each in doubtful:
        each.look_again()
    return {each for each, number in doubtful.items() if each.beat and each.beat.number != number}


def _current_ranks(
    everyone: list[Process], notes: list[str]
) -> tuple[list[Process], list[Process], int]:
    """Return the latest process of each rank, the first if that is another, and the world size.

    Workers, helpers and the parent of `mp.spawn` are neither.
    """
    by_pid = {(each.id.host, each.id.namespace, each.id.pid): each for each in everyone}
    by_id = {str(each.id): each for each in everyone}
    candidates, parents = [], set()
    for each in sorted(everyone, key=lambda each: each.started):
        parent = by_pid.get((each.id.host, each.id.namespace, each.parent_pid))
        parent = parent or by_id.get(each.started_by or "")
        if parent and _works_for(each, parent):
            parent.children.append(each)
            if each.state in ("failed", "killed"):
                how = each.failure or each.crash or "it is gone without a clean exit"
                if each.exit_status is not None:
                    how = f"status {each.exit_status}"
                notes.append(f"Process {each.id.pid}, a child of rank {parent.rank}, ended: {how}.")
        else:
            candidates.append(each)
            parents.add(parent)
    # An elastic restart can change the world's size, so the latest process says what it is.
    world_size = candidates[-1].world_size if candidates else 0
    if world_size is None:
        world_size = max(each.rank for each in candidates) + 1
    candidates.sort(key=lambda each: each.world_size == world_size)  # stable; the last one wins
    latest = {each.rank: each for each in candidates if each.rank < max(world_size, 1)}
    earlier: dict[int, Process] = {}
    for each in sorted(candidates, key=lambda each: each.started):
        if each is not latest.get(each.rank) and each not in parents:
            earlier.setdefault(each.rank, each)
    if earlier:
        notes.append(
            f"Left out: earlier processes of {describe_ranks(list(earlier))}, as from a restart."
        )
    return [latest[rank] for rank in sorted(latest)], [*earlier.values()], world_size


def _works_for(child: Process, parent: Process) -> bool:
    """A child that inherits no rank takes itself for a job of one."""
    is_alone = child.world_size == 1 and parent.world_size != 1
    return is_alone or (parent.rank, parent.world_size) == (child.rank, child.world_size)
