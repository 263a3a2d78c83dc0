"""The handler that gives each process a log file of its own."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import sys
from collections.abc import Callable
from io import FileIO
from time import monotonic, sleep

from compile_safe_log._ranks import formats
from compile_safe_log._ranks.identity import lifetime, placement
from compile_safe_log._ranks.identity.launchers import Placement
from compile_safe_log._ranks.identity.placement import stamp
from compile_safe_log._ranks.interruptions import pass_on_interruption
from compile_safe_log._ranks.threads import start_unlisted
from compile_safe_log._ranks.writing.folder import Folder, OwnFile, unusable
from compile_safe_log._ranks.writing.formatter import RankFormatter, make_record
from compile_safe_log._ranks.writing.quick_handler import QuickHandler
from compile_safe_log._settings import ranks as settings
from compile_safe_log._settings.ranks import RankList, RanksLike
from compile_safe_log._terminal import printable, warn

_tracker = placement.tracker

_CHECK_SECONDS = 0.0005  # how long a file is believed to be still there
# A script that has deleted its folder may be about to make it, and fails if we do so first.
_GRACE_SECONDS = 1.0
_RESTORED_BYTES = 16_000_000  # the rest may have been deleted to make room


class RankFileHandler(QuickHandler, lifetime.Listener):
    """Write this process's records to `log_dir/rank<r>.run<n>.<token>.log`.

    Files of earlier launches move to `log_dir/run_<k>/`. Only the listed `ranks` write. With
    `max_bytes`, a full file is followed by a new part, and `backup_count` full parts are kept
    (all of them by default). A record is with the operating system before the log call returns.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str],
        *,
        ranks: RanksLike | RankList = "",
        format: str = "text",
        run_id: str | None = None,
        max_bytes: int | str = 0,
        backup_count: int | None = None,
    ) -> None:
        directory = settings.parse_directory("log_dir", log_dir)
        formatter = RankFormatter(format)
        self._ranks = settings.parse_ranks("ranks", ranks)
        self._max_bytes = settings.parse_size("max_bytes", max_bytes) or sys.maxsize
        self._backup_count = (
            None if backup_count is None else settings.parse_count("backup_count", backup_count)
        )
        self._folder = Folder(directory, run_id)
        self._stream: FileIO | None = None
        self._on_new_header: Callable[[], None] = lambda: None
        self._on_restore: Callable[[], None] = lambda: None
        self._start_afresh()
        self._follow(placement.current())
        can_wait = _tracker.placement.rank is None or placement.is_starting_worker()
        if self._listed and not can_wait:
            try:
                self._open()
            except OSError as error:
                raise unusable(directory, error) from error
        super().__init__()
        self.setFormatter(formatter)
        lifetime.listen(self)

    def _start_afresh(self) -> None:
        self._file: OwnFile | None = None
        self._placement: Placement | None = None
        self._size = self._lost = 0
        self._needs_header = True
        self._torn = self._warned = self._busy = False
        self._next_check = 0.0
        self._deleted_at: float | None = None

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if "_placement" not in record.__dict__:
                stamp(record)
            if _tracker.placement is not self._placement:
                self._append(None)
            if not self._listed:
                return
            data = self._encode(record)
        except RecursionError:
            raise
        except Exception:
            self.handleError(record)
            return
        self._append(data)

    def _append(self, data: bytes | None) -> None:
        """Bring the file up to date and write `data`. With None, only follow a change of rank."""
        if self._busy:
            if data:
                self._append_from_signal_handler(data)
            return
        try:
            self._busy = True
            if data is None:
                self._follow(_tracker.placement)
                return
            if (now := monotonic()) >= self._next_check:
                self._next_check = now + _CHECK_SECONDS
                self._check_file(now)
            stream = self._stream or self._open()
            if self._size and self._size + len(data) > self._max_bytes:
                self._rotate()
                stream = self._stream or self._open()
            if self._needs_header or self._lost:
                self._write_preamble(stream)
            written = stream.write(data)
            self._size += written
            if written < len(data):
                self._torn = True
                self._write(stream, data[written:])
            if written > formats.MAX_LINE:
                self._rotate()  # so that `logs` refuses no other record with this one
        except OSError as error:
            self._note_loss(error, count=bool(data))
        finally:
            self._busy = False

    def _append_from_signal_handler(self, data: bytes) -> None:
        """It may have interrupted anything, and may never return, so it only writes, and now."""
        try:
            if self._stream is not None:
                self._write(self._stream, data)
            else:
                with FileIO(self._own_file().open(), "a") as stream:
                    self._write(stream, data if stream.tell() else self._header() + data)
        except OSError as error:
            self._note_loss(error)

    def _share(self) -> str | None:
        """Ready the file for another process to append to, count what it has added, and say where.

        `_on_new_header` is called whenever that process must move on.
        """
        with self.lock:  # type: ignore[union-attr]
            if _tracker.placement is not self._placement:
                self._append(None)
            if self._listed and not self._busy:
                with contextlib.suppress(OSError):
                    self._size = self._stream.seek(0, os.SEEK_END) if self._stream else self._size
                self._append(b"")
            return self._file.path if self._listed and self._file else None

    def _encode(self, record: logging.LogRecord) -> bytes:
        text = self.format(record)
        if not isinstance(self.formatter, RankFormatter) and not text.isprintable():
            text = formats.fold(text)
        return (text + "\n").encode("utf-8", "backslashreplace")

    def _write(self, stream: FileIO, data: bytes) -> None:
        written = stream.write(data)
        self._size += written
        while written < len(data):  # the disk is filling up, and the next write will say so
            self._torn = True
            data = data[written:]
            written = stream.write(data)
            self._size += written
        self._torn = False

    def _write_preamble(self, stream: FileIO) -> None:
        if self._torn:
            self._write(stream, b"\n")
        if self._needs_header:
            self._write(stream, self._header())
            self._needs_header = False
            self._on_new_header()
        if self._lost:
            message = f"{self._lost} record(s) before this one could not be written"
            notice = make_record("compile_safe_log", logging.ERROR, message, __file__)
            with contextlib.suppress(KeyError, ValueError):  # a pattern wants a field of its own
                self._write(stream, self._encode(notice))
            self._lost = 0

    def _header(self) -> bytes:
        if getattr(self.formatter, "_kind", None) != "text":
            return b""
        rank, local_rank, world_size = map(formats.number_label, _tracker.placement)
        header = (
            f"{formats.HEADER} version={formats.VERSION} rank={rank} local_rank={local_rank} "
            f"world_size={world_size} pid={os.getpid()} host={socket.gethostname()}"
        )
        return f"{printable(header)}\n".encode()

    def _note_loss(self, error: OSError, count: int = 1) -> None:
        pass_on_interruption(error)
        self._lost += count
        if not self._warned:
            self._warned = True
            path = self._file.path if self._file else self._folder.directory
            warn(
                f"cannot write to {path!r}: {error.strerror or error}. The job goes on, and "
                "records are missing from this file until it can be written again."
            )

    def _follow(self, now: Placement) -> None:
        """The rank is new, or has become known."""
        self._placement = now
        self._listed = self._ranks.includes(*now)
        self._needs_header = True
        self._folder.warn_if_split(now)
        if self._file is None:
            return
        file, is_moved = self._file, now.rank != self._file.name.rank
        is_unused = not self._listed and not self._size and not file.name.part
        if is_moved or is_unused:
            self._release()
        if is_unused:
            file.delete()
        if is_unused or (is_moved and file.is_inherited):  # its records are the old rank's
            self._file, self._size = None, 0
            return
        for part in range(file.name.part):
            file.part(part).rename(now.rank)
        file.rename(now.rank)

    def _own_file(self) -> OwnFile:
        if self._file is None:
            self._file = OwnFile.new(self._folder, _tracker.placement.rank, "log")
            lifetime.listen(self)
        return self._file

    def _open(self) -> FileIO:
        stream = FileIO(self._own_file().open(), "a+")
        self._size = stream.tell()
        self._needs_header |= not self._size
        stream.seek(max(0, self._size - 1))
        self._torn = stream.read(1) not in (b"", b"\n")  # as a full disk leaves it
        self._stream = stream
        return stream

    def _check_file(self, now: float) -> None:
        """A deleted file is still open, so it takes records until they can be copied back."""
        if not (self._stream or self._size) or self._own_file().exists():
            return
        if self._stream is None:  # `dictConfig` has closed it
            self._size = 0
            warn(f"{self._own_file().path!r} was deleted, and starts again from here.")
            return
        if self._deleted_at is None:
            self._deleted_at = now
            warn(f"{self._own_file().path!r} was deleted while in use. It will be written again.")
            with contextlib.suppress(RuntimeError):  # Python is exiting, and `close` will do it
                start_unlisted(self._restore_when_quiet)
        if now >= self._deleted_at + _GRACE_SECONDS or self._folder.is_made_anew():
            self._restore()

    def _restore_when_quiet(self) -> None:
        sleep(_GRACE_SECONDS)
        if self._deleted_at is not None:
            self._share()

    def _restore(self) -> None:
        old, self._deleted_at = self._stream, None
        if old is None:
            return
        kept = b""
        with contextlib.suppress(OSError):  # deleted from another host, it is really gone
            start = old.seek(max(0, old.seek(0, os.SEEK_END) - _RESTORED_BYTES))
            kept = old.readall()
            if start:
                kept = self._header() + kept.partition(b"\n")[2]
        self._write(self._open(), kept)
        with contextlib.suppress(OSError):
            old.close()
        self._on_restore()

    def _rotate(self) -> None:
        """Parts are numbered upwards and never shifted, so archiving cannot collide with this."""
        assert self._file is not None
        if self._deleted_at is not None:
            return
        self._release()
        if self._backup_count is not None and self._file.name.part >= self._backup_count:
            self._file.part(self._file.name.part - self._backup_count).delete()
        self._file.advance()
        self._size = 0

    def _release(self) -> None:
        try:
            if self._deleted_at is not None:
                self._restore()
            stream, self._stream = self._stream, None
            if stream is not None:
                stream.close()
        except OSError as error:  # NFS reports a full disk only now
            self._note_loss(error)

    def close(self) -> None:
        """Close the file. A later record opens it again, since `dictConfig` closes everything."""
        with self.lock:  # type: ignore[union-attr]
            if placement.current() is not self._placement:
                self._append(None)
            if not self._busy:  # or a signal handler would close it under the write in progress
                self._release()
        super().close()

    def after_fork(self) -> None:
        self._deleted_at = None
        self._release()
        self._start_afresh()

    def on_failure(self, failure: lifetime.Failure) -> None:
        """Python prints the traceback on the console, where it does not say which rank failed."""
        record = make_record("python", logging.CRITICAL, failure.message, "<exit>")
        record.exc_text = failure.traceback
        self.handle(record)

    def on_exit(self) -> None:
        self.close()
