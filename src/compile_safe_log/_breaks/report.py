"""The report that the counter fills."""

from __future__ import annotations

import dataclasses

from compile_safe_log._breaks.entries import CallSite, FrameEvent, GraphBreak

NOTHING_COMPILED = (
    "Nothing was compiled, so nothing could be counted. Is torch.compile called, and not turned "
    "off by TORCHDYNAMO_DISABLE? If the code was compiled earlier, call torch.compiler.reset()."
)


@dataclasses.dataclass
class GraphBreakReport:
    """What Dynamo did while `count_graph_breaks()` was open. `str()` gives a table."""

    graphs: int = 0
    breaks: list[GraphBreak] = dataclasses.field(default_factory=list)
    recompilations: list[FrameEvent] = dataclasses.field(default_factory=list)
    fallbacks: list[FrameEvent] = dataclasses.field(default_factory=list)
    deferred: list[CallSite] = dataclasses.field(default_factory=list)
    dropped: list[CallSite] = dataclasses.field(default_factory=list)
    rank: int | None = None
    """Set by `compile-safe-log run` in a distributed job, like `world_size`."""
    world_size: int | None = None

    @property
    def logging_breaks(self) -> list[GraphBreak]:
        return [item for item in self.breaks if item.is_logging]

    @property
    def nothing_compiled(self) -> bool:
        """If true, an empty `breaks` says nothing about the code."""
        return not self.graphs and not self.breaks

    def assert_within(
        self, *, max_breaks: int | None = None, max_logging_breaks: int | None = None
    ) -> None:
        """Raise AssertionError, with the table, if over budget or if nothing was compiled."""
        __tracebackhide__ = True
        if max_breaks is None and max_logging_breaks is None:
            raise TypeError("assert_within() needs max_breaks, max_logging_breaks or both.")
        if failures := budget_failures(self, max_breaks, max_logging_breaks):
            raise AssertionError("\n".join([*failures, "", str(self)]))

    def to_json(self) -> str:
        from compile_safe_log._breaks.json_format import dumps

        return dumps(self)

    @classmethod
    def from_json(cls, text: str | bytes) -> GraphBreakReport:
        """Read what `to_json()` wrote. Raises ValueError if it is damaged, or a newer version."""
        from compile_safe_log._breaks.json_format import loads

        return loads(text)

    def __str__(self) -> str:
        from compile_safe_log._breaks.text import render

        return render(self)


def budget_failures(
    report: GraphBreakReport, max_breaks: int | None, max_logging_breaks: int | None
) -> list[str]:
    """One sentence for each way in which the report misses the budget."""
    failures = []
    for name, limit, kind, found in (
        ("max_breaks", max_breaks, "graph break", report.breaks),
        ("max_logging_breaks", max_logging_breaks, "logging break", report.logging_breaks),
    ):
        if limit is None:
            continue
        if isinstance(limit, bool) or not isinstance(limit, int) or limit < 0:
            raise ValueError(f"{name}={limit!r} is not a count. Use a whole number, 0 or more.")
        if len(found) > limit:
            failures.append(f"Over budget: {counted(len(found), kind)}, at most {limit} allowed.")
    if report.nothing_compiled and (max_breaks, max_logging_breaks) != (None, None):
        failures.append("The budget does not pass, because nothing was compiled.")
    return failures


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
