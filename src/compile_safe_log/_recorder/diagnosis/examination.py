"""Diagnose a run, watching a live one for long enough to tell a stall from a step."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

from compile_safe_log._ranks.reading.runs import Run
from compile_safe_log._recorder.diagnosis.findings import Finding, find
from compile_safe_log._recorder.diagnosis.job import Job, Process, read_job
from compile_safe_log._recorder.ring.reader import read_activity

DEFAULT_STALL_SECONDS = 10.0
_CLOCK_SKEW = 300.0  # another host's timestamps show silence only beyond this
_POLL_SECONDS = 0.2


class Diagnosis(NamedTuple):
    job: Job
    findings: list[Finding]


def diagnose(find_run: Callable[[], Run], last: int, stalled_after: float | None) -> Diagnosis:
    """Without `stalled_after`, a pause like earlier ones, on ranks that agree, is no finding."""
    limit = DEFAULT_STALL_SECONDS if stalled_after is None else stalled_after
    job = first = read_job(find_run(), last)
    moving: set[int] = set()
    started = time.monotonic()

    def silence(process: Process) -> float:
        age = first.read_at - process.last_time - (0 if process.shares_our_clock else _CLOCK_SKEW)
        return max(age, 0.0) + time.monotonic() - started

    def findings_if_nothing_moves() -> list[Finding]:
        pause = max((ring.usual_pause for each in job.ranks for ring in each.rings), default=0.0)
        silent_for = max(min(map(silence, job.ranks), default=0.0), limit)
        return find(job, moving, limit, stalled_after is None and silent_for < 2 * pause)

    has_waited = False
    while not any(each.died for each in job.ranks):
        moving.update(each.rank for each in job.ranks if each.may_be_running and _has_moved(each))
        still = [each for each in job.ranks if each.may_be_running and each.rank not in moving]
        if all(silence(each) >= limit for each in still) or not findings_if_nothing_moves():
            break
        time.sleep(_POLL_SECONDS)
        has_waited = True
    if has_waited and findings_if_nothing_moves():
        job = read_job(find_run(), last)  # ranks may have started or died meanwhile
        moving.update({each.rank for each in job.ranks} - {each.rank for each in first.ranks})
    return Diagnosis(job, findings_if_nothing_moves())


def _has_moved(process: Process) -> bool:
    return any(read_activity(ring.file) != ring.activity for ring in process.rings)
