"""The evidence of stacks, in a job where ranks stand still."""

from __future__ import annotations

from compile_safe_log._recorder.diagnosis.collectives import counts_agree
from compile_safe_log._recorder.diagnosis.job import Job
from compile_safe_log._recorder.diagnosis.process import Process
from compile_safe_log._recorder.diagnosis.wording import (
    Finding,
    group,
    numbers,
    where,
    who,
    whole_seconds,
)
from compile_safe_log._recorder.places import POLLING_NAME, Waiting


def by_stacks(ranks: list[Process], *, is_overdue: bool) -> list[Finding]:
    if any(each.sighting is None and each.state != "exited" for each in ranks):
        return []
    finding = _not_waiting(ranks) or _elsewhere(ranks, is_overdue)
    return [finding] if finding else []


def _those(ranks: list[Process], waiting: Waiting) -> list[Process]:
    return [each for each in ranks if each.waiting == waiting]


def _apart(odd: list[Process], text: str) -> Finding:
    return Finding("apart", numbers(odd), text, seconds=min(each.quiet for each in odd))


def _not_waiting(ranks: list[Process]) -> Finding | None:
    waiters = _those(ranks, Waiting.YES)
    if not waiters or (counts_agree(ranks) and not any(e.waits_for_one_peer for e in waiters)):
        return None
    free = _those(ranks, Waiting.NO)
    odd = [each for each in free if each.state != "exited"] or free
    if not odd and any(each.waits_for_one_peer for each in waiters):
        odd = _those(ranks, Waiting.MAYBE)
    if not odd or (2 * len(odd) > len(ranks) and len(group(odd, lambda each: each.place)) > 1):
        return None  # some of them are merely done, and nothing shows which
    return _apart(odd, f"{who(odd, 'is', 'are')} not communicating, and {who(waiters)} must wait")


def _function(process: Process) -> object:
    callers = process.place.callers if process.place else ()
    return callers[:-1], *(frame.function for frame in callers[-1:])


def _polls(process: Process) -> bool:
    """Return whether it may be waiting, going also by the names of its functions."""
    callers = process.place.callers[-2:] if process.place else ()
    return bool(process.waiting) or any(POLLING_NAME.search(each.function) for each in callers)


def _elsewhere(ranks: list[Process], is_overdue: bool) -> Finding | None:
    """Name the ranks that are not where the others poll, or where most of them stand."""
    pollers, free = [e for e in ranks if _polls(e)], [e for e in ranks if not _polls(e)]
    is_plain = is_overdue and pollers and len(group(free, _function)) == 1
    most = max(group(pollers if is_plain else ranks, lambda each: each.place), key=len)
    usual, is_level = most[0], counts_agree(ranks)
    if usual.sighting is None or not (is_plain or 2 * len(most) > len(ranks)):
        return None
    if is_level and usual.has_device and usual.waiting:
        return None  # the device may block the rest at any line
    if not is_overdue and any(e.collectives for e in ranks) and (is_level or not usual.waiting):
        return None  # nobody is known to be held up
    odd = [
        each
        for each in (free if is_plain else _those(ranks, Waiting.NO))
        if each.place
        and each.place.callers != usual.sighting.place.callers
        # One that is seen at several lines of the same function may be in the same loop.
        and (_function(each) != _function(usual) or (each.is_at_one_line and usual.is_at_one_line))
    ]
    if not odd or not odd[0].sighting:
        return None
    own = f", against {where(odd[0].sighting)}" * (len(group(odd, _function)) == 1)
    return _apart(
        odd,
        f"{who(odd, 'is', 'are')} not where the others are: "
        f"{who(most)} stopped in {where(usual.sighting)}{own}",
    )


def left_alone(job: Job, still: list[Process], seconds: float) -> list[Finding]:
    """Name the ranks that stand still while the rest go on, as they do if they poll and log."""
    stuck = [e for e in still if e.sighting and e.quiet >= seconds and not _polls(e)]
    # A minority that goes on, or rank 0 alone, may be doing work that the others sit out.
    if not stuck or 2 * len(still) > len(job.ranks) or (job.world_size, still[0].rank) == (2, 1):
        return []
    quiet = whole_seconds(min(each.quiet for each in stuck))
    return [_apart(stuck, f"{who(stuck, 'has', 'have')} stood still for {quiet}, unlike the rest")]


def standstill(ranks: list[Process], *, is_overdue: bool) -> list[Finding]:
    """Report a job that hangs, or has stood still for too long, without blaming a rank."""
    live = [each for each in ranks if each.may_be_running]
    all_wait = all(each.has_device and each.waiting for each in live)
    waiters = _those(ranks, Waiting.YES) or (live if all_wait else [])
    if not waiters and not is_overdue:
        return []
    seconds, sighting = min(each.quiet for each in waiters or live), live[0].sighting
    how_long = f"no progress for {whole_seconds(seconds)}" if seconds else "no progress"
    if sighting and len({each.standpoint for each in ranks}) == 1:
        subject = "the ranks agree: all" if len(ranks) > 1 else "the only rank"
        verb = ("wait" if waiters else "stand") + "s" * (len(ranks) == 1)
        message = f"{subject} {verb} in {where(sighting)}, with {how_long}"
    else:
        message = f"the job has made {how_long}, and the evidence singles out no rank"
    if not waiters:
        message += ". Only a collective, a record, a span or a progress bar would show progress"
    oldest = {each.pending[:1] for each in live}
    if len(oldest) == 1 and (pending := oldest.pop()) and pending[0].number is not None:
        message += (
            f". Each has started collective {pending[0].number}, {pending[0].kind}, and none has "
            "completed it: a device or a link may be stuck"
        )
    return [Finding("stalled", numbers(ranks), message, seconds=seconds or None)]
