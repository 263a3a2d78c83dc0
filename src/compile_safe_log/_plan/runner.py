"""Turn a plan into functions, and run them."""

from __future__ import annotations

import itertools
import json
import re
import sys
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from compile_safe_log import _state
from compile_safe_log._plan import runtime
from compile_safe_log._plan.format_1 import Changes
from compile_safe_log._plan.stand_ins import Scope, callers_of, compile_stand_in
from compile_safe_log._plan.text import read_plan

# A frame finds its line by a linear search, so one long function would take quadratic time.
_LONGEST_BODY = 12
_Steps = Sequence[tuple[Sequence[Sequence[int]], str]]


class _Program(NamedTuple):
    roots: list[Callable[..., None]]
    inner: list[Callable[..., None]]
    spare_slots: list[None]
    outer_frames: int
    rewind_slot: int | None
    before_writes: list[Callable[..., None]]
    result_slot: int | None


def prepare(plan: str, values: list[Any]) -> None:
    """Note the state that a plan will rewind to, before Dynamo writes the frame's changes."""
    program = _state.programs.get(plan) or _load(plan)
    values += program.spare_slots
    for function in program.before_writes:
        function(values, runtime, program.inner)


def run(
    plan: str, values: list[Any], later: list[Any] | None = None, keeps_values: bool = False
) -> Any:
    """Make a plan's calls, and return its result, if it has one.

    Format 1 gives `later`, for what must wait for the frame's writes.
    """
    program = _state.programs.get(plan) or _load(plan)
    roots, inner, spare_slots, outer_frames, slot, before_writes, result_slot = program
    if before_writes:
        values[slot].hide()  # type: ignore[index]
    else:
        values += spare_slots
        if slot is not None:
            values[slot] = Changes()
    try:
        if outer_frames and (callers := callers_of(sys._getframe(1), outer_frames)):
            for root in roots:
                callers[0](*callers[1:], root, values, runtime, inner)
        else:
            for root in roots:
                root(values, runtime, inner)
        return None if result_slot is None else values[result_slot]
    except BaseException as error:
        if later is None:
            raise
        later.append(error)
        return None
    finally:
        if slot is not None and before_writes:
            values[slot].restore_rest()
        elif slot is not None and later is not None:
            values[slot].undo()
            later.append(values[slot])
        if not keeps_values:
            values.clear()  # a traceback that a handler keeps must not keep the tensors


class Part:
    """Some of a plan's statements, which can run by themselves at another time."""

    def __init__(self, plan: str, indexes: Sequence[int]) -> None:
        stored = read_plan(plan)
        kept = [stored.statements[index] for index in indexes]
        text = json.dumps(stored._replace(statements=kept, rewind_slot=None)._asdict())
        self._program = _state.programs.get(text) or _load(text)
        self.is_whole_plan = len(kept) == len(stored.statements)
        # A number in a message may be taken for a place, which does no harm.
        self.places = {int(n) for _, source in kept for n in re.findall(r"v\[(\d+)\]", source)}

    def callers(self) -> list[Callable[..., Any]]:
        """Return stand-ins for those callers of the compiled function that a call may look at."""
        count = self._program.outer_frames
        return callers_of(sys._getframe(1), count) if count else []

    def run(self, values: Any, callers: Sequence[Callable[..., Any]]) -> None:
        """Run the statements on a list or a dict of the values by their places."""
        for root in self._program.roots:
            first, *rest = *callers, root
            first(*rest, values, runtime, self._program.inner)


@_state.cached
def without_steps(plan: str, indexes: tuple[int, ...]) -> str:
    """Return the text of a plan less some of its statements."""
    stored, left_out = read_plan(plan), set(indexes)
    kept = [item for index, item in enumerate(stored.statements) if index not in left_out]
    return json.dumps(stored._replace(statements=kept)._asdict())


def _load(plan: str) -> _Program:
    stored = read_plan(plan)
    scopes = [Scope(*fields) for fields in stored.scopes]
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

    early = int(stored.rewind_slot is not None and stored.version > 1)
    program = _state.programs[plan] = _Program(
        functions_for(stored.statements[early:], 0),
        inner,
        [None] * stored.spare_slots,
        stored.outer_frames,
        stored.rewind_slot,
        functions_for(stored.statements[:early], 0),
        stored.result_slot,
    )
    return program
