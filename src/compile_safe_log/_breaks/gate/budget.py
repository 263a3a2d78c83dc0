"""Limits on the figures of a report."""

from __future__ import annotations

import dataclasses

from compile_safe_log._breaks.counts import Counts
from compile_safe_log._breaks.sections import counted


@dataclasses.dataclass(frozen=True)
class Budget:
    """The fields are also the names of the flags, and of the pytest marker's arguments."""

    max_breaks: int | None = None
    max_logging_breaks: int | None = None
    max_fallbacks: int | None = None
    max_recompilations: int | None = None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            is_count = isinstance(limit, int) and not isinstance(limit, bool) and limit >= 0
            if limit is not None and not is_count:
                raise ValueError(f"{name}={limit!r} is not a count. Use a whole number, 0 or more.")

    def __bool__(self) -> bool:
        return any(limit is not None for limit in vars(self).values())

    def overruns(self, report: Counts) -> list[str]:
        """One sentence for each figure that is over its limit."""
        figures = (
            (self.max_breaks, len(report.breaks), "graph break", ""),
            (self.max_logging_breaks, len(report.logging_breaks), "logging break", ""),
            (self.max_fallbacks, report.frames_left_to_eager, "frame", " left to eager"),
            (self.max_recompilations, report.times_recompiled, "recompilation", ""),
        )
        return [
            f"Over budget: {counted(found, noun)}{rest}, at most {limit} allowed."
            for limit, found, noun, rest in figures
            if limit is not None and found > limit
        ]
