"""A process's place in a log folder, and the files that it keeps there."""

from __future__ import annotations

import contextlib
import os
from os.path import join

from compile_safe_log._ranks.file_names import FileName, Suffix, archive_name, new_token
from compile_safe_log._ranks.identity import launch, launchers, lifetime, placement, processes
from compile_safe_log._ranks.identity.launchers import Placement
from compile_safe_log._ranks.writing import archive, succession
from compile_safe_log._settings.recorder import check_world_size
from compile_safe_log._settings.values import SettingError
from compile_safe_log._terminal import warn

_FLAGS = os.O_RDWR | os.O_APPEND | getattr(os, "O_BINARY", 0)
_NAME_THE_RUN = (
    "Set COMPILE_SAFE_LOG_RUN_ID to a new value for each launch, and the same on every node. "
    "Open MPI forwards it only with `-x COMPILE_SAFE_LOG_RUN_ID`, DeepSpeed only from a line in "
    ".deepspeed_env, and Ray only from runtime_env's env_vars."
)


class FolderError(SettingError, OSError):
    """The log folder cannot be used."""


def unusable(directory: str, error: OSError) -> FolderError:
    in_the_way = isinstance(error, FileExistsError | NotADirectoryError)
    cause = "a file stands where a folder is needed" if in_the_way else error.strerror or error
    return FolderError(
        f"Cannot write logs in {directory!r}: {cause}. "
        "Choose a folder that has free space and that every rank can write to."
    )


class _Memberships(lifetime.Listener):
    """The files that tell later launches that this process still runs."""

    def __init__(self) -> None:
        self.paths: set[str] = set()
        self.warned_of_split = False

    def after_fork(self) -> None:
        self.paths = set()

    def on_exit(self) -> None:
        for path in self.paths:
            with contextlib.suppress(OSError):
                os.unlink(path)


_memberships = _Memberships()


class Folder:
    """Joins this process's launch in `directory`, and archives earlier launches."""

    def __init__(self, directory: str, run_id: str | None) -> None:
        check_world_size(*placement.current()[::2])
        self.directory = directory
        self._launch = launch.find(directory, run_id)
        self._first = launch.first_of_rank()
        self._inodes: dict[str, os.stat_result] = {}
        try:
            self._join()
            if not os.access(directory, os.W_OK):
                raise PermissionError("permission denied")
        except OSError as error:
            raise unusable(directory, error) from error

    def _join(self) -> None:
        directory, process = self.directory, processes.identify()
        self.run, won = archive.claim(directory, self._launch)
        membership = self._membership = archive.enrol(directory, self.run, process)
        for path in (directory, os.path.dirname(directory)):
            self._inodes[path] = os.stat(path)
        if membership in _memberships.paths and not won:
            return
        _memberships.paths.add(membership)
        lifetime.listen(_memberships)
        rank, local_rank, _ = placement.current()
        is_first_rank = rank == 0 and not placement.tracker.is_worker()
        # Lightning's first node may not know that there are others.
        leads_second_node = rank is None and (launchers.node_rank(), local_rank) == (1, 0)
        if self._launch.kind == "unknown" and (is_first_rank or leads_second_node):
            warn(
                f"the launcher gives no id for this launch, so earlier logs in {directory!r} stay "
                f"where they are. {_NAME_THE_RUN}"
            )
        is_reused = self._launch.kind == "shared" and archive.has_later_run(directory, self.run)
        if is_reused and is_first_rank and not won:
            warn(
                f"this launch has the id of run {self.run} in {directory!r} ({self._launch.id}), "
                f"and joins it although a later run exists. Read it with --run {self.run}, or "
                "give each launch a run id of its own."
            )
        if won or is_first_rank:  # rank 0 too, in case the winner dies first
            try:
                archive.archive_earlier(directory, self.run, self._launch, process)
            except OSError as error:
                warn(f"some earlier logs stay in {directory!r}, as they cannot be moved: {error}")

    def is_helper(self) -> bool:
        """Whether this process only helps a rank that writes here, as a DataLoader's workers do."""
        return launch.is_helper(self._first)

    def is_made_anew(self) -> bool:
        """Whether the folder or its parent was deleted, and someone has made it again.

        A file that is still open keeps the inodes of its folders from being used again.
        """
        for path, earlier in self._inodes.items():
            with contextlib.suppress(OSError):
                return not os.path.samestat(os.stat(path), earlier)
        return False

    def rejoin(self) -> None:
        """After the folder has been cleared, the ranks must agree on a number again."""
        os.makedirs(self.directory, exist_ok=True)
        if not os.path.exists(self._membership) and archive.can_claim_again(
            self.directory, self.run, self._launch
        ):
            self._join()

    def warn_if_split(self, now: Placement) -> None:
        """A process that set up as if alone, and then became a rank, has a run to itself."""
        rank, local_rank, world_size = now
        if self._launch.kind != "local" or not rank or rank + 1 != world_size:
            return  # the last rank speaks for all
        is_own = self._launch.id.startswith(f"process:{processes.identify()}")
        if (is_own or local_rank not in (None, rank)) and not _memberships.warned_of_split:
            _memberships.warned_of_split = True
            warn(
                f"ranks set up logging before they knew of each other, so {self.directory!r} has "
                "this job under several run numbers. Set up after init_process_group(), or name "
                f"the run. {_NAME_THE_RUN}"
            )


