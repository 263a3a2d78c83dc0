"""Hand the files of a rank's helpers that have ended on to new ones.

A DataLoader starts new workers in every epoch. If each left files of its own, no setting would
bound the folder. Each helper's file has an empty note, named `<file>+<process>`, and whoever
renames the note has the file.
"""

from __future__ import annotations

import contextlib
import os

from compile_safe_log._ranks.file_names import FileName
from compile_safe_log._ranks.identity import processes
from compile_safe_log._ranks.identity.processes import ProcessId

_SPARED = 3  # the newest are left alone, as they may show why the job is failing


def leave_note(notes: str, name: FileName) -> str:
    """Say in the folder `notes` that this process has the file, and return the note's path."""
    os.makedirs(notes, exist_ok=True)
    with open(path := os.path.join(notes, f"{name}+{processes.identify()}"), "ab"):
        return path


def take_over(notes: str, suffix: str) -> FileName | None:
    """Return the file of a helper that has ended, which no other process can then take."""
    observer, ended = processes.identify(), []
    with contextlib.suppress(OSError):
        for note in os.listdir(notes):
            file, _, owner = note.partition("+")
            process, name = ProcessId.parse(owner), FileName.parse(file)
            if process and name and name.suffix == suffix:
                if processes.is_running(process, observer) is False:
                    ended.append((process.started.zfill(20), note, name))
    for _, note, name in sorted(ended)[:-_SPARED]:
        with contextlib.suppress(OSError):  # another helper was quicker
            os.rename(os.path.join(notes, note), os.path.join(notes, f"{name}+{observer}"))
            return name
    return None
