"""The values that the plan keeps or returns for the program, which must be eager code's own."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

from compile_safe_log import _decisions
from compile_safe_log._dynamo.capture.arguments import Capture, Purpose, is_plain_data
from compile_safe_log._dynamo.capture.writes import Writes
from compile_safe_log._dynamo.internals import side_effects, variables
from compile_safe_log._dynamo.internals.protocols import Translator, Variable
from compile_safe_log._dynamo.internals.translators import frames_of
from compile_safe_log._dynamo.tracing import purity
from compile_safe_log._dynamo.tracing.call_stack import line_of, may_catch
from compile_safe_log._dynamo.tracing.guards import guard_that
from compile_safe_log._dynamo.tracing.log_only import is_in_whole_helper
from compile_safe_log._dynamo.tracing.speculative import HostValue, is_host, record
from compile_safe_log._dynamo.tracing.steps import Moment, Step, ingredients, inputs_of, refusal_in
from compile_safe_log._dynamo.tracing.trace import Trace, site_of
from compile_safe_log._plan.nodes import UNKNOWN, Node, slots_in
from compile_safe_log._plan.stand_ins import original_name

# What works on a value of one type works on these. None is only ever tested or shown.
_NUMBERS = int, float, numbers.Real
_ALIKE: dict[type, tuple[type, ...]] = dict.fromkeys((int, float, bool), _NUMBERS)
_ALIKE |= {str: (str,), type(None): (type(None), str, *_NUMBERS)}


class _Copies(list[tuple[Step, list[tuple[Variable, Moment]]]]):
    """Each write, with the containers and objects that the frame made and the plan makes again."""


def may_keep_here(trace: Trace) -> bool:
    """Return whether the plan can own state in the code that is being traced."""
    return trace.region is None and not is_in_whole_helper(trace)


class Keeper(Capture):
    """Captures values to be kept. A tensor is not copied, so it keeps its autograd history."""

    def __init__(self, trace: Trace, tx: Translator) -> None:
        super().__init__(trace, tx, Purpose.STATE)

    def exactly(self, value: Variable) -> Node | None:
        """Return the expression for a value, or None if that would not be the very same."""
        node = self(value)
        # A host value that holds a tensor holds a copy of it.
        steps = (slot for slot in slots_in(node) if isinstance(slot, Step))
        is_exact = all(not step.holds and _is_data(step) for step in steps)
        return node if is_exact and refusal_in(node) is None else None

    def write(self, step: Step) -> HostValue:
        """Add a step that hands the captured values to the program."""
        trace, tx = self.trace, self.tx
        step.must_run, step.live_inputs = True, []
        trace.part(Writes).tensors += (it.variable for it in inputs_of([step]) if it.has_tensor)
        trace.part(_Copies).append((step, self.copied))
        if trace.meters_by_rule:
            where = tx.f_code.co_filename, line_of(tx), original_name(tx.f_code.co_name)
            trace.decisions.append(_decisions.Decision(*where, "meter", "defer"))
            trace.call_sites.append(site_of(tx))
            trace.has_logged = True
        return record(trace, tx, step)


def finish(trace: Trace, tx: Translator) -> None:
    """Trace again if the program still has, or has changed, an object that the plan makes again."""
    if not (copies := [entry for entry in trace.part(_Copies) if entry[1]]):
        return
    is_returning = tx.current_instruction.opname.startswith("RETURN_")
    held = [[f.stack, [] if is_returning else f.symbolic_locals] for f in frames_of(tx)]
    fields = side_effects.all_stored_fields(trace.output)
    outside = [[it, fields.get(it, {})] for it in trace.changes if not variables.is_new(it)]
    taken = set(variables.variables_in([held, outside]))
    for step, copied in copies:
        for item, then in (pair for pair in copied if _is_mutable_and_new(pair[0])):
            if item in taken or purity.has_changed(trace, [item], then):
                trace.deny(ingredients(step))
            taken.add(item)


def guard_kind(
    trace: Trace, tx: Translator, owner: Any, source: Any, name: str, get: Callable[[Any], object]
) -> bool:
    """Compile again once outside code puts another kind of value there. False if it holds one."""
    if (kind := type(get(owner))) not in _ALIKE:
        return False
    # A format for an int fails on a float, and an `except` block must still get that error.
    has_try = may_catch(tx) or any(item.opname == "POP_EXCEPT" for item in tx.instructions)
    kinds = (kind,) if has_try and kind in (int, float) else _ALIKE[kind]
    claim = f"its {name} is of type {' or '.join(kind.__name__ for kind in kinds)}"
    guard_that(trace, source, owner, claim, lambda it: isinstance(get(it), kinds))
    return True


def has_host_value(value: Variable) -> bool:
    """Return whether a value is, or contains, one that only the plan will have."""
    return any(map(is_host, variables.variables_in([value])))


def _is_data(step: Step) -> bool:
    return step.is_number if step.example is UNKNOWN else is_plain_data(step.example, depth=8)


def _is_mutable_and_new(variable: Variable) -> bool:
    is_fixed = variables.python_type(variable) in (tuple, frozenset, slice)
    return variables.is_new(variable) and not is_fixed
