"""The flight recorder: this process's last log records and spans, in a file that outlives it."""

from __future__ import annotations

import contextlib
import functools
import logging
import multiprocessing.util
import operator
import os
import socket
import sys
import threading
import time
import weakref
from typing import NamedTuple
from zlib import crc32

from compile_safe_log._ranks.identity import launchers, lifetime, placement, processes
from compile_safe_log._ranks.identity.launchers import Placement
from compile_safe_log._ranks.writing.folder import Folder, OwnFile, unusable
from compile_safe_log._ranks.writing.quick_handler import QuickHandler
from compile_safe_log._recorder.announcer import Announcer
from compile_safe_log._recorder.lineage import lineage
from compile_safe_log._recorder.places import POLLING_NAME
from compile_safe_log._recorder.ring.layout import COMPILER, NAME_LIMIT
from compile_safe_log._recorder.ring.short_text import describe_fields, describe_record
from compile_safe_log._recorder.ring.writer import RingWriter
from compile_safe_log._recorder.watch.watch import Watch
from compile_safe_log._settings import ranks as settings
from compile_safe_log._terminal import printable, warn

_tracker = placement.tracker

# Names made afresh each step, like f"step {i}", must not grow memory. Later ones go uncounted.
_MAX_SITES = 10_000
_MOST_FAILURE_BYTES = 300  # JSON may double them, and two must fit in the status

# In compiled code `record` runs after the graph, so a span has no TraceId to hold on to. It asks
# the recorder to hold it, through the two methods that are deferred.
_TRACED = "_traced_span"


class TraceId(NamedTuple):
    """Names an entry. Ids start again after a reset, so an id alone would be ambiguous."""

    id: int
    reset_epoch: int


class Span:
    """What `FlightRecorder.span` returns."""

    def __init__(self, recorder: FlightRecorder, name: str, fields: dict[str, object]) -> None:
        self._recorder = recorder
        self._name = name
        self._fields = fields
        self._trace: TraceId | None = None

    def __enter__(self) -> TraceId:
        fields, self._fields = self._fields, {}  # they may be tensors
        if _is_being_traced():
            return self._recorder.record(self._name, **fields, _traced_span=True)
        self._trace = self._recorder._open(self._name, fields, is_loose=False)
        return self._trace

    def __exit__(self, *exception: object) -> None:
        self._recorder.retire(self._trace or _TRACED)  # type: ignore[arg-type]


def _is_being_traced() -> bool:
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


class _Site:
    """A span's name or a line that logs. Ranks are compared by how often they have passed it."""

    __slots__ = ("count", "is_polling", "key", "label", "step")

    def __init__(self, name: str, identity: str, counted: bool) -> None:
        label = printable(name).encode()
        if len(label) > NAME_LIMIT:
            label = label[: NAME_LIMIT - 3].decode(errors="ignore").encode() + b"..."
        self.label = label + b"\0"
        self.key = crc32(identity.encode("utf-8", "backslashreplace"))
        self.count = 0
        self.step = int(counted)
        self.is_polling = False


