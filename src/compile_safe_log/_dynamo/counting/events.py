"""What the watch on Dynamo hands to the counter. Nothing here imports torch."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from compile_safe_log._decisions import Decision


class CounterError(RuntimeError):
    """The counter cannot see what Dynamo does, so any count would be a guess."""


class Position(NamedTuple):
    """Where one traced frame stood."""

    filename: str
    lineno: int
    function: str
    span: tuple[int, int, int, int] | None
    """The instruction's first line and column, then its last. Python 3.10 has no columns."""
    names: Mapping[str, object]


class Interruption(NamedTuple):
    """One graph break, as Dynamo raised it."""

    stack: tuple[Position, ...]
    """Outermost frame first."""
    reason: str
    decision: Decision | None = None
    """The decision that handed the breaking call to PyTorch, if there was one."""
    is_in_checkpoint: bool = False
    """Whether the innermost subgraph was a checkpoint's."""


@dataclasses.dataclass
class FrameOutcome:
    """All that came of one attempt to compile one frame, over all of its restarts."""

    filename: str
    lineno: int
    function: str
    graphs: int = 0
    breaks: list[Interruption] = dataclasses.field(default_factory=list)
    callers: tuple[Position, ...] = ()
    """If it broke: the running frames between it and `torch.compile`, outermost first."""
    recompile_cause: str | None = None
    guarded_at: Position | None = None
    """If it was compiled again: the line for which the guard that failed was made."""
    is_logging_guard: bool = False
    """Whether that guard was this package's own."""
    fallback_cause: str | None = None
    blind_spot: str | None = None
    """Set if the watch failed, in which case the other fields cannot be trusted."""
    package_fault: str | None = None
    """Set if this package failed while tracing, so that the frame was compiled without it."""
