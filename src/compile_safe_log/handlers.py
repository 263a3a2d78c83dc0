"""Plain `logging` classes, under paths that `dictConfig` can rely on."""

from compile_safe_log._ranks.writing.file_handler import RankFileHandler
from compile_safe_log._ranks.writing.filters import EveryNFilter, RankFilter
from compile_safe_log._ranks.writing.formatter import RankFormatter
from compile_safe_log._recorder import FlightRecorder

__all__ = ["EveryNFilter", "FlightRecorder", "RankFileHandler", "RankFilter", "RankFormatter"]
