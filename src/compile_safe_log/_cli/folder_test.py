"""Try what log files and rings need of a folder, and leave nothing behind."""

from __future__ import annotations

import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from compile_safe_log._settings import ranks


def try_folder(directory: str) -> Iterator[tuple[str, bool, str]]:
    """Yield each check's name, whether it passed, and what it found.

    A folder that does not exist is not made, and no earlier run is archived.
    """
    from compile_safe_log._ranks.writing.folder import unusable  # other commands need not load it

    folder = Path(directory)
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    # A launch takes its number in there, and another user may have made it.
    launches = folder / ".launches"
    home = launches if os.path.lexists(launches) else nearest
    try:
        with tempfile.TemporaryFile(dir=nearest), tempfile.TemporaryDirectory(dir=home) as trial:
            Path(trial, "draft").mkdir()
            Path(trial, "draft", "file").write_bytes(bytes(mmap.PAGESIZE))
            state = "can be written" if nearest == folder else "can be made"
            free = shutil.disk_usage(nearest).free
            yield "folder", True, f"{directory} {state}, with {free / 1e6:,.0f} MB free"
            yield "archiving", *_try_renaming(Path(trial))
            if capacity := ranks.resolve_one("flight_recorder"):
                yield "flight recorder", *_try_ring(Path(trial, "ring"), capacity, free)
    except OSError as error:
        yield "folder", False, str(unusable(directory, error))


def _try_renaming(trial: Path) -> tuple[bool, str]:
    try:
        (trial / "draft").rename(trial / "slot")
        (trial / "slot" / "file").rename(trial / "file")
    except OSError as error:
        return False, f"renaming fails: {error.strerror}. Use a local disk, NFS or Lustre."
    return True, "files and folders can be renamed"


def _try_ring(path: Path, capacity: int, free: int) -> tuple[bool, str]:
    from compile_safe_log._recorder.ring.layout import file_size

    size = f"each process's ring takes {file_size(capacity) / 1e6:,.1f} MB"
    if file_size(capacity) > free:
        return False, f"{size}, which is more than is free. Make room, or keep fewer records."
    try:
        with path.open("w+b", buffering=0) as file:
            file.write(bytes(mmap.PAGESIZE))
            mmap.mmap(file.fileno(), 0).close()
    except OSError as error:
        return False, f"a file cannot be mapped here: {error.strerror}. Use a local disk."
    return True, size
