"""Apply and remove the patches, seam by seam."""

from __future__ import annotations

import importlib
from typing import NamedTuple

import torch

from compile_safe_log import _state
from compile_safe_log._dynamo import hooks
from compile_safe_log._dynamo.internals import releases
from compile_safe_log._dynamo.internals.lookup import CORE, missing
from compile_safe_log._dynamo.internals.patches import Patches
from compile_safe_log._settings.mode_rules import current_rules
from compile_safe_log._settings.values import SettingError


class SeamState(NamedTuple):
    name: str
    active: bool
    detail: str


class _Seam(NamedTuple):
    purpose: str
    needs: tuple[str, ...] = ()  # the seams above it without which it would be wrong


# Each is a module with `patch(patches)`. Nothing can be deferred without the first five.
_SEAMS = {
    "boundary": _Seam("keeping the package's faults from the user's compile"),
    "output": _Seam("running deferred calls after the graph"),
    "calls": _Seam("recognising log calls"),
    "caches": _Seam("calls in cached functions"),
    "writes": _Seam("showing a call the state at its place"),
    "compilation": _Seam("keeping disabled calls out of the graph"),
    "opcodes": _Seam("f-strings and operators in messages"),
    "closures": _Seam("messages built in comprehensions and nested functions"),
    "exceptions": _Seam("logging an exception that is being handled"),
    "dead_code": _Seam("removing tensor work that only dropped calls need"),
    "branches": _Seam("branches and flags that exist for logging", ("opcodes", "exceptions")),
    "graph_errors": _Seam("doing a step again in eager code when it fails"),
    "own_frames": _Seam("keeping the package's handlers from being compiled"),
    "stance": _Seam("going on when a level changes under fail_on_recompile", ("own_frames",)),
    "saved_code": _Seam("keeping saved code apart from that of other settings"),
    "region_reuse": _Seam("calls under nested_compile_region"),
    "backward": _Seam("calls in a backward pass"),
}
_ESSENTIAL = list(_SEAMS)[:5]
# What only some releases of PyTorch can support.
_FEATURES = {
    "function_outputs": (releases.CAN_WIDEN_FUNCTIONS, "tensors logged in a Function's forward"),
    "generators": (releases.HAS_LAZY_GENERATORS, "calls inside a generator"),
    "log_layers": (not missing.get("log_layers"), "log_layers"),
    "transfers": (not missing.get("transfers"), "reading a GPU once for all of a graph's calls"),
    "collectives": (not missing.get("collectives"), "the flight recorder's view of collectives"),
}


def activate() -> None:
    """Patch Dynamo, and discard code that was compiled under other rules."""
    if not _state.seams and not _state.problems:
        _patch_all()
        _discard_compiled_code()
    elif _have_rules_changed():
        _discard_compiled_code()


def deactivate() -> None:
    """Remove the patches, and the code that was compiled with them."""
    if _state.seams:
        _undo_all()
        _discard_compiled_code()


def seam_states() -> list[SeamState]:
    """Return the state of each seam, then of each feature that only some releases have."""
    states = []
    for name, (purpose, _) in _SEAMS.items():
        is_active, problem = name in _state.seams, _state.problems.get(name, "not installed")
        states.append(SeamState(name, is_active, purpose if is_active else f"{purpose}: {problem}"))
    for name, (is_active, purpose) in _FEATURES.items() if _state.seams else ():
        problem = _state.problems.get(name, "left native on this release")
        is_active &= name not in _state.problems
        states.append(SeamState(name, is_active, purpose if is_active else f"{purpose}: {problem}"))
    return states


def _patch_all() -> None:
    problems = _state.problems
    for name in (*_SEAMS, *_FEATURES):
        lacks = missing.get(CORE if name in _ESSENTIAL else name, [])
        if lacks or not problems.keys().isdisjoint(_SEAMS.get(name, _Seam("")).needs):
            problems[name] = (
                f"torch has no {', '.join(lacks)}" if lacks else "a seam it needs is off"
            )
        elif name in _SEAMS:
            _patch(name)
        if name in problems and name in _ESSENTIAL:
            _undo_all()
            break
    if problems:
        is_total = not _state.seams
        lost = ["every log call"] if is_total else [_purpose(name) for name in problems]
        causes = "; ".join(f"the {name!r} seam: {problem}" for name, problem in problems.items())
        _state.report_once(
            causes,
            f"compile_safe_log does not fit torch {torch.__version__} ({causes}), so this is left "
            f"to PyTorch: {'; '.join(lost)}. Upgrade compile_safe_log, or report it with the "
            "output of `compile-safe-log doctor`.",
        )


def _patch(name: str) -> None:
    patches = Patches()
    try:
        # Imported only now: these modules subclass what may be missing.
        patches.recover = importlib.import_module(f"{__package__}.boundary").recover
        importlib.import_module(f"{__package__}.{name}").patch(patches)
    except Exception as error:  # whatever changed, it must not fail the user's import of torch
        patches.undo()
        _state.problems[name] = f"{type(error).__name__}: {error}"
    else:
        _state.seams[name] = patches.undo


def _purpose(name: str) -> str:
    return _SEAMS[name].purpose if name in _SEAMS else _FEATURES[name][1]


def _undo_all() -> None:
    while _state.seams:
        _state.seams.popitem()[1]()


def _have_rules_changed() -> bool:
    try:
        return any(rules != current_rules() for rules in _state.rules_compiled_with)
    except SettingError:
        return True


def _discard_compiled_code() -> None:
    hooks.discard_compiled_code()
    _state.rules_compiled_with.clear()
