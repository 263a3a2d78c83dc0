"""The graph-break counter, its report, and the report's text and JSON."""

from compile_safe_log._breaks.counter import count_graph_breaks
from compile_safe_log._breaks.report import GraphBreakReport

__all__ = ["GraphBreakReport", "count_graph_breaks"]
