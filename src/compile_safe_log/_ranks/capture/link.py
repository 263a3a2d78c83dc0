"""The rank's end of a relay: starting it, pointing descriptors 1 and 2 at it, and leaving it."""

from __future__ import annotations

import contextlib
import ctypes
import io
import json
import math
import mmap
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from compile_safe_log._ranks.capture import wire
from compile_safe_log._ranks.identity.children import PACKAGE_HOME
from compile_safe_log._ranks.interruptions import pass_on_interruption
from compile_safe_log._ranks.threads import start_unlisted
from compile_safe_log._settings.ranks import INHERITED_RELAY
from compile_safe_log._terminal import warn

_START = "import sys; sys.path[:] = sys.argv[2:]; from compile_safe_log._relay import main; main()"
PATIENCE = 3.0  # seconds for which an exit waits for the relay
_MOST_RESTARTS = 10


class Route(NamedTuple):
    """How stored text gets to the console from a descriptor that is captured."""

    mark: bytes = b""  # if the descriptor leads to a relay
    # Waits until native output that came earlier is out, and returns the console if it is at hand.
    wait: Callable[[], io.FileIO | None] = lambda: None


def identity(descriptor: int, fstat: Callable[[int], os.stat_result] = os.fstat) -> tuple[int, ...]:
    """Return what tells the descriptor's file from all others, or nothing if it is closed."""
    try:
        return fstat(descriptor)[1:3]
    except OSError as error:
        pass_on_interruption(error)
        return ()


def inherited_route(descriptor: int) -> Route:
    """An ancestor may have pointed the descriptor at a relay of its own."""
    token, *pipes = os.environ.get(INHERITED_RELAY, "").split(" ")
    return Route(wire.mark_of(token) if _spell(descriptor) in pipes else b"")


def _spell(descriptor: int) -> str:
    return ":".join(map(str, identity(descriptor)))