class FlightRecorder(QuickHandler, lifetime.Listener):
    """Keep the last `capacity` log records and spans in `log_dir`, even through a SIGKILL.

    `compile-safe-log diagnose` reads the files. Text beyond 448 bytes an entry is cut and marked.
    Once the job has stood still for `hang_after` seconds, one rank says what is wrong.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str],
        capacity: int = settings.DEFAULT_CAPACITY,
        *,
        run_id: str | None = None,
        hang_after: float | str | None = None,
    ) -> None:
        directory = settings.parse_directory("log_dir", log_dir)
        self._capacity = settings.parse_capacity("capacity", capacity)
        after = settings.resolve_one("hang_after", hang_after)
        self._folder = Folder(directory, run_id)
        self._announcer = Announcer(self._folder, after)
        self._epoch = self._next_id = 0
        self._sites: dict[object, _Site] = {}
        self._stays_open = False
        self._start_afresh()
        try:
            if not placement.is_starting_worker():
                self._attach()
        except OSError as error:
            raise unusable(directory, error) from error
        super().__init__()
        multiprocessing.util.register_after_fork(self, FlightRecorder._join_if_rank)
        lifetime.listen(self)

    def _start_afresh(self) -> None:
        self._ring: RingWriter | None = None
        self._placement: Placement | None = None  # as in the file; None while it is not mapped
        self._state = "running"
        self._watch: Watch | None = None
        self._failures: dict[str, object] = {"failure": None}
        self._main_thread = threading.main_thread().ident
        self._broken = False
        self._missed_at: tuple[int, int] | None = None  # the progress when the file was found gone
        self._traced_spans: dict[int, list[TraceId]] = {}  # by thread, innermost last
        self._identity = {
            "host": _cut(socket.gethostname(), 100),
            "process": str(processes.identify()),
            "parent_pid": launchers.multiprocessing_parent() or os.getppid(),
            "started_by": lineage.ancestor(),
            "started": time.time(),
        }

    def record(self, name: str, /, **fields: object) -> TraceId:
        """Open an entry, which outlasts the ring's wrap until it is retired.

        Entries that are never retired are overwritten, oldest first, when there is no more room.
        """
        if not fields.pop(_TRACED, False):
            return self._open(name, fields, is_loose=True)
        trace = self._open(name, fields, is_loose=False)
        self._traced_spans.setdefault(threading.get_ident(), []).append(trace)
        return trace

    def _open(self, name: str, fields: dict[str, object], *, is_loose: bool) -> TraceId:
        name = str(name)
        text = describe_fields(fields).encode("utf-8", "backslashreplace") if fields else b""
        _tracker.refresh()
        assert self.lock is not None
        with self.lock:
            trace = TraceId(self._next_id, self._epoch)
            self._next_id += 1
            site = self._sites.get(name) or self._add_site(name, name, f"span {name}")
            site.count += site.step
            if (ring := self._usable_ring()) is not None:
                text, now = site.label + text, time.time()
                ring.append(now, trace.id, site.count, self._epoch, site.key, 0, text, is_loose)
        return trace

    def retire(
        self, trace: TraceId | tuple[int, int] | int, reset_epoch: int | None = None
    ) -> bool:
        """Close an entry. False, with nothing changed, if it is stale, overwritten or retired.

        Takes a `TraceId`, an id and an epoch, or a bare id of the current epoch.
        """
        if _means_traced_span(trace):
            spans = self._traced_spans.get(threading.get_ident())
            return self.retire(spans.pop()) if spans else False
        span_id, epoch = _split(trace, reset_epoch)
        assert self.lock is not None
        with self.lock:
            if epoch not in (None, self._epoch) or self._ring is None:
                return False
            ring = self._usable_ring()
            return ring is not None and ring.retire(span_id, time.time())

    def reset(self) -> None:
        """Start a new epoch: ids and counts start again, and no earlier entry is open any more."""
        assert self.lock is not None
        with self.lock:
            self._epoch += 1
            self._next_id = 0
            self._sites.clear()
            if (ring := self._usable_ring()) is not None:
                ring.abandon_open_spans()
                ring.write_status(self._status())

    def span(self, name: str, /, **fields: object) -> Span:
        """A context manager that records an entry, and retires it on the way out."""
        return Span(self, name, fields)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            placement.stamp(record)
            where = record.pathname, record.lineno
            site = self._sites.get(where)
            if site is None:
                line = f"{record.filename}:{record.lineno}"
                site = self._add_site(where, line, f"log {line}")
                site.is_polling = bool(POLLING_NAME.search(record.funcName or ""))
            text = describe_record(record).encode("utf-8", "backslashreplace")
            site.count += site.step
            ring = self._ring if _tracker.placement is self._placement else self._usable_ring()
            if ring is not None:
                text, level = site.label + text, record.levelno
                ring.append(record.created, None, site.count, self._epoch, site.key, level, text)
                if record.thread != self._main_thread or site.is_polling:
                    ring.asides += 1
        except RecursionError:
            raise
        except Exception:
            self.handleError(record)

    def _note_progress(self) -> None:
        """Count something that leaves no entry, such as a progress bar, as a sign of progress."""
        with self.lock:  # type: ignore[union-attr]
            if threading.get_ident() == self._main_thread and self._placement and self._ring:
                self._ring.note_activity()

    def _note_compilation(self, text: str, *, is_repeat: bool) -> None:
        """Put a compilation in the ring. A recompilation gets there by way of the log."""
        log = logging.getLogger("compile_safe_log.compile")
        record = log.makeRecord(log.name, logging.INFO, COMPILER, 0, text, (), None)
        if is_repeat and log.isEnabledFor(logging.INFO) and not log.disabled:
            log.handle(record)
        else:
            self.handle(record)

    def _add_site(self, lookup: object, name: str, identity: str) -> _Site:
        site = _Site(name, identity, counted=len(self._sites) < _MAX_SITES)
        if site.step:
            self._sites[lookup] = site
        return site

    def _usable_ring(self) -> RingWriter | None:
        """The ring, after a fork, a `close()` or a change of rank. None if it cannot be had."""
        if not self._broken and _tracker.placement is not self._placement:
            try:
                self._attach()
            except OSError as error:
                self._broken = True
                warn(
                    f"the flight recorder of process {os.getpid()} has stopped, as it cannot write "
                    f"in {self._folder.directory!r}: {error.strerror or error}. The job goes on."
                )
        return None if self._broken else self._ring

    def _attach(self) -> None:
        now = placement.current()
        if self._state == "closed":
            self._state = "running"
        if self._ring is None:
            file = OwnFile.new(self._folder, now.rank, "ring")
            self._ring = RingWriter(file, self._capacity, self._status())
        else:
            if self._placement is None:
                self._ring.remap()
            self._ring.file.rename(now.rank)
            self._ring.write_status(self._status())
        self._placement = now
        self._folder.warn_if_split(now)
        lifetime.listen(self)
        if self._watch is None and self._state == "running" and os.name == "posix":
            lineage.join(id(self))
            check = functools.partial(_after_beat, weakref.ref(self))
            ring = self._ring
            self._watch = Watch(
                ring.file.path, self._capacity, ring.progress, ring.innermost_span, check
            )

    def _path(self) -> str | None:
        """Of the ring, which is made now if need be. Like `_restore`, it waits for no lock."""
        if self.lock is not None and self.lock.acquire(blocking=False):
            try:
                self._usable_ring()
            finally:
                self.lock.release()
        return None if self._ring is None else self._ring.file.path

    def _follow_rank(self) -> None:
        """A program may learn its rank after its last record, and then hang."""
        known = self._placement
        if known is None or (known.rank is not None and (known.world_size or 1) > 1):
            return
        if self.lock is not None and self.lock.acquire(blocking=False):
            try:
                if self._watch is not None:
                    _tracker.refresh()
                    self._usable_ring()
            finally:
                self.lock.release()

    def _join_if_rank(self) -> None:
        """A rank that `mp.start_processes` has forked may never record. A worker needs no ring."""
        if launchers.spawn_arguments() is not None and self._state == "running":
            _tracker.refresh()
            self._usable_ring()

    def _restore(self, *, only_if_wanted: bool = False) -> None:
        """Write the ring again if the program has cleared its folder.

        It is wanted if the folder has been made again, or recording has gone on without it.
        """
        ring = self._ring
        # The file system is asked first, so that a slow one does not hold up the program's records.
        if ring is None or ring.file.exists() or not (self.lock and self.lock.acquire(False)):
            return
        try:
            if self._placement is None or ring.file.exists():
                return
            before, self._missed_at = self._missed_at, ring.progress()
            is_idle = before in (None, self._missed_at)
            if only_if_wanted and is_idle and not self._folder.is_made_anew():
                return
            with contextlib.suppress(OSError):
                ring.write_again()
                watch, self._watch, self._missed_at = self._watch, None, None
                if watch is not None:
                    watch.stop()
                self._attach()
        finally:
            self.lock.release()

    def _status(self) -> dict[str, object]:
        return {
            **_tracker.placement._asdict(),
            **self._identity,
            "epoch": self._epoch,
            "state": self._state,
            **self._failures,
        }

    def _end(self, state: str, failure: lifetime.Failure | None = None) -> None:
        """Say how recording ended. The first answer stands."""
        assert self.lock is not None
        with self.lock:
            if self._placement is None or self._state != "running":
                return
            self._restore(only_if_wanted=failure is None)
            _tracker.refresh()
            ring = self._usable_ring()
            watch, self._watch = self._watch, None
            if watch is not None:
                watch.stop(failure)
            if ring is not None:
                self._state = state
                ring.write_status(self._status())

    def close(self) -> None:
        """Let go of the file. Recording again takes it up where it left off."""
        if not self._stays_open:
            assert self.lock is not None
            with self.lock:
                self._end("closed")
                self._detach()
            lifetime.stop_listening(self)
        super().close()

    def _detach(self) -> None:
        lineage.leave(id(self))
        if self._ring is not None:
            self._ring.unmap()
        self._placement = None

    def __del__(self) -> None:
        if hasattr(self, "lock") and self._state == "running":
            self.close()  # or a process that exits later would seem to have been killed

    def __deepcopy__(self, memo: object) -> FlightRecorder:
        return self  # a copy of a model that holds the recorder shares it, as it does a logger

    def after_fork(self) -> None:
        """The mapping is shared with the parent, so the child starts a ring of its own."""
        if self._watch is not None:
            self._watch.abandon()
        self._announcer.is_busy = False
        self._detach()
        self._start_afresh()

    def on_failure(self, failure: lifetime.Failure) -> None:
        assert self.lock is not None
        with self.lock:
            _tracker.refresh()
            ring = self._usable_ring()  # a forked child may have none yet
            if ring is None or self._state != "running":
                return
            if failure.thread is None:
                summary = _cut(failure.summary, _MOST_FAILURE_BYTES)
                self._failures.update(failure=summary, exit_status=failure.exit_status)
                self._end("failed", failure)
            elif "thread_failure" not in self._failures:  # the first is the likeliest cause
                self._failures["thread_failure"] = _cut(failure.message, _MOST_FAILURE_BYTES)
                ring.write_status(self._status())

    def on_exit(self) -> None:
        self._end("exited")
        # Workers come anew in every epoch. One that has ended well leaves nothing to diagnose, and
        # under `setup_logging` its records are in its log.
        if self._ring and self._stays_open and self._state == "exited" and self._folder.is_helper():
            self._broken = True
            self._ring.file.delete()


def _after_beat(reference: weakref.ref[FlightRecorder], quiet: float) -> None:
    if (recorder := reference()) is not None and hasattr(recorder, "lock"):
        recorder._restore(only_if_wanted=True)
        recorder._follow_rank()
        recorder._announcer.after_beat(quiet)


def _cut(text: str, most_bytes: int) -> str:
    return printable(text).encode()[:most_bytes].decode(errors="ignore")


def _means_traced_span(trace: object) -> bool:
    return type(trace) is str and trace == _TRACED


def _split(trace: object, reset_epoch: int | None) -> tuple[int, int | None]:
    try:
        if isinstance(trace, tuple) and reset_epoch is None:
            span_id, epoch = trace
        else:
            span_id, epoch = trace, reset_epoch
        return operator.index(span_id), None if epoch is None else operator.index(epoch)
    except (TypeError, ValueError):
        raise TypeError(
            f"retire() got {trace!r} and reset_epoch={reset_epoch!r}. "
            "Give the TraceId that record() returned, an id and an epoch, or an id alone."
        ) from None
