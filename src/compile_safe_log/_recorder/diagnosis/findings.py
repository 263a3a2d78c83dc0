"""Say what is wrong with a job, by the strongest evidence, and no more than that shows."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from compile_safe_log._ranks.reading.runs import describe_ranks
from compile_safe_log._recorder.diagnosis import collectives, deaths, entries, stacks
from compile_safe_log._recorder.diagnosis.job import Job
from compile_safe_log._recorder.diagnosis.process import Process
from compile_safe_log._recorder.diagnosis.wording import Finding, group, numbers, who, whole_seconds
from compile_safe_log._recorder.places import CHECKPOINTING, COMPILING, Waiting
from compile_safe_log._recorder.ring.layout import QUIET_SECONDS

_LONG_TASK_SECONDS = 300.0  # half of NCCL's default timeout


class Patience(NamedTuple):
    seconds: float
    learns: bool  # no limit was given, so a long task or a pause like earlier ones is no finding
    pause_is_usual: bool = False  # going by the entries of all ranks
    is_overdue: bool = False  # the job has stood still for so long that this alone is a finding

    @property
    def longest(self) -> float:
        """Return the time after which nothing excuses a pause."""
        return _LONG_TASK_SECONDS if self.learns else self.seconds


def find(job: Job, moving: set[int], patience: Patience) -> list[Finding]:
    """Return the findings, likeliest cause first. Live ranks not in `moving` have stalled."""
    if any(each.died for each in job.ranks):
        found = _after_deaths(job, patience)
    elif any(each.may_be_running for each in job.ranks):
        found = _while_running(job, moving, patience)
    else:
        found = [*_missing(job)]  # ranks that all exit cleanly may well have done unequal work
    found += [*_unreadable(job), *deaths.lesser_failures(job)]
    return list({finding.message: finding for finding in found}.values())


def first_failure(job: Job) -> list[str]:
    """Say what ended the first attempt, if the job has been restarted after a death."""
    if not any(each.died for each in job.first_attempt):
        return []
    attempt = dataclasses.replace(job, ranks=job.first_attempt)
    found = _after_deaths(attempt, Patience(0.0, learns=True))
    return [f"before a restart, {each.message}" for each in found if each.kind != "missing"][:1]


def excuse(process: Process, patience: Patience) -> str | None:
    """Return why a rank that stands still may yet be healthy, or None."""
    if process.is_stopped or process.activity.waiting == Waiting.YES or not process.beat:
        return None
    if process.frozen_for and process.may_be_running and not process.spied:
        return None  # its last stack is from before it froze
    pause = process.quiet + process.frozen_for
    if pause >= patience.longest or (process.may_be_running and not patience.learns):
        return None
    if process.activity.task in (COMPILING, CHECKPOINTING):
        return process.activity.task
    usual = process.beat.usual
    if patience.learns and max(pause, patience.seconds) < 2 * usual:
        return f"where a pause of {whole_seconds(usual)} has ended before"
    return None


def _while_running(job: Job, moving: set[int], patience: Patience) -> list[Finding]:
    still = [each for each in job.ranks if each.rank not in moving]
    stalled = [each for each in still if each.may_be_running]
    unheard = _frozen(stalled) + _no_exit(stalled)
    if len(still) < len(job.ranks):
        found = [each for each in unheard if each.kind == "frozen"] or (
            _by_collectives(still)
            or entries.by_spans_while_others_move(job, stalled, patience.seconds)
            or stacks.left_alone(job, stalled, patience.longest)
        )
        return _unless_excused(found, still, patience)
    # The counts and the stack of a frozen rank are out of date, and others may wait for it.
    frozen = [each for each in stalled if each.frozen_for]
    found = [] if frozen and len(frozen) < len(stalled) else _culprits(job, still, patience)
    found = sorted([*_missing(job), *found, *unheard], key=lambda finding: len(finding.ranks))
    found = found or stacks.standstill(still, is_overdue=patience.is_overdue)
    if found or not patience.pause_is_usual:
        found += entries.open_spans(job, stalled)
    return _unless_excused(found, still, patience)


def _by_collectives(still: list[Process]) -> list[Finding]:
    if all(each.state == "exited" for each in still):
        return []  # they hold nobody up
    return collectives.by_mismatch(still) or collectives.by_collectives(still)


def _culprits(job: Job, still: list[Process], patience: Patience) -> list[Finding]:
    is_whole = 0 < len(still) == job.world_size
    if found := _by_collectives(still) or collectives.by_completions(still if is_whole else []):
        return found
    is_held_up = patience.is_overdue or any(each.waiting or each.open_spans for each in job.ranks)
    if (is_held_up or not collectives.counts_agree(job.ranks)) and (found := entries.by_spans(job)):
        return found
    return stacks.by_stacks(still, is_overdue=patience.is_overdue) if is_whole else []


def _unless_excused(
    found: list[Finding], still: list[Process], patience: Patience
) -> list[Finding]:
    excused = {each.rank for each in still if excuse(each, patience)}
    if not excused:
        return found
    named = [each for each in found if each.kind in ("missing", "frozen", "behind", "apart")]
    named = [each for each in named if not excused.issuperset(each.ranks)]
    return named and [*named, *(each for each in found if each.kind == "open_span")]


def _after_deaths(job: Job, patience: Patience) -> list[Finding]:
    causes = [each for each in job.ranks if deaths.is_cause(each)]
    broken_off = [each for each in job.ranks if deaths.broke_off(each)]
    terminated = [each for each in job.ranks if each.state == "terminated"]
    still = _still_at_the_end(job)
    # Ranks that were stopped in their stride differ by chance.
    were_moving = not still and all(each.beat for each in job.ranks)
    culprits = _culprits(job, still, patience) if causes or not were_moving else []
    if not broken_off:
        culprits = _unless_excused(culprits, still, patience)
    first = [*_missing(job), *deaths.deaths(causes)]
    second = [*culprits, *deaths.left_early(job), *_no_exit(job.ranks)]
    if len(causes) == len(job.ranks) or (still and 2 * len(causes) > len(job.ranks)):
        first, second = first + second, []  # what most ranks die of may be a consequence too
    return [
        *sorted(first, key=lambda finding: len(finding.ranks)),
        *sorted(second, key=lambda finding: len(finding.ranks)),
        *deaths.deaths(broken_off),
        *entries.open_spans(job, job.ranks),
        *deaths.deaths(terminated),
    ]


def _still_at_the_end(job: Job) -> list[Process]:
    """The ranks that had stalled before the job ended, with those that had left it or frozen."""
    if not any(each.quiet >= QUIET_SECONDS and each.sighting for each in job.ranks):
        return []
    return [
        each
        for each in job.ranks
        if each.quiet >= QUIET_SECONDS or each.state == "exited" or each.frozen_for
    ]


def _unreadable(job: Job) -> Iterator[Finding]:
    ranks = {each.rank for each in job.unreadable if each.rank is not None}
    if ranks := ranks - set(numbers(job.ranks)):
        message = f"nothing is known of {describe_ranks(list(ranks))}: the ring cannot be read"
        yield Finding("unreadable", sorted(ranks), message)


def _missing(job: Job) -> Iterator[Finding]:
    if ranks := job.missing():
        verb = "is" if len(ranks) == 1 else "are"
        message = f"{describe_ranks(ranks)} {verb} missing: no ring, in a job of {job.world_size}"
        yield Finding("missing", ranks, message)


def _frozen(ranks: list[Process]) -> list[Finding]:
    found = []
    frozen = (each for each in ranks if each.frozen_for and each.state == "running")
    for peers in group(frozen, lambda each: each.is_stopped):
        seconds = min(each.frozen_for for each in peers)
        cause = "as when a C call holds the GIL"
        if peers[0].is_stopped:
            cause = "stopped by a signal such as SIGSTOP, or by a debugger"
        message = (
            f"{who(peers, 'is', 'are')} frozen: "
            f"no sign of life for {whole_seconds(seconds)}, {cause}"
        )
        found.append(Finding("frozen", numbers(peers), message, seconds=round(seconds, 1)))
    return found


def _no_exit(ranks: list[Process]) -> list[Finding]:
    if not (ranks := [each for each in ranks if each.state == "unknown"]):
        return []
    message = (
        f"{who(ranks, 'has', 'have')} recorded no exit: hung, busy or killed, "
        "which cannot be told from this host"
    )
    return [Finding("no_exit", numbers(ranks), message)]
