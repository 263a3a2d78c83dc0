"""Name a process so that another one can tell, later, whether it still runs."""

from __future__ import annotations

import hashlib
import os
import socket
from pathlib import Path
from typing import NamedTuple


class ProcessId(NamedTuple):
    """Pids are reused and containers have their own, so a pid alone shows nothing."""

    host: str
    boot: str
    namespace: str
    pid: int
    started: str

    def __str__(self) -> str:
        return "-".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> ProcessId | None:
        parts = text.split("-")
        if len(parts) != 5 or not parts[3].isdecimal() or len(parts[3]) > 9:
            return None
        return cls(parts[0], parts[1], parts[2], int(parts[3]), parts[4])


def digest(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "backslashreplace")).hexdigest()[:12]


def _read(path: str) -> str:
    try:
        return Path(path).read_bytes().decode("utf-8", "replace")
    except OSError:
        return ""


def _status(pid: int) -> list[str]:
    """The fields of /proc/PID/stat from the state on. Empty where there is no /proc."""
    return _read(f"/proc/{pid}/stat").rpartition(")")[2].split()


def first_environment() -> dict[str, str]:
    """Return the variables that this process was started with. Empty where there is no /proc."""
    return dict(entry.partition("=")[::2] for entry in _read("/proc/self/environ").split("\0"))


def identify(pid: int | None = None) -> ProcessId:
    pid = os.getpid() if pid is None else pid
    try:
        namespace = os.readlink("/proc/self/ns/pid")
    except OSError:
        namespace = ""
    status = _status(pid)
    return ProcessId(
        host=digest(socket.gethostname()),
        boot=digest(_read("/proc/sys/kernel/random/boot_id")),
        namespace=digest(namespace),
        pid=pid,
        started=status[19] if len(status) > 19 else "",
    )


def is_running(process: ProcessId, observer: ProcessId) -> bool | None:
    """`None` where `observer`, the calling process, cannot see that far."""
    if process.host != observer.host:
        return None
    if process.boot != observer.boot:
        return False
    if process.namespace != observer.namespace or os.name != "posix":
        return None
    if len(status := _status(process.pid)) > 19:
        return status[0] not in "ZX" and status[19] == process.started
    try:
        os.kill(process.pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass  # another user's process, hidden from /proc
    return True


def is_stopped(process: ProcessId) -> bool:
    """Whether a signal or a debugger has stopped a process that is known to run on this host."""
    return _status(process.pid)[:1] in (["T"], ["t"])


def find_ancestor(words: tuple[str, ...]) -> ProcessId | None:
    """The nearest ancestor whose command line has one of `words` as a program or a module."""
    pid = os.getppid()
    while pid > 0 and len(status := _status(pid)) > 1:
        command = _read(f"/proc/{pid}/cmdline").split("\0")
        if any(os.path.basename(word) in words for word in command):
            return identify(pid)
        pid = int(status[1])
    return None
