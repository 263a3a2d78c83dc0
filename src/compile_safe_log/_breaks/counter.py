"""Fill a report from what Dynamo does."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

from compile_safe_log import _decisions
from compile_safe_log._breaks.attribution import attribute
from compile_safe_log._breaks.entries import CallSite, FrameEvent, GraphBreak, combine
from compile_safe_log._breaks.report import GraphBreakReport
from compile_safe_log._dynamo.counting.events import CounterError, FrameOutcome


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
    def __init__(self, on_change: Callable[[], None] = lambda: None) -> None:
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
        _decisions.observers.append(self._on_decision)
        self._is_counting = True

    def stop(self) -> None:
        if self._is_counting:
            from compile_safe_log._dynamo.counting import watch

            self._is_counting = False
            _decisions.observers.remove(self._on_decision)
            watch.unsubscribe(self._on_frame)

    def _on_decision(self, decision: _decisions.Decision) -> None:
        site = CallSite(
            filename=decision.filename,
            lineno=decision.lineno,
            function=decision.function,
            callee=decision.callee,
        )
        with self._lock:
            if decision.mode == "defer":
                self.report.deferred = combine([*self.report.deferred, site])
            elif decision.mode == "drop":
                self.report.dropped = combine([*self.report.dropped, site])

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
            lines.setdefault((row.filename, row.lineno), row)  # each restart may meet it again
        report.breaks = combine([*report.breaks, *lines.values()])
        report.recompilations = _with(report.recompilations, frame, frame.recompile_cause)
        report.fallbacks = _with(report.fallbacks, frame, frame.fallback_cause)
        report.package_faults = _with(report.package_faults, frame, frame.package_fault)


def _with(events: list[FrameEvent], frame: FrameOutcome, cause: str | None) -> list[FrameEvent]:
    if cause is None:
        return events
    event = FrameEvent(
        filename=frame.filename, lineno=frame.lineno, function=frame.function, cause=cause
    )
    return combine([*events, event])
