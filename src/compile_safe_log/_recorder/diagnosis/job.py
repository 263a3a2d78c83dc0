"""Put a run's rings together: one process for each rank."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from compile_safe_log._ranks.identity import processes
from compile_safe_log._ranks.identity.processes import ProcessId
from compile_safe_log._ranks.reading.runs import Run, describe_ranks
from compile_safe_log._recorder.diagnosis.process import Process
from compile_safe_log._recorder.ring.reader import (
    Ring,
    UnreadableRing,
    read_ring,
)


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

    def missing(self) -> list[int]:
        present = {each.rank for each in self.ranks} | {each.rank for each in self.unreadable}
        return [rank for rank in range(self.world_size) if rank not in present]


def read_job(run: Run, last: int) -> Job:
    by_process: defaultdict[tuple[ProcessId, int], list[Ring]] = defaultdict(list)
    unreadable, notes, unranked = [], [], 0
    for file in run.files:
        try:
            ring = read_ring(file, last)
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
    ranks, world_size = _current_ranks(everyone, notes)
    usual_time = statistics.median_high([each.beat.time for each in ranks if each.beat] or [0.0])
    for each in ranks:
        each.check_last_beat(usual_time)
    return Job(run.number, time.time(), world_size, ranks, unreadable, notes)


def _current_ranks(everyone: list[Process], notes: list[str]) -> tuple[list[Process], int]:
    """Leave out workers and helpers, the parent of `mp.spawn`, and attempts before a restart."""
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
    earlier = {
        each.rank
        for each in candidates
        if each is not latest.get(each.rank) and each not in parents
    }
    if earlier:
        notes.append(
            f"Left out: earlier processes of {describe_ranks(list(earlier))}, as from a restart."
        )
    return [latest[rank] for rank in sorted(latest)], world_size


def _works_for(child: Process, parent: Process) -> bool:
    """A child that inherits no rank takes itself for a job of one."""
    is_alone = child.world_size == 1 and parent.world_size != 1
    return is_alone or (parent.rank, parent.world_size) == (child.rank, child.world_size)
