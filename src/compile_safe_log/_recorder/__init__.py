"""The flight recorder, and the diagnosis of a job from its rings."""

from compile_safe_log._recorder.recorder import FlightRecorder, Span, TraceId

__all__ = ["FlightRecorder", "Span", "TraceId"]
