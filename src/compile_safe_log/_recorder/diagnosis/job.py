"""Put a run's rings together: one process for each rank, and how it stands."""

from __future__ import annotations

import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal, NamedTuple

from compile_safe_log._ranks.identity import processes
from compile_safe_log._ranks.identity.processes import ProcessId
from compile_safe_log._ranks.reading.runs import Run, describe_ranks
from compile_safe_log._recorder.ring.reader import Entry, Ring, UnreadableRing, read_ring

State = Literal["running", "unknown", "exited", "closed", "failed", "terminated", "killed"]


class Process:
    """What the rings of one process show. Most have one ring."""

    def __init__(self, rings: list[Ring], observer: ProcessId) -> None:
        self.rings = rings
        latest = max(rings, key=lambda ring: ring.last_time)
        status = latest.status
        self.id = latest.process
        self.rank: int = status["rank"]
        self.world_size: int | None = status["world_size"]
        self.host: str = status["host"]
        self.parent_pid: int = status["parent_pid"]
        self.epoch: int = max(ring.status["epoch"] for ring in rings)
        self.started: float = min(ring.status["started"] for ring in rings)
        self.last_time = latest.last_time
        self.shares_our_clock = self.id.host == observer.host
        self.failure: str = next(filter(None, (ring.status["failure"] for ring in rings)), "")
        self.sigterm_stack = "".join(ring.sigterm_stack for ring in rings)
        self.entries = [entry for ring in rings for entry in ring.entries]
        if len(rings) > 1:
            self.entries.sort(key=lambda entry: entry.time)
        self.open_spans = [entry for entry in self.entries if entry.is_open]
        self.state = self._state(observer)

    def _state(self, observer: ProcessId) -> State:
        recorded = {ring.status["state"] for ring in self.rings}
        if "failed" in recorded:
            return "failed"
        if "running" not in recorded or "exited" in recorded:
            return "exited" if "exited" in recorded else "closed"
        is_running = processes.is_running(self.id, observer)
        if is_running:
            return "running"
        if self.sigterm_stack:
            return "terminated"
        return "unknown" if is_running is None else "killed"

    @property
    def may_be_running(self) -> bool:
        return self.state in ("running", "unknown")

    @property
    def died(self) -> bool:
        return self.state in ("failed", "terminated", "killed")

    @property
    def last_entry(self) -> Entry | None:
        return self.entries[-1] if self.entries else None

    def progress(self, key: int) -> tuple[int, int] | None:
        """The epoch, and how often it has passed a span or a line. None if the ring cannot say."""
        count = max(ring.occurrences.get(key, 0) for ring in self.rings)
        return (self.epoch, count) if count or all(ring.is_whole for ring in self.rings) else None

    def position(self) -> object:
        """Equal for ranks that stand at the same place."""
        places = [*self.open_spans, *self.entries[-1:]]
        return self.state, self.epoch, *((e.key, e.occurrence, e.is_open) for e in places)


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
    return Job(run.number, time.time(), world_size, ranks, unreadable, notes)


def _current_ranks(everyone: list[Process], notes: list[str]) -> tuple[list[Process], int]:
    """Leave out DataLoader workers, the parent of `mp.spawn`, and attempts before a restart."""
    by_pid = {(each.id.host, each.id.namespace, each.id.pid): each for each in everyone}
    candidates, parents = [], set()
    for each in sorted(everyone, key=lambda each: each.started):
        parent = by_pid.get((each.id.host, each.id.namespace, each.parent_pid))
        if parent and (parent.rank, parent.world_size) == (each.rank, each.world_size):
            if each.state in ("failed", "killed"):
                how = each.failure or "it is gone without a clean exit"
                notes.append(f"Process {each.id.pid}, a child of rank {each.rank}, ended: {how}.")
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
