"""The settings of `setup_logging`: an argument, or else its variable, or else a default."""

from __future__ import annotations

import contextlib
import itertools
import logging
import operator
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from compile_safe_log._settings.values import (
    Setting,
    SettingError,
    parse_switch,
    split_list,
    unquote,
)

RanksLike = str | int | Iterable[int | str]

DEFAULT_CAPACITY = 2000
MAX_CAPACITY = 1_000_000
DEFAULT_HANG_AFTER = 300.0
MAX_RANK_ITEMS = 100_000  # in a list; a range is one item

# Set by the package for its own child processes, not by users.
INHERITED_LAUNCH = "_COMPILE_SAFE_LOG_LAUNCH"
INHERITED_RELAY = "_COMPILE_SAFE_LOG_RELAY"

_RANKS_HELP = 'Use ranks such as "0", "0,3,8-15", "-1" (the last), "local:0", "all" or "none".'
_RANK_ITEM = re.compile(r"(local:)?(?:(-[1-9][0-9]{0,8})|([0-9]{1,9})(?:-([0-9]{1,9}))?)")
_URL = re.compile(r"([a-z][a-z0-9+.-]+):/", re.IGNORECASE)  # pathlib drops the second slash
_MOMENT = re.compile(
    r"(\d{4}-\d\d-\d\d)(?:[t ](\d\d?)((?::\d\d){1,2})(\.\d+)?)? ?(?:z|utc|([+-]\d\d(?::?\d\d)?))?",
    re.ASCII,
)
_DURATIONS = {
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
}
_UNITS_OF_TIME = {word: size for size, words in _DURATIONS.items() for word in words.split()}
_LEVELS = {
    "ALL": logging.NOTSET,
    "ERR": logging.ERROR,
    "WARNINGS": logging.WARNING,
    "ERRORS": logging.ERROR,
}


@dataclass(frozen=True)
class RankList:
    """A parsed list of ranks. Negative global ranks count back from the world size."""

    text: str
    everyone: bool = False
    global_ranks: tuple[range, ...] = ()
    local_ranks: tuple[range, ...] = ()

    def __str__(self) -> str:
        return self.text

    def includes(self, rank: int | None, local_rank: int | None, world_size: int | None) -> bool:
        """True also while a number that would decide it is unknown, so that nothing is lost."""
        if self.everyone:
            return True
        for ranks in self.global_ranks:
            if rank is None:
                # Only Lightning's later nodes know just the local rank, and their rank is above it.
                if local_rank is None or ranks.start < 0 or ranks[-1] > local_rank:
                    return True
            elif rank in ranks or (
                ranks.start < 0 and (world_size is None or rank - world_size in ranks)
            ):
                return True
        return any(local_rank is None or local_rank in ranks for ranks in self.local_ranks)


def parse_ranks(name: str, value: RanksLike | RankList) -> RankList:
    if isinstance(value, RankList):
        return value
    items = list(itertools.islice(_rank_items(name, value), MAX_RANK_ITEMS + 1))
    if len(items) > MAX_RANK_ITEMS:
        raise _too_many_ranks(name, value)
    if not items or items in (["all"], ["*"]):
        return RankList("all", everyone=True)
    if items == ["none"]:
        return RankList("none")
    global_ranks: list[range] = []
    local_ranks: list[range] = []
    for item in items:
        found = _RANK_ITEM.fullmatch(item)
        if item in ("all", "*", "none"):
            cause = f"{item!r} cannot be combined with other ranks"
        elif not found:
            cause = f"{_brief(item)} is neither a rank nor a range of ranks, of up to nine digits"
        elif found[1] and found[2]:
            cause = f"a local rank cannot count from the end, as {item!r} does"
        elif found[4] and int(found[4]) < int(found[3]):
            cause = f"the range {item!r} runs backwards"
        else:
            first = int(found[2] or found[3])
            ranks = range(first, int(found[4] or first) + 1)
            (local_ranks if found[1] else global_ranks).append(ranks)
            continue
        raise SettingError(f"{name}={_brief(value)}: {cause}. {_RANKS_HELP}")
    return RankList(",".join(items), False, tuple(global_ranks), tuple(local_ranks))


