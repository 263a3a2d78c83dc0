"""One call that sets up the console, a file per rank and the flight recorder, and its undoing."""

from __future__ import annotations

import functools
import logging
import multiprocessing
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import wrapt

from compile_safe_log import _late
from compile_safe_log._ranks.capture.streams import Capture
from compile_safe_log._ranks.identity import children, lifetime, placement
from compile_safe_log._ranks.writing.file_handler import RankFileHandler
from compile_safe_log._ranks.writing.filters import RankFilter
from compile_safe_log._ranks.writing.formatter import RankFormatter
from compile_safe_log._ranks.writing.routing import Router
from compile_safe_log._recorder import FlightRecorder
from compile_safe_log._settings import ranks
from compile_safe_log._settings.ranks import LoggingSettings, RanksLike
from compile_safe_log._terminal import warn


@dataclass
class _Setup:
    settings: LoggingSettings
    files: RankFileHandler | None
    recorder: FlightRecorder | None
    earlier_level: int
    earlier_launch: str | None


_router = Router()
_capture = Capture(_router)
_current: _Setup | None = None


def setup_logging(
    log_dir: str | os.PathLike[str] | None = None,
    *,
    level: int | str | None = None,
    console_ranks: RanksLike | None = None,
    file_ranks: RanksLike | None = None,
    errors_from_all_ranks: bool | None = None,
    format: str | None = None,
    run_id: str | None = None,
    max_bytes: int | str | None = None,
    backup_count: int | None = None,
    flight_recorder: int | bool | None = None,
    hang_after: float | str | None = None,
    capture_output: bool | None = None,
    all_ranks_level: int | str | None = None,
    all_ranks_loggers: str | Iterable[str] | None = None,
) -> None:
    """Log to the console from some ranks, and to a file per process in `log_dir`.

    An argument left as `None` comes from its `COMPILE_SAFE_LOG_*` variable, or else its default.
    Another call replaces this one. A call that raises `ValueError` leaves logging as it was.
    Children started by `multiprocessing` inherit the set-up.

    Args:
        log_dir: The folder for the files. Without one there is only the console.
        level: The root logger's level. Default: INFO.
        console_ranks: "0" (the default), "0,3,8-15", "-1" (the last), "local:0", "" or "all",
            "none", or a list.
        file_ranks: The ranks that write a file. Default: all.
        errors_from_all_ranks: Show errors on the console whatever their rank. Default: True.
        format: "text" (the default) or "json", for the files, or for the console if there are no
            files. A `%(message)s` pattern is for the console only.
        run_id: A name that all ranks of this launch share. Default: the launcher's.
        max_bytes: Start a new file at this size, such as "100MB". Default: never.
        backup_count: How many full files each process keeps. Default: all.
        flight_recorder: How many of each rank's last records to keep for `diagnose`; True for
            2,000. Default: off.
        hang_after: With the recorder on, one rank says what is wrong once the job has stood still
            for this long, such as 90 or "10min"; 0 or "off" for never. Default: 300 seconds.
        capture_output: Treat stdout, stderr and warnings, from Python and from C, as records: they
            reach the files, and the console of `console_ranks` only. Default: off.
        all_ranks_level: Show this level and above on the console from every rank.
        all_ranks_loggers: Show these loggers, and their children, from every rank.
    """
    _late.flush_briefly()  # they belong in the files of the last set-up
    settings = ranks.resolve(
        log_dir=log_dir,
        level=level,
        console_ranks=console_ranks,
        file_ranks=file_ranks,
        errors_from_all_ranks=errors_from_all_ranks,
        format=format,
        run_id=run_id,
        max_bytes=max_bytes,
        backup_count=backup_count,
        flight_recorder=flight_recorder,
        hang_after=hang_after,
        capture_output=capture_output,
        all_ranks_level=all_ranks_level,
        all_ranks_loggers=all_ranks_loggers,
    )
    _apply(settings)
    _warn_of_absent_ranks(settings)


def _apply(settings: LoggingSettings) -> None:
    global _current
    old = _current
    new = _Setup(
        settings,
        None,
        None,
        old.earlier_level if old else logging.root.level,
        old.earlier_launch if old else os.environ.get(ranks.INHERITED_LAUNCH),
    )
    try:
        new.recorder = _recorder_for(settings, old)
        new.files = _files_for(settings, old)
    except BaseException:
        _close_unused(new, old)
        raise
    json_is_for_files = settings.format == "json" and settings.log_dir is not None
    _router.console.setFormatter(RankFormatter("text" if json_is_for_files else settings.format))
    if not settings.capture_output:
        _capture.stop()
    _router.gate = RankFilter(
        settings.console_ranks,
        errors_from_all_ranks=settings.errors_from_all_ranks,
        all_ranks_level=settings.all_ranks_level,
        all_ranks_loggers=settings.all_ranks_loggers,
    )
    _router.sinks = tuple(sink for sink in (new.recorder, new.files) if sink is not None)
    if new.files and new.recorder:
        new.files._on_restore = new.recorder._restore
    if new.recorder:
        new.recorder._announcer.files = new.files
        new.recorder._announcer.hang_after = settings.hang_after
    _router.install()
    logging.root.setLevel(settings.level)
    _current = new
    _follow_compiler()
    if settings.capture_output:
        _capture.start(new.files, new.recorder)
    children.send(__name__, lambda: functools.partial(_inherit, settings, logging.root.level))
    if old:
        _close_unused(old, new)


