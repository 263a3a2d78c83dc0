"""The rank's end of a relay: starting it, pointing descriptors 1 and 2 at it, and leaving it."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable

from compile_safe_log._ranks.capture import wire
from compile_safe_log._ranks.capture.wire import Outlet
from compile_safe_log._ranks.identity.children import PACKAGE_HOME
from compile_safe_log._settings.ranks import INHERITED_RELAY

if os.name == "posix":
    import ctypes
    import termios

_START = "import sys; sys.path[:] = sys.argv[2:]; from compile_safe_log._relay import main; main()"
_PATIENCE = 3.0  # seconds, for a console that takes nothing more

Line = tuple[float, int, str]  # time, descriptor and text


def identity(descriptor: int) -> str:
    status = os.fstat(descriptor)
    return f"{status.st_dev}:{status.st_ino}"


def current_outlets() -> dict[int, Outlet]:
    """Descriptors 1 and 2, which an ancestor may have pointed at a relay of its own."""
    token, *pipes = os.environ.get(INHERITED_RELAY, "").split(" ")
    return {fd: Outlet(fd, wire.mark_of(token) if identity(fd) in pipes else None) for fd in (1, 2)}


def _open_pipe(fd: int) -> tuple[int, int]:
    """In place of a terminal it is a terminal, which passes bytes on unchanged."""
    if not os.isatty(fd):
        return os.pipe()
    outer, inner = os.openpty()
    modes = termios.tcgetattr(inner)
    modes[1] &= ~termios.OPOST
    termios.tcsetattr(inner, termios.TCSANOW, modes)
    return outer, inner


def _flush_c_streams(*, from_now_on: bool = False) -> None:
    """C holds back stdout unless it is a terminal, and a crash would lose that."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        libc = ctypes.CDLL(None)
        stdout = ctypes.c_void_p.in_dll(libc, "__stdoutp" if sys.platform == "darwin" else "stdout")
        libc.fflush(stdout)
        if from_now_on:
            libc.setvbuf(stdout, None, 2, ctypes.c_size_t(0))  # _IONBF, as `python -u` does


class Link:
    def __init__(self, on_lines: Callable[[list[Line]], None], on_loss: Callable[[], None]) -> None:
        """Raises `OSError`, with nothing changed, if the relay cannot start."""
        before = current_outlets()
        self._inherited = os.environ.get(INHERITED_RELAY)
        token = (self._inherited or "").partition(" ")[0] or os.urandom(8).hex()
        self._mark = wire.mark_of(token)
        self._syncs = 0
        self._is_left = False
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self._pipes, readers = {}, []
            for fd in (1, 2):
                reader, self._pipes[fd] = _open_pipe(fd)
                readers.append(reader)
                theirs.callback(os.close, reader)
                ours.callback(os.close, self._pipes[fd])
            self.console = {fd: before[fd]._replace(descriptor=os.dup(fd)) for fd in (1, 2)}
            for outlet in self.console.values():
                ours.callback(os.close, outlet.descriptor)
            self._socket, far_end = socket.socketpair()
            self._socket.setblocking(True)  # whatever default the program has set
            ours.callback(self._socket.close)
            theirs.callback(far_end.close)
            memory = theirs.enter_context(tempfile.TemporaryFile())
            os.write(memory.fileno(), bytes(wire.PAGE_SIZE))
            self.page = wire.Page(memory.fileno())
            nested = [outlet.mark is not None for outlet in before.values()]
            _start_relay(token, nested, [*readers, far_end.fileno(), memory.fileno()])
            self._descriptors = ours.pop_all()
        # Where both streams go to one place, one pipe keeps prints and records in their order.
        ends = (1, 1) if identity(1) == identity(2) else (1, 2)
        self.outlets = {fd: Outlet(self._pipes[ends[fd - 1]], self._mark) for fd in (1, 2)}
        self._variable = " ".join([token, *map(identity, self._pipes.values())])
        self._listener = threading.Thread(
            None, self._listen, "compile-safe-log output", (on_lines, on_loss), daemon=True
        )

    def take_over(self) -> None:
        _flush_c_streams(from_now_on=True)
        for fd, pipe in self._pipes.items():
            os.dup2(pipe, fd)
        os.environ[INHERITED_RELAY] = self._variable
        self._listener.start()

    def tell(self, state: wire.State) -> None:
        with contextlib.suppress(OSError):  # the listener reports a lost relay
            wire.send(self._pipes[1], self._mark, wire.STATE, json.dumps(state).encode())

    def _listen(self, on_lines: Callable[[list[Line]], None], on_loss: Callable[[], None]) -> None:
        """The relay has put these lines in the file. Only the rank may write its ring."""
        rest = b""
        with contextlib.suppress(OSError):
            while data := self._socket.recv(1 << 16):
                *rows, rest = (rest + data).split(b"\n")
                fields = [row.decode("utf-8", "ignore").split(" ", 3) for row in rows]
                if fields:
                    on_lines([(float(when), int(fd), text) for _, when, fd, text in fields])
                    self.page.counters[wire.TAKEN] = int(fields[-1][0])
        if not self._is_left:
            on_loss()

    def wait(self) -> None:
        """Until all that has been written is stored and shown, or the console stops taking it."""
        _flush_c_streams()
        counters = self.page.counters
        self._syncs += len(self._pipes)
        with contextlib.suppress(OSError):
            for pipe in self._pipes.values():
                wire.send(pipe, self._mark, wire.SYNC)
        shown, deadline, seen = counters[wire.SHOWN], time.monotonic() + _PATIENCE, None
        while self._listener.is_alive() and time.monotonic() < deadline:
            if seen is None and counters[wire.SYNCED] >= self._syncs:
                seen = counters[wire.SEEN]
            if seen is not None and counters[wire.TAKEN] >= seen:
                return
            if seen is None and shown != (shown := counters[wire.SHOWN]):
                deadline = time.monotonic() + _PATIENCE
            time.sleep(0.001)

    def give_back(self) -> None:
        """The relay goes on for as long as a child process still writes to it."""
        self._is_left = True
        for fd, pipe in self._pipes.items():
            with contextlib.suppress(OSError):
                if identity(fd) == identity(pipe):  # or the program has since redirected it
                    os.dup2(self.console[fd].descriptor, fd)
        os.environ.pop(INHERITED_RELAY, None)
        if self._inherited is not None:
            os.environ[INHERITED_RELAY] = self._inherited
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if threading.current_thread() is not self._listener:
            self._listener.join(_PATIENCE)

    def close(self) -> None:
        """In a forked child too, whose copy of the socket would hide the rank's death."""
        with contextlib.suppress(OSError):
            self._descriptors.close()


def _start_relay(token: str, nested: list[bool], descriptors: list[int]) -> None:
    if not sys.executable or getattr(sys, "frozen", False):
        raise OSError("this program has no Python interpreter to start")
    # Without `site`, so that nothing activates itself there. In a session of its own, since
    # launchers kill a rank's whole process group.
    words = json.dumps([token, nested, descriptors]), *filter(None, sys.path), PACKAGE_HOME
    command = [sys.executable, "-S", "-c", _START, *map(str, words)]
    if status := subprocess.call(
        command, stdin=subprocess.DEVNULL, pass_fds=descriptors, start_new_session=True
    ):
        raise OSError(f"it ended with status {status}")
