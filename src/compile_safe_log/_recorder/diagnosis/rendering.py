"""A diagnosis as text and as JSON."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

from compile_safe_log._ranks import formats
from compile_safe_log._ranks.reading.runs import describe_ranks
from compile_safe_log._recorder.diagnosis.examination import Diagnosis
from compile_safe_log._recorder.diagnosis.findings import excuse, first_failure
from compile_safe_log._recorder.diagnosis.job import Job
from compile_safe_log._recorder.diagnosis.process import Process
from compile_safe_log._recorder.diagnosis.wording import (
    duration,
    group,
    numbers,
    where,
    who,
    whole_seconds,
)
from compile_safe_log._recorder.places import (
    LOADING,
    Waiting,
    is_users,
    leading_stack,
    program_depths,
)
from compile_safe_log._recorder.ring.beats import Stack
from compile_safe_log._recorder.ring.reader import Entry
from compile_safe_log._terminal import printable

JSON_VERSION = 1
_MOST_SHOWN = 16  # findings, groups and notes; JSON has them all
_STACK_FRAMES = 6
_OTHER_THREADS = 3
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


def _groups(diagnosis: Diagnosis, key: Callable[[Process], object]) -> list[list[Process]]:
    """The ranks that agree, in the order in which the findings name them. Waiting ones are last."""
    first_named: dict[int, int] = {}
    for index, finding in enumerate(diagnosis.findings):
        for rank in finding.ranks:
            first_named.setdefault(rank, index)

    def order(ranks: list[Process]) -> tuple[int, ...]:
        named = min(first_named.get(each.rank, len(diagnosis.findings)) for each in ranks)
        return named, ranks[0].waiting, len(ranks)

    return sorted(group(diagnosis.job.ranks, key), key=order)


def _summary(diagnosis: Diagnosis) -> str:
    job = diagnosis.job
    if diagnosis.findings:
        return diagnosis.findings[0].message
    excuses = {each: excuse(each, diagnosis.patience) for each in job.ranks if each.may_be_running}
    if excused := group(filter(excuses.get, excuses), excuses.get):
        reasons = (f"{who(ranks, 'is', 'are')} {excuses[ranks[0]]}" for ranks in excused)
        return f"no fault found: {'; '.join(reasons)}"
    sighting = job.ranks[0].sighting if excuses else None
    if sighting and len({each.standpoint for each in job.ranks}) == 1:
        subject = "the ranks agree, and are" if len(job.ranks) > 1 else "the only rank is"
        return f"no fault found: {subject} in {where(sighting)}"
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


def _places(diagnosis: Diagnosis) -> Iterator[tuple[list[Process], str]]:
    """One sentence for each distinct stack, the culprit's first."""
    for ranks in _groups(diagnosis, lambda each: (each.place, _tense(each))):
        if ranks[0].sighting is None:
            continue
        yield ranks, _place_sentence(ranks, who(ranks))
        if len(ranks) == 1 and ranks[0].activity.task == LOADING:
            for worker in ranks[0].children:  # one that has logged has a watch
                stack = leading_stack(worker.stacks)
                if stack and program_depths(stack.frames):
                    subject = f"its worker, process {worker.id.pid},"
                    yield ranks, _place_sentence([worker], subject)


def _tense(process: Process) -> str:
    if process.state == "running" and (process.spied or not process.frozen_for):
        return "now"
    is_final = process.dump is not None or process.state == "failed"
    return "at the end" if is_final else "last seen"


def _place_sentence(ranks: list[Process], subject: str) -> str:
    sightings = [sighting for each in ranks if (sighting := each.sighting)]
    seconds = min(sighting.seconds or 0.0 for sighting in sightings)
    activity, tense, is_many = ranks[0].activity, _tense(ranks[0]), len(ranks) > 1
    if activity.waiting == Waiting.YES and tense != "last seen":
        verbs, seconds = ("waits", "wait") if tense == "now" else ("waited", "waited"), 0.0
    elif tense == "now":
        verbs = ("has been", "have been") if seconds >= 1 else ("is", "are")
    else:
        verbs = ("was", "were") if tense == "at the end" else ("was last seen", "were last seen")
    text = f"{subject} {verbs[is_many]} in {where(sightings[0])}"
    if seconds >= 1:
        text += f" for {whole_seconds(seconds)}"
    if activity.task:
        text += f", {activity.task}"
    if activity.graph:
        fate = "are still to come" if ranks[0].may_be_running else "were never written"
        text += f". That is in the compiled graph of {activity.graph}, whose records {fate}"
    return text


