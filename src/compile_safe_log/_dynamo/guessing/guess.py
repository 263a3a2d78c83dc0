"""Guess whether the value that is being computed, or the branch being taken, is for a log call."""

from __future__ import annotations

import functools
import itertools
from types import CellType, CodeType, FunctionType
from typing import Any

from compile_safe_log._dynamo.guessing.arms import Arms, Junctions
from compile_safe_log._dynamo.guessing.evidence import Evidence, Scales, resolve
from compile_safe_log._dynamo.guessing.flow import Flow, Uses
from compile_safe_log._dynamo.internals import names, side_effects, variables
from compile_safe_log._dynamo.internals.protocols import Translator, Variable
from compile_safe_log._dynamo.internals.translators import frames_of, parent_of
from compile_safe_log._dynamo.internals.variables import field, is_a, real_value, unwrap
from compile_safe_log._dynamo.tracing.log_only import is_in_whole_helper
from compile_safe_log._dynamo.tracing.speculative import is_method, receiver_value
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._dynamo.tracing.verdicts import Verdict
from compile_safe_log._plan.nodes import UNKNOWN
from compile_safe_log._policy import leaves
from compile_safe_log._policy.bytecode import dotted_names_in
from compile_safe_log._policy.families import LEVELS, SYNONYMS
from compile_safe_log._policy.modes import choose
from compile_safe_log._settings.mode_rules import CHECKS

# Each wrong guess traces the frame again, so guess less as they add up. Dynamo gives up at 100.
_RESTARTS_BEFORE_CAUTION = 8
_RESTARTS_BEFORE_GIVING_UP = 40


class _Functions(dict[int, tuple[CodeType, Flow, Junctions]]):
    """By the id of the code, which may not hash if Dynamo wrote it. The code keeps that id."""


def flow_of(trace: Trace, tx: Translator) -> Flow:
    """Return the flow of values in the function that is being traced."""
    functions = trace.part(_Functions)
    if id(tx.f_code) not in functions:
        flow = Flow(tx.instructions)
        functions[id(tx.f_code)] = tx.f_code, flow, Junctions(flow)
    return functions[id(tx.f_code)][1]


def junctions_of(trace: Trace, tx: Translator) -> Junctions:
    """Return the branches of the function that is being traced."""
    flow_of(trace, tx)
    return trace.part(_Functions)[id(tx.f_code)][2]


def may_speculate(
    trace: Trace, tx: Translator, evidence: Evidence = Evidence.CERTAIN, *, is_common: bool = False
) -> bool:
    """Return whether to put this instruction off. Models are full of `is_common` ones."""
    memory = trace.memory
    needed = Evidence.LIKELY if is_common else Evidence.WEAK
    # Code that never logs is traced twice at most.
    is_quiet = not (trace.has_logged or trace.meters_by_rule or memory.logs)
    if memory.restarted_before_any_log_call and is_quiet:
        needed = Evidence.CERTAIN
    limit = _RESTARTS_BEFORE_CAUTION if is_common else _RESTARTS_BEFORE_GIVING_UP
    if evidence < needed or memory.restarts >= limit:
        return False
    if trace.has_verdict(Verdict.USED, tx):
        return False
    trace.has_doubt |= evidence < Evidence.CERTAIN and not trace.meters_by_rule
    return True


def for_value(
    trace: Trace, tx: Translator, *, is_common: bool = False, may_be_tested: bool = True
) -> Evidence:
    """Return how likely it is that the current instruction's result is only logged or kept."""
    if trace.condition is not None and not is_common:
        return Evidence.CERTAIN
    best = Evidence.NONE
    for frame in frames_of(tx):
        if any(map(_is_leaf, frame.stack)):
            return Evidence.CERTAIN
        uses = flow_of(trace, frame).uses([(frame.instruction_pointer or 0) - 1])
        if uses.is_other:
            return Evidence.NONE
        is_result = uses.is_returned and parent_of(frame) is None and not is_common
        if uses.is_kept or uses.is_stored or uses.is_added or is_result:
            best = max(best, for_meter(trace, is_common))
        if uses.is_stored and best is Evidence.NONE:
            return Evidence.NONE
        for jump, is_bare in uses.tests:
            evidence = for_branch(trace, frame, jump, is_common=is_common)
            if not may_be_tested or (is_common and does_more(trace, frame, jump)):
                evidence = Evidence.NONE
            if evidence is Evidence.NONE and not is_bare:
                return Evidence.NONE
            best = max(best, evidence)
        best = max(best, _weigh(trace, frame, uses))
        if best is Evidence.CERTAIN or not uses.is_returned:
            break
    return best


