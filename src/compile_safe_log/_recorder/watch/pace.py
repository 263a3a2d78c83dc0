"""Sample the main thread, to learn how much of its time a rank spends waiting for the others."""

from __future__ import annotations

import functools
import random
import threading
from collections import Counter, deque
from itertools import groupby
from operator import attrgetter
from types import FrameType
from typing import Any, NamedTuple

from compile_safe_log._recorder import places
from compile_safe_log._recorder.places import Waiting
from compile_safe_log._recorder.ring.beats import Frame, Stack
from compile_safe_log._recorder.watch.collectives import last_queued_and_completed
from compile_safe_log._recorder.watch.stacks import blocking_method, current_frames

SAMPLE_SECONDS = 0.1
LEAST_SECONDS = 20.0
_WINDOW_SECONDS = 60.0
_SAMPLES_PER_SUMMARY = 40
_MOST_SPOTS = 6
_CPU_BUDGET = 0.004  # the share of a core that the watch aims to stay under
_MOST_SLOWDOWN = 3.0  # with still fewer samples, a rank that is 1.5 times as slow is missed


class _Sample(NamedTuple):
    time: float
    seconds: float  # since the one before, which is long if a C call has held the GIL
    stretch: int  # the same until the rank starts another collective
    waiting: Waiting
    is_pipelined: bool
    spot: tuple[Frame, str | None, str] | None  # of its own work: the line, the task and the span


class PaceSampler:
    """Keeps the last minute's samples, from the first collective on."""

    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque()
        self._random = random.Random()  # the module's own generator belongs to the program
        self._first_count: int | None = None
        self._last = 0.0
        self._slowdown = 1.0
        self._unsummed = 0
        self._summary: dict[str, Any] | None = None

    def interval(self) -> float:
        """Return the time to the next sample. A fixed one could keep step with the job."""
        return SAMPLE_SECONDS * self._slowdown * (0.5 + self._random.random())

    def adjust_rate(self, cpu_share: float) -> None:
        """Sample less or more often, given the share of a core that the watch has just taken.

        What a sample costs depends on the machine, the stack and the number of process groups.
        """
        self._slowdown = min(max(self._slowdown * cpu_share / _CPU_BUDGET, 1.0), _MOST_SLOWDOWN)

    def sample(self, now: float, collectives: int, span: str) -> None:
        seconds, self._last = now - self._last, now
        if self._first_count in (None, collectives):
            self._first_count = collectives
            return
        stack = _outline(current_frames()[threading.main_thread().ident or 0])
        waiting, is_pipelined, line, task = _judge(stack)
        is_in_collective = stack.frames[-1].file.endswith("distributed_c10d.py")
        if stack.calls == "wait" and waiting == Waiting.YES and not is_in_collective:
            # With no collective known to be under way, it may wait for a send or a receive.
            is_pipelined |= all(queued == done for queued, done in last_queued_and_completed())
        spot = (line, task, span) if line and waiting != Waiting.YES else None
        self._samples.append(_Sample(now, seconds, collectives, waiting, is_pipelined, spot))
        self._unsummed += 1
        while now - self._samples[0].time > _WINDOW_SECONDS:
            self._samples.popleft()

    def summary(self) -> dict[str, Any] | None:
        """Return the `pace` of a beat, or None unless the rank has been getting on throughout."""
        if self._unsummed >= _SAMPLES_PER_SUMMARY:
            self._summary, self._unsummed = _summarise([*self._samples]), 0
        return self._summary


def _outline(innermost: FrameType) -> Stack:
    """Return the frames up to the user's, and of the outer ones only those that show a task."""
    frames, has_users = [], False
    frame: FrameType | None = innermost
    while frame is not None:
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        is_users, shows_task = _role(file, function)
        if not has_users or shows_task:
            frames.append(Frame(file, frame.f_lineno or 0 if is_users else 0, function))
        has_users |= is_users
        frame = frame.f_back
    return Stack(
        tuple(reversed(frames)), calls=blocking_method(innermost.f_code, innermost.f_lasti)
    )


@functools.lru_cache(maxsize=4096)
def _role(file: str, function: str) -> tuple[bool, bool]:
    frame = Frame(file, 0, function)
    return places.is_users(frame), places.shows_task(frame)


@functools.lru_cache(maxsize=1024)
def _judge(stack: Stack) -> tuple[Waiting, bool, Frame | None, str | None]:
    """Return whether the rank waits, whether it is a pipeline's stage, its line and its task."""
    place = places.sight(stack).place
    task, call = place.activity.task, place.activity.call or ""
    is_pipelined = "send" in call or "recv" in call or any(map(places.is_pipeline, stack.frames))
    # It is by design that one rank evaluates or saves, so that time is set off against the waits.
    is_by_design = task == places.CHECKPOINTING or any(map(places.is_evaluation, stack.frames))
    return Waiting.YES if is_by_design else place.activity.waiting, is_pipelined, place.own, task


def _summarise(samples: list[_Sample]) -> dict[str, Any] | None:
    start, length = samples[0].time, samples[-1].time - samples[0].time
    if length < LEAST_SECONDS:
        return None
    thirds = [
        [*part] for _, part in groupby(samples, lambda s: int((s.time - start) / length * 2.99))
    ]
    if len(thirds) < 3 or any(part[0].stretch == part[-1].stretch for part in thirds):
        return None
    stretches = [[*part] for _, part in groupby(samples, attrgetter("stretch"))]
    total, spots = sum(each.seconds for each in samples), Counter[Any]()
    for each in samples:
        if each.spot:
            spots[each.spot] += each.seconds  # type: ignore[assignment]
    return {
        "seconds": round(length),
        "samples": len(samples),
        "waits": [
            [
                [round(_share(part, least), 3) for part in thirds],
                round(sum(_share(part, least) for part in stretches) / len(stretches), 3),
            ]
            for least in (Waiting.YES, Waiting.MAYBE)
        ],
        "pipelined": round(sum(each.seconds for each in samples if each.is_pipelined) / total, 3),
        "spots": [[*spot, round(time / total, 3)] for spot, time in spots.most_common(_MOST_SPOTS)],
    }


def _share(samples: list[_Sample], least: Waiting) -> float:
    if len(samples) == 1:  # as with most stretches, if the steps are short
        return samples[0].waiting >= least
    waited = sum(each.seconds for each in samples if each.waiting >= least)
    return waited / sum(each.seconds for each in samples)