def _unbuffer_c_stdout() -> None:
    """C holds back stdout unless it is a terminal, and a crash would lose that."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        libc = ctypes.CDLL(None)
        stdout = ctypes.c_void_p.in_dll(libc, "__stdoutp" if sys.platform == "darwin" else "stdout")
        libc.fflush(stdout)
        libc.setvbuf(stdout, None, 2, ctypes.c_size_t(0))  # _IONBF, as `python -u` does


class Link:
    """It keeps the pipes' reading ends open, so that no writer dies with a killed relay."""

    def __init__(self, is_merged: bool, on_lines: Callable[[list[Any]], None]) -> None:
        """With `is_merged`, both streams share a pipe, which keeps their order."""
        self._on_lines, self.patience, self._identity = on_lines, math.inf, identity
        self._inherited = os.environ.get(INHERITED_RELAY)
        self._token = (self._inherited or "").partition(" ")[0] or os.urandom(8).hex()
        self._nested = [fd for fd in (1, 2) if inherited_route(fd).mark]
        self._pipe_of = {1: 1, 2: 1 if is_merged else 2}
        self._is_left, self._listening = False, threading.Lock()
        self._socket: socket.socket | None = None
        with contextlib.ExitStack() as opened:
            self._consoles = {fd: opened.enter_context(io.FileIO(os.dup(fd), "w")) for fd in (1, 2)}
            used = (1,) if is_merged else (1, 2)
            pipes = {fd: os.openpty() if os.isatty(fd) else os.pipe() for fd in used}
            self._readers = {fd: ends[0] for fd, ends in pipes.items()}
            self._writers = {fd: ends[1] for fd, ends in pipes.items()}
            for descriptor in (*self._readers.values(), *self._writers.values()):
                opened.callback(os.close, descriptor)
            self._first_pipe = [*map(identity, pipes[1])]
            chosen = tempfile.tempdir  # once it is set, the program's own TMPDIR has no effect
            self._memory = opened.enter_context(tempfile.TemporaryFile(buffering=0))
            tempfile.tempdir = chosen
            self._memory.write(bytes(ctypes.sizeof(wire.Page)))
            self._page = wire.Page.from_buffer(mmap.mmap(self._memory.fileno(), 0))
            self.pipes, self._opened = [*self._page.pipes], opened.pop_all()

    def take_over(self) -> dict[tuple[int, ...], Route]:
        """Start the relay, and return the routes from its pipes. A failure changes no stream."""
        self._start_relay()
        start_unlisted(self._listen)
        _unbuffer_c_stdout()
        for fd, pipe in self._pipe_of.items():
            os.dup2(self._writers[pipe], fd)
        os.environ[INHERITED_RELAY] = f"{self._token} {os.getpid()} {_spell(1)} {_spell(2)}"
        mark = wire.mark_of(self._token)
        return {identity(fd): Route(mark, partial(self._wait, fd)) for fd in self._writers}

    def _start_relay(self) -> None:
        if not sys.executable or getattr(sys, "frozen", False):
            raise OSError("this program has no Python interpreter to start")
        self._socket, far_end = socket.socketpair()
        self._socket.setblocking(True)  # whatever default the program has set
        passed = [far_end.fileno(), self._memory.fileno(), *self._readers.values()]
        words = json.dumps([self._token, self._nested, *passed]), *sys.path, PACKAGE_HOME
        # Without `site`, so that nothing activates itself there. In a session of its own, since
        # launchers kill a rank's whole process group.
        with far_end:
            if status := subprocess.call(
                [sys.executable, "-S", "-c", _START, *map(str, filter(None, words))],
                stdin=None if 0 in passed else subprocess.DEVNULL,
                stdout=self._consoles[1],
                stderr=self._consoles[2],
                pass_fds=passed,
                start_new_session=True,
            ):
                raise OSError(f"it ended with status {status}")

    def tell(self, state: dict[str, object]) -> None:
        self._page.state = json.dumps(state).encode()
        if self._socket and self._is_intact():
            with contextlib.suppress(OSError):  # the relay also looks before each round
                self._socket.send(b"!", socket.MSG_DONTWAIT | getattr(socket, "MSG_NOSIGNAL", 0))

    def _listen(self) -> None:
        """Take the lines that the relay has stored, and start it again if it is killed."""
        with self._listening:
            for restarts_left in range(_MOST_RESTARTS, -1, -1):
                self._take_lines()
                if self._is_left or not self._is_intact():
                    return
                with contextlib.suppress(OSError):
                    if restarts_left:
                        self._start_relay()
                        warn("the relay has been killed, with any output in it. Another goes on.")
            self.patience = 0
            self._point_at_console(self._pipe_of)
            for fd, reader in self._readers.items():
                os.dup2(self._writers[fd], reader, inheritable=False)
            warn("only Python's output is captured from here on, as the relay has been killed.")

    def _take_lines(self) -> None:
        assert self._socket is not None
        rest = b""
        with contextlib.suppress(OSError):
            while (data := self._socket.recv(1 << 16)) and self._is_intact():
                *rows, rest = (rest + data).split(b"\n")
                for seen, lines in map(json.loads, rows):
                    self._on_lines(lines)
                    self._page.taken = seen
                for fd, reader in self._readers.items():
                    if self.pipes[fd].is_broken:  # as writers must find out
                        os.dup2(self._writers[fd], reader, inheritable=False)
                        self.pipes[fd].is_released = True
        # If the program has closed our descriptors, the number may be one of its own by now.
        self._socket.close() if self._is_intact() else self._socket.detach()

    def _is_intact(self) -> bool:
        """A program may close all descriptors that it does not know, and use the numbers again."""
        return self._identity(self._readers[1]) in self._first_pipe

    def _wait(self, fd: int) -> io.FileIO | None:
        if not self._is_intact():
            return None
        if not self.pipes[fd].wait(self._readers[fd], self.patience):
            self.patience = 0
        return None if fd in self._nested else self._consoles[fd]

    def drain(self) -> None:
        """Wait, though not for long, until all native output so far is stored and shown."""
        if self._is_intact():
            deadline = time.monotonic() + min(self.patience, PATIENCE)
            for fd, reader in self._readers.items():
                self.pipes[fd].wait(reader, deadline - time.monotonic())
            seen = self._page.seen
            while self._page.taken < seen and time.monotonic() < deadline:
                time.sleep(0.001)

    @contextlib.contextmanager
    def stepping_aside(self, shown: Iterable[int]) -> Iterator[None]:
        """Around an `exec`. Nobody waits for the relay then, except the reader of a pipe."""
        self.drain()
        files = (fd for fd in shown if self._consoles[fd].seekable() or self._consoles[fd].isatty())
        moved = self._point_at_console(fd for fd in files if fd not in self._nested)
        try:
            yield
        finally:
            for fd in moved:
                os.dup2(self._writers[self._pipe_of[fd]], fd)

    def _point_at_console(self, descriptors: Iterable[int]) -> list[int]:
        """Return those that have been moved. The program may have redirected the others."""
        found = descriptors if self._is_intact() else ()
        moved = [fd for fd in found if identity(fd) == identity(self._writers[self._pipe_of[fd]])]
        for fd in moved:
            os.dup2(self._consoles[fd].fileno(), fd)
        return moved

    def give_back(self) -> None:
        """The relay goes on for as long as a child process still writes to it."""
        self._is_left = True
        self._point_at_console(self._pipe_of)
        os.environ.pop(INHERITED_RELAY, None)
        if self._inherited is not None:
            os.environ[INHERITED_RELAY] = self._inherited
        if self._socket and self._is_intact():
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        self._listening.acquire(timeout=PATIENCE)
        self.close()

    def close(self) -> None:
        """In a forked child too, whose copy of the socket would hide the rank's death."""
        if self._is_intact():
            self._opened.close()
            if self._socket:
                self._socket.close()
            self._page = wire.Page()  # which lets go of the shared one
            self.pipes = [*self._page.pipes]
