"""Trace both arms of a branch that only logs, and leave its test to the plan.

Dynamo follows one way through the code. Here a test on data splits that way in two, each with the
condition under which eager code would take it. They are traced in turn until all have met again.
Their tensor work runs in the graph on every step, and their calls only when their condition holds.
"""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Sequence
from typing import NoReturn

import torch

from compile_safe_log import _decisions, _state
from compile_safe_log._dynamo.capture.arguments import Capture, Purpose, reference
from compile_safe_log._dynamo.conditions import hidden, outcomes
from compile_safe_log._dynamo.failures import run_ahead
from compile_safe_log._dynamo.guessing import guess
from compile_safe_log._dynamo.guessing.arms import Rank
from compile_safe_log._dynamo.guessing.evidence import Evidence
from compile_safe_log._dynamo.internals import names, variables
from compile_safe_log._dynamo.internals.protocols import Instruction, Translator, Variable
from compile_safe_log._dynamo.internals.translators import (
    contexts_of,
    count_size_constraints,
    forbids_breaks,
)
from compile_safe_log._dynamo.internals.variables import is_tensor, is_unrealized_scalar, unwrap
from compile_safe_log._dynamo.tracing import purity
from compile_safe_log._dynamo.tracing.call_stack import EXITS, line_of, may_catch
from compile_safe_log._dynamo.tracing.log_only import Proof, proving
from compile_safe_log._dynamo.tracing.speculative import HostValue, is_host, record
from compile_safe_log._dynamo.tracing.steps import Refused, Step
from compile_safe_log._dynamo.tracing.trace import Trace, site_of
from compile_safe_log._dynamo.tracing.verdicts import Objection, Site, Verdict
from compile_safe_log._plan.nodes import UNKNOWN, Literal, Node, Operation, runtime_call
from compile_safe_log._plan.stand_ins import original_name
from compile_safe_log._policy import refusals
from compile_safe_log._policy.refusals import BranchRefusal, Refusal

_ENDS_OF_A_WAY = (*EXITS, "YIELD_VALUE", "YIELD_FROM", "SEND")
# Dynamo lets a fake tensor's IndexError through.
_CANNOT_BE_TRACED = (
    *(names.Unsupported, names.UserError, names.StepUnsupported),
    *(names.TorchRuntimeError, IndexError),
)
_MOST_INSTRUCTIONS = 100_000
_UNSET = Refused(refusals.unsupported_value("a variable that may not be set"))


@dataclasses.dataclass
class _Way:
    rank: Rank
    index: int
    condition: Node
    stack: list[Variable]
    locals: dict[str, Variable]
    blocks: list[object]


class _Forks(dict[Translator, "_Fork"]):
    """The frames that are between a test and the place where its arms meet."""


def take(trace: Trace, tx: Translator, jump: Instruction) -> bool:
    """Carry out a conditional jump, if its test is ours."""
    test = unwrap(tx.stack[-1])
    is_size = not trace.has_guards and variables.is_a(test, names.SymNodeVariable)
    is_switch = is_size or is_unrealized_scalar(test)
    if not (is_host(test) or _is_one_number(test) or is_switch):
        return False
    if refusal := trace.verdicts.get((Verdict.NATIVE_BRANCH, site_of(tx)[:1])):
        return _leave(trace, tx, refusal)
    index = tx.instruction_pointer - 1
    if trace.condition is None or is_switch:
        if is_switch and trace.has_guards and not guess.flow_of(trace, tx).stored:
            return False
        arms = guess.junctions_of(trace, tx).arms(index)
        if is_switch and not arms.keep_state:
            # For a plain switch, Dynamo's own guard is the best there is, if it is kept.
            if trace.has_guards or guess.does_more(trace, tx, index):
                return False
        is_read = is_host(test) and test.step.has_tensor
        evidence = guess.for_branch(trace, tx, index, is_common=not is_read)
        if evidence is Evidence.NONE or not guess.may_speculate(trace, tx, evidence):
            return False
    truth = _truth(trace, tx, test)
    if truth is None:
        return False
    if trace.condition is None and not arms.keep_state and not guess.does_more(trace, tx, index):
        if (outcome := outcomes.decide(trace, truth)) is not None:
            _follow(tx, jump, outcome)
            return True
    trace.must_compile |= forbids_breaks(tx)
    if fork := trace.part(_Forks).get(tx):
        fork.split(jump, truth)
    elif not _runs_ahead(trace, tx, jump, truth):
        for fork in trace.part(_Forks).values():
            if fork.tx.f_code is tx.f_code:
                fork.give_up("calls its own function again")
        _Fork(trace, tx, truth.has_tensor).run(jump, truth)
    return True


