"""Skip the rare arm of a branch on data, and make its test an output of the graph.

If the test turns out to be true, eager code does the whole step again. That is sound because the
graph has changed nothing by then, and Dynamo has not yet written the frame's changes back.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from compile_safe_log import _decisions, _state
from compile_safe_log._dynamo.failures import repeats
from compile_safe_log._dynamo.guessing import guess
from compile_safe_log._dynamo.internals import releases
from compile_safe_log._dynamo.internals.protocols import Instruction, Translator
from compile_safe_log._dynamo.internals.translators import frames_of
from compile_safe_log._dynamo.second_run import Arm
from compile_safe_log._dynamo.subgraphs import regions
from compile_safe_log._dynamo.tracing import detached, placement, tensor_copies
from compile_safe_log._dynamo.tracing.call_stack import line_of
from compile_safe_log._dynamo.tracing.log_only import open_proofs
from compile_safe_log._dynamo.tracing.speculative import record
from compile_safe_log._dynamo.tracing.steps import Input, Step, inputs_of, upstream
from compile_safe_log._dynamo.tracing.trace import Trace, site_of
from compile_safe_log._dynamo.tracing.verdicts import Site, Verdict
from compile_safe_log._plan.nodes import Operation
from compile_safe_log._plan.stand_ins import original_name
from compile_safe_log._policy import refusals
from compile_safe_log._policy.refusals import Refusal

# A loop that only the rare arm ends would be traced for ever, so each branch has a limit.
_MOST_TURNS = 256
_MOST_TURNS_IF_IT_RAISES = 4096


class Test(NamedTuple):
    """A branch that the graph runs ahead of."""

    step: Step  # true if eager code would take the rare arm
    branch: Site
    arm: Arm


class Tests(list[Test]):
    """The tests of one graph, in order."""

    def __init__(self) -> None:
        self.turns: dict[Site, int] = {}  # how often each branch has been met


def take(trace: Trace, tx: Translator, jump: Instruction, truth: Step, is_forced: bool) -> bool:
    """Add a test for a jump, and return the outcome to go on with. Raise Refusal if it cannot.

    `is_forced` says that there is no other way to compile the branch.
    """
    index, site, tests = tx.instruction_pointer - 1, site_of(tx), trace.part(Tests)
    filename, line, branch = tx.f_code.co_filename, line_of(tx), site[:1]
    if why := trace.verdicts.get((Verdict.CANNOT_RUN_AHEAD, branch)) or trace.why_native(site):
        raise why
    if not is_forced and (filename, line) in _state.frequent_arms:
        raise refusals.no_second_run("its arm is taken too often")
    rare_jumps = guess.rare_arm(trace, tx, index)
    if rare_jumps is None or not truth.has_tensor or open_proofs(trace):
        raise Refusal("", "")
    can_back_off = trace.has_guards and releases.SHOWS_SAVED_TENSOR_HOOKS
    if "graph_errors" not in _state.seams or not (can_back_off or trace.must_compile):
        raise refusals.no_second_run("nothing here could notice an arm that is taken often")
    if regions.is_in_backward(trace, tx):
        raise refusals.no_second_run("it is in a backward pass")
    regions.check(trace, tx)
    tests.turns[branch] = tests.turns.get(branch, 0) + 1
    if _may_never_end(trace, tx, index, tests.turns[branch]):
        raise refusals.no_second_run("it may be what ends a loop")
    regions.forbid_reuse(trace)
    is_rare_if = rare_jumps == ("TRUE" in jump.opname)
    step = Step(truth if is_rare_if else Operation("not", [truth]), must_run=True)
    where = filename, line, original_name(tx.f_code.co_name)
    arm = Arm(*where, may_back_off=can_back_off and not is_forced)
    tests.append(Test(record(trace, tx, step).step, branch, arm))
    trace.has_logged = True
    trace.call_sites.append(site)
    trace.decisions.append(_decisions.Decision(*where, _decisions.BRANCH, "defer"))
    return not is_rare_if


def finish(trace: Trace, obstacle: repeats.Obstacle | None) -> None:
    """Take the tests out of a finished graph's plan. Trace again if one cannot be run ahead of."""
    if not (tests := trace.part(Tests)):
        return
    on_side_streams = tensor_copies.on_side_streams(trace)
    for test in tests:
        test.step.must_run = False
        for slot in upstream([test.step]):
            if slot in on_side_streams or not _comes_before_the_plan(slot):
                _give_up(trace, test, "its test needs more than the graph's outputs")
    outputs = (item.variable for item in inputs_of(steps_of(trace)) if item.has_tensor)
    tested = [variable.as_proxy().node for variable in outputs]
    if obstacle := obstacle or repeats.find_danger(trace, tested, tests[0].step.position):
        # A break at the last test before the obstacle ends the graph in time for the others.
        order = {node: index for index, node in enumerate(trace.output.graph.nodes)}
        end = order.get(obstacle.node, -1)
        earlier = [test for test in tests if order.get(test.step.position, -1) < end]
        _give_up(trace, (earlier or tests[:1])[-1], f"the graph {obstacle.what}")
    for test in tests if trace.rules.has_late and placement.gpu_of(trace) else ():
        place = f"{test.arm.filename}:{test.arm.line}"
        detached.tell_of_wait(f"The branch at {place} does more than log, and is decided at once")


def blame_error(trace: Trace, error: Exception) -> bool:
    """Give up each test, since eager code may never reach what failed. Return if there is one."""
    headline = str(error).strip().partition("\n")[0]
    cause = f"what follows it could not be traced ({headline})"
    for test in trace.part(Tests):
        trace.verdicts[Verdict.CANNOT_RUN_AHEAD, test.branch] = refusals.no_second_run(cause)
    return bool(trace.part(Tests))


def steps_of(trace: Trace) -> Sequence[Step]:
    """Return the steps that compute the tests, in order."""
    needed = upstream(test.step for test in trace.part(Tests))
    return [step for step in trace.steps if step in needed]


def _comes_before_the_plan(slot: object) -> bool:
    if isinstance(slot, Step):
        is_plain = not (slot.is_stateful or slot.sees_state or slot.conditions or slot.context)
        return is_plain and slot.region is None
    return isinstance(slot, Input) and slot.region is None


def _may_never_end(trace: Trace, tx: Translator, jump: int, turns: int) -> bool:
    """Return whether tracing might go round for ever without the rare arm."""
    if guess.junctions_of(trace, tx).arms(jump).raising is not None:
        return turns > _MOST_TURNS_IF_IT_RAISES
    frames = list(frames_of(tx))
    in_while = (guess.junctions_of(trace, f).is_in_while(f.instruction_pointer) for f in frames)
    is_recursive = any(frame.f_code is tx.f_code for frame in frames[1:])
    return turns > _MOST_TURNS or is_recursive or any(in_while)


def _give_up(trace: Trace, test: Test, why: str) -> None:
    trace.restart_with(Verdict.CANNOT_RUN_AHEAD, [test.branch], refusals.no_second_run(why))