def _rank_items(name: str, value: object) -> Iterator[str]:
    if isinstance(value, str):
        if len(value) > 10 * MAX_RANK_ITEMS or sum(map(value.count, ",;\n")) > MAX_RANK_ITEMS:
            raise _too_many_ranks(name, value)
        text = re.sub(r"[\u2010-\u2015\u2212]|\.\.", "-", value.lower()).replace("\uff0c", ",")
        text = re.sub(r"local[ _-]?(?:ranks?)?\s*[:=]?\s*", "local:", " ".join(text.split()))
        text = re.sub(r"\branks?\s*(?=[0-9])", "", text)
        text = re.sub(r"(?<=[0-9])\s*-\s+", "-", text)  # "8 - 15" is a range, "0 -1" two ranks
        yield from (unquote(word) for item in split_list(text) for word in item.split())
    elif (number := _as_integer(value)) is not None:
        yield str(number)
    elif isinstance(value, range) and value.step == 1 and 0 <= value.start < value.stop - 1:
        yield f"{value.start}-{value.stop - 1}"
    elif isinstance(value, Iterable) and not isinstance(value, bytes | dict):
        for part in value:
            yield from _rank_items(name, part)
    else:
        raise SettingError(
            f"{name}: {_brief(value)} is not a whole number, text or a list. {_RANKS_HELP}"
        )


def _too_many_ranks(name: str, value: object) -> SettingError:
    return SettingError(
        f"{name}={_brief(value)} is too long: the limit is {MAX_RANK_ITEMS:,} items. "
        'Use ranges such as "0-4095", or "all".'
    )


def _brief(value: object) -> str:
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 100
    return shortener.repr(value)


def _as_integer(value: Any) -> int | None:
    try:
        return None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        return None


def parse_level(name: str, value: int | str) -> int:
    word = unquote(str(value)).removeprefix("logging.")
    for spelling in (word, word.upper()):
        level = _LEVELS.get(spelling, logging.getLevelName(spelling))
        if isinstance(level, int):
            return level
    number = int(word) if re.fullmatch("[0-9]{1,9}", word) else _as_integer(value)
    if number is None or number < 0:
        raise SettingError(
            f"{name}={value!r} is not a logging level. "
            "Use DEBUG, INFO, WARNING, ERROR, CRITICAL or a number."
        )
    return number


def parse_optional_level(name: str, value: int | str) -> int | None:
    return None if unquote(str(value)).lower() in ("", "none", "off") else parse_level(name, value)


def parse_loggers(name: str, value: str | Iterable[str]) -> tuple[str, ...]:
    """Names of loggers. Each stands for its children too, so "train.*" is "train"."""
    parts: list[object] = list(value) if isinstance(value, Iterable) else [value]
    if isinstance(value, str):
        parts = [*split_list(value)]
    names = [part.name if isinstance(part, logging.Logger) else part for part in parts]
    if not all(isinstance(each, str) for each in names):
        raise SettingError(
            f'{name}={_brief(value)} is not a list of loggers. Use names such as "train,data.io".'
        )
    return tuple(word.removesuffix(".*") for each in names for word in str(each).split())


def _parse_on_or_off(name: str, value: object) -> bool:
    return parse_switch(name, str(value))


def refuse_url(name: str, path: str) -> None:
    if url := _URL.match(unquote(path)):
        raise SettingError(
            f"{name}={path!r} is a URL, and logs are plain files. "
            f"Name a local or mounted folder, and copy the files to or from {url[1]}:// yourself."
        )


def parse_directory(name: str, value: str | os.PathLike[str]) -> str:
    if not isinstance(value, str | os.PathLike) or not (path := os.fsdecode(value)).strip():
        raise SettingError(f"{name}={value!r} is not a path. Name the folder for the log files.")
    refuse_url(name, path)
    # Absolute, because Hydra and others change directory later.
    return os.path.abspath(os.path.expanduser(path))


