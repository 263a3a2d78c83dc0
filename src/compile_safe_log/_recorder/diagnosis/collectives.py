"""The strongest evidence: the collectives that each rank has started and completed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain

from compile_safe_log._recorder.diagnosis.process import Process
from compile_safe_log._recorder.diagnosis.wording import Finding, group, numbers, who
from compile_safe_log._recorder.places import Waiting
from compile_safe_log._recorder.ring.beats import Pending

Counts = dict[Process, int]


def _uneven_groups(ranks: Iterable[Process]) -> dict[str, Counts]:
    groups: defaultdict[str, Counts] = defaultdict(dict)
    for each in ranks:
        for name, count in each.collectives.items():
            groups[name][each] = count.started
    return {name: counts for name, counts in groups.items() if len({*counts.values()}) > 1}


def counts_agree(ranks: list[Process]) -> bool:
    """Return whether every rank has started each collective that another may wait in."""
    return all(each.collectives for each in ranks) and not _uneven_groups(ranks)


def _can_be_compared(name: str, counts: Counts) -> bool:
    """Where sends and receives count too, the stacks must show that a collective is the gap."""
    if all(each.collectives[name].is_exact for each in counts):
        return True
    least, most = min(counts.values()), max(counts.values())
    return (
        most - least <= max(2, most // 4)  # a pipeline's middle stages count twice as fast
        and not any(each.waits_for_one_peer for each in counts)
        and all(each.waiting for each, count in counts.items() if count == most)
    )


def by_collectives(still: list[Process]) -> list[Finding]:
    """Name the ranks that are behind in a process group, and do not merely wait in another."""
    groups = {
        n: counts for n, counts in _uneven_groups(still).items() if _can_be_compared(n, counts)
    }
    passed_over = {each for each in still if each.waiting == Waiting.YES}
    for counts in groups.values():
        least = min(counts.values())
        passed_over.update(each for each, count in counts.items() if count > least)
    found = []
    for name, counts in groups.items():
        if behind := [each for each in counts if each not in passed_over]:
            passed_over.update(behind)
            found.append(_finding(name, counts, behind))
    return found


def _in_group(name: str) -> str:
    name = name.rpartition("@")[0]
    return "" if name == "0" else f" in process group {name}"


def _pending_by_group(ranks: list[Process]) -> dict[str, dict[Process, Pending]]:
    """Return each rank's oldest unfinished collective, by process group."""
    groups: defaultdict[str, dict[Process, Pending]] = defaultdict(dict)
    for each in ranks:
        names = {name.rpartition("@")[0]: name for name in each.collectives}
        for pending in each.pending:
            if pending.number is not None and pending.group in names:
                groups[names[pending.group]][each] = pending
    return groups


def by_mismatch(still: list[Process]) -> list[Finding]:
    """Name the ranks whose unfinished collective is not of the kind that the others started."""
    for name, pending in _pending_by_group(still).items():
        number = min(each.number or 0 for each in pending.values())
        kinds = {each: its.kind for each, its in pending.items() if its.number == number}
        *rest, most = sorted(group(kinds, kinds.get), key=len)
        if rest:
            # Of two equal parties, either may be at fault.
            odd = [*chain(*rest), *(most if len(rest[-1]) == len(most) else ())]
            shown = (f"{kinds[ranks[0]]} on {who(ranks)}" for ranks in (*rest[:3], most))
            message = (
                f"{who(odd, 'is', 'are')} out of step: collective {number}{_in_group(name)} "
                f"is {', against '.join(shown)}"
            )
            return [Finding("apart", numbers(odd), message, seconds=min(e.quiet for e in odd))]
    return []


def by_completions(still: list[Process]) -> list[Finding]:
    """Name the few ranks whose device has not finished a collective that the others' have."""
    if not counts_agree(still):
        return []
    for name, pending in _pending_by_group(still).items():
        oldest = min(pending.values())
        last = [each for each, its in pending.items() if its == oldest and len(each.pending) == 1]
        further = [each for each, its in pending.items() if its != oldest]
        if 0 < len(last) < len(further) and last[0].has_device:
            message = (
                f"{who(last, 'has', 'have')} not completed collective {oldest.number}"
                f"{_in_group(name)}, though {who(further, 'has', 'have')}: "
                "a device or a link may be stuck"
            )
            return [Finding("behind", numbers(last), message, seconds=min(e.quiet for e in last))]
    return []


def _finding(name: str, counts: Counts, behind: list[Process]) -> Finding:
    most = max(counts.values())
    leaders = [each for each, count in counts.items() if count == most]
    kind, named, others = "behind", behind, leaders
    # Ranks that have all finished are not stuck, so the one that waits has a collective too many.
    has_finished = all(each.state == "exited" for each in behind)
    if len(leaders) == 1 and len(behind) == len(counts) - 1 > 1 and has_finished:
        kind, named, others = "ahead", leaders, behind
    count = counts[named[0]]
    message = (
        f"{who(named, f'is {kind}: it has', f'are {kind}: they have')} started "
        f"{count} collective{'s' * (count != 1)}{_in_group(name)}, "
        f"against {counts[others[0]]} on {who(others)}"
    )
    return Finding(kind, numbers(named), message, seconds=min(each.quiet for each in named))
