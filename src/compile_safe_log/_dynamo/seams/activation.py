"""Apply and remove the patches, seam by seam."""

from __future__ import annotations

import importlib
import logging
import sys
from typing import NamedTuple

import torch

from compile_safe_log._dynamo.internals.patches import Patches, active_seams

_log = logging.getLogger("compile_safe_log")


class SeamState(NamedTuple):
    name: str
    active: bool
    detail: str


# Each is a module with `patch(patches)`. Nothing can be deferred without the first two.
_SEAMS = {
    "output": "running deferred calls after the graph",
    "calls": "recognising log calls",
    "compilation": "keeping disabled calls out of the graph",
    "opcodes": "f-strings and operators in messages",
    "closures": "messages built in comprehensions and nested functions",
    "exceptions": "logging an exception that is being handled",
    "dead_code": "removing tensor work that only dropped calls need",
    "graph_errors": "naming the pending calls when a graph raises",
    "own_frames": "keeping the package's handlers from being compiled",
    "region_reuse": "calls under nested_compile_region",
    "backward": "calls in an autograd.Function's backward",
}
_ESSENTIAL = ("output", "calls")

_patches: list[Patches] = []
_problems: dict[str, str] = {}
_reported: set[str] = set()
_has_tried = False


def activate() -> None:
    global _has_tried
    if not _has_tried:
        _has_tried = True
        _patch_all()
        _discard_compiled_code()
    elif (
        active_seams and sys.modules["compile_safe_log._dynamo.tracing.trace"].rules_have_changed()
    ):
        _discard_compiled_code()


def deactivate() -> None:
    global _has_tried
    if _has_tried:
        _has_tried = False
        _undo_all()
        _discard_compiled_code()


def seam_states() -> list[SeamState]:
    """Each seam, then each feature that only some releases of PyTorch can support."""
    importlib.import_module("torch._dynamo")
    states = []
    for name, purpose in _SEAMS.items():
        problem = _problems.get(name, "not installed")
        is_active = name in active_seams
        states.append(SeamState(name, is_active, purpose if is_active else f"{purpose}: {problem}"))
    if active_seams:
        from compile_safe_log._dynamo.subgraphs.regions import can_widen_functions
        from compile_safe_log._dynamo.tracing.call_stack import has_lazy_generators

        for name, is_active, purpose in (
            ("function_outputs", can_widen_functions(), "tensors logged in a Function's forward"),
            ("generators", has_lazy_generators(), "calls inside a generator"),
        ):
            detail = purpose if is_active else f"{purpose}: left native on this release"
            states.append(SeamState(name, is_active, detail))
    return states


def _patch_all() -> None:
    _problems.clear()
    for name, purpose in _SEAMS.items():
        patches = Patches()
        try:
            importlib.import_module(f"{__package__}.{name}").patch(patches)
        except Exception as error:  # whatever changed, it must not fail the user's import of torch
            patches.undo()
            _problems[name] = f"{type(error).__name__}: {error}"
            _report(name, "every log call" if name in _ESSENTIAL else purpose)
            if name in _ESSENTIAL:
                _undo_all()
                return
        else:
            _patches.append(patches)
            active_seams.add(name)


def _undo_all() -> None:
    active_seams.clear()
    while _patches:
        _patches.pop().undo()


def _report(name: str, consequence: str) -> None:
    if name not in _reported:
        _reported.add(name)
        _log.warning(
            "compile_safe_log does not fit the %r seam of torch %s (%s), so this is left to "
            "PyTorch: %s. Upgrade compile_safe_log, or report it with `compile-safe-log doctor`.",
            *(name, torch.__version__, _problems[name], consequence),
        )


def _discard_compiled_code() -> None:
    convert_frame = sys.modules["torch._dynamo.convert_frame"]
    seen = getattr(getattr(convert_frame, "input_codes", None), "seen", True)
    if seen:  # a reset also loads Inductor's caches, which a process that has just started can skip
        torch.compiler.reset()
    if trace := sys.modules.get("compile_safe_log._dynamo.tracing.trace"):
        trace.forget_rules()
