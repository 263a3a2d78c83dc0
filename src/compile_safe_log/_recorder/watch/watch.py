"""A thread that writes, once a second, how far this process is and where it is stuck."""

from __future__ import annotations

import _thread
import contextlib
import json
import os
import signal
import sys
import threading
from collections.abc import Callable
from time import monotonic, thread_time, time
from typing import Any
from zlib import crc32

from compile_safe_log._ranks.identity.failures import Failure
from compile_safe_log._recorder.ring import layout
from compile_safe_log._recorder.ring.layout import BEAT_SECONDS, QUIET_SECONDS, STACK_AT
from compile_safe_log._recorder.watch.collectives import (
    count_collectives,
    last_queued_and_completed,
    pending_collectives,
)
from compile_safe_log._recorder.watch.pace import PaceSampler
from compile_safe_log._recorder.watch.signals import witness
from compile_safe_log._recorder.watch.stacks import Sampler
from compile_safe_log._terminal import warn

_SIGTERM_OUTLIVED = 60.0  # launchers follow it with SIGKILL after 30 s
_MOST_PAUSES = 1000
_STOP_SECONDS = 2.0
_PAUSE_PER_DUMP = 30  # a pause must be this many times as long as PyTorch's last dump took


def _progress_bars() -> list[object]:
    """Return how far each of tqdm's bars is. They are seen even if their output is not captured."""
    with contextlib.suppress(AttributeError, KeyError, RuntimeError):
        return [bar.n for bar in sys.modules["tqdm.std"].tqdm._instances]
    return []


class _Observer:
    """`entries` gives how many the ring has had from all threads, and from the main one."""

    def __init__(self, entries: Callable[[], tuple[int, int]]) -> None:
        self._entries = entries
        self._progress: object = None
        self._changes = 0
        self._since = self._last_look = monotonic()
        self._sampler = Sampler()
        self._completed: list[tuple[str, str]] | None = None
        self._pending: list[tuple[str, int | None, str]] | None = None
        self._dump_seconds = 0.0
        self._stacks_of_pause: set[int] = set()
        self._longest_pause: dict[int, float] = {}  # that has ended, by the main thread's stack

    def look(self, with_stacks: bool) -> dict[str, Any]:
        counts, now = count_collectives(), monotonic()
        # Between collectives, a thread that goes on logging is no sign that the rank gets on.
        progress = counts, self._entries()[bool(counts)], _progress_bars()
        if progress != self._progress or (with_stacks and self._has_completed_more(now)):
            self._end_pause()
            self._progress, self._since = progress, now
            self._changes += 1
        self._last_look = now
        quiet, threads, stack = now - self._since, [], 0
        if with_stacks and quiet >= QUIET_SECONDS:
            threads = self._sampler.sample(now)
            stack = hash(tuple(threads[0]["frames"] if threads else ()))
            if len(self._stacks_of_pause) < _MOST_PAUSES:
                self._stacks_of_pause.add(stack)
            self._find_pending(quiet)
        return {
            "changes": self._changes,
            "quiet": round(quiet, 1),
            "usual": round(self._longest_pause.get(stack, 0.0), 1),
            "collectives": counts,
            "pending": self._pending or [],
            "threads": threads,
        }

    def _has_completed_more(self, now: float) -> bool:
        """Return whether a device has worked through more of its queue since the last look."""
        if now - self._since < QUIET_SECONDS / 2:
            return False
        before, self._completed = self._completed, last_queued_and_completed()
        return before not in (None, self._completed)

    def _find_pending(self, quiet: float) -> None:
        """Ask for the unfinished collectives, once in a pause that one of them has outlasted."""
        is_due = self._pending is None and quiet >= _PAUSE_PER_DUMP * self._dump_seconds
        if is_due and any(queued != done for queued, done in self._completed or ()):
            started = thread_time()
            self._pending = pending_collectives()
            self._dump_seconds = thread_time() - started

    def _end_pause(self) -> None:
        longest = self._longest_pause
        while self._stacks_of_pause:
            stack = self._stacks_of_pause.pop()
            longest[stack] = max(longest.pop(stack, 0.0), self._last_look - self._since)
            if len(longest) > _MOST_PAUSES:
                del longest[next(iter(longest))]
        self._sampler, self._completed, self._pending = Sampler(), None, None


