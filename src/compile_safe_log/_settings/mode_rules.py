"""The variables that choose a mode, and the arguments of `install()` that stand for them."""

from __future__ import annotations

import difflib
import logging
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import cast, get_args

from compile_safe_log import _state
from compile_safe_log._policy.families import rule_names
from compile_safe_log._policy.modes import DISABLE, EXCLUDE, MODE, Mode, Rules
from compile_safe_log._settings.values import (
    Setting,
    SettingError,
    parse_switch,
    split_list,
    unquote,
)

__all__ = ["DISABLE", "EXCLUDE", "MODE", "Rules"]

STRICT = "COMPILE_SAFE_LOG_STRICT"

_ARGUMENT_NAMES = {MODE: "mode", DISABLE: "disable_logs", EXCLUDE: "exclude_methods"}
_ALIASES = {"warnings.warn": "warnings", "tqdm.write": "tqdm", "builtins.print": "print"}
HIDDEN = "hidden"  # the branches that only eager code takes
CHECKS = "checks"  # the asserts and raises on data that log nothing
METERS = "meters"  # the numbers that a frame which never logs only keeps or returns
_WIDENING = HIDDEN, CHECKS, METERS  # they choose what is traced, and not when a call is made
_ADDED_BY_TRANSFORMERS = "debug_once", "info_once", "warning_once", "warning_advice"
_KNOWN_NAMES = (*rule_names(), *_WIDENING, *_ADDED_BY_TRANSFORMERS)


def set_arguments(
    mode: str | Mapping[str, str] | None = None,
    disable_logs: bool | str | None = None,
    exclude_methods: str | Iterable[str] | None = None,
) -> None:
    """Override the variables. Nothing changes if a value is refused."""
    if isinstance(mode, Mapping):
        mode = ",".join(f"{name}={value}" for name, value in mode.items())
    if mode is not None and not isinstance(mode, str):
        raise SettingError(
            f"mode={mode!r} is a {type(mode).__name__}. "
            "Pass text such as 'drop,error=defer', or a dict such as {'error': 'defer'}."
        )
    if isinstance(exclude_methods, Iterable) and not isinstance(exclude_methods, str):
        exclude_methods = ",".join(getattr(m, "__name__", str(m)) for m in exclude_methods)
    given = {MODE: mode, DISABLE: disable_logs, EXCLUDE: exclude_methods}
    arguments = {name: str(value) for name, value in given.items() if value is not None}
    _parse(*_sources(arguments))
    _state.arguments.clear()
    _state.arguments.update(arguments)


def current_rules() -> Rules:
    return _parse(*_sources(_state.arguments))


def is_strict() -> bool:
    """Whether a fault of the package is raised, rather than survived."""
    return parse_switch(STRICT, os.environ.get(STRICT, ""))


def known_names() -> frozenset[str]:
    """In lower case, the subjects that need no function of the user's to mean something."""
    return frozenset(name.lower() for name in (*_KNOWN_NAMES, *dir(logging.Logger)))


def describe() -> list[Setting]:
    current_rules()
    is_strict()
    settings = []
    for variable, default in ((MODE, "defer"), (DISABLE, "0"), (EXCLUDE, ""), (STRICT, "0")):
        if variable in _state.arguments:
            settings.append(Setting(variable, _state.arguments[variable], "install()"))
        elif variable in os.environ:
            settings.append(Setting(variable, os.environ[variable], "environment"))
        else:
            settings.append(Setting(variable, default, "default"))
    return settings


def _sources(arguments: Mapping[str, str]) -> list[tuple[str, str]]:
    """Each setting's text, with the name under which the user gave it."""
    return [
        (argument, arguments[variable])
        if variable in arguments
        else (variable, os.environ.get(variable, ""))
        for variable, argument in _ARGUMENT_NAMES.items()
    ]


@_state.cached  # which also shows each warning once
def _parse(mode: tuple[str, str], disable: tuple[str, str], exclude: tuple[str, str]) -> Rules:
    default = None
    by_name: dict[str, Mode] = {}
    by_logger: dict[str, Mode] = {}
    for item in _items(mode[1]):
        subject, equals, word = (unquote(part) for part in item.rpartition("="))
        chosen = _mode(word, item, *mode)
        if not equals:
            default = chosen
        elif not subject or subject.lower() == "logger:":
            raise SettingError(
                f"{mode[0]}={mode[1]!r} has a rule that names nothing: {item!r}. "
                f"Write it as warning={chosen} or logger:transformers={chosen}."
            )
        elif subject.lower().startswith("logger:"):
            by_logger[unquote(subject[len("logger:") :]).lower().removesuffix(".*")] = chosen
        else:
            name = _name(subject, *mode)
            by_name[name] = "defer" if chosen == "late" and name in _WIDENING else chosen
    excluded = frozenset(_name(item, *exclude) for item in _items(exclude[1]))
    return Rules(default, by_name, by_logger, parse_switch(*disable), excluded)


def _items(text: str) -> list[str]:
    items = []
    for item in split_list(re.sub(r"[ \t]*([=:])[ \t]*", r"\1", text)):
        # A space separates too, except in the name of a logger.
        is_one_logger_rule = item.lower().startswith("logger:") and item.count("=") == 1
        if is_one_logger_rule and len(item.partition("=")[2].split()) == 1:
            items.append(item)
        else:
            items += [word for part in item.split() if (word := unquote(part))]
    return items


def _mode(word: str, item: str, variable: str, text: str) -> Mode:
    if word.lower() not in get_args(Mode):
        where = "" if item == word else f" in {item!r}"
        raise SettingError(
            f"{variable}={text!r} has the unknown mode {word!r}{where}. The choices are defer, "
            "late, drop and native, alone or in rules such as warning=defer or "
            "logger:transformers=drop."
        )
    return cast(Mode, word.lower())


def _name(typed: str, variable: str, text: str) -> str:
    name = typed.lower().removesuffix("()")
    name = _ALIASES.get(name, re.sub(r"\A(logging\.)?(logger\.)?", "", name))
    known = {known.lower(): known for known in _KNOWN_NAMES}
    # Any other name may be a helper or a deferred function of the user's, so it is kept.
    if name not in known and not hasattr(logging.Logger, typed):
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
        advice = f"Did you mean {known[nearest[0]]!r}?" if nearest else ""
        if "." in name and not nearest:
            advice = f"A rule for a logger is written logger:{typed}=MODE."
        if advice:
            warnings.warn(
                f"{variable}={text!r} names {typed!r}, which is not a known method. {advice}",
                stacklevel=1,
            )
    return name
