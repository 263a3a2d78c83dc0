"""This process's rank, looked up again for each record because it can become known late."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable
from logging import LogRecord
from multiprocessing import current_process
from typing import Any, NamedTuple

from compile_safe_log._ranks.identity import launchers, processes
from compile_safe_log._ranks.identity.launchers import ALONE, UNSAID, Placement
from compile_safe_log._ranks.interruptions import pass_on_interruption

Stamp = tuple[int | None, int | None, int | None]

# os.environ.get raises and catches two exceptions for an absent name, which is a fifth of the cost
# of a record. The dict beneath it answers at once.
_environment: Any = getattr(os.environ, "_data", os.environ)
_RANK, _LOCAL_RANK = map(getattr(os.environ, "encodekey", str), ("RANK", "LOCAL_RANK"))

_last_group: tuple[Callable[[], object], tuple[int, int]] = (lambda: None), (0, 1)


def process_group() -> tuple[int, int] | None:
    """The rank and size of the default process group, if the program has made one."""
    global _last_group
    distributed = sys.modules.get("torch.distributed")
    if distributed is None:
        return None
    try:
        group = distributed.group.WORLD
        if group is None:
            return None
        known, numbers = _last_group
        if known() is not group:
            numbers = group.rank(), group.size()
            _last_group = weakref.ref(group), numbers  # a strong reference would keep its sockets
        return numbers
    except (AttributeError, RuntimeError, TypeError) as error:  # half imported, or built without it
        pass_on_interruption(error)
        return None


class Heritage(NamedTuple):
    """What a spawned child must be told, to know as much as a forked one."""

    placement: Placement
    group: tuple[int, int] | None
    spawn_index: int | None
    given: Placement
    worker_of: int | None  # the pid of the rank, if that is another process


class _Tracker:
    def __init__(self) -> None:
        self.placement = ALONE
        self._stamp: Stamp = ALONE[:]
        self._clues: object = None
        self._group: tuple[int, int] | None = None
        self._index: int | None = None  # from `mp.spawn`; its child's workers keep it
        self._given = launchers.torch_variables(processes.first_environment())
        self._pid = os.getpid()

    def heritage(self, spawn_index: int | None) -> Heritage:
        if spawn_index is not None:
            return Heritage(ALONE, None, spawn_index, launchers.torch_variables(), None)
        return Heritage(current(), self._group, self._index, self._given, self._pid)

    def inherit(self, heritage: Heritage) -> None:
        self.placement, self._group, self._index, self._given, worker_of = heritage
        self._stamp, self._clues, self._pid = self.placement[:], None, worker_of or os.getpid()

    def is_worker(self) -> bool:
        """Whether this is a child that stands where its parent does, as a DataLoader's do."""
        return self._pid != os.getpid()

    def refresh(self) -> Stamp:
        # The last group still holds after destroy_process_group().
        group = self._group = process_group() or self._group
        # Launchers set their variables one by one, and a record may come in between.
        clues = group or (
            _environment.get(_RANK),
            _environment.get(_LOCAL_RANK),
            len(_environment),
            current_process(),
        )
        if clues != self._clues:
            self.look_again()
            self._clues = clues
        return self._stamp

    def look_again(self) -> None:
        now = self._look_up(self._group)
        if now != self.placement:  # handlers notice a change by identity
            self.placement, self._stamp, self._pid = now, now[:], os.getpid()

    def _look_up(self, group: tuple[int, int] | None) -> Placement:
        if (index := launchers.spawn_index()) not in (None, self._index):
            self._index, self._pid = index, os.getpid()
        index = self._index
        launched = launchers.from_environment(index, self._given)
        if group is not None:
            grouped = Placement(group[0], None, group[1])
            if launched and launched.agrees_with(grouped):
                local_rank = index if launched.local_rank is None else launched.local_rank
                return grouped._replace(local_rank=local_rank)
            if launched and (launched.world_size or 0) > group[1]:
                return launched  # a private group inside a larger job, as inference engines make
            return grouped._replace(local_rank=0 if group[1] == 1 else index)
        if launched:
            return launched
        if index is not None:
            return Placement(index, index, None)  # right on one node; the group will settle it
        if self.is_worker():
            return self.placement  # a worker belongs to its parent's rank
        return UNSAID if launchers.multiprocessing_parent() else ALONE


tracker = _Tracker()


def current() -> Placement:
    """For set-up, which can afford to look at every variable."""
    tracker.refresh()
    tracker.look_again()
    return tracker.placement


def is_starting_worker() -> bool:
    """Workers come by the dozen and most never log, so they make their files only when they do."""
    return tracker.is_worker() and bool(getattr(current_process(), "_inheriting", False))


def stamp(record: LogRecord) -> Stamp:
    """Give `record` its `rank`, `local_rank` and `world_size`, once, and return them.

    A record factory would make `extra={"rank": 16}` raise. Here the caller's value stays, and the
    true numbers travel beside it, as a plain tuple that any process can unpickle.
    """
    fields = record.__dict__
    numbers: Stamp | None = fields.get("_placement")
    if numbers is None:
        numbers = fields["_placement"] = tracker.refresh()
        fields.setdefault("rank", numbers[0])
        fields.setdefault("local_rank", numbers[1])
        fields.setdefault("world_size", numbers[2])
    return numbers
