"""Prepare a graph for the step that goes wrong, and write the bytecode that deals with it."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

from compile_safe_log._dynamo.failures import repeats, run_ahead
from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.protocols import Codegen, Instruction
from compile_safe_log._dynamo.second_run import Failure, SecondRun
from compile_safe_log._dynamo.tracing import placement, tensor_copies
from compile_safe_log._dynamo.tracing.codegen import call_entry, jump_unless_same
from compile_safe_log._dynamo.tracing.guards import guard, guard_that
from compile_safe_log._dynamo.tracing.steps import Input, Step, inputs_of, upstream
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._dynamo.tracing.verdicts import Verdict
from compile_safe_log._plan import owed
from compile_safe_log._plan.nodes import Items, Slot
from compile_safe_log._plan.stand_ins import Scope
from compile_safe_log._plan.text import function_source
from compile_safe_log._policy import refusals


class Recovery:
    """What one graph will do if it raises, or if one of its tests is true."""

    def __init__(self) -> None:
        self.second_run: SecondRun | None = None
        self.test_inputs: Sequence[Input] = ()
        self.owed: owed.Owed | None = None  # None if the graph is not watched
        self.known_inputs: Sequence[Input] = ()  # those of the plan that need no graph
        self.may_recover = False  # whether eager code could get past an op that fails in the graph
        self.state_before = ""  # the local that holds global state, if the graph changes it


def check(trace: Trace) -> bool:
    """Return whether a finished graph can run again. Trace again if it must, and cannot."""
    if not trace.call_sites:
        return False
    obstacle = repeats.find_obstacle(trace)
    run_ahead.finish(trace, obstacle)
    if obstacle is not None and trace.sites_in_try and not trace.must_compile:
        trace.restart_with(Verdict.NATIVE, trace.sites_in_try, refusals.op_in_try(obstacle.what))
    return obstacle is None


def prepare(trace: Trace, steps: Sequence[Step], can_run_again: bool) -> None:
    """Fill in the recovery of a graph whose plan has these steps."""
    recovery, tests = trace.part(Recovery), trace.part(run_ahead.Tests)
    recovery.may_recover = bool(tests or trace.sites_in_try)
    if not (recovery.may_recover or any(step.must_run for step in steps)):
        return
    _note_what_is_owed(trace, recovery, steps)
    if not can_run_again:
        return
    root = trace.output.root_tx
    computing = [*run_ahead.steps_of(trace), Step(Items(list, [test.step for test in tests]))]
    inputs = recovery.test_inputs = inputs_of(computing[:-1])
    arms = [test.arm for test in tests]
    on_device = [place for place, item in enumerate(inputs) if item.is_on_device]
    scope, source = Scope.of(root.f_code, root.f_globals), function_source(computing, inputs)
    second_run = recovery.second_run = SecondRun(root.f_code, scope, source, arms, on_device)
    if repeats.changes_global_state(trace):
        recovery.state_before, codegen = trace.output.new_var("state"), names.PyCodegen(root)
        call_entry(codegen, "save_state", Input(real=placement.gpus_of(trace)))
        codegen.append_output(codegen.create_store(recovery.state_before))
        trace.output.pregraph_bytecode += codegen.get_instructions()
    trace.has_own_nodes |= bool(tests)
    for item in inputs:
        guard(trace, item.origin, "TYPE_MATCH")
    if any(arm.may_back_off for arm in arms):
        claim = "the arms that it runs ahead of are seldom taken"
        guard_that(trace, None, "the graph", claim, second_run.is_still_worthwhile)


def before_graph(trace: Trace, call: Sequence[Instruction]) -> list[Instruction]:
    """Return the bytecode that puts the watch on a graph that is saved, given that of its call."""
    codegen = names.PyCodegen(trace.output.root_tx)
    if trace.is_saved:
        name = next(item.argval for item in call if str(item.argval).startswith("__compiled_fn"))
        can_run_again = trace.part(Recovery).second_run is not None
        call_entry(codegen, "watch", Input(real=name), Input(real=can_run_again))
        codegen.append_output(names.create_instruction("POP_TOP"))
    return codegen.get_instructions()  # type: ignore[no-any-return]


def after_graph(trace: Trace) -> list[Instruction]:
    """Return the bytecode that takes over if the graph has left a `Failure` on the stack."""
    recovery, codegen = trace.part(Recovery), names.PyCodegen(trace.output.root_tx)
    failure = trace.output.new_var("failure")
    codegen.extend_output([names.create_dup_top(), codegen.create_load_attr("__class__")])
    codegen.append_output(codegen.create_load_const_unchecked(Failure))
    end = jump_unless_same(codegen)
    codegen.append_output(codegen.create_store(failure))
    call_entry(codegen, "after_failure", failure, Input(real=recovery.owed), recovery.known_inputs)
    if recovery.second_run is not None:
        codegen.append_output(names.create_instruction("POP_TOP"))
        _run_again(trace, codegen, failure)
    return [*codegen.get_instructions(), names.create_instruction("RETURN_VALUE"), end]


def before_writes(trace: Trace, codegen: Codegen) -> None:
    """Write the bytecode that reads the tests, and has eager code take over if one is true."""
    recovery = trace.part(Recovery)
    if recovery.test_inputs:
        arm = trace.output.new_var("arm")
        call_entry(codegen, "first_arm", Input(real=recovery.second_run), recovery.test_inputs)
        codegen.extend_output([names.create_dup_top(), codegen.create_store(arm)])
        codegen.append_output(codegen.create_load_const_unchecked(None))
        end = jump_unless_same(codegen, is_inverted=True)
        _run_again(trace, codegen, arm)
        codegen.extend_output([names.create_instruction("RETURN_VALUE"), end])


def _run_again(trace: Trace, codegen: Codegen, cause: str) -> None:
    """Push the result of the frame's own code. Its arguments and cells are as it got them."""
    recovery, code = trace.part(Recovery), trace.output.root_tx.f_code
    positional, *starred = inspect.getargs(code)
    parameters = [*positional, *filter(None, starred)]
    loads = [
        codegen.create_load_deref(name) if name in code.co_cellvars else codegen.create_load(name)
        for name in parameters
    ]
    loads += map(codegen.create_load_closure, code.co_freevars)
    state = recovery.state_before or Input(real=None)
    call_entry(codegen, "run_again", Input(real=recovery.second_run), cause, state, loads)


