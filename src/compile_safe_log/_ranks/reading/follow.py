"""Watch a folder, and bring what the ranks of a running job add to it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator

from compile_safe_log._ranks.reading import merge
from compile_safe_log._ranks.reading.log_reader import LogReader
from compile_safe_log._ranks.reading.runs import Run, StoredFile
from compile_safe_log._settings.values import SettingError

# Polling, since a shared file system tells nobody of another host's writes.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.2, 0.7
_PAUSE_PER_FILE = 0.001


def rounds(
    place: str, find: Callable[[], Run], note: Callable[[str], None]
) -> Iterator[list[LogReader]]:
    """For ever, the logs of the run that `find` gives. Each brings what is new when iterated."""
    logs: dict[tuple[int | None, str], LogReader] = {}
    run: Run | None = None
    names: list[str] | None = None
    is_waiting = False
    while True:
        if names != (names := _names_in(place)):
            try:
                latest = find()
            except SettingError as error:
                if not is_waiting and run is None:
                    note(f"{error} Waiting for it.")
                is_waiting, names = True, None
            else:
                if run and latest.number != run.number and not is_waiting:
                    yield list(logs.values())  # its last lines
                    note(f"run {latest.number} has begun, and is followed from here on.")
                    logs = {}
                run, is_waiting = latest, False
                logs = _updated(logs, run.files, note)
        if not is_waiting:
            yield list(logs.values())
        time.sleep(min(_SHORTEST_PAUSE + _PAUSE_PER_FILE * len(logs), _LONGEST_PAUSE))


def _names_in(place: str) -> list[str]:
    try:
        return os.listdir(os.path.dirname(place) or "." if os.path.isfile(place) else place)
    except OSError:
        return []


def _updated(
    logs: dict[tuple[int | None, str], LogReader],
    files: list[StoredFile],
    note: Callable[[str], None],
) -> dict[tuple[int | None, str], LogReader]:
    by_process = merge.by_process(files)
    # A file is renamed when its rank becomes known, and keeps its token.
    renamed = {key[1]: log for key, log in logs.items() if key not in by_process}
    tokens = {token for _, token in by_process}
    updated = {key: log for key, log in logs.items() if key[1] not in tokens}  # it may come back
    for key, parts in by_process.items():
        log = logs.get(key) or renamed.pop(key[1], None)
        if log is None:
            log = LogReader(parts, merge.chunk_size(len(by_process)), note, is_live=True)
        log.parts = parts
        updated[key] = log
    return updated
