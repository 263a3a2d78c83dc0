"""Turn a plan into functions, and run them."""

from __future__ import annotations

import itertools
import json
import sys
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from compile_safe_log import _state
from compile_safe_log._plan import runtime
from compile_safe_log._plan.rewind import Rewind
from compile_safe_log._plan.stand_ins import Scope, callers_of, compile_stand_in

# A frame finds its line by a linear search, so one long function would take quadratic time.
_LONGEST_BODY = 8
_Steps = Sequence[tuple[Sequence[Sequence[int]], str]]


class _Program(NamedTuple):
    roots: list[Callable[..., None]]
    inner: list[Callable[..., None]]
    spare_slots: list[None]
    outer_frames: int
    rewind_slot: int | None = None


def run(plan: str, values: list[Any], later: list[BaseException | Rewind] | None = None) -> None:
    """Make a plan's calls. What must wait for the frame's own writes is put in `later`."""
    roots, inner, spare_slots, outer_frames, slot = _state.programs.get(plan) or _load(plan)
    values += spare_slots
    if slot is not None:
        values[slot] = Rewind()
    try:
        if outer_frames and (callers := callers_of(sys._getframe(1), outer_frames)):
            for root in roots:
                callers[0](*callers[1:], root, values, runtime, inner)
        else:
            for root in roots:
                root(values, runtime, inner)
    except BaseException as error:
        if later is None:
            raise
        later.append(error)
    finally:
        if slot is not None and later is not None:
            values[slot].undo()
            later.append(values[slot])
        values.clear()  # a traceback that a handler keeps must not keep the tensors


def finish(later: list[BaseException | Rewind]) -> None:
    """Runs once Dynamo has written the frame's changes back."""
    if later and isinstance(later[-1], Rewind):
        later[-1].redo()
        later.pop()
    if later:
        raise later.pop()  # type: ignore[misc]


@_state.cached
def without_steps(plan: str, indexes: tuple[int, ...]) -> str:
    scopes, steps, *rest = json.loads(plan)
    left_out = set(indexes)
    return json.dumps([scopes, [s for n, s in enumerate(steps) if n not in left_out], *rest])


def _load(plan: str) -> _Program:
    scope_fields, steps, spare_slots, *rest = json.loads(plan)
    scopes = [Scope(*fields) for fields in scope_fields]
    inner: list[Callable[..., None]] = []

    def functions_for(steps: _Steps, depth: int) -> list[Callable[..., None]]:
        """One function for each run of steps that share the scope at this depth."""
        functions: list[Callable[..., None]] = []
        for index, in_scope in itertools.groupby(steps, lambda step: step[0][depth][0]):
            body = []
            runs = itertools.groupby(in_scope, lambda s: (s[0][depth][1], len(s[0]) == depth + 1))
            for (line, is_innermost), group in runs:
                if is_innermost:
                    body += [(line, source) for _, source in group]
                    continue
                for function in functions_for(list(group), depth + 1):
                    body.append((line, f"s[{len(inner)}](v, k, s)"))
                    inner.append(function)
            scope = scopes[index]
            for start in range(0, len(body), _LONGEST_BODY):
                part = body[start : start + _LONGEST_BODY]
                code = compile_stand_in(scope.filename, scope.name, scope.qualname, "v, k, s", part)
                functions.append(FunctionType(code, scope.namespace()))
        return functions

    program = _Program(functions_for(steps, 0), inner, [None] * spare_slots, *rest)
    _state.programs[plan] = program
    return program
