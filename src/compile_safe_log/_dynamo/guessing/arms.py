"""The arms of a branch in a function's bytecode, and the order in which they meet again.

Each way through the code has a *rank* at every instruction. If the way with the lowest rank always
goes first, two ways that lead to one place are there together.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from compile_safe_log._dynamo.guessing.flow import (
    Flow,
    stack_effect,
    variable_name,
)
from compile_safe_log._dynamo.tracing.call_stack import EXITS, JUMPS
from compile_safe_log._policy.bytecode import ADDS_TO_CONTAINER, DottedName, dotted_names

Rank = tuple[float, int]
_IDLE = ("NOP", "NOT_TAKEN")
_LONGEST = 2000


@dataclass
class Arms:
    names: list[DottedName]  # what they read
    results: list[int]  # the instructions that give their value, or load later what they store
    leave: bool  # one raises, or they end the function in different ways
    keep_state: bool  # they set what the test reads, as `if not warned: warned = True` does
    inside: set[int]  # their instructions
    raising: bool | None  # if just one of them is sure to raise: whether it is the one jumped to


class Junctions:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._code = flow.code
        self._arms: dict[int, Arms] = {}

    def rank(self, index: int, came_from: int) -> Rank:
        """Return the rank of a way that has reached an instruction."""
        if index <= came_from and index in self._loop_ends:  # wait for the rest of this turn
            return self._loop_ends[index] + 0.5, index
        twin = self._twins[index]
        return math.inf if self._code[twin].opname.startswith("RETURN_") else twin, twin

    def arms(self, jump: int) -> Arms:
        """Return what the arms of a conditional jump read and do."""
        if jump not in self._arms:
            self._arms[jump] = self._find_arms(jump)
        return self._arms[jump]

    def names_by_depth(self, jump: int, is_jumping: bool) -> Iterator[list[DottedName]]:
        """Yield what one arm reads before any further test, then after one, and so on."""
        unseen, starts = set(self.arms(jump).inside), [self._following(jump)[is_jumping]]
        while starts:
            found, queue, starts = [], starts, []
            while queue:
                if (index := queue.pop()) in unseen:
                    unseen.remove(index)
                    found.append(index)
                    following = self._following(index)
                    (starts if following[1:] else queue).extend(following)
            yield dotted_names(self._code[index] for index in sorted(found))

    def is_in_while(self, index: int) -> bool:
        """Return whether an instruction is in a loop that no iterator ends."""
        loops = (start for start, end in self._loop_ends.items() if start <= index <= end + 1)
        return any(self._code[start].opname != "FOR_ITER" for start in loops)

    def _following(self, index: int) -> list[int]:
        item = self._code[index]
        following = [] if item.opname in (*JUMPS, *EXITS) else [index + 1]
        return following + ([] if item.target is None else [self._flow.index_of[id(item.target)]])

    def _find_arms(self, jump: int) -> Arms:
        flow, code = self._flow, self._code
        depths: dict[int, int] = {}  # of the stack before each instruction, from after the test
        ways: dict[Rank, int] = {}
        inside: set[int] = set()
        results, leave = [], False

        def go_on(index: int, depth: int) -> None:
            for following in self._following(index):
                if following not in inside:
                    is_jump = following != index + 1
                    depths[following] = depth + stack_effect(code[index], is_jump)
                    ways.setdefault(self.rank(following, index), following)

        go_on(jump, 1 + flow.keeps_tested_value(jump))
        while len(ways) > 1 and len(inside) < _LONGEST:
            index = ways.pop(min(ways))
            inside.add(index)
            leave |= code[index].opname in EXITS
            go_on(index, depths[index])
        end = min(ways.values(), default=len(code))
        if depths.get(end, 0) > 0 and inside:  # a conditional expression
            results.append(end - 1)
        items = [code[index] for index in sorted(inside)]
        stores = [item for item in items if item.opname.startswith("STORE_") and item.argval]
        filling = [index for index in inside if code[index].opname == "STORE_SUBSCR"]
        for item in (*stores, *(flow.container_of(index)[-1] for index in filling)):
            results += [load for load in flow.loads[variable_name(item)] if load >= end]
        names = dotted_names(items)
        changed = {
            variable_name(item).lstrip(".") for item in stores if item.opname != "STORE_FAST"
        }
        changed |= {name[-2] for name in names if name[1:] and name[-1] in ADDS_TO_CONTAINER}
        test = code[flow.statement_start(jump, jump) : jump]
        tested = {item.argval for item in test if isinstance(item.argval, str)}
        if filling:
            changed |= {name[-1] for name in names}
        raises = [self._must_raise(start) for start in self._following(jump)]
        raising = raises[1] if raises[0] != raises[1] else None
        return Arms(names, results, leave, bool(changed & tested), inside, raising)

    def _must_raise(self, start: int) -> bool:
        seen, queue = set(), [start]
        while queue:
            if (index := queue.pop()) not in seen:
                if self._code[index].opname.startswith(("RETURN_", "YIELD_")):
                    return False
                seen.add(index)
                queue += self._following(index)
        return any(self._code[index].opname == "RAISE_VARARGS" for index in seen)

    @functools.cached_property
    def _loop_ends(self) -> dict[int, int]:
        """Return the last jump back to each instruction that one goes back to."""
        jumps = ((index, self._following(index)) for index in range(len(self._code)))
        return {ways[-1]: index for index, ways in jumps if ways and ways[-1] <= index}

    @functools.cached_property
    def _twins(self) -> list[int]:
        """For each instruction, the last one from which the same happens.

        Python copies the end of a function into the arms of the branch before it.
        """
        twins = list(range(len(self._code)))
        last: dict[object, int] = {}
        for index in reversed(twins):
            item, following = self._code[index], self._following(index)
            if len(following) > 1 or any(not index < i < len(twins) for i in following):
                continue
            if item.opname in (*JUMPS, *_IDLE):
                twins[index] = twins[following[0]]
                continue
            # A call on another line logs another origin.
            where = (self._flow.lines[index], item.positions) if "CALL" in item.opname else None
            handler = item.exn_tab_entry and id(item.exn_tab_entry.target)
            is_constant = item.opname.endswith("_CONST")
            argument = id(item.argval) if is_constant else (item.arg, str(item.argval))
            key = item.opname, argument, where, handler, *(twins[i] for i in following)
            twins[index] = last.setdefault(key, index)
        return twins