def _limited(items: Sequence[Iterable[str]], what: str) -> Iterator[str]:
    for lines in items[:_MOST_SHOWN]:
        yield from lines
    if len(items) > _MOST_SHOWN:
        yield f"... and {len(items) - _MOST_SHOWN} more {what}, which --json lists."


def _sentence(text: str) -> str:
    return printable(f"{text[0].upper()}{text[1:]}.")


def headlines(diagnosis: Diagnosis) -> Iterator[str]:
    """Yield the findings, and then where the ranks are."""
    messages = [finding.message for finding in diagnosis.findings] or [_summary(diagnosis)]
    yield from _limited([[_sentence(message)] for message in messages], "findings")
    yield from _limited([[_sentence(text)] for _, text in _places(diagnosis)], "places")
    yield from map(_sentence, first_failure(diagnosis.job))


def as_text(diagnosis: Diagnosis) -> Iterator[str]:
    job = diagnosis.job
    yield from headlines(diagnosis)
    yield from ("", f"Run {job.run}, world size {job.world_size}.")
    groups = _groups(diagnosis, Process.position)
    yield from _limited([chain([""], _group_lines(job, ranks)) for ranks in groups], "groups")
    notes = [f"{each.path} {each.reason}." for each in job.unreadable] + job.notes
    if notes:
        yield ""
        yield from _limited([[printable(note)] for note in notes], "notes")


def _group_lines(job: Job, ranks: list[Process]) -> Iterator[str]:
    shown = ranks[0]
    source = f"pid {shown.id.pid} on {shown.host}"
    if len(ranks) > 1:
        source = f"they agree; showing rank {shown.rank}, {source}"
    state = "exit status" if shown.state == "failed" and shown.exit_status else _STATES[shown.state]
    yield printable(f"{who(ranks).capitalize()}: {state} ({source})")
    previous = None
    for entry in shown.entries:
        if previous and entry.sequence > previous.sequence + 1:
            yield "  ..."
        yield "  " + _entry_line(job, shown, entry).replace("\n", "\n  ")
        previous = entry
    if not shown.entries:
        yield "  no entries"
    if leading := leading_stack(shown.stacks):
        if shown.dump and not shown.crash:
            yield from _stack_lines("stack at SIGTERM", shown.dump)
        else:
            yield from _stack_lines("stack", leading)
        others = [e for e in shown.stacks if e is not leading and any(map(is_users, e.frames))]
        for stack in others[:_OTHER_THREADS]:
            yield from _stack_lines(f"thread {stack.thread!r}", stack)


def _stack_lines(title: str, stack: Stack) -> Iterator[str]:
    """The user's frames, under the innermost one, whoever's that is."""
    frames = [stack.frames[depth] for depth in program_depths(stack.frames)]
    frames = [*filter(is_users, frames)] or frames
    frames = [*frames, *(frame for frame in stack.frames[-1:] if [frame] != frames[-1:])][::-1]
    yield printable(f"  {title}, innermost first:")
    for file, line, function in frames[:_STACK_FRAMES]:
        yield printable(f'    File "{file}", line {line} in {function}')
    if len(frames) > _STACK_FRAMES:
        yield "    ..."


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
    distinct = dict.fromkeys(stack.frames for each in job.ranks for stack in each.stacks)
    stack_numbers = {frames: number for number, frames in enumerate(distinct)}
    return {
        "version": JSON_VERSION,
        "run": job.run,
        "world_size": job.world_size,
        "summary": _summary(diagnosis),
        "findings": [finding._asdict() for finding in diagnosis.findings],
        "places": [
            {"ranks": numbers(ranks), "message": text} for ranks, text in _places(diagnosis)
        ],
        "stacks": [[frame._asdict() for frame in reversed(frames)] for frames in distinct],
        "groups": [numbers(ranks) for ranks in _groups(diagnosis, Process.position)],
        "ranks": [
            {
                "rank": each.rank,
                "state": each.state,
                "host": each.host,
                "pid": each.id.pid,
                "reset_epoch": each.epoch,
                "exception": None if each.exit_status else each.failure or None,
                "exit_status": each.exit_status,
                "crash": each.crash or None,
                "collectives": {name: count.started for name, count in each.collectives.items()},
                "pending": [pending._asdict() for pending in each.pending],
                "threads": [
                    {"name": stack.thread, "stack": stack_numbers[stack.frames]}
                    for stack in each.stacks
                ],
                "sigterm_stack": _frames(each),
                "entries": [_entry_json(entry) for entry in each.entries],
            }
            for each in job.ranks
        ],
        "unreadable": [each._asdict() for each in job.unreadable],
        "notes": [*map(_sentence, first_failure(job)), *job.notes],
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
