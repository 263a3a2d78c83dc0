"""The calls that a graph still owes when it raises and cannot run again.

Those that need nothing from it are made. The rest are named, with every value that is known.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from compile_safe_log import _state
from compile_safe_log._plan import runner, runtime
from compile_safe_log._plan.nodes import Literal, Node, Operation, Slot, Statement
from compile_safe_log._plan.text import source, write_plan

_PLACEHOLDER = re.compile(r"%[-+ #0-9.]*[a-zA-Z]")
_MOST_LINES = 100
_LONGEST_LINE = 1000


class Call(NamedTuple):
    """A call that can only be named."""

    label: str
    message: Sequence[Any]  # its arguments, as nodes and then as their source
    tests: Sequence[Any]  # those around it that can be decided
    is_sure: bool  # whether there are no others


class Owed(NamedTuple):
    """What compiled code keeps for that case. Torch 2.9 hashes the code that it saves."""

    plan: str
    values: Sequence[tuple[int, str]]  # each with its place in `v`
    calls: Sequence[Call]


class _Unknown:
    """Stands for what the graph would have given. It can be shown, and nothing else."""

    def __repr__(self, *_: str) -> str:
        return "<unknown>"

    __format__ = __repr__

    def __bool__(self) -> NoReturn:
        raise TypeError


def write(
    inputs: Sequence[Slot],
    early: Sequence[Statement],
    values: Sequence[Statement],
    calls: Sequence[Call],
) -> Owed:
    """Return the form that needs no nodes. It is to be given the values of `inputs`."""
    places = collections.defaultdict[Slot, int](itertools.count(len(inputs)).__next__)
    places.update((slot, place) for place, slot in enumerate(inputs))

    def text(node: Node) -> str:
        match node:
            case Operation("%", [Literal(str()) as template, operands]):
                return f"fill({text(template)}, {text(operands)})"
        return source(node, places)

    return Owed(
        write_plan(early, inputs) if early else "",
        tuple((places[step], text(step.value)) for step in values),
        tuple(
            call._replace(message=(*map(text, call.message),), tests=(*map(text, call.tests),))
            for call in calls
        ),
    )


def settle(owed: Owed, given: list[Any], error: BaseException) -> None:
    """Make the calls that can be made, and report the others in a record and on the error."""
    if owed.plan:
        runner.run(owed.plan, given.copy())
    slots = collections.defaultdict[int, Any](_Unknown, enumerate(given))

    def value(text: str) -> Any:
        with contextlib.suppress(Exception):
            return eval(text, {"k": runtime, "v": slots, "fill": _fill})
        return _Unknown()

    for place, text in owed.values:
        slots[place] = value(text)
    lines = []
    for call in owed.calls:
        outcomes = [value(f"bool({test})") for test in call.tests]
        if not any(outcome is False for outcome in outcomes):
            is_sure = call.is_sure and all(outcome is True for outcome in outcomes)
            doubt = "" if is_sure else " (under a test, so it may not have been due)"
            lines.append(f"  {call.label}: {_message([*map(value, call.message)])}{doubt}")
    if lines:
        # The record reaches log files, and is seen even if the program catches the error.
        _state.log.error("%s", notice := _notice(lines))
        if hasattr(error, "add_note"):
            error.add_note(notice)


def _message(arguments: Sequence[object]) -> str:
    """Return a call's arguments as text, filled into the format if there is one."""
    for index, item in enumerate(arguments, 1):
        if type(item) is str and 0 < len(_PLACEHOLDER.findall(item)) == len(arguments) - index:
            return _fill(item, tuple(arguments[index:]))[:_LONGEST_LINE]
    return " ".join(_show("%s", item) for item in arguments)[:_LONGEST_LINE]


def _fill(template: str, values: object) -> str:
    """Return `template % values`, with a gap for each value that does not fit."""
    rest = iter(values if type(values) is tuple else [values])
    return _PLACEHOLDER.sub(lambda spec: _show(spec[0], next(rest)), template)


def _show(spec: str, value: object) -> str:
    with contextlib.suppress(Exception):
        return spec % (value,)
    return repr(_Unknown())


def _notice(calls: Sequence[str]) -> str:
    counts = ((call, len(list(repeats))) for call, repeats in itertools.groupby(calls))
    lines = [call + (f" ({count} times)" if count > 1 else "") for call, count in counts]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"  and {len(lines) - _MOST_LINES} more"]
    return "\n".join(
        [
            "The compiled graph raised and cannot run again, so these calls were not made. "
            "Eager code would have made those that come before the op that failed:",
            *lines,
            "Run with COMPILE_SAFE_LOG_MODE=native to have each one made in its place.",
        ]
    )
