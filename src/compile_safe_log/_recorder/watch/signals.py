"""Have a crash or a SIGTERM leave the Python stack in the ring.

When one rank dies, the launcher ends the others with SIGTERM, so this is what tells the cause from
the consequences. A Python handler would not run during a collective; `faulthandler`'s does, and
then passes the signal on. It cannot pass on who sent it, which a handler written in C may need (a
DataLoader worker's does), so a signal that has such a handler is left alone.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os
import signal
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

_CRASHES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL")
_DEFAULT = None  # the address of SIG_DFL

# `signal.getsignal` knows only of the handlers that were set from Python.
_handler_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(
    ("PyOS_getsig", ctypes.pythonapi)
)
# `signal.signal` calls this module's function, under whatever name the program has imported it.
_signal: Any = sys.modules["_signal"]


class _Destination:
    """A file that only `faulthandler` holds. It is dropped when the program gives another."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = os.dup(descriptor)

    def fileno(self) -> int:
        return self._descriptor

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # `os` may be gone
        close(self._descriptor)


class _Claim:
    """One use of `faulthandler`, undone only if nobody has taken it or its signals since."""

    def __init__(
        self,
        signals: list[int],
        descriptor: int,
        start: Callable[[Any], object],
        undo: Callable[[], object],
    ) -> None:
        destination = _Destination(descriptor)
        before = [*map(_handler_address, signals)]
        start(destination)
        self._signals, self._undo = signals, undo
        self._destination = weakref.ref(destination)
        self._handlers = [*map(_handler_address, signals)]
        self._took_effect = self._handlers != before

    def holds(self) -> bool:
        return self._destination() is not None and self._has_handlers()

    def _has_handlers(self) -> bool:
        return self._took_effect and self._handlers == [*map(_handler_address, self._signals)]

    def release(self) -> None:
        if (destination := self._destination()) is None:
            return
        if self._has_handlers():
            self._undo()
        else:  # the later handler may still call this one, in a child that has no ring
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), destination.fileno(), inheritable=False)


class _Witness:
    """A process has one, which writes for one ring at a time."""

    def __init__(self) -> None:
        self._owner: object = None
        self._sigterm_file = -1
        self._crash: _Claim | None = None
        self._sigterm: _Claim | None = None
        self._set_handler = _signal.signal
        self._is_wrapping = False

    def start(self, owner: object, sigterm_file: int, crash_file: int) -> None:
        if self._owner is not None:
            return
        self._owner, self._sigterm_file = owner, sigterm_file
        crashes = [getattr(signal, name) for name in _CRASHES]
        if not faulthandler.is_enabled() and not any(map(_handler_address, crashes)):
            self._crash = _Claim(crashes, crash_file, faulthandler.enable, faulthandler.disable)
        if not self._is_wrapping:
            self._set_handler, _signal.signal = _signal.signal, self._set_handler_underneath
            self._is_wrapping = True
        self._claim_sigterm()

    def stop(self, owner: object) -> None:
        if self._owner is not owner:
            return
        for claim in filter(None, (self._crash, self._sigterm)):
            claim.release()
        self._owner = self._crash = self._sigterm = None
        if _signal.signal == self._set_handler_underneath:
            _signal.signal, self._is_wrapping = self._set_handler, False

    @property
    def sees_crashes(self) -> bool:
        """Return whether a crash would leave its stacks in the ring, not the program's file."""
        return self._crash is not None and self._crash.holds()

    def _claim_sigterm(self) -> None:
        number = signal.SIGTERM
        address = _handler_address(number)
        if address is _DEFAULT or address == self._pythons_handler():
            # Other threads go on running meanwhile, so their frames are not safe to read.
            start = partial(faulthandler.register, number, all_threads=False, chain=True)
            undo = partial(faulthandler.unregister, number)
            self._sigterm = _Claim([number], self._sigterm_file, start, undo)

    def _pythons_handler(self) -> int | None:
        """The C function behind all handlers in Python, found with a signal that does nothing."""
        if _handler_address(signal.SIGURG) is not _DEFAULT:
            return None
        try:
            self._set_handler(signal.SIGURG, lambda *_: None)
        except ValueError:  # not on the main thread
            return None
        address: int = _handler_address(signal.SIGURG)
        self._set_handler(signal.SIGURG, _signal.SIG_DFL)
        return address

    def _set_handler_underneath(self, number: int, handler: object, /) -> object:
        """A program's own handler for SIGTERM would replace ours. Now it runs after ours."""
        if number != signal.SIGTERM or self._owner is None:
            return self._set_handler(number, handler)
        with contextlib.suppress(OSError):
            claim, self._sigterm = self._sigterm, None
            if claim is not None:
                claim.release()
        try:
            return self._set_handler(number, handler)
        finally:
            with contextlib.suppress(OSError):
                self._claim_sigterm()


witness = _Witness()
