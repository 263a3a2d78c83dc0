"""Choose the mode of one call from the rules."""

from __future__ import annotations

from typing import NamedTuple

from compile_safe_log._policy.callees import LOGGING_FAMILIES
from compile_safe_log._settings.mode_rules import DISABLE, EXCLUDE, MODE, Mode, Rules


class Choice(NamedTuple):
    mode: Mode
    why: str = ""
    advice: str = ""
    rule: str = ""
    """The subject of the rule that decided: a key of `by_name`, or "logger:" and its name."""


def choose(
    rules: Rules,
    family: str,
    names: tuple[str, ...],
    logger_name: str | None = None,
    *,
    must_compile: bool = False,
    ignored_by_torch: bool = False,
) -> Choice:
    """`names` are what a rule may call the callee, the most specific first."""
    if logger_name is not None and (subject := logger_rule(rules, logger_name)):
        return _by_rule(f"logger:{subject}", rules.by_logger[subject])
    for name in names:
        if name in rules.by_name:
            return _by_rule(name, rules.by_name[name])
    if rules.default == "native":
        return _by_rule("", "native")
    if ignored_by_torch and rules.default is None and not rules.excluded.intersection(names):
        return Choice("drop", "it is on PyTorch's list of ignored logging functions")
    if family == "print" and not must_compile:
        return Choice(
            "native",
            "print is left native by default, so that it still shows where a job hangs",
            f"Set {MODE}=print=defer, or use a logger.",
        )
    drops = rules.default == "drop" or (rules.default is None and rules.disable_logs)
    if family not in LOGGING_FAMILIES or not drops:
        return Choice("defer")
    for name in rules.excluded.intersection(names):
        return Choice(
            "native",
            f"{EXCLUDE} names {name}",
            f"Set {MODE}={name}=defer to keep these records without a break.",
        )
    return Choice("drop", f"{MODE} says drop" if rules.default else f"{DISABLE} is set")


def logger_rule(rules: Rules, logger_name: str) -> str | None:
    """The nearest ancestor of a logger, itself included, that has a rule."""
    name = logger_name.lower()
    while name and name not in rules.by_logger:
        name = name.rpartition(".")[0]
    return name or ("root" if "root" in rules.by_logger else None)


def leaves_all_native(rules: Rules) -> bool:
    return {rules.default, *rules.by_name.values(), *rules.by_logger.values()} == {"native"}


def _by_rule(subject: str, mode: Mode) -> Choice:
    prefix = f"{subject}=" if subject else ""
    advice = f"Change it to {prefix}defer." if mode == "native" else ""
    return Choice(mode, f"{MODE} says {prefix}{mode}", advice, subject)
