"""Have a SIGTERM leave the Python stack in the ring.

When one rank dies, the launcher ends the others with SIGTERM, so this is what tells the cause from
the consequences. A Python handler would not run during a collective; `faulthandler`'s does, and
then lets the signal end the process as usual.
"""

from __future__ import annotations

import contextlib
import faulthandler
import signal
from typing import BinaryIO

from compile_safe_log._recorder.ring.layout import STACK_AT


class _Witness:
    def __init__(self) -> None:
        self._owner: int | None = None
        self._file: BinaryIO | None = None

    def start(self, owner: int, path: str) -> None:
        """A process has one witness. A program that handles SIGTERM itself gets none."""
        if self._owner is not None or not hasattr(faulthandler, "register") or _is_handled():
            return
        with contextlib.suppress(OSError):
            file = open(path, "r+b", buffering=0)  # noqa: SIM115
            file.seek(STACK_AT)
            faulthandler.register(signal.SIGTERM, file, all_threads=False, chain=True)
            self._owner, self._file = owner, file

    def stop(self, owner: int) -> None:
        # Unregistering restores the default action, which would undo a handler set since.
        if self._owner == owner and self._file is not None and not _is_handled():
            faulthandler.unregister(signal.SIGTERM)
            self._file.close()
            self._owner = self._file = None


def _is_handled() -> bool:
    return signal.getsignal(signal.SIGTERM) != signal.SIG_DFL


witness = _Witness()
