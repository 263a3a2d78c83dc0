"""Break the graph where Dynamo would otherwise format text too late.

Dynamo formats a tensor or an object when the graph ends, and so shows it in another state. Without
the package, the break at a log call nearby hides that.
"""

from __future__ import annotations

from compile_safe_log._dynamo.internals import names, variables
from compile_safe_log._dynamo.internals.protocols import Translator, Variable
from compile_safe_log._dynamo.internals.variables import is_a
from compile_safe_log._dynamo.tracing.purity import has_changed
from compile_safe_log._dynamo.tracing.steps import Moment
from compile_safe_log._dynamo.tracing.trace import Trace, site_of
from compile_safe_log._dynamo.tracing.verdicts import Site, Verdict

_FIXED = (
    *(names.StringFormatVariable, names.ConstantVariable, names.SymNodeVariable),
    *(names.TensorVariable, names.TupleVariable),
)
_COPIED = names.ListVariable, names.ConstDictVariable, names.SetVariable


class _Texts(list[tuple[Site, Moment, list[Variable]]]):
    """Each `StringFormatVariable`, with the variables in it."""


def break_if_marked(trace: Trace, tx: Translator) -> None:
    """Break the graph here if an earlier attempt found the text stale."""
    if trace.has_verdict(Verdict.BREAK, tx):
        raise names.Unsupported("Text is formatted from a value that the compiled code changes")


def watch(trace: Trace, tx: Translator, result: Variable | None) -> None:
    """Note what is in a call's result, if it is text that Dynamo will format later."""
    if is_a(result, names.StringFormatVariable):
        trace.part(_Texts).append((site_of(tx), trace.now, variables.variables_in([result])))


def mark_stale(trace: Trace) -> None:
    """Trace again if something in a text may have changed since, or not yet be as it was then."""
    if stale := [
        site
        for site, then, parts in trace.part(_Texts)
        if has_changed(trace, parts, then) or (trace.changes and not all(map(_is_plain, parts)))
    ]:
        trace.restart_with(Verdict.BREAK, stale)


def _is_plain(part: Variable) -> bool:
    is_copied = is_a(part, *_COPIED) and variables.is_new(part)
    return is_copied or is_a(part, *_FIXED) or variables.is_unrealized_scalar(part)
