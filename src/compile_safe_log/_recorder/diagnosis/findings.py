"""Say what is wrong with a job, and no more than its rings show."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from compile_safe_log._ranks.reading.runs import describe_ranks
from compile_safe_log._recorder.diagnosis.job import Job, Process
from compile_safe_log._recorder.ring.reader import Entry

# Among findings about equally many ranks, the likelier cause comes first.
_KINDS = (
    *("missing", "killed", "behind", "failed", "exited"),
    *("apart", "no_exit", "open_span", "unreadable"),
)


class Finding(NamedTuple):
    kind: str
    ranks: list[int]
    message: str
    span: str | None = None
    seconds: float | None = None


class _Lag(NamedTuple):
    at: Entry
    behind: list[Process]
    theirs: tuple[int, int]
    leaders: list[Process]
    leading: tuple[int, int]


def duration(seconds: float) -> str:
    seconds = max(seconds, 0.0)
    if seconds < 1:
        return f"{seconds * 1000:.1f}ms"
    if seconds < 120:
        return f"{seconds:.1f}s"
    return f"{seconds / 60:.0f}min" if seconds < 7200 else f"{seconds / 3600:.1f}h"


def group(ranks: Iterable[Process], key: Callable[[Process], object]) -> list[list[Process]]:
    groups: defaultdict[object, list[Process]] = defaultdict(list)
    for each in ranks:
        groups[key(each)].append(each)
    return list(groups.values())


def _numbers(ranks: list[Process]) -> list[int]:
    return [each.rank for each in ranks]


def _who(ranks: list[Process], one: str = "", many: str = "") -> str:
    verb = one if len(ranks) == 1 else many
    return f"{describe_ranks(_numbers(ranks))} {verb}".rstrip()


def _place(entry: Entry) -> str:
    return f"the log line {entry.name}" if entry.span_id is None else f'span "{entry.name}"'


def find(job: Job, moving: set[int], stalled_after: float, pause_is_usual: bool) -> list[Finding]:
    """`moving` holds the ranks that were seen to record something. The rest have stalled."""
    live = [each for each in job.ranks if each.may_be_running]
    stalled = [each for each in live if each.rank not in moving]
    found = [*_unreadable(job)]
    if any(each.died for each in job.ranks):
        found += [*_missing(job), *_deaths(job), *map(_behind, _lags(job)), *_no_exit(live)]
        found += _open_spans(job, job.ranks)
        found += _apart(job, found)
    elif not live:
        found += _missing(job)  # ranks that all exit cleanly may well have done unequal work
    elif len(stalled) == len(live):
        found += [*_missing(job), *map(_behind, _lags(job))]
        if found or not pause_is_usual:
            found += _open_spans(job, stalled)
            found += _apart(job, found)
            found += _no_exit(stalled)
    else:
        for lag in _lags(job):
            if _holds_up_a_moving_job(job, lag, stalled, stalled_after):
                found += [_behind(lag), *_open_spans(job, [*lag.behind, *lag.leaders])]
    # The fewest ranks first: the odd one out is where to look. SIGTERM is mostly a consequence.
    order = {kind: index for index, kind in enumerate(_KINDS)}
    unique = {finding.message: finding for finding in found}.values()
    return sorted(unique, key=lambda f: (f.kind not in order, len(f.ranks), order.get(f.kind, 0)))


def _unreadable(job: Job) -> Iterator[Finding]:
    ranks = {each.rank for each in job.unreadable if each.rank is not None}
    if ranks := ranks - set(_numbers(job.ranks)):
        message = f"nothing is known of {describe_ranks(list(ranks))}: the ring cannot be read"
        yield Finding("unreadable", sorted(ranks), message)


def _missing(job: Job) -> Iterator[Finding]:
    if ranks := job.missing():
        verb = "is" if len(ranks) == 1 else "are"
        message = f"{describe_ranks(ranks)} {verb} missing: no ring, in a job of {job.world_size}"
        yield Finding("missing", ranks, message)


def _deaths(job: Job) -> Iterator[Finding]:
    dead = [each for each in job.ranks if each.died]
    # The same error differs between ranks in its numbers: ports, addresses, ranks.
    for ranks in group(dead, lambda each: (each.state, re.sub(r"\d+", "", each.failure))):
        how = {
            "killed": "ended without a clean exit and left no exception, as after SIGKILL, "
            "the out-of-memory killer, a crash or os._exit",
            "failed": f"ended with an uncaught exception: {ranks[0].failure}",
            "terminated": "ended on SIGTERM, as when a launcher or a scheduler stops a job",
        }[ranks[0].state]
        yield Finding(ranks[0].state, _numbers(ranks), f"{_who(ranks)} {how}")
    # A ring cannot hold the status of sys.exit(1), but leaving a job that then dies stands out.
    exited = [each for each in job.ranks if each.state == "exited"]
    if 0 < len(exited) <= len(dead) and all(each.state != "killed" for each in dead):
        message = f"{_who(exited)} exited, with a status that is not recorded, while others died"
        yield Finding("exited", _numbers(exited), message)


def _no_exit(ranks: list[Process]) -> Iterator[Finding]:
    if ranks := [each for each in ranks if each.state == "unknown"]:
        message = (
            f"{_who(ranks, 'has', 'have')} recorded no exit: hung, busy or killed, "
            "which cannot be told from this host"
        )
        yield Finding("no_exit", _numbers(ranks), message)


def _open_spans(job: Job, ranks: list[Process]) -> Iterator[Finding]:
    def innermost(process: Process) -> object:
        span = process.open_spans[-1]
        return span.key, span.occurrence, process.may_be_running

    for peers in group((each for each in ranks if each.open_spans), innermost):
        span = peers[0].open_spans[-1]
        seconds = max(job.read_at - max(each.open_spans[-1].time for each in peers), 0.0)
        where = f'open span "{span.name}"' + (f" #{span.occurrence}" if span.occurrence else "")
        if all(each.state == "running" for each in peers):
            message = f"{_who(peers, 'has', 'have')} been in {where} for {duration(seconds)}"
        else:
            message = (
                f"{_who(peers, 'was', 'were')} last in {where}, opened {duration(seconds)} ago"
            )
        if not all(each.shares_our_clock for each in peers):
            message += " (if the hosts' clocks agree)"
        yield Finding("open_span", _numbers(peers), message, span.name, round(seconds, 3))


def _lags(job: Job) -> list[_Lag]:
    """Compare ranks by how often they have passed the places where they now stand.

    Totals would not do, since rank 0 logs more. The best kind of evidence that shows a lag is used.
    """
    open_spans = [span for each in job.ranks for span in reversed(each.open_spans)]
    last_spans = [
        span
        for each in job.ranks
        for span in [entry for entry in each.entries if entry.span_id is not None][-1:]
    ]
    last_entries = [each.last_entry for each in job.ranks if each.last_entry]
    for entries in (open_spans, last_spans, last_entries):
        lags: list[_Lag] = []
        named: set[Process] = set()
        for entry in {entry.key: entry for entry in entries if entry.occurrence}.values():
            lags += _lags_at(job, entry, named)
        if lags:
            return lags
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
    return entry.is_open and _numbers(leaders) != [0]


def _behind(lag: _Lag) -> Finding:
    if lag.theirs[0] != lag.leading[0]:
        how = f"in reset epoch {lag.theirs[0]}, against {lag.leading[0]}"
    else:
        times = f"{lag.theirs[1]} time{'s' * (lag.theirs[1] != 1)}"
        how = f"reached {_place(lag.at)} {times}, against {lag.leading[1]}"
    message = f"{_who(lag.behind, 'is', 'are')} behind: {how} on {_who(lag.leaders)}"
    span = None if lag.at.span_id is None else lag.at.name
    return Finding("behind", _numbers(lag.behind), message, span)


def _holds_up_a_moving_job(job: Job, lag: _Lag, stalled: list[Process], after: float) -> bool:
    """In a healthy job some rank is always a little behind, but not while standing still."""
    if lag.theirs[1] and set(lag.behind) <= set(stalled):
        return True
    for leader in lag.leaders:
        span = next((span for span in leader.open_spans if span.key == lag.at.key), None)
        if span is None:
            return False
        # A thread that goes on logging does not mean that the span is getting anywhere.
        overdue = lag.theirs[1] and leader.shares_our_clock and job.read_at - span.time >= after
        if not overdue and leader not in stalled:
            return False
    return True


def _apart(job: Job, found: list[Finding]) -> Iterator[Finding]:
    """When nothing else singles a rank out: those that are not where most ranks are."""
    if any(2 * len(finding.ranks) < len(job.ranks) for finding in found):
        return
    most = max(group(job.ranks, Process.position), key=len)
    others = [each for each in job.ranks if each.position() != most[0].position()]
    last = most[0].last_entry
    if not others or 2 * len(most) <= len(job.ranks) or last is None:
        return
    # It is usual for rank 0 to have logged a line of its own, and to outlast the others.
    if not found and (_numbers(others) == [0] or not most[0].may_be_running):
        return
    message = (
        f"{_who(others, 'is', 'are')} not where the others are: "
        f"{_who(most)} stopped at {_place(last)} #{last.occurrence}"
    )
    yield Finding("apart", _numbers(others), message)
