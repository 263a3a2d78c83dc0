"""The evidence of what the program has recorded: its spans."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from compile_safe_log._recorder.diagnosis.job import Job
from compile_safe_log._recorder.diagnosis.process import Process
from compile_safe_log._recorder.diagnosis.wording import Finding, duration, group, numbers, who
from compile_safe_log._recorder.ring.reader import Entry

_MOST_VARIANTS = 4


class _Lag(NamedTuple):
    at: Entry
    behind: list[Process]
    theirs: tuple[int, int]
    leaders: list[Process]
    leading: tuple[int, int]


def _innermost_span(process: Process) -> object:
    return tuple((span.key, span.occurrence) for span in process.open_spans[-1:])


def open_spans(job: Job, ranks: list[Process]) -> Iterator[Finding]:
    inside = (each for each in ranks if each.open_spans)
    for peers in sorted(group(inside, lambda e: (_innermost_span(e), e.may_be_running)), key=len):
        span = peers[0].open_spans[-1]
        seconds = max(job.read_at - max(each.open_spans[-1].time for each in peers), 0.0)
        where = f'open span "{span.name}"' + (f" #{span.occurrence}" if span.occurrence else "")
        if all(each.state == "running" for each in peers):
            message = f"{who(peers, 'has', 'have')} been in {where} for {duration(seconds)}"
        else:
            message = f"{who(peers, 'was', 'were')} last in {where}, opened {duration(seconds)} ago"
        if not all(each.shares_our_clock for each in peers):
            message += " (if the hosts' clocks agree)"
        message += _differing_fields(peers)
        yield Finding("open_span", numbers(peers), message, span.name, round(seconds, 3))


def _differing_fields(peers: list[Process]) -> str:
    variants = sorted(group(peers, lambda each: each.open_spans[-1].text), key=len)
    if len(variants) == 1:
        return ""
    shown = [f"{ranks[0].open_spans[-1].text or 'none'} on {who(ranks)}" for ranks in variants]
    if len(shown) > _MOST_VARIANTS:
        shown[_MOST_VARIANTS - 1 : -1] = ["..."]
    return f", with different fields: {'; '.join(shown)}"


def by_spans(job: Job) -> list[Finding]:
    return [*map(_behind, _lags(job))]


def by_spans_while_others_move(job: Job, still: list[Process], after: float) -> list[Finding]:
    found = []
    for lag in _lags(job):
        if _holds_up_a_moving_job(job, lag, set(still), after):
            found += [_behind(lag), *open_spans(job, [*lag.behind, *lag.leaders])]
    return found


def _lags(job: Job) -> list[_Lag]:
    """Compare ranks by how often they have passed the spans where they now stand.

    Totals would not do, since rank 0 records more. Open spans are the better evidence.
    """
    opened = [span for each in job.ranks for span in reversed(each.open_spans)]
    last_spans = [
        span
        for each in job.ranks
        for span in [entry for entry in each.entries if entry.span_id is not None][-1:]
    ]
    for entries in (opened, last_spans):
        lags: list[_Lag] = []
        named: set[Process] = set()
        for entry in {entry.key: entry for entry in entries if entry.occurrence}.values():
            lags += _lags_at(job, entry, named)
        if lags:
            return sorted(lags, key=lambda lag: len(lag.behind))
    return []


def _lags_at(job: Job, entry: Entry, named: set[Process]) -> Iterator[_Lag]:
    known = {each: count for each in job.ranks if (count := each.progress(entry.key)) is not None}
    if not known:
        return
    leading = sorted(known.values())[len(known) // 2]  # where at least half have got to
    leaders = [each for each, count in known.items() if count >= leading]
    laggards = [each for each, count in known.items() if count < leading and each not in named]
    for behind in group(laggards, known.get):
        theirs = known[behind[0]]
        # A place that only some ranks ever pass, like rank 0's checkpoint, is not a lag.
        if theirs[1] or 2 * len(leaders) > len(job.ranks) or _is_waited_at(entry, leaders):
            named.update(behind)
            yield _Lag(entry, behind, theirs, leaders, leading)


def _is_waited_at(entry: Entry, leaders: list[Process]) -> bool:
    return entry.is_open and numbers(leaders) != [0]


def _behind(lag: _Lag) -> Finding:
    if lag.theirs[0] != lag.leading[0]:
        how = f"in reset epoch {lag.theirs[0]}, against {lag.leading[0]}"
    else:
        times = f"{lag.theirs[1]} time{'s' * (lag.theirs[1] != 1)}"
        how = f'reached span "{lag.at.name}" {times}, against {lag.leading[1]}'
    message = f"{who(lag.behind, 'is', 'are')} behind: {how} on {who(lag.leaders)}"
    return Finding("behind", numbers(lag.behind), message, lag.at.name)


def _holds_up_a_moving_job(job: Job, lag: _Lag, still: set[Process], after: float) -> bool:
    """In a healthy job some rank is always a little behind, but not while standing still."""
    if lag.theirs[1] and still.issuperset(lag.behind):
        return True
    for leader in lag.leaders:
        span = next((span for span in leader.open_spans if span.key == lag.at.key), None)
        if span is None:
            return False
        # A thread that goes on logging does not mean that the span is getting anywhere.
        overdue = lag.theirs[1] and leader.shares_our_clock and job.read_at - span.time >= after
        if not overdue and leader not in still:
            return False
    return True
