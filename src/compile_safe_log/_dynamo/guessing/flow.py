"""Follow a value through a function's bytecode, to guess whether it is only logged.

A wrong guess costs time or a break, never a wrong record: a value that the program turns out to
use is handed back to Dynamo. The guess keeps that from happening in code that does not log.
"""

from __future__ import annotations

import dis
import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from compile_safe_log._dynamo.internals.protocols import Instruction
from compile_safe_log._dynamo.tracing.call_stack import JUMPS
from compile_safe_log._policy.bytecode import ADDS_TO_CONTAINER, DottedName, dotted_names

_CHECKS_OR_UPDATES = re.compile(r"_assert\w*|_check\w*|[a-z]\w*_")
_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLOSURE")
_STORES = ("STORE_FAST", "STORE_DEREF")
_SINKS = ("STORE_", "POP_TOP", "POP_JUMP", "JUMP_IF", "RAISE_", "DELETE_")
_COLLECTS = ("LIST_APPEND", "LIST_EXTEND", "SET_ADD", "MAP_ADD", "DICT_UPDATE", "DICT_MERGE")


@dataclass
class Uses:
    """All that becomes of a value."""

    is_other: bool = False  # the program itself seems to use it
    is_returned: bool = False
    is_kept: bool = False  # it goes back into the attribute, global or item that it came from
    is_stored: bool = False  # it goes into another attribute, global or item
    is_added: bool = False  # its statement adds to a container
    is_passed: bool = False  # to a call whose result is thrown away
    names: list[DottedName] = field(default_factory=list)  # what those statements read
    # The jumps that test it, each with whether that is all the test does, as in `if parts:`.
    tests: list[tuple[int, bool]] = field(default_factory=list)
    variables: list[str] = field(default_factory=list)  # an attribute's name begins with a dot


