"""The surroundings in which a call would not behave after the graph as it does in place."""

from __future__ import annotations

import io
import sys

from compile_safe_log import _state
from compile_safe_log._dynamo.capture import exceptions
from compile_safe_log._dynamo.internals import names, side_effects
from compile_safe_log._dynamo.internals.protocols import Translator
from compile_safe_log._dynamo.internals.translators import contexts_of, frames_of
from compile_safe_log._dynamo.internals.variables import is_a, real_value
from compile_safe_log._dynamo.log_calls.targets import Target
from compile_safe_log._dynamo.subgraphs import regions
from compile_safe_log._dynamo.tracing import call_stack
from compile_safe_log._dynamo.tracing.guards import guard_that
from compile_safe_log._dynamo.tracing.trace import Trace, site_of
from compile_safe_log._dynamo.tracing.verdicts import Verdict
from compile_safe_log._policy import refusals, sinks
from compile_safe_log._policy.families import WARNINGS
from compile_safe_log._policy.leaves import Leaf, logger_under


def check_place(trace: Trace, tx: Translator) -> None:
    """Refuse a call in a place from which it cannot be moved to the end of the graph."""
    if refusal := trace.verdicts.get((Verdict.CANNOT_DEFER, site_of(tx))):
        raise refusal
    if call_stack.is_in_returned_generator(tx):
        raise refusals.inside("in a generator that outlives the graph")
    if call_stack.is_in_unrolled_generator(tx):
        raise refusals.needs_seam("a call in a generator")
    regions.check(trace, tx)
    # Dynamo may have made text of it already, which cannot be told from any other.
    held = (item for frame in frames_of(tx) for item in frame.symbolic_locals.values())
    if exceptions.has_simulated(trace) and any(exceptions.is_simulated(trace, i) for i in held):
        raise refusals.simulated_exception()


def check_output(trace: Trace, tx: Translator, target: Target, leaf: Leaf) -> None:
    """Refuse a call whose output the compiled code redirects, or could read."""
    if leaf.family is WARNINGS:
        is_caught = any(
            is_a(item, names.CatchWarningsCtxManagerVariable) for item in contexts_of(tx)
        )
        if is_caught or _sets(trace, "filters", "showwarning", "_showwarnmsg_impl"):
            raise refusals.captured_output("warnings")
    elif _sets(trace, "stdout", "stderr"):
        raise refusals.captured_output("sys.stdout or sys.stderr")
    if leaf.family.file_keyword and (given := target.argument(leaf.family.file_keyword)):
        file = real_value(given)
        is_stream = type(file).__module__ == "_io" and isinstance(file, io.IOBase)
        if not is_stream and not any(file is known for known in (None, sys.stdout, sys.stderr)):
            raise refusals.captured_output("the file that it prints to")


def check_raising(trace: Trace, tx: Translator, target: Target, leaf: Leaf) -> bool:
    """Return whether a `try` is around the call. Refuse it there if it may raise."""
    if not call_stack.may_catch(tx):
        return False
    places = [(frame.f_code.co_filename, call_stack.line_of(frame)) for frame in frames_of(tx)]
    source = None if target.receiver is None else target.receiver.source
    blank = Leaf(leaf.family, leaf.name)  # the guard must not keep the receiver alive

    def why(receiver: object) -> str | None:
        if _state.raising_sites and not _state.raising_sites.isdisjoint(places):
            return "it has raised before"
        return sinks.why_it_may_raise(blank, logger_under(receiver))

    if cause := why(leaf.receiver):
        raise refusals.may_be_caught(cause)
    claim = f"the call at {places[0][0]}:{places[0][1]} is not expected to raise"
    guard_that(trace, source, leaf.receiver, claim, lambda receiver: not why(receiver))
    return True


def _sets(trace: Trace, *wanted: str) -> bool:
    return any(
        is_a(owner, names.NewGlobalVariable, names.PythonModuleVariable)
        and not fields.keys().isdisjoint(wanted)
        for owner, fields in side_effects.all_stored_fields(trace.output).items()
    )
