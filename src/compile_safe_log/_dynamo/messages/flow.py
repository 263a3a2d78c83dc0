"""Follow a value through a function's bytecode, to guess whether it is only logged.

A wrong guess costs time or a break, never a wrong record: a value that the program turns out to
use is handed back to Dynamo. The guess keeps that from happening in code that does not log.
"""

from __future__ import annotations

import dis
import enum
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

_LOG_WORDS = frozenset(
    {"log", "logger", "logging", "warn", "warning", "warnings", "print", "write", "report"}
    | {"debug", "info", "error", "critical", "exception", "fatal", "record"}
)
_ADDS_TO_CONTAINER = frozenset({"append", "extend", "insert", "add", "update", "setdefault"})
_CHECKS_OR_UPDATES = re.compile(r"_assert\w*|_check\w*|[a-z]\w*_")
_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLOSURE")
_STORES = ("STORE_FAST", "STORE_DEREF")
_SINKS = ("STORE_", "POP_TOP", "POP_JUMP", "JUMP_IF", "RETURN_VALUE", "RAISE_", "DELETE_")
_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")
_COLLECTS = ("LIST_APPEND", "LIST_EXTEND", "SET_ADD", "MAP_ADD", "DICT_UPDATE", "DICT_MERGE")


class Use(enum.Flag):
    NONE = 0
    LOGGED = enum.auto()  # in a call statement that reads like logging
    PASSED = enum.auto()  # in some other call statement
    RETURNED = enum.auto()
    OTHER = enum.auto()


class Flow:
    def __init__(self, instructions: Sequence[Any]) -> None:
        self._code = instructions
        self._position = {id(item): index for index, item in enumerate(instructions)}
        self._loads: defaultdict[str, list[int]] = defaultdict(list)
        self._lines = []
        self._known: dict[int, tuple[Use, list[str]]] = {}
        line = 0
        for index, item in enumerate(instructions):
            line = item.starts_line or line
            self._lines.append(line)
            if item.opname.startswith(_LOADS) and item.opname != "LOAD_FAST_AND_CLEAR":
                self._loads[item.argval].append(index)

    def uses(self, index: int) -> Use:
        """All that becomes of the result of the instruction at `index`."""
        total, queue = Use.NONE, [index]
        seen: set[str] = set()
        while queue and Use.OTHER not in total:
            if (start := queue.pop()) not in self._known:
                self._known[start] = self._follow(start)
            use, names = self._known[start]
            total |= use
            for name in set(names) - seen:
                seen.add(name)
                queue += self._loads[name]
        return total

    def _follow(self, start: int) -> tuple[Use, list[str]]:
        """How the statement ends that a value is part of, and the variables that it goes into."""
        index, top, position = start + 1, 0, 0
        for _ in self._code:
            if index == len(self._code):
                break
            item = self._code[index]
            name, is_on_top = item.opname, position == top
            if name in _JUMPS or (name == "FOR_ITER" and not is_on_top):
                top += _effect(item, jump=True)
                index = self._position[id(item.target)]
                continue
            if is_on_top and name in ("FOR_ITER", "UNPACK_SEQUENCE"):
                return Use.NONE, list(self._targets(index + 1))
            if is_on_top and name == "YIELD_VALUE":
                return Use.RETURNED, []
            top += _effect(item)
            if top < position and name.startswith(_SINKS):
                return self._sink(start, index)
            if name == "SWAP":
                other = top - item.arg + 1
                position = {top: other, other: top}.get(position, position)
            elif top < position:
                position = top - item.arg + 1 if name in _COLLECTS else top
            index += 1
        return Use.OTHER, []

    def _targets(self, index: int) -> Iterator[str]:
        while (item := self._code[index]).opname in (*_STORES, "UNPACK_SEQUENCE"):
            if item.opname in _STORES:
                yield item.argval
            index += 1

    def _sink(self, start: int, index: int) -> tuple[Use, list[str]]:
        name = self._code[index].opname
        if name in _STORES:
            return Use.NONE, [self._code[index].argval]
        if name == "RETURN_VALUE":
            return Use.RETURNED, []
        if name == "STORE_SUBSCR":
            # In `d[k] += v` the container is pushed before the value, not after it.
            is_augmented = self._code[index - 1].opname in ("SWAP", "ROT_THREE")
            return self._into(self._operand_start(index, 3 if is_augmented else 2))
        if name == "POP_TOP" and "CALL" in self._code[index - 1].opname:
            return self._call_statement(index - 1)
        is_bare_test = "JUMP" in name and all(
            item.opname == "TO_BOOL" for item in self._code[start + 1 : index]
        )
        is_load = self._code[start].opname.startswith(_LOADS)
        # `if parts:` and `raise ValueError(message)` say nothing either way.
        return (Use.NONE if (is_bare_test and is_load) or "RAISE" in name else Use.OTHER), []

    def _call_statement(self, end: int) -> tuple[Use, list[str]]:
        first = self._operand_start(end + 1, 1)
        # The arms of a conditional expression mislead that count, so take the whole line too.
        while first and self._lines[first - 1] >= self._lines[end]:
            if self._code[first - 1].opname.startswith(("POP_TOP", "RETURN", "RESUME")):
                break
            first -= 1
        loads = [
            (index, item.argval)
            for index, item in enumerate(self._code[first:end], first)
            if item.opname.startswith("LOAD_") and item.opname != "LOAD_CONST"
            if isinstance(item.argval, str)
        ]
        for index, name in loads[1:2]:
            if name in _ADDS_TO_CONTAINER:
                return self._into(index - 1)
        if any(_LOG_WORDS.intersection(name.lower().split("_")) for _, name in loads):
            return Use.LOGGED, []
        is_known = any(_CHECKS_OR_UPDATES.fullmatch(name) for _, name in loads)
        return (Use.OTHER if is_known else Use.PASSED), []

    def _operand_start(self, index: int, count: int) -> int:
        """Where the code begins that pushes the top `count` operands of an instruction."""
        while index and count > 0:
            index -= 1
            count -= _effect(self._code[index])
        return index

    def _into(self, index: int) -> tuple[Use, list[str]]:
        item = self._code[index]
        return (Use.NONE, [item.argval]) if item.opname.startswith(_LOADS) else (Use.OTHER, [])


def _effect(item: Any, jump: bool = False) -> int:
    try:
        return dis.stack_effect(item.opcode, item.arg or 0, jump=jump)
    except ValueError:  # it takes no argument
        return dis.stack_effect(item.opcode, jump=jump)
