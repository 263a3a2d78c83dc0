"""Diagnose a run, watching a live one for long enough to tell a stall from a step."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

from compile_safe_log._ranks.identity import processes
from compile_safe_log._ranks.reading.runs import Run
from compile_safe_log._recorder.diagnosis import py_spy, slow_ranks
from compile_safe_log._recorder.diagnosis.findings import Patience, find
from compile_safe_log._recorder.diagnosis.job import CLOCK_SKEW, Job, read_job
from compile_safe_log._recorder.diagnosis.process import FROZEN_SECONDS, Process
from compile_safe_log._recorder.diagnosis.wording import Finding
from compile_safe_log._recorder.ring.beats import Beat
from compile_safe_log._recorder.ring.layout import BEAT_SECONDS, QUIET_SECONDS
from compile_safe_log._recorder.ring.reader import Ring

DEFAULT_STALL_SECONDS = 10.0
_POLL_SECONDS = 0.2
_POLL_SECONDS_PER_RANK = 0.001
_TWO_SAMPLES = QUIET_SECONDS + BEAT_SECONDS  # one alone may catch a loop at any of its lines
_MOST_SPIED = 4
LESSER = ("slow", "thread_failed", "child_failed", "unreadable")  # a job gets on in spite of these


class Diagnosis(NamedTuple):
    job: Job
    findings: list[Finding]
    patience: Patience


class _Vigil:
    """What one live process has done since the reader first looked.

    Each look is judged by what it finds, however long the reader then takes over the other rings.
    """

    def __init__(self, process: Process, limit: float, clocks: dict[str, float]) -> None:
        self.process = process
        self._limit = limit
        self._clocks = clocks  # by host, the time of the latest beat from there
        self.is_moving = self.has_recorded = self.has_beaten = False
        self._started = self._heard_at = time.monotonic()
        self._recorded_at = self._started - max(self._host_time() - process.last_time, 0.0)
        self._frozen_for = 0.0
        self._first: Beat | None = None  # that is newer than the first reading

    def _host_time(self) -> float:
        """Return a time that the clock of the process's host is sure to have passed."""
        if self.process.shares_our_clock:
            return time.time()
        return max(time.time() - CLOCK_SKEW, self._clocks.get(self.process.id.host, 0.0))

    def look(self) -> bool:
        """Read the process's latest beat, and return whether it has moved."""
        earlier, host_time = self.process.beat, self._host_time()
        watched = time.monotonic() - self._heard_at
        self.has_recorded |= self.process.look_again()
        beat, self._frozen_for = self.process.beat, 0.0
        if beat and earlier and beat.number != earlier.number:
            self._heard_at, self.has_beaten = time.monotonic(), True
            self._clocks[self.process.id.host] = max(beat.time, host_time)
            # The first new beat may report progress from before the first look.
            first = self._first = self._first or beat
            # After a SIGTERM, an earlier release writes the same beat again and again.
            is_repeated = beat.number - first.number > 2 and beat.quiet == first.quiet < self._limit
            self.is_moving |= beat.changes != first.changes or is_repeated
        elif beat:
            unheard = max(watched, host_time - beat.time)
            # A clock may have been set, so the reader also waits for a beat itself.
            if watched >= 2 * BEAT_SECONDS and unheard >= max(self._limit, FROZEN_SECONDS):
                self._frozen_for = unheard
        only_other_threads = beat and beat.collectives and beat.quiet >= QUIET_SECONDS
        self.is_moving |= self.has_recorded and not only_other_threads
        return self.is_moving

    @property
    def silence(self) -> float:
        return time.monotonic() - self._recorded_at

    def has_stood_for(self, seconds: float) -> bool:
        if self.process.beat is None:
            return self.silence >= seconds
        # The rank may have gone on since a beat that is older than the first look.
        is_quiet = self.process.beat.quiet >= max(seconds, _TWO_SAMPLES)
        return bool(self._frozen_for) or (is_quiet and self.has_beaten)

    def tell(self, process: Process) -> None:
        process.frozen_for = 0.0 if self.is_moving else self._frozen_for
        if process.state == "unknown" and self.has_beaten and not process.frozen_for:
            process.state = "running"


