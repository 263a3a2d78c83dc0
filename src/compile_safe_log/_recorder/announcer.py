"""Have one rank say what is wrong, once the job has stood still for too long.

Ranks take turns by creating a file, so that few read the rings however many there are. Another
file, named after the stall, keeps a later turn from telling of it again.
"""

from __future__ import annotations

import _thread
import contextlib
import logging
import os
import shlex
import sys
import time

from compile_safe_log._ranks.identity import placement, processes
from compile_safe_log._ranks.reading.runs import find_run
from compile_safe_log._ranks.writing.file_handler import RankFileHandler
from compile_safe_log._ranks.writing.folder import Folder
from compile_safe_log._terminal import warn

_LONGEST_TURN = 30.0
_WAIT_WITHOUT_A_LOG = 5.0  # so that a rank that has a log file speaks first


class Announcer:
    """Examines the job each time that this rank has stood still for another `hang_after`."""

    def __init__(self, folder: Folder, hang_after: float) -> None:
        self.hang_after = hang_after
        self.files: RankFileHandler | None = None
        self.is_busy = False
        self._folder = folder
        self._periods = 0  # how many times `hang_after` this rank has stood still
        self._claimed: set[str] = set()

    def after_beat(self, quiet: float) -> None:
        """Start a look at the job if one is due. It has its own thread, so that the beats go on."""
        may_idle = placement.tracker.is_worker() or hasattr(sys, "ps1")  # a prompt waits by design
        if not self.hang_after or self.is_busy or may_idle:
            return
        if self.files and not self.files._listed:
            quiet -= _WAIT_WITHOUT_A_LOG
        before, self._periods = self._periods, int(quiet // self.hang_after)
        if self._periods > max(before, 0):
            self.is_busy = True
            _thread.start_new_thread(self._take_turn, ())

    def _take_turn(self) -> None:
        length = min(self.hang_after, _LONGEST_TURN)
        name = f"turn-{int(time.time() // length)}"
        try:
            if self._claim(name):
                self._examine()
                time.sleep(length)
                self._claimed.discard(name)
                with contextlib.suppress(OSError):
                    os.unlink(self._path(name))
        except Exception as error:
            warn(f"this rank has stood still, and cannot find out why: {error}. The job goes on.")
            self.hang_after = 0.0
        finally:
            self.is_busy = False

    def _path(self, name: str) -> str:
        return os.path.join(os.path.dirname(self._folder._membership), name)

    def _claim(self, name: str) -> bool:
        """Return whether this process is the first to ask for `name`."""
        try:
            with open(self._path(name), "x"):
                return True
        except FileExistsError:
            return False
        except OSError:  # a full disk may be why the job hangs, so rank 0 then speaks for all
            is_first = name not in self._claimed and not placement.tracker.placement.rank
            self._claimed.add(name)
            return is_first

    def _examine(self) -> None:
        from compile_safe_log._recorder.diagnosis import examination, rendering

        directory, run = self._folder.directory, self._folder.run
        result = examination.diagnose(lambda: find_run(directory, run, "ring"), 1, self.hang_after)
        if not result.findings or result.findings[0].kind in examination.LESSER:
            return
        # It is the same stall until the ranks that are named have got on, and some rank has.
        marks = {e.rank: (e.id, e.beat and e.beat.changes) for e in result.job.ranks}
        named = {rank: marks.get(rank) for rank in result.findings[0].ranks}
        names = dict.fromkeys(f"stall-{processes.digest(str(each))}" for each in (marks, named))
        if all(map(self._claim, names)):
            advice = f"`compile-safe-log diagnose {shlex.quote(directory)}` says more."
            self._say([*rendering.headlines(result), f"The job is left running. {advice}"])

    def _say(self, lines: list[str]) -> None:
        """Write to the log and to stderr. Any lock may be held, so no write waits for another."""
        text = "\n".join(lines)
        record = logging.LogRecord("compile_safe_log", logging.ERROR, "<hang>", 0, text, None, None)
        kinds = RankFileHandler, logging.FileHandler
        files = (each for each in logging.root.handlers if isinstance(each, kinds))
        for handler in filter(None, dict.fromkeys([self.files, *files])):
            _thread.start_new_thread(handler.handle, (record,))
        for line in lines:
            warn(line)
