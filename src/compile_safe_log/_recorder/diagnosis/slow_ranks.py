"""In a job that gets on, find the ranks that the others keep waiting for.

A peer that blocks at the launch of a kernel seems to be working, so its wait is not seen. NCCL's
sends return at once, so a hand-written pipeline on it may look like an uneven job.
"""

from __future__ import annotations

import math
from collections import Counter

from compile_safe_log._recorder.diagnosis.job import Job
from compile_safe_log._recorder.diagnosis.process import Process
from compile_safe_log._recorder.diagnosis.wording import Finding, group, numbers, who
from compile_safe_log._recorder.places import COMPILING, LOADING
from compile_safe_log._recorder.ring.beats import Frame, Pace, Spot
from compile_safe_log._recorder.ring.reader import COMPILATION

_LEAST_GAP = 0.15  # between the shares of their time for which two ranks wait
_DEVIATIONS = 4.5  # of the error that sampling makes
_PIPELINED = 0.03


def find(job: Job) -> list[Finding]:
    """Return a finding for each place where slow ranks lose time. Most jobs have none."""
    paces = {e: e.beat.pace for e in job.ranks if e.may_be_running and e.beat and e.beat.pace}
    # The stages of a pipeline do different work, so they cannot be compared.
    if len(paces) < max(job.world_size, 2) or any(
        e.pipelined >= _PIPELINED for e in paces.values()
    ):
        return []
    # Where collectives block, their own time is the measure. Otherwise the device's is in it too.
    return _by_waits(paces, 0) or _by_waits(paces, 1)


def _by_waits(paces: dict[Process, Pace], measure: int) -> list[Finding]:
    shares = {each: pace.waits[measure].share for each, pace in paces.items()}
    ordered = sorted(paces, key=shares.__getitem__)
    usual = ordered[math.ceil(0.75 * len(ordered)) - 1]
    middle = (shares[ordered[0]] + shares[usual]) / 2
    waiters = [each for each in ordered if shares[each] > middle]
    lines = {spot.line for each in waiters for spot in paces[each].spots}
    spots = {
        each: _worst_spot(paces[each], paces[usual])
        for each in ordered
        if shares[each] < middle and _lags(paces[each], paces[usual], measure, lines)
    }
    found = []
    for slow in group(spots, spots.get):
        own = shares[slow[0]]
        message = (
            f"{who(slow, 'is', 'are')} slow: {who(waiters, 'has', 'have')} lost "
            f"{shares[usual] - own:.0%} of the last {paces[usual].seconds:.0f}s waiting, for work "
            f"that takes {(1 - own) / max(1 - shares[usual], 0.01):.1f} times as long there"
        )
        if spot := spots[slow[0]]:
            message += f". {_describe(spot, slow[0])}"
        found.append(Finding("slow", numbers(slow), message, (spot and spot.span) or None))
    return found


def _lags(pace: Pace, usual: Pace, measure: int, others_lines: set[Frame]) -> bool:
    """Return whether a rank waits less than is usual, all the time, and by more than chance."""
    own, theirs = pace.waits[measure], usual.waits[measure]
    gap, mean = theirs.share - own.share, (theirs.share + own.share) / 2
    error = math.sqrt(max(2 * mean * (1 - mean), 0.0) / min(pace.samples, usual.samples))
    least = min(b - a for a, b in zip(own.thirds, theirs.thirds, strict=True))
    if gap < max(_LEAST_GAP, _DEVIATIONS * error) or least < gap / 3:
        return False
    # A wait at only a few collectives may be for work that is one rank's by design.
    spot = _worst_spot(pace, usual)
    is_common_work = spot and (spot.line in others_lines or spot.task in (COMPILING, LOADING))
    return bool(is_common_work) or theirs.typical - own.typical >= gap / 2


def _worst_spot(pace: Pace, usual: Pace) -> Spot | None:
    """Return where a rank spends the most time that the usual rank does not."""
    excess = Counter(pace.spots) - Counter(usual.spots)
    return excess.most_common(1)[0][0] if excess else None


def _describe(spot: Spot, process: Process) -> str:
    file, line, function = spot.line
    text = f"The most is lost in {function} ({file}:{line})"
    text += f', in span "{spot.span}"' * bool(spot.span) + f", {spot.task}" * bool(spot.task)
    compiled = [entry.text for entry in process.entries if entry.key == COMPILATION]
    return f"{text}. It last {compiled[-1]}" if compiled and spot.task == COMPILING else text