def parse_format(name: str, value: str) -> str:
    word = unquote(str(value)).lower()
    if word in ("text", "txt", "plain"):
        return "text"
    if word in ("json", "jsonl", "ndjson"):
        return "json"
    try:
        logging.PercentStyle(value).validate()
    except (TypeError, ValueError):
        raise SettingError(
            f'{name}={value!r} is not a format. Use "text", "json", '
            'or a pattern for the console such as "%(levelname)s %(message)s".'
        ) from None
    return value


def parse_run_id(name: str, value: object) -> str | None:
    return unquote(str(value)) or None


def parse_count(name: str, value: object, least: int = 0) -> int:
    """Read a whole number: 2000, "2,000", "2_000", "2e3" or "2k"."""
    number = _scaled(value, {"": 1, "k": 1000})
    if number is None or number < least or not number.is_integer():
        raise SettingError(f"{name}={value!r} is not a count. Use a whole number from {least} up.")
    return int(number)


def parse_size(name: str, value: int | str) -> int:
    units = {"": 1, "b": 1, "bytes": 1}
    for power, prefix in enumerate("kmgt", start=1):
        units |= {prefix: 1000**power, f"{prefix}b": 1000**power}
        units |= {f"{prefix}i": 1024**power, f"{prefix}ib": 1024**power}
    size = _scaled(value, units)
    if size is None or 0 < size < 1:
        raise SettingError(
            f"{name}={value!r} is not a size. "
            'Use a number of bytes, a size such as "100MB" or "1GiB", or 0 for no rotation.'
        )
    return int(size)


def parse_seconds(name: str, value: object) -> float:
    seconds = _scaled(value, {"": 1, **_UNITS_OF_TIME})
    if seconds is None:
        raise SettingError(f'{name}={value!r} is not a duration. Use seconds, or "90s" or "5min".')
    return seconds


def _parse_hang_after(name: str, value: object) -> float:
    """Return seconds, or 0 for never. "1" is a second, and "on" is the default."""
    word = unquote(str(value)).lower()
    if (seconds := _scaled(word, {"": 1, **_UNITS_OF_TIME})) is not None:
        return seconds
    with contextlib.suppress(SettingError):
        is_on = word not in ("none", "never", "inf") and parse_switch(name, word)
        return DEFAULT_HANG_AFTER * is_on
    raise SettingError(f'{name}={value!r} is not a duration. Use seconds, "90s", "5min" or "off".')


def parse_moment(name: str, text: str, now: float) -> float:
    """Seconds since 1970, from a time as the logs show it or from how long ago it was."""
    word = unquote(text).lower().removesuffix("ago").strip()
    amounts = [_scaled(part, _UNITS_OF_TIME) for part in re.split(r"(?<=[a-z])\s*(?=[0-9])", word)]
    if None not in amounts:
        return now - sum(filter(None, amounts))
    if found := _MOMENT.fullmatch(word):
        date, hours, rest, fraction, zone = found.groups("")
        zone = f"{zone[:3]}:{zone[3:].lstrip(':') or '00'}" if zone else "+00:00"
        with contextlib.suppress(ValueError):
            moment = datetime.fromisoformat(f"{date}T{hours:0>2}{rest}{zone}")
            return moment.timestamp() + float(fraction or 0)
    raise SettingError(
        f"{name}={text!r} is neither a time nor a duration. Use one such as 10min, 2h, "
        "2026-03-01 or 2026-03-01T09:30, which is in UTC unless it ends in a zone such as +01:00."
    )


def _scaled(value: object, units: dict[str, int]) -> float | None:
    text = re.sub(r"(?<=[0-9])[,_ ](?=[0-9]{3}(?![0-9]))", "", unquote(str(value)).lower())
    found = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]*)?(?:e[+-]?[0-9]{1,2})?)\s*([a-z]*)", text)
    return float(found[1]) * units[found[2]] if found and found[2] in units else None


def parse_capacity(name: str, value: object) -> int:
    capacity = parse_count(name, value, least=1)
    if capacity > MAX_CAPACITY:
        raise SettingError(
            f"{name}={value!r} is too many entries: each takes 512 bytes on every rank. "
            f"Use at most {MAX_CAPACITY:,}."
        )
    return capacity