def _runs_ahead(trace: Trace, tx: Translator, jump: Instruction, truth: Step) -> bool:
    """Skip the rare arm, if the branch should not be forked. Return False if it is to be forked."""
    place, index = site_of(tx)[:1], tx.instruction_pointer - 1
    why = trace.verdicts.get((Verdict.CANNOT_FORK, place))
    if truth.has_tensor and guess.junctions_of(trace, tx).arms(index).raising is not None:
        why = refusals.branch_does_more("raises an exception", tx.f_code.co_filename, line_of(tx))
    may_fork = why is None and trace.must_compile
    if (why := why or trace.verdicts.get((Verdict.COSTLY_FORK, place))) is None:
        return False
    if (outer := _innermost(trace)) is not None:
        (outer.complain if may_fork else outer.give_up)("", why)
        return False
    is_forced = trace.must_compile and not may_fork
    try:
        _follow(tx, jump, run_ahead.take(trace, tx, jump, truth, is_forced))
    except Refusal as second:
        if not may_fork:
            both = type(why)(f"{why.why}; {second.why}", second.advice) if second.why else why
            trace.restart_with(Verdict.NATIVE_BRANCH, [place], both)
        return False
    return True


def _follow(tx: Translator, jump: Instruction, outcome: bool) -> None:
    """Carry a jump out as if its test had this outcome."""
    kept = tx.pop()
    if outcome == ("TRUE" in jump.opname):
        tx.stack += [kept] * jump.opname.endswith("OR_POP")
        tx.jump(jump)


def _innermost(trace: Trace) -> _Fork | None:
    return next(reversed(trace.part(_Forks).values()), None)


def take_if_none(trace: Trace, tx: Translator, jump: Instruction) -> bool:
    """Carry out a jump on `is None`, where no guard would notice that the answer has changed."""
    value, index = unwrap(tx.stack[-1]), tx.instruction_pointer - 1
    if trace.has_guards or not variables.is_unrealized(value) or is_tensor(value):
        return False
    if guess.does_more(trace, tx, index) or not guess.for_branch(trace, tx, index):
        return False
    whole = reference(trace, variables.real_value(value), value.source, is_live=False)
    test = Step(Operation("is", [whole, Literal(None)]), example=True)
    test.is_inert, tx.stack[-1] = True, record(trace, tx, test)
    on_truth = copy.copy(jump)
    on_truth.opname = "POP_JUMP_IF_FALSE" if "NOT_NONE" in jump.opname else "POP_JUMP_IF_TRUE"
    if not (is_done := take(trace, tx, on_truth)):
        tx.stack[-1] = value
    return is_done


def note_exception(trace: Trace, tx: Translator) -> None:
    """Give up on a branch if one of its arms raises."""
    if fork := trace.part(_Forks).get(tx):
        fork.give_up("raises an exception")


def costly_verdict(trace: Trace) -> tuple[Verdict, Site] | None:
    """Return the verdict that the open branch, if any, gets should its arm leave a guard."""
    fork = _innermost(trace) if trace.condition is not None else None
    return None if fork is None else fork.costly_verdict


def is_in_hidden_arm(trace: Trace) -> bool:
    """Return whether the open branch is one whose records PyTorch alone would lose."""
    return any(fork.is_hidden for fork in trace.part(_Forks).values())


def before_import(trace: Trace, tx: Translator, module: str) -> None:
    """Stop tracing an arm that may not be taken, rather than load a module for it."""
    if trace.condition is not None and (fork := _innermost(trace)):
        level, wanted = map(variables.real_value, tx.stack[-2:])
        loaded = getattr(sys.modules.get(module), "__dict__", {})
        if level or not loaded or any(name not in loaded for name in wanted or ()):
            fork.complain(f"imports {module}")


def choose(trace: Trace, tx: Translator, test: Node, *values: Variable | None) -> HostValue:
    """Return the first value if the test holds, else the second. None is an unset variable."""
    capture = Capture(trace, tx, Purpose.VALUE)
    arms = [_UNSET if value is None else capture(value) for value in values]
    step = Step(Operation("if", [test, *arms]), is_stateful=True)
    examples = [_example(arm) for arm, value in zip(arms, values, strict=True) if value is not None]
    step.example = examples[0] if len(set(map(type, examples))) == 1 else UNKNOWN
    step.holds = capture.copied
    step.objection = objection(trace, "chooses a value that the program goes on to use")
    return record(trace, tx, step)


def objection(trace: Trace, what: str) -> Objection:
    """Return what to say of the innermost open branch, should the program use what it has set."""
    return next(reversed(trace.part(_Forks).values())).objection(what)


