"""Choose the mode of one call from the rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from compile_safe_log._policy.families import Family

Mode = Literal["defer", "late", "drop", "native"]

MODE = "COMPILE_SAFE_LOG_MODE"
DISABLE = "DISABLE_LOGS_WHILE_COMPILING"
EXCLUDE = "LOGGER_METHODS_TO_EXCLUDE_FROM_DISABLE"


@dataclass(frozen=True)
class Rules:
    """Every mode setting, parsed. Names are in lower case."""

    default: Mode | None = None
    by_name: Mapping[str, Mode] = field(default_factory=dict)
    by_logger: Mapping[str, Mode] = field(default_factory=dict)
    disable_logs: bool = False
    excluded: frozenset[str] = frozenset()

    @property
    def has_late(self) -> bool:
        """Return whether any call may be queued, so that the others must keep their turn."""
        return "late" in (self.default, *self.by_name.values(), *self.by_logger.values())

    def __str__(self) -> str:
        """Return the same text for the same rules, however they were typed."""
        items: list[str] = [self.default or ("drop" if self.disable_logs else "defer")]
        items += sorted(f"{name}={mode}" for name, mode in self.by_name.items())
        items += sorted(f"logger:{name}={mode}" for name, mode in self.by_logger.items())
        if items[0] == "drop":
            items += sorted(f"{name}=native" for name in self.excluded - self.by_name.keys())
        return ",".join(items)


class Choice(NamedTuple):
    mode: Literal["defer", "drop", "native"]
    why: str = ""
    advice: str = ""
    rule: str = ""
    """The subject of the rule that decided: a key of `by_name`, or "logger:" and its name."""
    is_late: bool = False  # a late call is a deferred one, which may be queued


IGNORED_BY_TORCH = Choice("drop", "it is on PyTorch's list of ignored logging functions")


def choose(
    rules: Rules,
    family: Family,
    names: Sequence[str],
    logger_name: str | None = None,
    *,
    must_compile: bool = False,
    ignored_by_torch: bool = False,
) -> Choice:
    """Return the mode of a call. `names` are what a rule may call it, the most specific first."""
    if logger_name is not None and (subject := logger_rule(rules, logger_name)):
        return _by_rule(f"logger:{subject}", rules.by_logger[subject])
    for name in names:
        if name in rules.by_name:
            return _by_rule(name, rules.by_name[name])
    if rules.default == "native":
        return _by_rule("", "native")
    if ignored_by_torch and rules.default is None and not rules.excluded.intersection(names):
        return IGNORED_BY_TORCH
    if family.native_by_default and not must_compile:
        advice = f"Set {MODE}={names[-1]}=defer, or use a logger."
        return Choice("native", family.native_by_default, advice)
    drops = rules.default == "drop" or (rules.default is None and rules.disable_logs)
    if not family.is_logging or not drops:
        return Choice("defer", is_late=rules.default == "late")
    for name in rules.excluded.intersection(names):
        return Choice(
            "native",
            f"{EXCLUDE} names {name}",
            f"Set {MODE}={name}=defer to keep these records without a break.",
        )
    return Choice("drop", f"{MODE} says drop" if rules.default else f"{DISABLE} is set")


def logger_rule(rules: Rules, logger_name: str) -> str | None:
    """Return the nearest ancestor of a logger, itself included, that has a rule."""
    name = logger_name.lower()
    while name and name not in rules.by_logger:
        name = name.rpartition(".")[0]
    return name or ("root" if "root" in rules.by_logger else None)


def leaves_all_native(rules: Rules) -> bool:
    """Return whether the rules leave every call to PyTorch."""
    return {rules.default, *rules.by_name.values(), *rules.by_logger.values()} == {"native"}


def _by_rule(subject: str, mode: Mode) -> Choice:
    prefix = f"{subject}=" if subject else ""
    advice = f"Change it to {prefix}defer." if mode == "native" else ""
    why = f"{MODE} says {prefix}{mode}"
    return Choice("defer" if mode == "late" else mode, why, advice, subject, mode == "late")
