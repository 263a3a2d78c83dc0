"""How ranks ended, and which of those ends are the consequence of something else."""

from __future__ import annotations

import re
from collections.abc import Iterator

from compile_safe_log._recorder.diagnosis.job import Job
from compile_safe_log._recorder.diagnosis.process import Process
from compile_safe_log._recorder.diagnosis.wording import Finding, group, numbers, where, who
from compile_safe_log._recorder.places import Waiting

_COMMUNICATION = re.compile(
    r"\bgloo\b|\bNCCL\b|Dist(Backend|Network|Store)Error|monitoredBarrier", re.IGNORECASE
)


def broke_off(process: Process) -> bool:
    """Return whether it ended as a peer's death or a timeout would end it: a consequence."""
    if process.state == "failed":
        return bool(_COMMUNICATION.search(process.failure))
    if process.crash == "Aborted":
        return process.waiting != Waiting.NO or (process.has_device and process.is_bystander)
    # With the program's own `faulthandler`, the watchdog's abort leaves no trace in the ring.
    is_unseen = process.state == "killed" and not process.crash and process.has_device
    return is_unseen and bool(
        process.collectives and process.beat and not process.beat.sees_crashes
    )


def is_cause(process: Process) -> bool:
    return process.state in ("failed", "killed") and not broke_off(process)


def deaths(ranks: list[Process]) -> list[Finding]:
    def manner(process: Process) -> object:
        # The same error differs between ranks in its numbers: ports, addresses, ranks.
        failure = re.sub(r"\d+", "", process.failure)
        return process.state, failure, process.exit_status, process.crash, broke_off(process)

    groups = sorted(group(ranks, manner), key=lambda g: (len(g), g[0].state != "killed"))
    return [Finding(g[0].state, numbers(g), f"{who(g)} {_how(g[0])}") for g in groups]


def _how(process: Process) -> str:
    if process.state == "terminated":
        return "ended on SIGTERM, as when a launcher or a scheduler stops a job"
    if process.exit_status is not None:
        reason = process.failure and f": {process.failure}"
        return f"exited with status {process.exit_status}{reason}"
    doubt = " while communicating, so the cause may be another rank" * broke_off(process)
    if process.state == "failed":
        return f"ended with an uncaught exception{doubt}: {process.failure}"
    if process.crash:
        place = f" in {where(process.sighting)}" if process.sighting else ""
        return f"crashed{place}{doubt}: {process.crash}"
    if broke_off(process):
        return (
            "ended without a trace while standing still, so the cause may be another rank: "
            "an abort by NCCL's watchdog goes to the program's own faulthandler"
        )
    return (
        "ended without a clean exit and left no exception, as after os._exit "
        "or a signal that the recorder did not catch"
    )


def left_early(job: Job) -> list[Finding]:
    """Without `run`, the status of sys.exit(1) is unknown. Leaving a job that dies stands out."""
    exited = [each for each in job.ranks if each.state == "exited"]
    dead = [each for each in job.ranks if each.died]
    # A survivor that was stopped outside any collective may have been about to exit as well.
    leaving = [e for e in dead if e.state == "terminated" and not e.waiting]
    is_explained = any(each.state == "killed" and is_cause(each) for each in dead) or (
        any(map(broke_off, dead)) and 2 * (len(exited) + len(leaving)) > len(job.ranks) > 2
    )
    if not 0 < len(exited) <= len(dead) or is_explained:
        return []
    return [Finding("exited", numbers(exited), f"{who(exited)} exited, while others died")]


def lesser_failures(job: Job) -> Iterator[Finding]:
    """Yield the failures of threads, and of children whose rank has failed too."""
    messages = {each: text for each in job.ranks if (text := _lesser_failure(each))}
    for ranks in group(messages, lambda each: re.sub(r"\d+", "", messages[each])):
        kind = "thread_failed" if ranks[0].thread_failure else "child_failed"
        yield Finding(kind, numbers(ranks), f"{who(ranks)} had an {messages[ranks[0]]}")


def _lesser_failure(process: Process) -> str:
    in_children = (
        f"uncaught exception in a child process: {child.failure}"
        for child in process.children
        if child.state == "failed" and child.exit_status is None and is_cause(process)
    )
    return process.thread_failure or next(in_children, "")
