"""The libraries whose calls are deferred: one row each.

Recognition, modes, rule names and the graph-break counter all read this table. Classes and
functions are written "module:name", and looked up only among the modules that are loaded already.
"""

from __future__ import annotations

from dataclasses import dataclass

LEVELS = {"debug": 10, "info": 20, "warning": 30, "error": 40, "critical": 50}
SYNONYMS = {"warn": "warning", "fatal": "critical", "exception": "error"}
QUERIES = ("isEnabledFor", "getEffectiveLevel", "hasHandlers")


@dataclass(frozen=True)
class Family:
    name: str
    """What a mode rule calls it."""
    packages: tuple[str, ...] = ()
    """Where its own code is. A method that comes from anywhere else is traced, not deferred."""
    classes: tuple[str, ...] = ()
    methods: tuple[str, ...] = ()
    """The methods of those classes that write, and change nothing that the program reads."""
    passes_through: tuple[str, ...] = ()
    """Other methods that those call. If one is overridden, the call is traced down to it."""
    functions: tuple[str, ...] = ()
    binders: tuple[str, ...] = ()
    """Methods that return another logger, and change nothing."""
    factories: tuple[str, ...] = ()
    """Functions that return a logger, and change nothing."""
    is_logging: bool = False
    """Whether a bare `drop` covers it, and rules for levels and methods do."""
    other_names: tuple[str, ...] = ()
    """The rules that cover it besides its own."""
    native_by_default: str = ""
    """Why it is deferred only by a rule or under `fullgraph=True`."""
    native_keywords: tuple[str, ...] = ()
    """Switches that make a call join a collective, so that it must stay in its place."""
    file_keyword: str = ""
    """The argument that names a file to write to."""
    returns_none: bool = True
    result_fields: tuple[str, ...] = ()
    """The attributes of its result that may be handed to other deferred calls."""
    looks_at_caller: bool = True
    """Whether it looks up the stack, or at the exception that is being handled."""
    may_raise: str = ""
    """Why a call is expected to raise now and then."""
    is_traceable: bool = True
    """False if Dynamo must not enter a call that is left to it."""


_LEVEL_METHODS = (*LEVELS, *SYNONYMS, "log")
_STDLIB_INSIDES = (*QUERIES, "process")

LOGGING = Family(
    "logging",
    packages=("logging",),
    classes=("logging:Logger", "logging:LoggerAdapter"),
    methods=(*_LEVEL_METHODS, "_log"),
    passes_through=_STDLIB_INSIDES,
    functions=tuple(f"logging:{name}" for name in _LEVEL_METHODS),
    factories=(
        "logging:getLogger",
        "transformers.utils.logging:get_logger",
        "diffusers.utils.logging:get_logger",
    ),
    is_logging=True,
)
WARNINGS = Family("warnings", packages=("_py_warnings",), functions=("warnings:warn",))
PRINT = Family(
    "print",
    functions=("builtins:print",),
    native_by_default="print is left native by default, so that it still shows where a job hangs",
    file_keyword="file",
    looks_at_caller=False,
)
# Its members are marked with the decorator.
DEFERRED = Family("deferred", may_raise="a deferred function can raise")

# The first row that has a receiver's class counts, so a subclass goes above its base.
FAMILIES = (
    Family(
        "accelerate",
        packages=("accelerate.logging", "logging"),
        classes=("accelerate.logging:MultiProcessAdapter",),
        methods=_LEVEL_METHODS,
        passes_through=(*_STDLIB_INSIDES, "_should_log"),
        is_logging=True,
        other_names=("logging",),
        native_keywords=("in_order",),
    ),
    LOGGING,
    Family(
        "loguru",
        packages=("loguru",),
        classes=("loguru._logger:Logger",),
        methods=(*_LEVEL_METHODS, "trace", "success"),
        passes_through=("_log",),
        binders=("bind", "opt"),
        is_logging=True,
    ),
    Family(
        "structlog",
        packages=("structlog",),
        classes=("structlog._base:BoundLoggerBase", "structlog._config:BoundLoggerLazyProxy"),
        methods=(*_LEVEL_METHODS, "msg", "err", "failure"),
        passes_through=("_proxy_to_logger", "_process_event"),
        binders=("bind", "unbind", "try_unbind"),
        factories=("structlog:get_logger",),
        is_logging=True,
        returns_none=False,
        may_raise="a structlog processor can raise",
    ),
    WARNINGS,
    PRINT,
    Family(
        "tqdm",
        packages=("tqdm",),
        classes=("tqdm.std:tqdm",),
        methods=("write",),
        file_keyword="file",
        looks_at_caller=False,
    ),
    Family(
        "recorder",
        packages=("compile_safe_log._recorder",),
        classes=("compile_safe_log._recorder:FlightRecorder",),
        methods=("record", "retire", "reset"),
        returns_none=False,
        result_fields=("id", "reset_epoch"),
        looks_at_caller=False,
        is_traceable=False,  # it reads clocks and writes files
    ),
    DEFERRED,
)


def rule_names() -> tuple[str, ...]:
    """What a rule can name without help from a function of the user's."""
    methods = (name for family in FAMILIES if family.is_logging for name in family.methods)
    families = (family.name for family in FAMILIES)
    return tuple(dict.fromkeys((*methods, *QUERIES, "getLogger", "getChild", *families)))