class _Examination:
    def __init__(self, job: Job, patience: Patience) -> None:
        self._job = job
        self._patience = patience
        live, clocks = (each for each in job.ranks if each.may_be_running), dict[str, float]()
        self._vigils = {each.id: _Vigil(each, patience.seconds, clocks) for each in live}
        self.has_lost_a_rank = False

    def unchanged_rings(self) -> list[Ring]:
        """Return the rings that need no second reading. A death may have changed any."""
        vigils = () if self.has_lost_a_rank else self._vigils.values()
        return [ring for each in vigils if not each.has_recorded for ring in each.process.rings]

    def watch(self) -> None:
        """Wait until each rank has moved or stalled, or a stall would be no finding."""
        limit, observer = self._patience.seconds, processes.identify()
        still = due = list(self._vigils.values())
        concluded_with = -1
        while True:
            for each in due:
                if not each.look() and processes.is_running(each.process.id, observer) is False:
                    self.has_lost_a_rank = True
            had_all, still = len(due) == len(still), [e for e in still if not e.is_moving]
            due = [each for each in still if not each.has_stood_for(limit)]
            if self.has_lost_a_rank or (had_all and not due):
                for each in due:
                    each.is_moving = True
                return
            if not due:  # those that stalled early may have gone on since
                due = still
                continue
            if concluded_with != len(still) and all(each.has_stood_for(0) for each in due):
                if not self.conclude(self._job).findings:
                    return
                concluded_with = len(still)
            time.sleep(_POLL_SECONDS + _POLL_SECONDS_PER_RANK * len(due))

    def conclude(self, job: Job) -> Diagnosis:
        """Judge the job as if the ranks that have not moved yet never will."""
        moving = set()
        for each in job.ranks:
            if (vigil := self._vigils.get(each.id)) and each.may_be_running:
                vigil.tell(each)
            if each.may_be_running and (vigil is None or vigil.is_moving):
                moving.add(each.rank)
        limit, learns = self._patience[:2]
        pause = max((ring.usual_pause for each in job.ranks for ring in each.rings), default=0.0)
        silence = min((each.silence for each in self._vigils.values()), default=0.0)
        quiet = min(
            (e.quiet if e.beat else silence for e in job.ranks if e.state != "exited"), default=0.0
        )
        is_awaited = not learns and not any(each.died for each in job.ranks)
        patience = self._patience._replace(
            pause_is_usual=learns and max(silence, limit) < 2 * pause,
            is_overdue=is_awaited or quiet >= self._patience.longest,
        )
        return Diagnosis(job, find(job, moving, patience), patience)


def diagnose(find_run: Callable[[], Run], last: int, stalled_after: float | None) -> Diagnosis:
    """Diagnose a run. Without `stalled_after`, a pause like earlier ones is no finding."""
    limit = DEFAULT_STALL_SECONDS if stalled_after is None else stalled_after
    job = read_job(find_run(), last)
    examination = _Examination(job, Patience(limit, learns=stalled_after is None))
    if any(each.died for each in job.ranks):
        return examination.conclude(job)
    examination.watch()
    so_far = examination.conclude(job)
    if not examination.has_lost_a_rank and all(e.kind in LESSER for e in so_far.findings):
        return so_far._replace(findings=slow_ranks.find(job) + so_far.findings)
    job = read_job(find_run(), last, examination.unchanged_rings())
    examination.conclude(job)  # marks the frozen ranks
    _look_closer(job)
    return examination.conclude(job)


def _look_closer(job: Job) -> None:
    frozen = [each for each in job.ranks if each.frozen_for and each.state == "running"]
    for each in frozen:
        each.is_stopped = processes.is_stopped(each.id)
    for each in frozen[:_MOST_SPIED]:
        each.spied = py_spy.read_stacks(each.id.pid)
    for each in job.ranks:
        for child in each.children:
            if child.may_be_running:
                child.look_again()
