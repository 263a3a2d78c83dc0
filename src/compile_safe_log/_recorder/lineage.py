"""Tell the processes that a rank starts whose they are.

A helper script inherits the rank's variables, and would pass for its restart. Pids do not show
the link when a shell stands in between, or when the helper is detached.
"""

from __future__ import annotations

from compile_safe_log._ranks.identity import processes
from compile_safe_log._settings.recorder import recording_ancestor, set_recording_ancestor


class _Lineage:
    def __init__(self) -> None:
        self._recorders: set[int] = set()
        self._ancestor: str | None = None

    def ancestor(self) -> str | None:
        """The nearest process above this one that has a ring."""
        named = recording_ancestor()
        if named == str(processes.identify()):  # our own mark
            return self._ancestor
        return named if named and len(named) < 80 and processes.ProcessId.parse(named) else None

    def join(self, recorder: int) -> None:
        self._ancestor = self.ancestor()
        self._recorders.add(recorder)
        set_recording_ancestor(str(processes.identify()))

    def leave(self, recorder: int) -> None:
        """A forked child leaves its parent's mark in place."""
        self._recorders.discard(recorder)
        if not self._recorders and recording_ancestor() == str(processes.identify()):
            set_recording_ancestor(self._ancestor)


lineage = _Lineage()