class Watch:
    """It waits for no lock that the program takes, and raises nothing into it."""

    def __init__(
        self,
        path: str,
        capacity: int,
        entries: Callable[[], tuple[int, int]],
        innermost_span: Callable[[], str],
        after_beat: Callable[[float], None],
    ) -> None:
        self._innermost_span = innermost_span
        self._after_beat = after_beat
        self._at = layout.watch_at(capacity)
        self._observer = _Observer(entries)
        self._pace = PaceSampler()
        self._beat = 0
        self._seen: dict[str, Any] = {}
        self._sigterm_at, self._sigterm_bytes = 0.0, 0
        self._at_sigterm: dict[str, Any] | None = None
        self._file = os.open(path, os.O_RDWR)
        self._is_open = True
        # Bare locks, and a thread that `threading` does not list, for programs that join them all.
        self._busy, self._wanted = threading.RLock(), threading.Lock()
        self._wanted.acquire()
        with contextlib.suppress(OSError), open(path, "ab") as crash_file:
            os.lseek(self._file, STACK_AT, os.SEEK_SET)  # the witness shares this position
            witness.start(self, self._file, crash_file.fileno())
        self._write()
        # The thread inherits the mask. Signals are the program's, and must not land on it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            _thread.start_new_thread(self._run, ())
        except RuntimeError as error:
            self._give_up(error)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _run(self) -> None:
        spent = thread_time()
        while self._sample_until(monotonic() + BEAT_SECONDS):
            with self._busy:
                if not self._is_open:
                    return
                self._write()
            # If this thread ended, the rank would seem to be frozen.
            with contextlib.suppress(Exception):
                self._after_beat(self._seen["quiet"])
            before, spent = spent, thread_time()
            self._pace.adjust_rate((spent - before) / BEAT_SECONDS)

    def _sample_until(self, beat_at: float) -> bool:
        """Return False if the watch is to stop. Only a rank that has peers is sampled."""
        while (left := beat_at - monotonic()) > 0:
            has_peers = self._seen.get("collectives")
            if self._wanted.acquire(
                timeout=min(left, self._pace.interval()) if has_peers else left
            ):
                return False
            with self._busy, contextlib.suppress(Exception):
                if has_peers and self._is_open:
                    started = sum(count for _, count, _ in count_collectives())
                    self._pace.sample(monotonic(), started, self._innermost_span())
        return True

    def _write(self, failure: Failure | None = None, *, is_last: bool = False) -> None:
        try:
            self._follow_sigterm()
            seen = self._seen = self._observer.look(with_stacks=not is_last)
            seen.update(last=is_last, sees_crashes=witness.sees_crashes)
            if failure is not None:
                frames = failure.frames[-layout.MOST_FRAMES :]
                seen["threads"] = [{"name": "", "frames": frames, "held": [], "stayed": []}]
            self._store({**seen, "pace": self._pace.summary(), "at_sigterm": self._at_sigterm})
        except OSError:
            pass  # a file system that is away may come back
        except Exception as error:
            self._give_up(error)

    def _store(self, seen: dict[str, Any]) -> None:
        self._beat += 1
        while len(text := json.dumps(seen).encode()) > layout.WATCH_TEXT_LIMIT:
            # The other threads go first, and then the main thread's outer frames.
            threads = seen["threads"]
            if len(threads) > 1:
                del threads[(len(threads) + 1) // 2 :]
            elif seen["pace"] or seen["at_sigterm"] or seen["pending"]:
                seen.update(pace=None, at_sigterm=None, pending=[])
            elif threads and threads[0]["frames"]:
                for name in ("frames", "held", "stayed"):
                    del threads[0][name][:10]
            else:
                del seen["collectives"][len(seen["collectives"]) // 2 :]
        block = layout.BEAT.pack(self._beat, time(), len(text)) + text
        offset = self._at + self._beat % 2 * layout.WATCH_SIZE
        os.pwrite(self._file, layout.CHECKSUM.pack(crc32(block)) + block, offset)
        # NFS sends a file's changes to its server on each close. A local disk does nothing.
        os.close(os.dup(self._file))

    def _follow_sigterm(self) -> None:
        """Keep what was seen before it: if the rank ends now, its handler is not where it hung."""
        written = os.lseek(self._file, 0, os.SEEK_CUR) - STACK_AT
        if written != self._sigterm_bytes and self._seen:
            self._sigterm_at, self._sigterm_bytes = monotonic(), written
            self._at_sigterm = {**self._seen, "threads": self._seen["threads"][:2]}
        is_outlived = monotonic() - self._sigterm_at >= _SIGTERM_OUTLIVED
        if written and (is_outlived or written >= layout.STACK_SIZE // 2):
            os.lseek(self._file, STACK_AT, os.SEEK_SET)
            os.pwrite(self._file, bytes(layout.STACK_SIZE), STACK_AT)
            self._sigterm_bytes, self._at_sigterm = 0, None

    def _give_up(self, error: Exception) -> None:
        """Erase the beats, or the rank would seem to be frozen."""
        with contextlib.suppress(OSError):
            os.pwrite(self._file, bytes(2 * layout.WATCH_SIZE), self._at)
        self.abandon()
        warn(f"process {os.getpid()} no longer notes its stacks: {error!r}. The job goes on.")

    def stop(self, failure: Failure | None = None) -> None:
        """Waits for the thread to leave PyTorch, where the end of the interpreter would abort."""
        with contextlib.suppress(RuntimeError):
            self._wanted.release()
        if self._busy.acquire(timeout=_STOP_SECONDS):
            if self._is_open:
                self._write(failure, is_last=True)
                self.abandon()
            self._busy.release()

    def abandon(self) -> None:
        """Touches no lock, so it is safe in a forked child, which does not have the thread."""
        if self._is_open:
            self._is_open = False
            with contextlib.suppress(OSError):
                witness.stop(self)
                os.close(self._file)