class Flow:
    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self.code = instructions
        self.index_of = {id(item): index for index, item in enumerate(instructions)}
        self.stored: set[str] = set()  # what may outlast the call
        self.lines: list[int] = []
        self.loads: defaultdict[str, list[int]] = defaultdict(list)
        self._known: dict[int, Uses] = {}
        self._totals: dict[tuple[int, ...], Uses] = {}  # each layer of a model asks the same
        line = 0
        for index, item in enumerate(instructions):
            line = item.starts_line or line
            self.lines.append(line)
            if item.opname.startswith((*_LOADS, "LOAD_GLOBAL", "LOAD_ATTR")):
                if item.opname != "LOAD_FAST_AND_CLEAR":
                    self.loads[variable_name(item)].append(index)
            elif item.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
                self.stored.add(variable_name(item))

    @functools.cached_property
    def filled(self) -> set[DottedName]:
        """Return the containers of which it sets an item."""
        stores = (index for index, item in enumerate(self.code) if item.opname == "STORE_SUBSCR")
        return {name for index in stores for name in dotted_names(self.container_of(index))}

    def uses(self, starts: Iterable[int]) -> Uses:
        """Return all that becomes of the results of the instructions at `starts`."""
        if (key := tuple(starts)) not in self._totals:
            self._totals[key] = self._add_up(list(key))
        return self._totals[key]

    def _add_up(self, queue: list[int]) -> Uses:
        total = Uses()
        seen: set[str] = set()
        while queue and not total.is_other:
            if (start := queue.pop()) not in self._known:
                self._known[start] = self._follow(start)
            for name, value in vars(self._known[start]).items():
                vars(total)[name] = vars(total)[name] + value
            for name in set(self._known[start].variables) - seen:
                seen.add(name)
                queue += self.loads[name]
        return total

    def statement_start(self, end: int, first: int) -> int:
        """Return the start of the statement that spans at least `first` to `end`."""
        while first and self.lines[first - 1] >= self.lines[end]:
            if self.code[first - 1].opname.startswith(("POP_TOP", "RETURN", "RESUME")):
                break
            first -= 1
        return first

    def keeps_tested_value(self, jump: int) -> bool:
        """Return whether a jump leaves its test on the stack, as `a or b` does."""
        return self._copies_for_test(jump - 1) or self._copies_for_test(jump - 2)

    def _copies_for_test(self, index: int) -> bool:
        following = [item.opname for item in self.code[index + 1 : index + 3]]
        is_copy = (self.code[index].opname, self.code[index].arg) == ("COPY", 1)
        return is_copy and next((n for n in following if n != "TO_BOOL"), "").startswith("POP_JUMP")

    def _follow(self, start: int) -> Uses:
        """Return how the statement ends that a value is part of."""
        index, top, position = start + 1, 0, 0
        for _ in self.code:
            if index == len(self.code):
                break
            item = self.code[index]
            name, is_on_top = item.opname, position == top
            if name in JUMPS or (name == "FOR_ITER" and not is_on_top):
                top += stack_effect(item, jump=True)
                index = self.index_of[id(item.target)]
                continue
            if is_on_top and name in ("FOR_ITER", "UNPACK_SEQUENCE"):
                return Uses(variables=list(self._targets(index + 1)))
            if name in ("YIELD_VALUE", "RETURN_VALUE"):
                return Uses(is_returned=is_on_top, is_other=not is_on_top)
            if is_on_top and self._copies_for_test(index):
                index += 1  # as in `a or b`: follow the copy
                continue
            top += stack_effect(item)
            if top < position and name.startswith(_SINKS):
                return self._sink(start, index)
            if name == "SWAP":
                other = top - item.arg + 1
                position = {top: other, other: top}.get(position, position)
            elif top < position:
                position = top - item.arg + 1 if name in _COLLECTS else top
            index += 1
        return Uses(is_other=True)

    def _targets(self, index: int) -> Iterator[str]:
        while (item := self.code[index]).opname in (*_STORES, "UNPACK_SEQUENCE"):
            if item.opname in _STORES:
                yield item.argval
            index += 1

    def _sink(self, start: int, index: int) -> Uses:
        item = self.code[index]
        name = item.opname
        if name in _STORES:
            return Uses(variables=[item.argval])
        if name in ("STORE_ATTR", "STORE_GLOBAL"):
            loads = self.loads[variable_name(item)]
            is_update = any(self.lines[load] == self.lines[index] for load in loads if load < index)
            return Uses(is_stored=not is_update, is_kept=True, variables=[variable_name(item)])
        if name == "STORE_SUBSCR":
            return self._item(start, index)
        if name == "POP_TOP" and "CALL" in self.code[index - 1].opname:
            return self._call_statement(index - 1)
        if "JUMP" in name:
            is_load = self.code[start].opname.startswith(_LOADS)
            is_bare = is_load and all(i.opname == "TO_BOOL" for i in self.code[start + 1 : index])
            return Uses(tests=[(index, is_bare)])
        return Uses(is_other="RAISE" not in name)  # `raise ValueError(message)` says nothing

    def _call_statement(self, end: int) -> Uses:
        # The arms of a conditional expression mislead the count of operands, so take the line too.
        first = self.statement_start(end, self._operand_start(end + 1, 1))
        names = dotted_names(self.code[first:end])
        if names and len(names[0]) == 2 and names[0][1] in ADDS_TO_CONTAINER:
            stays = self._is_global(first)
            return Uses(variables=[names[0][0]], names=names[:1], is_stored=stays, is_added=True)
        if names and _CHECKS_OR_UPDATES.fullmatch(names[0][-1]):
            return Uses(is_other=True)
        is_added = any(name[1:] and name[-1] in ADDS_TO_CONTAINER for name in names)
        return Uses(is_passed=True, names=names, is_added=is_added)

    def _operand_start(self, index: int, count: int) -> int:
        """Return where the code begins that pushes the top `count` operands of an instruction."""
        while index and count > 0:
            index -= 1
            count -= stack_effect(self.code[index])
        return index

    def _is_global(self, first: int) -> bool:
        load = next(item for item in self.code[first:] if item.opname.startswith("LOAD_"))
        return load.opname == "LOAD_GLOBAL" and len(self.loads[load.argval]) == 1

    def container_of(self, store: int) -> Sequence[Instruction]:
        """Return the instructions that name the container of which an item is set."""
        # In `d[k] += v` the container is pushed before the value, not after it.
        first = end = self._operand_start(store, 3 if self._is_augmented(store) else 2)
        while self.code[end + 1].opname == "LOAD_ATTR":
            end += 1
        return self.code[first : end + 1]

    def _is_augmented(self, store: int) -> bool:
        return self.code[store - 1].opname in ("SWAP", "ROT_THREE")

    def _item(self, start: int, store: int) -> Uses:
        """Return the uses of a value in a statement that sets an item."""
        loads = self.container_of(store)
        if loads[-1].opname in ("LOAD_GLOBAL", "LOAD_ATTR"):
            name = variable_name(loads[-1])
            on_line = [load for load in self.loads[name] if self.lines[load] == self.lines[store]]
            if self._is_augmented(store) or len(on_line) > 1 or self.code[start] is loads[-1]:
                return Uses(is_kept=True, variables=[name])
        is_variable = loads[0].opname.startswith(_LOADS)
        holders = [loads[0].argval] if is_variable else []
        return Uses(variables=holders, is_stored=not is_variable, is_added=True)


def variable_name(item: Instruction) -> str:
    """Return the name that an instruction loads or stores. An attribute's begins with a dot."""
    return f".{item.argval}" if item.opname.endswith("_ATTR") else item.argval


def stack_effect(item: Instruction, jump: bool = False) -> int:
    """Return how many values an instruction adds to the stack."""
    try:
        return dis.stack_effect(item.opcode, item.arg or 0, jump=jump)
    except ValueError:  # it takes no argument
        return dis.stack_effect(item.opcode, jump=jump)