class _Fork:
    def __init__(self, trace: Trace, tx: Translator, is_on_data: bool) -> None:
        self.trace, self.tx = trace, tx
        # Dynamo can guard on any other test, so only one on data is worth running ahead of.
        place, native = site_of(tx)[:1], Verdict.NATIVE_BRANCH
        self.verdict = Verdict.CANNOT_FORK if is_on_data else native, place
        self.costly_verdict = Verdict.COSTLY_FORK if is_on_data else native, place
        self._may_cost = self.costly_verdict in trace.verdicts or (
            trace.must_compile and not is_on_data
        )
        self.line = line_of(tx)
        self.ways: dict[Rank, _Way] = {}
        self._junctions = guess.junctions_of(trace, tx)
        self._outer = trace.condition
        self._surroundings = self._look_around()
        self._stored_at: dict[str, int] = {}
        self._has_split = self.is_hidden = False
        self._instructions_left = _MOST_INSTRUCTIONS

    def run(self, jump: Instruction, truth: Step) -> None:
        """Trace both arms of a jump until they have met again."""
        trace, tx = self.trace, self.tx
        # No break can be made in here, so have Dynamo raise instead.
        saved = tx.one_graph, tx.current_speculation, trace.objection
        tx.one_graph, tx.current_speculation = True, None
        if self.verdict[0] is Verdict.CANNOT_FORK:
            trace.objection = self.objection("uses a value that it reads from a tensor")
        trace.part(_Forks)[tx] = self
        try:
            with proving(trace, tx, is_conditional=True) as proof:
                self.split(jump, truth)
                while len(self.ways) > 1:
                    self._advance(self.ways.pop(min(self.ways)), proof)
            self._check_surroundings()
            self._resume(*self.ways.values())
            trace.spare_nodes += proof.nodes
        finally:
            del trace.part(_Forks)[tx]
            tx.one_graph, tx.current_speculation, trace.objection = saved
            trace.condition = self._outer

    def split(self, jump: Instruction, truth: Step) -> None:
        """Replace the present way with one for each outcome of a test."""
        tx, outer = self.tx, self.trace.condition
        test, here = tx.pop(), tx.instruction_pointer - 1
        self.is_hidden |= hidden.is_behind(self.trace, truth)
        for is_true in (True, False):
            condition: Node = truth if is_true else Operation("not", [truth])
            if outer is not None:
                condition = self._condition("and", outer, condition)
            is_jumping = is_true == ("TRUE" in jump.opname)
            stack = tx.stack + [test] * (is_jumping and jump.opname.endswith("OR_POP"))
            index = tx.indexof[jump.target] if is_jumping else here + 1
            rank = self._junctions.rank(index, here)
            copies = dict(tx.symbolic_locals), list(tx.block_stack)
            self._wait(_Way(rank, index, condition, stack, *copies))
        self._has_split = True

    def objection(self, what: str, line: int | None = None) -> Objection:
        """Return the verdict and the refusal for an arm that does `what`."""
        filename = self.tx.f_code.co_filename
        return self.verdict, refusals.branch_does_more(what, filename, line or self.line)

    def give_up(self, what: str, refusal: Refusal | None = None) -> NoReturn:
        """Trace again without forking this branch."""
        (verdict, place), own = self.objection(what)
        self.trace.restart_with(verdict, [place], refusal or own)

    def complain(self, what: str, refusal: Refusal | None = None) -> None:
        """Give up because the arm leaves something behind, unless nothing else would compile."""
        if not self._may_cost:
            verdict, place = self.costly_verdict
            self.trace.restart_with(verdict, [place], refusal or self.objection(what)[1])

    def _advance(self, way: _Way, proof: Proof) -> None:
        """Trace one instruction."""
        tx = self.tx
        if way.stack is not tx.stack:
            self._check_surroundings()
        self._resume(way)
        instruction = tx.instructions[way.index]
        self.line = guess.flow_of(self.trace, tx).lines[way.index]
        if instruction.opname in _ENDS_OF_A_WAY:
            self.give_up(
                "raises an exception" if "RAISE" in instruction.opname else "leaves the function"
            )
        if instruction.opname == "POP_EXCEPT":  # all ways share Dynamo's one stack of exceptions
            self.give_up("leaves an `except` block")
        self._instructions_left -= 1
        if not self._instructions_left or (way.rank[0] % 1 and instruction.opname != "FOR_ITER"):
            self.give_up("goes round a loop for as long as the data says")
        if instruction.opname == "STORE_FAST":
            self._stored_at[instruction.argval] = self.line
        self._has_split, constraints = False, count_size_constraints(tx.output)
        try:
            tx.step()
        except _CANNOT_BE_TRACED:
            if self.trace.is_restarting:
                raise
            self.give_up("does something that Dynamo cannot trace", self.trace.refusal_behind_break)
        if obstacle := proof.obstacle():
            self.give_up(obstacle)
        if count_size_constraints(tx.output) > constraints:
            self.complain("puts a constraint on a size that may change")
        if not self._has_split:
            index = tx.instruction_pointer
            rank = self._junctions.rank(index, way.index)
            self._wait(
                _Way(rank, index, way.condition, tx.stack, tx.symbolic_locals, tx.block_stack)
            )

    def _resume(self, way: _Way) -> None:
        tx = self.tx
        tx.instruction_pointer, self.trace.condition = way.index, way.condition
        tx.stack, tx.symbolic_locals, tx.block_stack = way.stack, way.locals, way.blocks
        tx.lineno = guess.flow_of(self.trace, tx).lines[way.index]

    def _wait(self, way: _Way) -> None:
        other = self.ways.setdefault(way.rank, way)
        if other is way:
            return
        if len(way.stack) != len(other.stack):
            self.give_up("leaves a block")
        before, test = self.trace.condition, way.condition
        self.trace.condition = other.condition = self._condition("or", test, other.condition)
        pairs = zip(way.stack, other.stack, strict=True)
        other.stack = [
            a if _is_same(a, b) else choose(self.trace, self.tx, test, a, b) for a, b in pairs
        ]
        self._merge_locals(way, other)
        self.trace.condition = before

    def _merge_locals(self, way: _Way, other: _Way) -> None:
        tx = self.tx
        both = way.locals | other.locals
        differing = [n for n in both if not _is_same(way.locals.get(n), other.locals.get(n))]
        live = (
            names.livevars_analysis(tx.instructions, tx.instructions[other.index])
            if differing
            else ()
        )
        for name in differing:
            pair = [found.locals.get(name) for found in (way, other)]
            if name in live:
                values = (None if variables.is_a(v, names.NullVariable) else v for v in pair)
                value = choose(self.trace, tx, way.condition, *values)
                what = f"sets `{name}`, which the program goes on to use"
                value.step.objection = self.objection(what, self._stored_at.get(name))
                other.locals[name] = value
            else:
                other.locals[name] = variables.constant(None)

    def _condition(self, symbol: str, *operands: Node) -> Step:
        """Add a step that always runs. Its operators skip what has not been computed."""
        before, self.trace.condition = self.trace.condition, None
        step = record(self.trace, self.tx, Step(Operation(symbol, operands), is_stateful=True)).step
        self.trace.condition = before
        return step

    def _look_around(self) -> Sequence[object]:
        generic = [
            c
            for c in contexts_of(self.tx)
            if variables.is_a(c, names.GenericContextWrappingVariable)
        ]
        return torch.is_grad_enabled(), {*map(id, generic)}

    def _check_surroundings(self) -> None:
        if self._look_around() != self._surroundings:
            self.give_up("enters or leaves a `with` block")


