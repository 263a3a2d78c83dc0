"""What ended a process or a thread, as text that keeps none of its frames alive."""

from __future__ import annotations

import traceback
from typing import NamedTuple


class Failure(NamedTuple):
    summary: str
    traceback: str
    frames: list[tuple[str, int, str]]  # file, line and function, outermost first
    thread: str | None = None  # the thread that ended, if the process goes on
    exit_status: int | None = None  # if the program asked to exit

    @property
    def message(self) -> str:
        if self.exit_status is not None:
            return f"exit with status {self.exit_status}{self.summary and ': '}{self.summary}"
        where = "" if self.thread is None else f" in thread {self.thread!r}"
        return f"uncaught exception{where}: {self.summary}"


def exit_status(request: SystemExit) -> int:
    """As the shell sees it."""
    return (request.code or 0) % 256 if isinstance(request.code, int | None) else 1


def describe(error: BaseException | None) -> Failure | None:
    """None if `error` is none, or is a request to exit with status 0."""
    if error is None:
        return None
    steps = list(traceback.walk_tb(error.__traceback__))
    frames = [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in steps]
    text = "".join(traceback.format_exception(error)).rstrip()
    if not isinstance(error, SystemExit):
        return Failure(_summary(error), text, frames)
    if steps and steps[-1][0].f_globals.get("__name__") == "torch.multiprocessing.spawn":
        return describe(error.__context__)  # it hands the exception to the parent, and exits
    if not (status := exit_status(error)):
        return None
    reasons = [] if isinstance(error.code, int) else [_summary(error).partition(": ")[2]]
    if error.__context__ is not None:
        reasons.append(f"while handling {_summary(error.__context__)}")
    return Failure(", ".join(reasons), text, frames, exit_status=status)


def _summary(error: BaseException) -> str:
    lines = traceback.format_exception_only(error)
    return lines[-1 if isinstance(error, SyntaxError) else 0].strip()
