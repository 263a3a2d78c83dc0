"""The evidence of stacks, in a job where no rank gets on."""

from __future__ import annotations

from compile_safe_log._recorder.diagnosis.collectives import counts_agree
from compile_safe_log._recorder.diagnosis.places import Waiting
from compile_safe_log._recorder.diagnosis.process import Process
from compile_safe_log._recorder.diagnosis.wording import (
    Finding,
    group,
    numbers,
    where,
    who,
    whole_seconds,
)


def by_stacks(ranks: list[Process]) -> list[Finding]:
    if any(each.sighting is None and each.state != "exited" for each in ranks):
        return []
    finding = _not_waiting(ranks) or _in_another_call(ranks) or _elsewhere(ranks)
    return [finding] if finding else []


def _those(ranks: list[Process], waiting: Waiting) -> list[Process]:
    return [each for each in ranks if each.activity.waiting == waiting]


def _apart(odd: list[Process], text: str) -> Finding:
    return Finding("apart", numbers(odd), text, seconds=min(each.quiet for each in odd))


def _not_waiting(ranks: list[Process]) -> Finding | None:
    waiters = _those(ranks, Waiting.YES)
    if not waiters or (counts_agree(ranks) and all(e.activity.is_counted for e in waiters)):
        return None
    free = _those(ranks, Waiting.NO)
    odd = [each for each in free if each.state != "exited"] or free
    if not odd and any(each.waits_for_one_peer for each in waiters):
        odd = _those(ranks, Waiting.MAYBE)
    if not odd or (2 * len(odd) > len(ranks) and len(group(odd, lambda each: each.place)) > 1):
        return None  # some of them are merely done, and nothing shows which
    return _apart(odd, f"{who(odd, 'is', 'are')} not communicating, and {who(waiters)} must wait")


def _in_another_call(ranks: list[Process]) -> Finding | None:
    """A skipped or an extra collective leaves the counts equal, and the calls mismatched."""
    if _those(ranks, Waiting.NO) or any(each.waits_for_one_peer for each in ranks):
        return None
    # A device runs collectives later, so a rank may be blocked anywhere after it has started one.
    runs_later = any(count.is_exact for each in ranks for count in each.collectives.values())
    if not _those(ranks, Waiting.YES) or (runs_later and _those(ranks, Waiting.MAYBE)):
        return None
    *rest, most = sorted(group(ranks, lambda each: each.activity.call), key=len)
    if len(rest) != 1 or len(rest[0]) == len(most):
        return None
    odd = rest[0]
    assert odd[0].sighting and most[0].sighting
    return _apart(
        odd,
        f"{who(odd, 'is', 'are')} out of step: in {where(odd[0].sighting)}, "
        f"against {where(most[0].sighting)} on {who(most)}",
    )


def _function(process: Process) -> object:
    callers = process.place.callers if process.place else ()
    return callers[:-1], [frame.function for frame in callers[-1:]]


def _elsewhere(ranks: list[Process]) -> Finding | None:
    """Most ranks stand at one line, though not in a call that is known to wait."""
    most = max(group(ranks, lambda each: each.place), key=len)
    usual, place = most[0], most[0].place
    if 2 * len(most) <= len(ranks) or usual.sighting is None or place is None:
        return None
    if any(each.collectives for each in ranks) and (
        counts_agree(ranks) or not usual.activity.waiting
    ):
        return None  # nobody is held up
    odd = [
        each
        for each in _those(ranks, Waiting.NO)
        if each.place
        and each.place.callers != place.callers
        # One that is seen at several lines of the same function may be in the same loop.
        and (_function(each) != _function(usual) or (each.is_at_one_line and usual.is_at_one_line))
    ]
    if not odd:
        return None
    return _apart(
        odd,
        f"{who(odd, 'is', 'are')} not where the others are: "
        f"{who(most)} stopped in {where(usual.sighting)}",
    )


def unexplained_wait(ranks: list[Process]) -> list[Finding]:
    """The job hangs, and nothing singles a rank out."""
    waiters = _those(ranks, Waiting.YES)
    if not waiters:
        return []
    seconds, sighting = min(each.quiet for each in waiters), waiters[0].sighting
    assert sighting is not None
    how_long = f"no progress for {whole_seconds(seconds)}"
    if len({each.standpoint for each in ranks}) == 1:
        message = f"the ranks agree: all wait in {where(sighting)}, with {how_long}"
    else:
        message = f"the job has made {how_long}, and the evidence singles out no rank"
    return [Finding("stalled", numbers(ranks), message, seconds=seconds)]