def _note_what_is_owed(trace: Trace, recovery: Recovery, steps: Sequence[Step]) -> None:
    """Sort the calls into those that can be made without the graph, and those to be named."""
    given = {item: tensor_copies.without_graph(trace, item) for item in inputs_of(steps)}
    inputs = {item: source for item, source in given.items() if source is not None}
    recovery.known_inputs = list(inputs.values())
    known, steady = set[Slot](inputs), set[Slot](inputs)  # the second depend on no state
    before_first_op = tensor_copies.positions_before_first_op(trace)
    early, values, later, is_untouched = list[Step](), list[Step](), list[owed.Call](), True
    for step in steps:
        is_as_it_was = is_untouched and step.follows is None
        is_readable = is_as_it_was or not (step.is_stateful or step.live_inputs)
        is_known = is_readable and known.issuperset(step.reads())
        if step.is_call:
            is_due = step.position in before_first_op and steady.issuperset(step.tests())
            if is_known and is_due:
                early.append(step)
            else:
                message = step.message if is_readable else step.message[:1]
                sure = [test for test in step.conditions if known.issuperset(step.tests(test))]
                later.append(owed.Call(step.label, message, sure, sure == step.conditions))
        elif step.must_run:
            is_untouched = False
        elif is_known or (is_readable and isinstance(step.example, str)):
            values.append(step)  # text can have gaps
            known.update([step] * is_known)
            steady.update([step] * (not step.is_stateful and steady.issuperset(step.reads())))
    needed = upstream(early) & {*early, *known}
    recovery.owed = owed.write(list(inputs), [s for s in steps if s in needed], values, later)
