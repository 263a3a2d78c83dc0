"""What the package does in a process whose program never asked for it, as Python starts."""

from __future__ import annotations

import os
import sys
from multiprocessing import spawn
from typing import Any

import wrapt

from compile_safe_log._cli import logging_flags, subprocesses
from compile_safe_log._install import uninstall
from compile_safe_log._settings import ranks
from compile_safe_log._settings.mode_rules import current_rules
from compile_safe_log._settings.values import SettingError
from compile_safe_log._terminal import warn


def start() -> None:
    if _is_our_command():
        _join_runs()  # it checks the settings itself, and `logs` must not archive what it reads
        return
    wrapt.register_post_import_hook(_stand_down_if_misconfigured, "torch")
    if _program().startswith("from multiprocessing."):
        # A worker learns its rank, and its part in the count, from the data that it is sent.
        wrapt.wrap_function_wrapper(spawn, "prepare", _before_the_worker_loads)
    else:
        _set_up_logging()
        _join_runs()


def _program() -> str:
    """The script, the module after -m, or the code after -c."""
    return sys.orig_argv[-len(sys.argv)] if sys.argv[0] else ""


def _is_our_command() -> bool:
    name = os.path.basename(_program()).removeprefix("-m").partition(".")[0]
    return name == ("compile_safe_log" if sys.argv[0] == "-m" else "compile-safe-log")


def _join_runs() -> None:
    for spool in subprocesses.spools():
        from compile_safe_log._cli import tracking  # which mere activation need not load

        tracking.join(spool)


def _is_output_diverted() -> bool:
    """Whether an ancestor captures output, and yet this process's was sent somewhere else."""
    owner = os.environ.get(ranks.INHERITED_RELAY, "").split(" ")[1:2]
    if owner in ([], [str(os.getpid())]):  # the process that captured it may have run `exec`
        return False
    from compile_safe_log._ranks.capture.link import inherited_route  # rarely needed

    return not inherited_route(1).mark


def _set_up_logging() -> None:
    if _is_output_diverted():
        # The parent may be reading it, as `check_output` does, so no rank filter may touch it.
        os.environ[ranks.OPTIONS["capture_output"].variable] = "0"
    try:
        logging_flags.apply_in_child()
    except SettingError as error:
        warn(f"{error} Logging is left as it was.")


def _before_the_worker_loads(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    _set_up_logging()
    return wrapped(*args, **kwargs)


def _stand_down_if_misconfigured(_: object) -> None:
    """A bad mode would raise at the first compilation, in a program that is not to blame."""
    try:
        current_rules()
    except (SettingError, Warning) as error:  # a warning is raised under -W error
        warn(f"{error} The package is off in this process.")
        uninstall()
