"""Fill a report from what Dynamo does."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from compile_safe_log import _decisions
from compile_safe_log._breaks import places
from compile_safe_log._breaks.advice import advice_for
from compile_safe_log._breaks.attribution import advice_for_guard, attribute, is_for_logging
from compile_safe_log._breaks.entries import CallSite, FrameEvent, GraphBreak, PlacedEntry, combine
from compile_safe_log._breaks.report import GraphBreakReport
from compile_safe_log._breaks.rule_use import RuleUse
from compile_safe_log._dynamo.counting.events import CounterError, FrameOutcome

_PlacedT = TypeVar("_PlacedT", bound=PlacedEntry)


@contextlib.contextmanager
def count_graph_breaks() -> Iterator[GraphBreakReport]:
    """Report on all that `torch.compile` compiles, in any thread, while the block is open.

    Code that was compiled earlier is not traced again, so it is not counted: call
    `torch.compiler.reset()` first. Raises RuntimeError if this release of PyTorch cannot be
    watched, rather than report no breaks.
    """
    counter = Counter()
    counter.start()
    try:
        yield counter.report
    finally:
        counter.stop()
    if counter.failure is not None:
        raise counter.failure


class Counter:
    def __init__(self, on_change: Callable[[], None] = lambda: None, root: str = "") -> None:
        self._root = root or places.project_root()
        self._rule_use = RuleUse()
        self._on_change = on_change
        self._is_counting = False
        self.failure: CounterError | None = None
        self.clear()

    def clear(self) -> None:
        self.report = GraphBreakReport()
        self._lock = threading.Lock()  # a new one, as a forked child may inherit it held

    def start(self) -> None:
        from compile_safe_log._dynamo.counting import watch

        watch.subscribe(self._on_frame)
        self.report._began_warm = watch.has_seen_code()
        _decisions.observers.append(self._on_decision)
        _decisions.second_run_observers.append(self._on_second_run)
        self._is_counting = True

    def stop(self) -> None:
        if self._is_counting:
            from compile_safe_log._dynamo.counting import watch

            self._is_counting = False
            _decisions.observers.remove(self._on_decision)
            _decisions.second_run_observers.remove(self._on_second_run)
            watch.unsubscribe(self._on_frame)

    def _on_decision(self, decision: _decisions.Decision) -> None:
        site = CallSite(
            filename=decision.filename,
            lineno=decision.lineno,
            function=decision.function,
            callee=decision.callee,
        )
        with self._lock:
            self._rule_use.note(decision)
            if decision.mode == "defer":
                self.report.deferred = combine([*self.report.deferred, site])
            elif decision.mode == "drop":
                self.report.dropped = combine([*self.report.dropped, site])

    def _on_second_run(self, filename: str, lineno: int, function: str, cause: str) -> None:
        event = FrameEvent(filename=filename, lineno=lineno, function=function, cause=cause)
        with self._lock:
            before = self.report.second_runs
            self.report.second_runs = combine([*before, self._placed(event)])
            if len(self.report.second_runs) > len(before):  # not on every step that goes this way
                self._on_change()

    def _on_frame(self, frame: FrameOutcome) -> None:
        with self._lock:
            blind_spot = frame.blind_spot
            try:
                self._add(frame)
            except Exception as error:  # this runs inside the user's call, which must go on
                blind_spot = repr(error)
            if blind_spot is not None:
                self.failure = CounterError(
                    f"Graph breaks in {frame.function} ({frame.filename}:{frame.lineno}) could not "
                    f"be counted: {blind_spot}. Please report this, with the output of "
                    "`compile-safe-log doctor`."
                )
            self._on_change()

    def _add(self, frame: FrameOutcome) -> None:
        report = self.report
        report.graphs += frame.graphs
        lines: dict[tuple[str, int], GraphBreak] = {}
        for interruption in frame.breaks:
            row = attribute(interruption, frame.callers)
            if not row.is_logging and not row.advice:
                row = dataclasses.replace(row, advice=advice_for(row.reason))
            lines.setdefault((row.filename, row.lineno), row)  # each restart may meet it again
        report.breaks = combine([*report.breaks, *map(self._placed, lines.values())])
        is_logging = frame.is_logging_guard or is_for_logging(frame.guarded_at)
        advice = advice_for_guard(frame.guarded_at)
        report.recompilations = self._with(
            report.recompilations,
            frame,
            frame.recompile_cause,
            is_logging=is_logging,
            advice=advice,
        )
        report.fallbacks = self._with(report.fallbacks, frame, frame.fallback_cause)
        report.package_faults = self._with(report.package_faults, frame, frame.package_fault)
        report.unmatched_rules = self._rule_use.unmatched()

    def _with(
        self, events: list[FrameEvent], frame: FrameOutcome, cause: str | None, **more: Any
    ) -> list[FrameEvent]:
        if cause is None:
            return events
        event = FrameEvent(
            filename=frame.filename,
            lineno=frame.lineno,
            function=frame.function,
            cause=cause,
            **more,
        )
        return combine([*events, self._placed(event)])

    def _placed(self, entry: _PlacedT) -> _PlacedT:
        """Only now are the source and the import path at hand: `report` may run elsewhere."""
        return dataclasses.replace(
            entry,
            path=places.relative_path(entry.filename, self._root),
            qualname=places.qualified_name(entry.filename, entry.lineno, entry.function),
        )
