"""A diagnosis as text and as JSON."""

from __future__ import annotations

from collections.abc import Iterator

from compile_safe_log._ranks import formats
from compile_safe_log._ranks.reading.runs import describe_ranks
from compile_safe_log._recorder.diagnosis.examination import Diagnosis
from compile_safe_log._recorder.diagnosis.findings import duration, group
from compile_safe_log._recorder.diagnosis.job import Job, Process
from compile_safe_log._recorder.ring.reader import Entry
from compile_safe_log._terminal import printable

JSON_VERSION = 1
_MOST_SHOWN = 16  # findings, groups and notes; JSON has them all
_STACK_FRAMES = 4
_STATES = {
    "running": "running",
    "unknown": "no exit recorded",
    "exited": "exited",
    "closed": "recorder closed",
    "failed": "uncaught exception",
    "terminated": "SIGTERM",
    "killed": "no clean exit",
}
_timestamps = formats.Timestamps()


def _groups(diagnosis: Diagnosis) -> list[list[Process]]:
    """The ranks that agree, in the order in which the findings name them."""
    first_named: dict[int, int] = {}
    for index, finding in enumerate(diagnosis.findings):
        for rank in finding.ranks:
            first_named.setdefault(rank, index)
    unnamed = len(diagnosis.findings)
    groups = group(diagnosis.job.ranks, Process.position)
    return sorted(groups, key=lambda ranks: min(first_named.get(e.rank, unnamed) for e in ranks))


def _summary(diagnosis: Diagnosis) -> str:
    job = diagnosis.job
    if diagnosis.findings:
        return diagnosis.findings[0].message
    parts = [
        f"{describe_ranks([each.rank for each in ranks])}: {_STATES[ranks[0].state]}"
        for ranks in group(job.ranks, lambda each: each.state)
    ]
    if missing := job.missing():
        parts.append(f"{describe_ranks(missing)}: no ring yet")
    if any(each.may_be_running for each in job.ranks):
        age = job.read_at - max(each.last_time for each in job.ranks)
        parts.append(f"last entry {duration(age)} ago")
    return f"no fault found ({'; '.join(parts) or 'no rank is known'})"


def _limited(items: list[list[str]], what: str) -> Iterator[str]:
    for lines in items[:_MOST_SHOWN]:
        yield from lines
    if len(items) > _MOST_SHOWN:
        yield f"... and {len(items) - _MOST_SHOWN} more {what}, which --json lists."


def as_text(diagnosis: Diagnosis) -> Iterator[str]:
    job = diagnosis.job
    messages = [finding.message for finding in diagnosis.findings] or [_summary(diagnosis)]
    yield from _limited([[printable(f"{m[0].upper()}{m[1:]}.")] for m in messages], "findings")
    yield from ("", f"Run {job.run}, world size {job.world_size}.")
    yield from _limited([["", *_group_lines(job, ranks)] for ranks in _groups(diagnosis)], "groups")
    notes = [f"{each.path} {each.reason}." for each in job.unreadable] + job.notes
    if notes:
        yield ""
        yield from _limited([[printable(note)] for note in notes], "notes")


def _group_lines(job: Job, ranks: list[Process]) -> Iterator[str]:
    shown = ranks[0]
    source = f"pid {shown.id.pid} on {shown.host}"
    if len(ranks) > 1:
        source = f"they agree; showing rank {shown.rank}, {source}"
    who = describe_ranks([each.rank for each in ranks]).capitalize()
    yield printable(f"{who}: {_STATES[shown.state]} ({source})")
    previous = None
    for entry in shown.entries:
        if previous and entry.sequence > previous.sequence + 1:
            yield "  ..."
        yield "  " + _entry_line(job, shown, entry).replace("\n", "\n  ")
        previous = entry
    if not shown.entries:
        yield "  no entries"
    if frames := _frames(shown):
        yield "  stack at SIGTERM, innermost first:"
        yield from (f"    {printable(frame)}" for frame in frames[:_STACK_FRAMES])


def _frames(process: Process) -> list[str]:
    return [line.strip() for line in process.sigterm_stack.split("\n")[1:] if line.strip()]


def _entry_line(job: Job, process: Process, entry: Entry) -> str:
    text = entry.text + (" [cut]" if entry.cut else "")
    if entry.span_id is None:
        line = f"{formats.level_label(entry.level)} {entry.name}: {text}"
    else:
        if entry.ended is not None:
            outcome = f"took {duration(entry.ended - entry.time)}"
        elif not entry.is_open:
            outcome = "open at a reset"
        elif process.state == "running":
            outcome = f"OPEN for {duration(job.read_at - entry.time)}"
        else:
            outcome = "OPEN"
        name = f"{entry.name} #{entry.occurrence}" if entry.occurrence else entry.name
        line = f"span {name} ({outcome}) {text}".rstrip()
    return f"{_timestamps.format(entry.time)} {formats.fold(line)}"


def as_json(diagnosis: Diagnosis) -> dict[str, object]:
    job = diagnosis.job
    return {
        "version": JSON_VERSION,
        "run": job.run,
        "world_size": job.world_size,
        "summary": _summary(diagnosis),
        "findings": [finding._asdict() for finding in diagnosis.findings],
        "groups": [[each.rank for each in ranks] for ranks in _groups(diagnosis)],
        "ranks": [
            {
                "rank": each.rank,
                "state": each.state,
                "host": each.host,
                "pid": each.id.pid,
                "reset_epoch": each.epoch,
                "exception": each.failure or None,
                "sigterm_stack": _frames(each),
                "entries": [_entry_json(entry) for entry in each.entries],
            }
            for each in job.ranks
        ],
        "unreadable": [each._asdict() for each in job.unreadable],
        "notes": job.notes,
    }


def _entry_json(entry: Entry) -> dict[str, object]:
    fields: dict[str, object] = {
        "kind": "log" if entry.span_id is None else "span",
        "sequence": entry.sequence,
        "time": _timestamps.format(entry.time),
        "reset_epoch": entry.epoch,
        "name": entry.name,
        "occurrence": entry.occurrence or None,
        "text": entry.text,
        "cut": entry.cut,
    }
    if entry.span_id is None:
        return fields | {"levelno": entry.level}
    seconds = None if entry.ended is None else round(entry.ended - entry.time, 6)
    return fields | {"id": entry.span_id, "open": entry.is_open, "seconds": seconds}