class OwnFile:
    """One file of this process, which a later launch may archive at any moment."""

    def __init__(self, folder: Folder, name: FileName) -> None:
        self._folder = folder
        self.name = name
        self._last_seen = self._note = ""
        self.is_inherited = False

    @classmethod
    def new(cls, folder: Folder, rank: int | None, suffix: Suffix) -> OwnFile:
        """Name a new file. A helper may continue an ended helper's log, or replace its ring."""
        file = cls(folder, FileName(rank, folder.run, new_token(), 0, suffix))
        if folder.is_helper() and (name := succession.take_over(file._notes(), suffix)):
            file.name, file.is_inherited = name, True
            file._renew_note()
            if suffix == "ring":
                file.delete()
        return file

    def part(self, part: int) -> OwnFile:
        return OwnFile(self._folder, self.name._replace(part=part))

    def advance(self) -> None:
        """Stand for the next part from now on."""
        self.name, self._last_seen = self.name._replace(part=self.name.part + 1), ""

    def _notes(self) -> str:
        return archive.helpers_notes(self._folder.directory, self.name.run, self.name.rank)

    def _renew_note(self, *, is_deleted: bool = False) -> None:
        old, self._note = self._note, ""
        with contextlib.suppress(OSError):  # the file is then merely not handed on
            if self._folder.is_helper() and not is_deleted:
                self._note = succession.leave_note(self._notes(), self.name)
            if old and old != self._note:
                os.unlink(old)

    def _homes(self) -> tuple[str, str]:
        """In the order in which a file moves, so that looking in turn cannot miss it."""
        directory = self._folder.directory
        return directory, join(directory, archive_name(self.name.run))

    @property
    def path(self) -> str:
        paths = [join(home, str(self.name)) for home in self._homes()]
        return next(filter(os.path.exists, paths), paths[0])

    def exists(self) -> bool:
        """By name, since on NFS `fstat` would first write the whole file back."""
        if os.access(self._last_seen, os.F_OK):
            return True
        self._last_seen = self.path
        return os.access(self._last_seen, os.F_OK)

    def create(self) -> int:
        self._folder.rejoin()
        self.name = self.name._replace(run=self._folder.run)
        self._renew_note()
        path = join(self._folder.directory, str(self.name))
        return os.open(path, _FLAGS | os.O_CREAT | os.O_EXCL, 0o666)

    def reopen(self) -> int | None:
        for home in self._homes():
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                return os.open(join(home, str(self.name)), _FLAGS)
        return None

    def open(self) -> int:
        if (descriptor := self.reopen()) is not None:
            return descriptor
        try:
            return self.create()
        except FileExistsError:  # a signal handler that logs has made it in between
            if (descriptor := self.reopen()) is None:
                raise
            return descriptor

    def rename(self, rank: int | None) -> None:
        """Put the rank in the name, now that it is known. The old name stays if that fails."""
        name = self.name._replace(rank=rank)
        for home in self._homes() if name != self.name else ():
            with contextlib.suppress(OSError):
                os.rename(join(home, str(self.name)), join(home, str(name)))
                self.name = name
                break
        if self._note:  # a helper may have turned out to be a rank
            self._renew_note()

    def delete(self) -> None:
        self._renew_note(is_deleted=True)
        for home in self._homes():
            with contextlib.suppress(OSError):
                os.unlink(join(home, str(self.name)))
