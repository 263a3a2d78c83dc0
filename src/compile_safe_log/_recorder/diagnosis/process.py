"""How one process stands, going by its rings."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, TypeVar

from compile_safe_log._ranks.identity import processes
from compile_safe_log._ranks.identity.processes import ProcessId
from compile_safe_log._recorder.places import (
    Activity,
    Place,
    Sighting,
    Waiting,
    is_nearby,
    leading_stack,
    sight,
)
from compile_safe_log._recorder.ring.beats import (
    BYSTANDER,
    Beat,
    Count,
    Pending,
    Stack,
    dumped_stack,
)
from compile_safe_log._recorder.ring.layout import QUIET_SECONDS
from compile_safe_log._recorder.ring.reader import (
    Ring,
    read_signs_of_life,
)

State = Literal["running", "unknown", "exited", "closed", "failed", "terminated", "killed"]
_Value = TypeVar("_Value")

FROZEN_SECONDS = 4.0  # the least time without a beat that means anything


class Process:
    """What the rings of one process show. Most have one ring."""

    def __init__(self, rings: list[Ring], observer: ProcessId, *, is_heard: bool = False) -> None:
        """`is_heard` says that the process has just been seen to write a beat."""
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
        self.started_by: str | None = status["started_by"]
        self.failure: str = _first(ring.status["failure"] for ring in rings) or ""
        self.exit_status: int | None = _first(ring.status["exit_status"] for ring in rings)
        self.thread_failure: str = _first(ring.status["thread_failure"] for ring in rings) or ""
        self.crash = _first(ring.crash for ring in rings) or ""
        self.sigterm_stack = "".join(ring.sigterm_stack for ring in rings)
        self.entries = [entry for ring in rings for entry in ring.entries]
        if len(rings) > 1:
            self.entries.sort(key=lambda entry: entry.time)
        self.open_spans = [entry for entry in self.entries if entry.is_open]
        self.state = self._state(is_heard or processes.is_running(self.id, observer))
        self.children: list[Process] = []
        self.beat = self._latest_beat()
        self.frozen_for = 0.0
        self.is_stopped = False
        self.spied: tuple[Stack, ...] = ()
        self._sighted: tuple[tuple[Stack, ...], Sighting | None] = (), None
        dump = _first(ring.crash_stack for ring in rings) or dumped_stack(self.sigterm_stack)
        self.dump = dump if self.state in ("failed", "killed", "terminated") else None

    def _state(self, is_running: bool | None) -> State:
        recorded = {ring.status["state"] for ring in self.rings}
        if "failed" in recorded and self.exit_status is None:
            return "failed"
        has_ended = "running" not in recorded or bool(recorded & {"exited", "failed"})
        if is_running and not has_ended:
            return "running"
        if self.crash and not has_ended:
            return "killed"
        if self.sigterm_stack and recorded != {"closed"}:
            return "terminated"  # the program's own handler may have chosen how
        if has_ended:
            return "failed" if self.exit_status else "exited" if "exited" in recorded else "closed"
        return "unknown" if is_running is None else "killed"

    def _latest_beat(self) -> Beat | None:
        beats = [ring.beat for ring in self.rings if ring.beat]
        beat = max(beats, key=lambda beat: (not beat.is_last, beat.time), default=None)
        return beat.at_sigterm or beat if beat and self.state == "terminated" else beat

    def check_last_beat(self, usual_time: float) -> None:
        """The stack at a process's end shows whether it has moved on since its last beat.

        `usual_time` is when most ranks had theirs. One that had none for long before was frozen.
        """
        if self.dump is None or self.beat is None:
            return
        watched = self.beat.stacks[0] if self.beat.stacks else Stack(())
        # A rank that polls is at any line of its loop when another thread aborts it.
        if watched.frames == self.dump.frames or (
            self.is_bystander and is_nearby(watched, self.dump)
        ):
            return
        if self.state == "terminated" and usual_time - self.beat.time >= FROZEN_SECONDS:
            self.frozen_for = usual_time - self.beat.time
        has_waited = any(sight(each).place.activity.waiting for each in (watched, self.dump))
        if self.frozen_for or has_waited or self.crash:
            self.beat = self.beat._replace(quiet=0.0, collectives={}, stacks=(), pending=())
        elif not is_nearby(watched, self.dump):
            self.beat = self.beat._replace(stacks=())

    def look_again(self) -> bool:
        """Read the latest beat. Returns whether the rings have changed since they were read."""
        has_changed = False
        for ring in self.rings:
            activity, ring.beat = read_signs_of_life(ring)
            has_changed |= activity != ring.activity
        self.beat = self._latest_beat()
        return has_changed

    @property
    def may_be_running(self) -> bool:
        return self.state in ("running", "unknown")

    @property
    def died(self) -> bool:
        return self.state in ("failed", "terminated", "killed")

    @property
    def is_bystander(self) -> bool:
        """Return whether a thread other than the main one has aborted the process."""
        return self.dump is not None and self.dump.thread == BYSTANDER

    def progress(self, key: int) -> tuple[int, int] | None:
        """The epoch, and how often it has passed a span. None if the ring cannot say."""
        count = max(ring.occurrences.get(key, 0) for ring in self.rings)
        return (self.epoch, count) if count or all(ring.is_whole for ring in self.rings) else None

    @property
    def quiet(self) -> float:
        return self.beat.quiet if self.beat else 0.0

    @property
    def collectives(self) -> dict[str, Count]:
        """Empty unless they are sure to be current: a beat can be a second old."""
        beat = self.beat
        is_current = beat and (beat.is_last or beat.quiet >= QUIET_SECONDS) and not self.frozen_for
        return beat.collectives if beat and is_current else {}

    @property
    def has_device(self) -> bool:
        """Return whether a device runs its collectives later, so that it may block at any line."""
        beats = (ring.beat for ring in self.rings if ring.beat)  # also one that is out of date
        return any(count.is_exact for beat in beats for count in beat.collectives.values())

    @property
    def pending(self) -> tuple[Pending, ...]:
        return self.beat.pending if self.beat and self.collectives else ()

    @property
    def waiting(self) -> Waiting:
        """Return whether it waits, as it does at any line if its collective is unfinished."""
        return Waiting.YES if self.pending else self.activity.waiting

    @property
    def stacks(self) -> tuple[Stack, ...]:
        watched = self.spied or (self.beat.stacks if self.beat else ())
        return watched or ((self.dump,) if self.dump else ())

    @property
    def sighting(self) -> Sighting | None:
        if (stacks := self.stacks) is not self._sighted[0]:
            stack = leading_stack(stacks)
            self._sighted = stacks, None if stack is None else sight(stack)
        return self._sighted[1]

    @property
    def place(self) -> Place | None:
        return sighting.place if (sighting := self.sighting) else None

    @property
    def activity(self) -> Activity:
        return place.activity if (place := self.place) else Activity()

    @property
    def is_at_one_line(self) -> bool:
        return bool((place := self.place) and place.callers and place.callers[-1].line)

    @property
    def waits_for_one_peer(self) -> bool:
        """Or for something else that the counts of collectives do not show."""
        if self.pending:
            return all(each.number is None for each in self.pending)
        return self.activity.waiting == Waiting.YES and not self.activity.is_counted

    @property
    def standpoint(self) -> object:
        """Equal for ranks that agree in all but their log lines."""
        spans = ((span.key, span.occurrence, span.text) for span in self.open_spans)
        is_frozen = self.may_be_running and self.frozen_for > 0
        return self.state, is_frozen, self.epoch, self.place, *spans

    def position(self) -> object:
        """Equal for ranks that agree, down to their last entry."""
        return self.standpoint, *((each.key, each.occurrence) for each in self.entries[-1:])


def _first(values: Iterable[_Value | None]) -> _Value | None:
    return next(filter(None, values), None)
