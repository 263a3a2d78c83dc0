"""The strongest evidence: how many collectives each rank of a process group has started."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from compile_safe_log._recorder.diagnosis.places import LOADING, Waiting
from compile_safe_log._recorder.diagnosis.process import Process
from compile_safe_log._recorder.diagnosis.wording import Finding, group, numbers, who

Counts = dict[Process, int]


def _uneven_groups(ranks: Iterable[Process]) -> dict[str, Counts]:
    groups: defaultdict[str, Counts] = defaultdict(dict)
    for each in ranks:
        for name, count in each.collectives.items():
            groups[name][each] = count.started
    return {name: counts for name, counts in groups.items() if len({*counts.values()}) > 1}


def counts_agree(ranks: list[Process]) -> bool:
    """Then no rank has yet to start a collective that another waits in."""
    return all(each.collectives for each in ranks) and not _uneven_groups(ranks)


def _can_be_compared(name: str, counts: Counts) -> bool:
    """Where sends and receives count too, the stacks must show that a collective is the gap."""
    if all(each.collectives[name].is_exact for each in counts):
        return True
    least, most = min(counts.values()), max(counts.values())
    return (
        most - least <= max(2, most // 4)  # a pipeline's middle stages count twice as fast
        and not any(each.waits_for_one_peer for each in counts)
        and all(each.activity.waiting for each, count in counts.items() if count == most)
    )


def by_collectives(still: list[Process]) -> list[Finding]:
    """A rank that is behind in one group may only be waiting in another. The cause is not."""
    groups = {
        n: counts for n, counts in _uneven_groups(still).items() if _can_be_compared(n, counts)
    }
    passed_over = {each for each in still if each.activity.waiting == Waiting.YES}
    for counts in groups.values():
        least = min(counts.values())
        passed_over.update(each for each, count in counts.items() if count > least)
    found = []
    for name, counts in groups.items():
        if behind := [each for each in counts if each not in passed_over]:
            passed_over.update(behind)
            found.append(_finding(name, counts, behind))
    return found


def _finding(name: str, counts: Counts, behind: list[Process]) -> Finding:
    most = max(counts.values())
    leaders = [each for each, count in counts.items() if count == most]
    kind, named, others = "behind", behind, leaders
    # Ranks that went on together, and left one waiting: that one has a collective too many.
    went_on = len(group(behind, lambda each: each.place)) == 1 and not any(
        each.activity.task == LOADING for each in behind
    )
    if len(leaders) == 1 and len(behind) == len(counts) - 1 > 1 and went_on:
        kind, named, others = "ahead", leaders, behind
    count, group_name = counts[named[0]], name.rpartition("@")[0]
    message = (
        f"{who(named, f'is {kind}: it has', f'are {kind}: they have')} started "
        f"{count} collective{'s' * (count != 1)}"
        f"{f' in process group {group_name}' * (group_name != '0')}, "
        f"against {counts[others[0]]} on {who(others)}"
    )
    return Finding(kind, numbers(named), message, seconds=min(each.quiet for each in named))
