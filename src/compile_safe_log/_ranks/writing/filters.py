"""Filters that thin records out: by rank, and by how often a line logs."""

from __future__ import annotations

import itertools
import logging
import math
import time
import weakref
from collections.abc import Iterable, Iterator

from compile_safe_log._ranks.identity.placement import Stamp, current, stamp
from compile_safe_log._settings.ranks import (
    RankList,
    RanksLike,
    parse_count,
    parse_loggers,
    parse_optional_level,
    parse_ranks,
    parse_seconds,
)
from compile_safe_log._settings.values import SettingError, parse_switch


class RankFilter(logging.Filter):
    """Pass the records of the listed ranks, and give each `rank`, `local_rank` and `world_size`.

    `ranks` is "0", "0,3,8-15", "-1" (the last), "local:0", "" or "all", "none", or a list.
    From every rank pass errors (unless `errors_from_all_ranks` is false), `all_ranks_level` and
    above, `all_ranks_loggers` with their children, and records with `extra={"all_ranks": True}`.
    """

    def __init__(
        self,
        ranks: RanksLike | RankList = "0",
        *,
        errors_from_all_ranks: bool = True,
        all_ranks_level: int | str | None = None,
        all_ranks_loggers: str | Iterable[str] = (),
    ) -> None:
        super().__init__()
        self._ranks = parse_ranks("ranks", ranks)
        level = parse_optional_level("all_ranks_level", str(all_ranks_level))
        self._level = math.inf if level is None else level
        if parse_switch("errors_from_all_ranks", str(errors_from_all_ranks)):
            self._level = min(self._level, logging.ERROR)
        names = parse_loggers("all_ranks_loggers", all_ranks_loggers)
        self._prefixes = tuple("" if name == "root" else f"{name}." for name in names)
        self._last: tuple[Stamp | None, bool] = None, True
        current()  # a variable may have changed since the last record

    def filter(self, record: logging.LogRecord) -> bool:
        fields = record.__dict__
        numbers = fields.get("_placement") or stamp(record)
        last_numbers, listed = self._last
        if numbers is not last_numbers:
            listed = self._ranks.includes(*numbers)
            self._last = numbers, listed
        if listed or record.levelno >= self._level or fields.get("all_ranks"):
            return True
        return bool(self._prefixes) and f"{record.name}.".startswith(self._prefixes)


class EveryNFilter(logging.Filter):
    """Pass a line's first record, then every `count`th one, or at most one every `seconds`."""

    def __init__(self, count: int | None = None, *, seconds: float | None = None) -> None:
        super().__init__()
        if (count is None) == (seconds is None):
            raise SettingError(
                f"EveryNFilter got count={count!r} and seconds={seconds!r}. Give exactly one."
            )
        self._count = 0 if count is None else parse_count("count", count, least=1)
        self._seconds = 0.0 if seconds is None else parse_seconds("seconds", seconds)
        self._counters: dict[tuple[str, int], Iterator[int]] = {}
        self._last_passed: dict[tuple[str, int], float] = {}
        # A filter that several handlers share sees each record several times.
        self._verdicts = weakref.WeakKeyDictionary[logging.LogRecord, bool]()

    def filter(self, record: logging.LogRecord) -> bool:
        verdict = self._verdicts.get(record)
        if verdict is None:
            verdict = self._verdicts[record] = self._is_due((record.pathname, record.lineno))
        return verdict

    def _is_due(self, site: tuple[str, int]) -> bool:
        if self._count:
            return next(self._counters.setdefault(site, itertools.count())) % self._count == 0
        now = time.monotonic()
        if site in self._last_passed and now - self._last_passed[site] < self._seconds:
            return False
        self._last_passed[site] = now
        return True
