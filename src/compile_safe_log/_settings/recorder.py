"""What the flight recorder takes from the launcher and from the process that started this one."""

from __future__ import annotations

import os

from compile_safe_log._settings.values import SettingError

MAX_WORLD_SIZE = 1_000_000

# Set by the package, not by users: the nearest process above this one that has a ring.
_RECORDING_ANCESTOR = "_COMPILE_SAFE_LOG_RECORDING"


def check_world_size(rank: int | None, world_size: int | None) -> None:
    for what, number, most in (
        ("world size", world_size, MAX_WORLD_SIZE),
        ("rank", rank, MAX_WORLD_SIZE - 1),
    ):
        if number is not None and number > most:
            raise SettingError(
                f"The {what} is {number}, and a job may have at most {MAX_WORLD_SIZE:,} ranks. "
                "Check RANK and WORLD_SIZE, or the variables that your launcher sets for them."
            )


def recording_ancestor() -> str | None:
    return os.environ.get(_RECORDING_ANCESTOR)


def set_recording_ancestor(process: str | None) -> None:
    """For the processes that this one starts from now on."""
    if process is None:
        os.environ.pop(_RECORDING_ANCESTOR, None)
    else:
        os.environ[_RECORDING_ANCESTOR] = process