def _follow_compiler() -> None:
    """Have the recorder told of compilations, without importing Dynamo for it."""

    def connect(_: object) -> None:
        from compile_safe_log._dynamo.counting import compilations

        recorder = get_flight_recorder()
        compilations.report_to(recorder._note_compilation if recorder else None)

    if get_flight_recorder() or "compile_safe_log._dynamo.counting.compilations" in sys.modules:
        wrapt.register_post_import_hook(connect, "torch._dynamo")


def _inherit(settings: LoggingSettings, level: int) -> None:
    try:
        _apply(settings._replace(level=level))
    except (OSError, ValueError) as error:
        warn(f"process {os.getpid()} goes on without its parent's logging: {error}")
    else:
        leave_room_for_own_set_up(inherited_level=level)


def leave_room_for_own_set_up(inherited_level: int | None = None) -> None:
    """Take our handler off the root logger, in a program that has not asked for it.

    There it would make `basicConfig`, and code that asks `hasHandlers()`, do nothing. The router
    still gives it the records that no other handler shows.
    """
    logging.root.removeHandler(_router.console)
    original = logging.basicConfig

    @functools.wraps(original)
    def basic_config(**keywords: Any) -> None:
        if sys._getframe(1).f_globals is vars(logging) and is_set_up():
            logging.root.addHandler(_router.console)  # `logging.info` wants a default handler
            return
        logging.root.removeHandler(_router.console)
        original(**keywords)
        if ranks.read_variable("level") is not None:
            logging.root.setLevel(ranks.resolve_one("level"))
        elif inherited_level is not None and multiprocessing.parent_process() is None:
            # The child is importing the main module, whose call the parent's level came after.
            logging.root.setLevel(inherited_level)

    logging.basicConfig = basic_config


def teardown_logging() -> None:
    """Make the calls that are queued, undo `setup_logging` if it has run, and close its files."""
    global _current
    _late.flush_briefly()
    old, _current = _current, None
    if old is None:
        return
    children.stop_sending(__name__)
    _capture.stop()
    _router.uninstall()
    _router.sinks = ()
    _follow_compiler()
    logging.root.setLevel(old.earlier_level)
    _close_unused(old, None)
    if old.earlier_launch is None:
        os.environ.pop(ranks.INHERITED_LAUNCH, None)
    else:
        os.environ[ranks.INHERITED_LAUNCH] = old.earlier_launch


def is_set_up() -> bool:
    return _current is not None


def get_flight_recorder() -> FlightRecorder | None:
    """The recorder that `setup_logging` made, for your own spans. `None` if it is off."""
    return _current.recorder if _current else None


def _unchanged(old: _Setup, settings: LoggingSettings, *names: str) -> bool:
    names = ("log_dir", "run_id", *names)
    return all(getattr(old.settings, name) == getattr(settings, name) for name in names)


def _files_for(settings: LoggingSettings, old: _Setup | None) -> RankFileHandler | None:
    if settings.log_dir is None:
        return None
    if old and _unchanged(old, settings, "file_ranks", "format", "max_bytes", "backup_count"):
        return old.files
    return RankFileHandler(
        settings.log_dir,
        ranks=settings.file_ranks,
        format="json" if settings.format == "json" else "text",
        run_id=settings.run_id,
        max_bytes=settings.max_bytes,
        backup_count=settings.backup_count,
    )


def _recorder_for(settings: LoggingSettings, old: _Setup | None) -> FlightRecorder | None:
    if settings.log_dir is None or not settings.flight_recorder:
        return None
    if old and _unchanged(old, settings, "flight_recorder"):
        return old.recorder
    recorder = FlightRecorder(
        settings.log_dir,
        settings.flight_recorder,
        run_id=settings.run_id,
        hang_after=settings.hang_after,
    )
    # dictConfig closes every handler, and a death after that must still show as one.
    recorder._stays_open = True
    return recorder


def _close_unused(setup: _Setup, successor: _Setup | None) -> None:
    if setup.files and not (successor and successor.files is setup.files):
        setup.files.close()
        lifetime.stop_listening(setup.files)
    if setup.recorder and not (successor and successor.recorder is setup.recorder):
        setup.recorder._stays_open = False
        setup.recorder.close()


def _warn_of_absent_ranks(settings: LoggingSettings) -> None:
    rank, _, world_size = placement.current()
    if rank != 0 or world_size is None or world_size == 1:
        return  # a lone process may yet turn out to be a rank
    for name in ("console_ranks", "file_ranks"):
        listed: ranks.RankList = getattr(settings, name)
        absent = [not -world_size <= each.start < world_size for each in listed.global_ranks]
        if absent and all(absent) and not listed.local_ranks:
            warn(
                f"{name}={listed.text!r} names no rank of this job, whose last is {world_size - 1}."
            )
