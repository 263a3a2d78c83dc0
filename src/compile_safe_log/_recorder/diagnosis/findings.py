"""Say what is wrong with a job, by the strongest evidence, and no more than that shows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from compile_safe_log._ranks.reading.runs import describe_ranks
from compile_safe_log._recorder.diagnosis import deaths, entries, stacks
from compile_safe_log._recorder.diagnosis.collectives import by_collectives, counts_agree
from compile_safe_log._recorder.diagnosis.job import Job
from compile_safe_log._recorder.diagnosis.places import CHECKPOINTING, COMPILING, Waiting
from compile_safe_log._recorder.diagnosis.process import Process
from compile_safe_log._recorder.diagnosis.wording import Finding, group, numbers, who, whole_seconds
from compile_safe_log._recorder.ring.layout import QUIET_SECONDS

LONG_TASK_SECONDS = 300.0  # half of NCCL's default timeout


class Patience(NamedTuple):
    seconds: float
    learns: bool  # a pause like those that the job has got over is no finding
    pause_is_usual: bool = False  # going by the entries of all ranks


def find(job: Job, moving: set[int], patience: Patience) -> list[Finding]:
    """The likeliest cause comes first. The live ranks that are not `moving` have stalled."""
    if any(each.died for each in job.ranks):
        found = _after_deaths(job, patience)
    elif any(each.may_be_running for each in job.ranks):
        found = _while_running(job, moving, patience)
    else:
        found = [*_missing(job)]  # ranks that all exit cleanly may well have done unequal work
    found += [*_unreadable(job), *deaths.lesser_failures(job)]
    return list({finding.message: finding for finding in found}.values())


def excuse(process: Process, patience: Patience) -> str | None:
    """Why a rank that stands still may yet be healthy."""
    if process.is_stopped or process.activity.waiting == Waiting.YES or not process.beat:
        return None
    if process.frozen_for and process.may_be_running and not process.spied:
        return None  # its last stack is from before it froze
    pause = process.quiet + process.frozen_for
    if process.activity.task in (COMPILING, CHECKPOINTING) and pause < LONG_TASK_SECONDS:
        return process.activity.task
    usual = process.beat.usual
    if (
        patience.learns
        and not process.activity.waiting
        and max(pause, patience.seconds) < 2 * usual
    ):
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
        )
        return _unless_excused(found, still, patience)
    # The counts and the stack of a frozen rank are out of date, and others may wait for it.
    frozen = [each for each in stalled if each.frozen_for]
    found = [] if frozen and len(frozen) < len(stalled) else _culprits(job, still)
    found = sorted([*_missing(job), *found, *unheard], key=lambda finding: len(finding.ranks))
    found = found or stacks.unexplained_wait(still)
    if found or not patience.pause_is_usual:
        found += entries.open_spans(job, stalled)
    return _unless_excused(found, still, patience)


def _by_collectives(still: list[Process]) -> list[Finding]:
    """Ranks that have all exited hold nobody up."""
    return by_collectives(still) if any(each.state != "exited" for each in still) else []


def _culprits(job: Job, still: list[Process]) -> list[Finding]:
    if found := _by_collectives(still):
        return found
    is_held_up = any(each.activity.waiting or each.open_spans for each in job.ranks)
    if (is_held_up or not counts_agree(job.ranks)) and (found := entries.by_spans(job)):
        return found
    if any(each.sighting or each.collectives for each in job.ranks):
        return stacks.by_stacks(still) if len(still) == job.world_size else []
    return entries.by_log_lines(job)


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
    culprits = _culprits(job, still) if causes or not were_moving else []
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