def _truth(trace: Trace, tx: Translator, test: Variable) -> Step | None:
    step = Step(runtime_call("builtins.bool", Capture(trace, tx, Purpose.READ)(test)))
    example = _example(test.step) if is_host(test) else True
    has_many = is_host(test) and (example is UNKNOWN or bool(getattr(example, "ndim", 0)))
    if step.refusal or not step.is_inert or (has_many and may_catch(tx)):
        return None
    if is_tensor(test) and purity.is_dtensor(variables.fake_of(test.realize())):
        return None  # reading it may be a collective
    return record(trace, tx, step).step


def _leave(trace: Trace, tx: Translator, refusal: Refusal) -> bool:
    callee = _decisions.BRANCH if isinstance(refusal, BranchRefusal) else "if"
    where = tx.f_code.co_filename, line_of(tx), original_name(tx.f_code.co_name)
    _decisions.publish(_decisions.Decision(*where, callee, "native", refusal.why, refusal.advice))
    trace.refusal_behind_break = refusal
    if not trace.has_guards and not is_tensor(tx.stack[-1]) and not is_host(tx.stack[-1]):
        _state.report_once(
            (*where, "frozen"),
            f"The test at {where[0]}:{where[1]} is decided while compiling, because {refusal.why}. "
            "If guards are dropped, as in vLLM, the log lines under it keep that first answer.",
        )
    return False


def _is_one_number(test: Variable) -> bool:
    if not is_tensor(test):
        return False
    tensor = (
        variables.real_value(test) if variables.is_unrealized(test) else variables.fake_of(test)
    )
    return purity.has_one_element(tensor)


def _is_same(first: Variable | None, second: Variable | None) -> bool:
    if first is None or second is None or unwrap(first) is unwrap(second):
        return first is not None and second is not None
    left, right = map(variables.literal_value, (first, second))
    return left is not UNKNOWN and repr(left) == repr(right)


def _example(node: Node) -> object:
    return node.value if isinstance(node, Literal) else getattr(node, "example", UNKNOWN)
