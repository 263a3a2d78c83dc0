"""The flags of `run` that give an unchanged script rank-aware logging."""

from __future__ import annotations

import argparse
import os
from typing import Any

from compile_safe_log._settings import ranks

_FLAGS: dict[str, tuple[str, str | None, str]] = {
    "log_dir": ("--log-dir", "DIR", "write a log file per process into this folder"),
    "level": ("--log-level", "LEVEL", "the root logger's level (default: INFO)"),
    "console_ranks": ("--console-ranks", "RANKS", "ranks that log to the console (default: 0)"),
    "file_ranks": ("--file-ranks", "RANKS", "ranks that write a file (default: all)"),
    "errors_from_all_ranks": (
        "--errors-from-all-ranks",
        "on|off",
        "show every rank's errors on the console (default: on)",
    ),
    "format": ("--log-format", "text|json", "the format of the files (default: text)"),
    "run_id": ("--run-id", "ID", "a name that all ranks of this launch share"),
    "max_bytes": ("--log-max-bytes", "SIZE", "start a new file at this size, such as 100MB"),
    "backup_count": ("--log-backup-count", "N", "full files to keep per process (default: all)"),
    "flight_recorder": ("--flight-recorder", "N", "keep the last N records for diagnose, or `on`"),
    "hang_after": ("--hang-after", "SECONDS", "report a hang after this long (300), or `off`"),
    "capture_output": ("--capture-output", None, "send stdout, stderr and warnings to the files"),
    "all_ranks_level": ("--all-ranks-level", "LEVEL", "show this level and above from every rank"),
    "all_ranks_loggers": ("--all-ranks-loggers", "NAMES", "show these loggers from every rank"),
}
_SWITCH = {"action": "store_const", "const": "on"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "rank-aware logging", "Any of these, or its variable, calls setup_logging() first."
    )
    for name, (flag, metavar, description) in _FLAGS.items():
        form: dict[str, Any] = {"metavar": metavar} if metavar else _SWITCH
        group.add_argument(flag, dest=f"logging_{name}", help=description, **form)


def as_variables(args: argparse.Namespace) -> dict[str, str]:
    """Child processes, and the script's own setup_logging(), read the flags as variables."""
    variables = {}
    for name, (flag, _, _) in _FLAGS.items():
        if (text := getattr(args, f"logging_{name}")) is not None:
            ranks.OPTIONS[name].parse(flag, text)  # so that an error names the flag
            variables[ranks.OPTIONS[name].variable] = text
    return variables


def apply(variables: dict[str, str]) -> None:
    """Set logging up if a flag or a variable asks for it."""
    os.environ.update(variables)
    if (log_dir := ranks.resolve_one("log_dir")) is not None:
        os.environ[ranks.OPTIONS["log_dir"].variable] = log_dir  # absolute by now
    _set_up(even_if_inherited=True)


def apply_in_child() -> None:
    """Set logging up as `apply` did in the parent process, unless that has been inherited."""
    _set_up(even_if_inherited=False)


def _set_up(*, even_if_inherited: bool) -> None:
    if all(ranks.read_variable(name) is None for name in ranks.OPTIONS):
        return
    from compile_safe_log import _setup  # which a program without these settings need not load

    if even_if_inherited or not _setup.is_set_up():
        _setup.setup_logging()
        _setup.leave_room_for_own_set_up()