def is_added_to(trace: Trace, tx: Translator) -> bool:
    """Return whether the current instruction seems to be in a statement that fills a container."""
    uses = flow_of(trace, tx).uses([tx.instruction_pointer - 1])
    return uses.is_added or uses.is_kept


def for_meter(trace: Trace, is_common: bool) -> Evidence:
    """Return the evidence for a value that seems only to be kept. That needs a frame that logs."""
    if trace.meters_by_rule or trace.has_logged or trace.memory.logs:
        return Evidence.LIKELY
    trace.has_missed_meter |= is_common
    # A read of a tensor would end the graph here, before any log call could be met.
    return Evidence.NONE if is_common else Evidence.WEAK


def is_inside_logging(trace: Trace, tx: Translator) -> bool:
    """Return whether the current instruction seems to serve nothing but a log call."""
    called = (trace.calling.get(frame) for frame in frames_of(tx))
    is_loggers = any(
        _is_leaf(function)
        or leaves.factory_family(real_value(function))
        or (is_method(function) and leaves.logger_under(receiver_value(function.receiver)))
        for function in filter(None, called)
    )
    return is_loggers or is_in_whole_helper(trace) or for_value(trace, tx) is Evidence.CERTAIN


def for_branch(trace: Trace, tx: Translator, jump: int, *, is_common: bool = True) -> Evidence:
    """Return how likely it is that this `if` exists only for logging, or for a meter."""
    if (Verdict.NATIVE_BRANCH, ((id(tx.f_code), jump + 1),)) in trace.verdicts:
        return Evidence.NONE
    arms = junctions_of(trace, tx).arms(jump)
    if _is_a_check(trace, arms):
        return Evidence.CERTAIN
    scales, look_up = trace.part(Scales), functools.partial(_look_up, tx)
    if arms.raising is not None:  # what the other arm logs is just the rest of the function
        levels = junctions_of(trace, tx).names_by_depth(jump, arms.raising)
        return scales.of_names(itertools.chain(*levels), look_up)
    evidence = scales.of_names(arms.names, look_up)
    uses = flow_of(trace, tx).uses(arms.results)
    if not (uses.is_other or uses.is_stored):
        evidence = max(evidence, _weigh(trace, tx, uses))
        if arms.results and any(map(_is_leaf, tx.stack)):
            evidence = Evidence.CERTAIN
        elif uses.is_returned and (caller := parent_of(tx)) is not None:
            evidence = max(evidence, for_value(trace, caller))
    keeps_a_number = not is_common and arms.keep_state and not (uses.is_other or arms.leave)
    if evidence <= Evidence.WEAK and keeps_a_number:  # as `if loss < best: best = loss` does
        return for_meter(trace, is_common)
    return evidence if evidence > Evidence.WEAK else Evidence.NONE


def rare_arm(trace: Trace, tx: Translator, jump: int) -> bool | None:
    """Return whether the arm that seems to be rare is the one jumped to. None if neither logs.

    That is the one which raises, or else the one which logs sooner or at a higher level.
    """
    junctions, look_up = junctions_of(trace, tx), functools.partial(_look_up, tx)
    if _is_a_check(trace, arms := junctions.arms(jump)):
        return arms.raising
    least = Evidence.LIKELY if trace.has_logged else Evidence.CERTAIN
    calls = [
        (depth, -LEVELS.get(SYNONYMS.get(name[-1], name[-1]), LEVELS["info"]), is_jumping)
        for is_jumping in ((False, True) if arms.raising is None else (arms.raising,))
        for depth, read in enumerate(junctions.names_by_depth(jump, is_jumping))
        for name in read
        if trace.part(Scales).of_names([name], look_up) >= least
        if not _is_native(trace, *resolve(name, look_up), name[-1])
    ]
    return min(calls)[2] if calls else None


