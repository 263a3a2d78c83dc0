"""The data of a report, which each of its formats reads."""

from __future__ import annotations

import dataclasses

from compile_safe_log._breaks.entries import CallSite, FrameEvent, GraphBreak


@dataclasses.dataclass
class Counts:
    """Field names are part of the JSON format, and their order is public: add new ones last."""

    graphs: int = 0
    breaks: list[GraphBreak] = dataclasses.field(default_factory=list)
    recompilations: list[FrameEvent] = dataclasses.field(default_factory=list)
    fallbacks: list[FrameEvent] = dataclasses.field(default_factory=list)
    deferred: list[CallSite] = dataclasses.field(default_factory=list)
    dropped: list[CallSite] = dataclasses.field(default_factory=list)
    rank: int | None = None
    """Set by `compile-safe-log run` in a distributed job, like `world_size`."""
    world_size: int | None = None
    package_faults: list[FrameEvent] = dataclasses.field(default_factory=list)
    """Frames in which this package failed, and which were compiled again without it."""
    unmatched_rules: list[str] = dataclasses.field(default_factory=list)
    """Mode rules that name nothing known, and that matched no call."""
    unfinished: bool = False
    """Set by `compile-safe-log run` until the program has ended with status 0."""
    second_runs: list[FrameEvent] = dataclasses.field(default_factory=list)
    """Where eager code did a compiled step again. Each `count` is a number of steps."""

    @property
    def logging_breaks(self) -> list[GraphBreak]:
        return [item for item in self.breaks if item.is_logging]

    @property
    def frames_left_to_eager(self) -> int:
        return len({(item.filename, item.lineno, item.function) for item in self.fallbacks})

    @property
    def times_recompiled(self) -> int:
        return sum(item.count for item in self.recompilations)

    @property
    def nothing_compiled(self) -> bool:
        """If true, an empty `breaks` says nothing about the code."""
        return not self.graphs and not self.breaks
