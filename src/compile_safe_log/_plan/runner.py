"""Turn a plan into functions, and run them."""

from __future__ import annotations

import itertools
import json
import sys
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from compile_safe_log._plan import helpers
from compile_safe_log._plan.stand_ins import Scope, callers_of, compile_stand_in

# The frames of a call, the outermost first, each with its line.
Path = tuple[tuple[Scope, int], ...]
# A frame finds its line by a linear search, so one long function would take quadratic time.
_LONGEST_BODY = 8
_Steps = Sequence[tuple[Sequence[Sequence[int]], str]]


class _Program(NamedTuple):
    roots: list[Callable[..., None]]
    inner: list[Callable[..., None]]
    spare_slots: list[None]
    outer_frames: int


_programs: dict[str, _Program] = {}


def write_plan(steps: Sequence[tuple[Path, str]], spare_slots: int, outer_frames: int) -> str:
    """`outer_frames` is how many of the compiled function's callers a call may look at."""
    scopes: dict[Scope, int] = {}
    indexed = [
        ([(scopes.setdefault(scope, len(scopes)), line) for scope, line in path], source)
        for path, source in steps
    ]
    return json.dumps([list(scopes), indexed, spare_slots, outer_frames])


def run(plan: str, values: list[Any], errors: list[BaseException] | None = None) -> None:
    """Make a plan's calls. An error is put in `errors`, if given, for the caller to raise later."""
    roots, inner, spare_slots, outer_frames = _programs.get(plan) or _load(plan)
    values += spare_slots
    try:
        if outer_frames and (callers := callers_of(sys._getframe(1), outer_frames)):
            for root in roots:
                callers[0](*callers[1:], root, values, helpers, inner)
        else:
            for root in roots:
                root(values, helpers, inner)
    except BaseException as error:
        if errors is None:
            raise
        errors.append(error)
    finally:
        values.clear()  # a traceback that a handler keeps must not keep the tensors


def raise_first(errors: list[BaseException]) -> None:
    if errors:
        raise errors.pop()


def _load(plan: str) -> _Program:
    scope_fields, steps, spare_slots, outer_frames = json.loads(plan)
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

    program = _Program(functions_for(steps, 0), inner, [None] * spare_slots, outer_frames)
    _programs[plan] = program
    return program