def _is_a_check(trace: Trace, arms: Arms) -> bool:
    return arms.raising is not None and trace.rules.by_name.get(CHECKS) == "defer"


def _is_native(trace: Trace, receiver: object, function: object, name: str) -> bool:
    """Return whether this is a leaf that the rules leave to PyTorch, with the branch around it."""
    if (leaf := leaves.method_leaf(receiver, name) or leaves.function_leaf(function)) is None:
        return False
    subject = leaf.family, leaf.rule_names, getattr(leaf.logger, "name", None)
    return choose(trace.rules, *subject, must_compile=trace.must_compile).mode == "native"


def does_more(trace: Trace, tx: Translator, jump: int) -> bool:
    """Return whether the arms of a jump seem to do more than log."""
    arms = junctions_of(trace, tx).arms(jump)
    uses = flow_of(trace, tx).uses(arms.results)
    return arms.leave or uses.is_other or uses.is_stored


def for_callable(trace: Trace, tx: Translator, variable: Variable | None) -> Evidence:
    """Return how likely it is that calling this variable logs."""
    if variable is None:
        return Evidence.NONE
    variable, scales = unwrap(variable), trace.part(Scales)
    if is_method(variable):
        return Evidence.NONE if receiver_value(variable.receiver) is UNKNOWN else Evidence.CERTAIN
    if is_a(variable, names.FunctoolsPartialVariable):
        return for_callable(trace, tx, field(variable, "func"))
    if method := variables.bound_method(variable):
        return scales.of_callable(method[0], real_value(method[1]))
    return scales.of_callable(_likeness(tx, variable))


def is_filled_here(trace: Trace, tx: Translator, container: object) -> bool:
    """Return whether the function that is being traced seems to set an item of this container."""
    look_up = functools.partial(_look_up, tx)
    return any(resolve(name, look_up)[1] is container for name in flow_of(trace, tx).filled)


def has_own_leaf(trace: Trace, tx: Translator, function: Variable) -> bool:
    """Return whether a function that the frame made logs, apart from what it decorates."""
    likeness = _likeness(tx, function)
    for cell in likeness.__closure__ or ():
        if isinstance(cell.cell_contents, FunctionType):
            cell.cell_contents = None
    return trace.part(Scales).of_callable(likeness, depth=1) is Evidence.CERTAIN


def _weigh(trace: Trace, tx: Translator, uses: Uses) -> Evidence:
    scales, look_up = trace.part(Scales), functools.partial(_look_up, tx)
    # A counter may be logged by any helper of the function that counts.
    read = dotted_names_in(tx.f_code) if uses.is_kept and not uses.names else uses.names
    found = [scales.of_names(read, look_up), Evidence.WEAK if uses.is_passed else Evidence.NONE]
    if (uses.is_passed or uses.is_returned) and found[0] < Evidence.CERTAIN:
        found += [for_callable(trace, tx, item) for item in tx.stack]
    return max(found)


def _is_leaf(variable: Variable | None) -> bool:
    if variable is None:
        return False
    if is_method(variable):
        receiver = receiver_value(variable.receiver)
        return leaves.method_leaf(receiver, variable.method_name) is not None
    return leaves.function_leaf(real_value(variable)) is not None


def _look_up(tx: Translator, name: str) -> Any:
    if name in tx.symbolic_locals:
        return _likeness(tx, tx.symbolic_locals[name])
    if name in tx.f_code.co_varnames:
        return UNKNOWN
    return tx.f_globals.get(name, tx.f_builtins.get(name, UNKNOWN))


def _likeness(tx: Translator, variable: Variable | None, depth: int = 0) -> Any:
    """Return the real value, or for a function that the frame made, one with its code."""
    if variable is not None and is_a(variable, names.CellVariable):
        variable = side_effects.cell_contents(tx.output, variable)
    if variable is None or not is_a(variable, names.NestedUserFunctionVariable) or depth > 1:
        return UNKNOWN if variable is None else real_value(variable)
    function: Any = variable
    cells = function.closure.items if function.closure else ()
    closure = tuple(CellType(_likeness(tx, cell, depth + 1)) for cell in cells)
    return FunctionType(function.get_code(), function.f_globals, closure=closure)
