"""Diagnose a run, watching a live one for long enough to tell a stall from a step."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

from compile_safe_log._ranks.identity import processes
from compile_safe_log._ranks.reading.runs import Run
from compile_safe_log._recorder.diagnosis import py_spy
from compile_safe_log._recorder.diagnosis.findings import Patience, find
from compile_safe_log._recorder.diagnosis.job import Job, read_job
from compile_safe_log._recorder.diagnosis.process import FROZEN_SECONDS, Process
from compile_safe_log._recorder.diagnosis.wording import Finding
from compile_safe_log._recorder.ring.layout import BEAT_SECONDS, QUIET_SECONDS

DEFAULT_STALL_SECONDS = 10.0
_CLOCK_SKEW = 300.0  # another host's timestamps show silence only beyond this
_POLL_SECONDS = 0.2
_POLL_SECONDS_PER_RANK = 0.001
_TWO_SAMPLES = QUIET_SECONDS + BEAT_SECONDS  # one alone may catch a loop at any of its lines
_MOST_SPIED = 4


class Diagnosis(NamedTuple):
    job: Job
    findings: list[Finding]
    patience: Patience


class _Vigil:
    """What one live process has done since the reader first looked."""

    def __init__(self, process: Process, read_at: float, limit: float) -> None:
        self.process = process
        self._limit = limit
        self.is_moving = self.has_recorded = self.has_beaten = False
        self._started = time.monotonic()
        skew = 0 if process.shares_our_clock else _CLOCK_SKEW
        self._recorded_at = self._started - max(read_at - process.last_time - skew, 0.0)
        beat_time = process.beat.time if process.beat else read_at
        self._heard_at = self._started - max(read_at - beat_time - skew, 0.0)
        self._changes: int | None = None

    def look(self) -> bool:
        """Returns whether it has moved."""
        earlier = self.process.beat
        self.has_recorded |= self.process.look_again()
        beat = self.process.beat
        if beat and earlier and beat.number != earlier.number:
            self._heard_at, self.has_beaten = time.monotonic(), True
            # The first new beat may report progress from before the first look.
            self.is_moving |= self._changes not in (None, beat.changes)
            self._changes = beat.changes
        only_other_threads = beat and beat.collectives and beat.quiet >= QUIET_SECONDS
        self.is_moving |= self.has_recorded and not only_other_threads
        return self.is_moving

    @property
    def silence(self) -> float:
        return time.monotonic() - self._recorded_at

    def _frozen_for(self) -> float:
        now = time.monotonic()
        # A clock may have been set, so the reader also waits for a beat itself.
        is_sure = self.process.beat and now - self._started >= 2 * BEAT_SECONDS
        unheard = now - self._heard_at
        return unheard if is_sure and unheard >= max(self._limit, FROZEN_SECONDS) else 0.0

    def has_stood_for(self, seconds: float) -> bool:
        if self.process.beat is None:
            return self.silence >= seconds
        is_heard = self.has_beaten or self.process.shares_our_clock
        if is_heard and time.monotonic() - self._heard_at < FROZEN_SECONDS - BEAT_SECONDS:
            return self.process.beat.quiet >= max(seconds, _TWO_SAMPLES)
        return bool(self._frozen_for())

    def tell(self, process: Process) -> None:
        process.frozen_for = 0.0 if self.is_moving else self._frozen_for()
        if process.state == "unknown" and self.has_beaten and not process.frozen_for:
            process.state = "running"


class _Examination:
    def __init__(self, job: Job, patience: Patience) -> None:
        self._job = job
        self._patience = patience
        live = (each for each in job.ranks if each.may_be_running)
        self._vigils = {each.id: _Vigil(each, job.read_at, patience.seconds) for each in live}
        self.has_lost_a_rank = False

    @property
    def has_recorded(self) -> bool:
        return any(each.has_recorded for each in self._vigils.values())

    def watch(self) -> None:
        """Until each rank has moved or stalled, or a stall would be no finding."""
        limit, observer = self._patience.seconds, processes.identify()
        deadline = time.monotonic() + max(limit, FROZEN_SECONDS) + _TWO_SAMPLES + BEAT_SECONDS
        still = list(self._vigils.values())
        while True:
            still = [each for each in still if not each.look()]
            running = (processes.is_running(each.process.id, observer) for each in still)
            self.has_lost_a_rank = False in running
            undecided = [each for each in still if not each.has_stood_for(limit)]
            if self.has_lost_a_rank or not undecided or time.monotonic() > deadline:
                for each in undecided:
                    each.is_moving = True
                return
            has_stacks = all(each.has_stood_for(0) for each in undecided)
            if has_stacks and not self.conclude(self._job).findings:
                return
            time.sleep(_POLL_SECONDS + _POLL_SECONDS_PER_RANK * len(still))

    def conclude(self, job: Job) -> Diagnosis:
        """Supposing that the ranks that have not moved yet never will."""
        moving = set()
        for each in job.ranks:
            if (vigil := self._vigils.get(each.id)) and each.may_be_running:
                vigil.tell(each)
            if each.may_be_running and (vigil is None or vigil.is_moving):
                moving.add(each.rank)
        pause = max((ring.usual_pause for each in job.ranks for ring in each.rings), default=0.0)
        silence = min((each.silence for each in self._vigils.values()), default=0.0)
        is_usual = self._patience.learns and max(silence, self._patience.seconds) < 2 * pause
        patience = self._patience._replace(pause_is_usual=is_usual)
        return Diagnosis(job, find(job, moving, patience), patience)


def diagnose(find_run: Callable[[], Run], last: int, stalled_after: float | None) -> Diagnosis:
    """Without `stalled_after`, a pause like earlier ones is no finding."""
    limit = DEFAULT_STALL_SECONDS if stalled_after is None else stalled_after
    run = find_run()
    job = read_job(run, last)
    examination = _Examination(job, Patience(limit, learns=stalled_after is None))
    if any(each.died for each in job.ranks):
        return examination.conclude(job)
    examination.watch()
    if not examination.has_lost_a_rank and not (so_far := examination.conclude(job)).findings:
        return so_far
    files = len(run.files)
    run = find_run()
    if examination.has_lost_a_rank or examination.has_recorded or len(run.files) != files:
        job = read_job(run, last)
        examination.conclude(job)  # marks the frozen ranks
    job.read_at = time.time()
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
