"""The stacks of a frozen process, which cannot write its own.

`faulthandler`'s timer could, but it belongs to the program, and reads frames that may be changing.
py-spy reads them from outside, and with --nonblocking neither stops nor signals the process.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sysconfig
from typing import Any

from compile_safe_log._recorder.ring.beats import Stack, frames_of

_TIMEOUT_SECONDS = 2


def read_stacks(pid: int) -> tuple[Stack, ...]:
    """Empty if py-spy is not installed, or may not read that process."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if (program := shutil.which("py-spy", path=path)) is None:
        return ()
    command = [program, "dump", "--nonblocking", "--json", f"--pid={pid}"]
    try:
        done = subprocess.run(command, capture_output=True, check=True, timeout=_TIMEOUT_SECONDS)
        return tuple(map(_stack, reversed(json.loads(done.stdout))))  # it lists the main one last
    except (KeyError, OSError, TypeError, ValueError, subprocess.SubprocessError):
        return ()


def _stack(thread: dict[str, Any]) -> Stack:
    frames = reversed(thread["frames"])
    rows = ((each["filename"], each["line"], each["name"].rpartition(".")[2]) for each in frames)
    return Stack(frames_of(rows), thread["thread_name"] or "")
