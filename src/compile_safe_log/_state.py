"""All that the compiler's side of the package remembers. `uninstall()` clears it."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., object])

# What `install()` was given, as the text of the variable that each argument overrides.
arguments: dict[str, str] = {}
# The parsed settings under which code has been compiled.
rules_compiled_with: list[object] = []
# The seams that are patched, each with the function that removes its patches.
seams: dict[str, Callable[[], None]] = {}
# Why each feature that is off is off.
problems: dict[str, str] = {}
# Call sites that raised under a `try` which could no longer catch it. They compile as native.
raising_sites: set[tuple[str, int]] = set()
# The lines of branches whose rare arm has turned out to be taken often. They break the graph.
frequent_arms: set[tuple[str, int]] = set()
# The name under which a helper was found on a logger, by the place of its code.
helper_names: dict[tuple[str, int], str] = {}
# The files from which saved code has been loaded.
loaded_files: set[str] = set()
# The plans that have been turned into functions, by their text.
programs: dict[str, Any] = {}
# Globals that are not a module's, as under `exec`, by a token that no other process has.
namespaces: dict[str, dict[str, Any]] = {}

_causes_reported: set[Hashable] = set()

_TABLES: list[Any] = [
    *(arguments, rules_compiled_with, seams, problems, raising_sites, helper_names),
    *(frequent_arms, loaded_files, programs, namespaces, _causes_reported),
]
_caches: list[Any] = []
_class_caches: list[Any] = []

log = logging.getLogger("compile_safe_log")


def cached(function: _Function) -> _Function:
    """Give a function a cache that `clear()` empties."""
    _caches.append(functools.lru_cache(maxsize=4096)(function))
    return cast(_Function, _caches[-1])


def cached_by_class(function: _Function) -> _Function:
    """Give a function a cache that lasts for one trace. A class keeps its closures alive."""
    _class_caches.append(cached(function))
    return cast(_Function, _class_caches[-1])


def forget_classes() -> None:
    """Empty the caches of `cached_by_class`."""
    for cache in _class_caches:
        cache.cache_clear()


def report_once(cause: Hashable, message: str, level: int = logging.WARNING) -> None:
    if cause not in _causes_reported:
        _causes_reported.add(cause)
        log.log(level, "%s", message)


def clear() -> None:
    for table in _TABLES:
        table.clear()
    for cache in _caches:
        cache.cache_clear()
