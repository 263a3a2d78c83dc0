"""Number the launches in a folder, and move earlier launches' files aside.

"It exists, so it is old" cannot tell a previous launch from a faster rank of this one. Here a file
carries its launch's number, and launches get their numbers from `.launches/<n>/id`. A slot never
changes, and appears by one rename, so no step needs a lock, a barrier or a clock.

Beside `id`, a slot has a `process-*` for each process that has not exited cleanly, `turn-*` and
`stall-*` from the search for a hang, and `helpers-<r>/`, which says whose file a worker has.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from collections import defaultdict
from os.path import join
from typing import NamedTuple

from compile_safe_log._ranks.file_names import (
    FileName,
    archive_name,
    archived_run,
    new_token,
    own_files_in,
)
from compile_safe_log._ranks.identity import processes
from compile_safe_log._ranks.identity.launch import Launch
from compile_safe_log._ranks.identity.processes import ProcessId

_LAUNCHES = ".launches"
_MEMBER = "process-"
_LOST = b"lost"  # stands in for a deleted slot whose files remain


class Claim(NamedTuple):
    run: int
    won: bool


def claim(directory: str, launch: Launch) -> Claim:
    """Find or make the slot that holds this launch's id."""
    os.makedirs(join(directory, _LAUNCHES), exist_ok=True)
    wanted = _encode(launch.id)
    for run in itertools.count():
        holder, published = _read_id(directory, run), False
        if holder is None:
            published = _publish(directory, run, _LOST if _has_files(directory, run) else wanted)
            # Over NFS a rename can succeed and report failure, so only the slot is believed.
            holder = _read_id(directory, run)
        if holder is None and "id" in os.listdir(_slot(directory, run)):
            holder = _read_id(directory, run)  # listing the slot has refreshed a stale cache
        # Launches without an id share a slot, but only until another launch comes between.
        if holder == wanted and (launch.kind != "unknown" or not has_later_run(directory, run)):
            return Claim(run, published)
    raise AssertionError("unreachable")


def can_claim_again(directory: str, run: int, launch: Launch) -> bool:
    """False if the slot is lost and files remain, which a new number would part from the rest."""
    return _read_id(directory, run) == _encode(launch.id) or not _has_files(directory, run)


def has_later_run(directory: str, run: int) -> bool:
    return _read_id(directory, run + 1) is not None


def _encode(launch_id: str) -> bytes:
    return launch_id.encode("utf-8", "backslashreplace")


def _slot(directory: str, run: int) -> str:
    return join(directory, _LAUNCHES, str(run))


def _read_id(directory: str, run: int) -> bytes | None:
    try:
        with open(join(_slot(directory, run), "id"), "rb") as file:
            return file.read()
    except FileNotFoundError:
        return None


def _has_files(directory: str, first_run: int) -> bool:
    """Whether `first_run` or a later run has files. If its slot is missing, it was deleted."""
    names = os.listdir(directory)
    for name in names[:]:
        if (run := archived_run(name)) is not None and run >= first_run:
            with contextlib.suppress(OSError):
                names += os.listdir(join(directory, name))
    return any(file.run >= first_run for file in own_files_in(names))


def _publish(directory: str, run: int, holder: bytes) -> bool:
    draft = join(directory, _LAUNCHES, f"draft-{new_token()}")
    os.mkdir(draft)
    try:
        with open(join(draft, "id"), "xb") as file:
            file.write(holder)
        with contextlib.suppress(OSError):  # fails if the slot is taken, since it is never empty
            os.rename(draft, _slot(directory, run))
            return True
        return False
    finally:
        with contextlib.suppress(OSError):
            os.unlink(join(draft, "id"))
        with contextlib.suppress(OSError):
            os.rmdir(draft)


def enrol(directory: str, run: int, process: ProcessId) -> str:
    """Note that `process` writes to `run`. It removes the returned file when it exits."""
    path = join(_slot(directory, run), f"{_MEMBER}{process}")
    with open(path, "ab"):
        return path


def helpers_notes(directory: str, run: int, rank: int | None) -> str:
    """Return the folder in which the helpers of a rank note their files."""
    return join(_slot(directory, run), f"helpers-{rank}")


def _is_over(directory: str, run: int, observer: ProcessId) -> bool:
    for name in os.listdir(_slot(directory, run)):
        if name.startswith(_MEMBER):
            member = ProcessId.parse(name.removeprefix(_MEMBER))
            if member is None or processes.is_running(member, observer) is not False:
                return False
    return True


def archive_earlier(directory: str, run: int, launch: Launch, observer: ProcessId) -> None:
    """Move the files of runs before `run` into `run_<k>/`. Any number of processes may at once."""
    if launch.kind == "unknown":
        return
    # Files are listed before members, so the writer of each listed file has enrolled.
    earlier: defaultdict[int, list[FileName]] = defaultdict(list)
    for file in own_files_in(os.listdir(directory)):
        if file.run < run:
            earlier[file.run].append(file)
    failure = None
    for old_run, files in sorted(earlier.items()):
        try:
            if launch.parent_id and _read_id(directory, old_run) == _encode(launch.parent_id):
                continue
            if launch.kind == "shared" or _is_over(directory, old_run, observer):
                _move(directory, files, join(directory, archive_name(old_run)))
        except OSError as error:
            failure = error
    if failure:
        raise failure


def _move(directory: str, files: list[FileName], destination: str) -> None:
    os.makedirs(destination, exist_ok=True)
    for name in map(str, files):
        with contextlib.suppress(FileNotFoundError):  # another process has moved it
            os.rename(join(directory, name), join(destination, name))