def _parse_flight_recorder(name: str, value: object) -> int:
    # In a variable, "1" is far more likely to mean "on" than a ring of one entry.
    if _as_integer(value) != 1:
        try:
            return DEFAULT_CAPACITY if parse_switch(name, str(value)) else 0
        except SettingError:
            pass
    return parse_capacity(name, value)


class LoggingSettings(NamedTuple):
    log_dir: str | None
    level: int
    console_ranks: RankList
    file_ranks: RankList
    errors_from_all_ranks: bool
    format: str
    run_id: str | None
    max_bytes: int
    backup_count: int | None
    flight_recorder: int
    hang_after: float
    capture_output: bool
    all_ranks_level: int | None
    all_ranks_loggers: tuple[str, ...]


class Option(NamedTuple):
    variable: str
    parse: Callable[[str, Any], Any]
    default: object


OPTIONS = {
    "log_dir": Option("COMPILE_SAFE_LOG_DIR", parse_directory, None),
    "level": Option("COMPILE_SAFE_LOG_LEVEL", parse_level, "INFO"),
    "console_ranks": Option("COMPILE_SAFE_LOG_CONSOLE_RANKS", parse_ranks, "0"),
    "file_ranks": Option("COMPILE_SAFE_LOG_FILE_RANKS", parse_ranks, "all"),
    "errors_from_all_ranks": Option(
        "COMPILE_SAFE_LOG_ERRORS_FROM_ALL_RANKS", _parse_on_or_off, True
    ),
    "format": Option("COMPILE_SAFE_LOG_FORMAT", parse_format, "text"),
    "run_id": Option("COMPILE_SAFE_LOG_RUN_ID", parse_run_id, None),
    "max_bytes": Option("COMPILE_SAFE_LOG_MAX_BYTES", parse_size, 0),
    "backup_count": Option("COMPILE_SAFE_LOG_BACKUP_COUNT", parse_count, None),
    "flight_recorder": Option("COMPILE_SAFE_LOG_FLIGHT_RECORDER", _parse_flight_recorder, 0),
    "hang_after": Option("COMPILE_SAFE_LOG_HANG_AFTER", _parse_hang_after, True),
    "capture_output": Option("COMPILE_SAFE_LOG_CAPTURE_OUTPUT", _parse_on_or_off, False),
    "all_ranks_level": Option("COMPILE_SAFE_LOG_ALL_RANKS_LEVEL", parse_optional_level, None),
    "all_ranks_loggers": Option("COMPILE_SAFE_LOG_ALL_RANKS_LOGGERS", parse_loggers, ""),
}


def read_variable(name: str) -> str | None:
    """The text of an option's variable. Empty means unset, except that it lists every rank."""
    option = OPTIONS[name]
    text = os.environ.get(option.variable)
    if text is None:
        return None
    return unquote(text) or ("all" if option.parse is parse_ranks else None)


def resolve_one(name: str, argument: object = None) -> Any:
    option = OPTIONS[name]
    if argument is not None:
        return option.parse(name, argument)
    if (text := read_variable(name)) is not None:
        return option.parse(option.variable, text)
    return None if option.default is None else option.parse(name, option.default)


def resolve(**arguments: object) -> LoggingSettings:
    settings = LoggingSettings(**{name: resolve_one(name, arguments.get(name)) for name in OPTIONS})
    if settings.flight_recorder and settings.log_dir is None:
        raise SettingError(
            "The flight recorder is on, but there is no folder for its file. "
            "Give log_dir, --log-dir or COMPILE_SAFE_LOG_DIR."
        )
    if settings.capture_output and os.name != "posix":
        raise SettingError("capture_output is on, and it needs Linux or macOS. Turn it off.")
    return settings


def describe() -> list[Setting]:
    """What `setup_logging()` would use. Raises `SettingError` for a variable with a bad value."""
    described = []
    for name, value in resolve()._asdict().items():
        shown = (",".join(value) or None) if name == "all_ranks_loggers" else value
        if name.endswith("level") and value is not None:
            shown = logging.getLevelName(value)
        source = "default" if read_variable(name) is None else "environment"
        text = "not set" if shown is None else str(shown)
        described.append(Setting(OPTIONS[name].variable, text, source))
    return described
