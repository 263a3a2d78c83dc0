"""Break the graph where Dynamo would otherwise format text too late.

Dynamo formats a tensor or an object when the graph ends, and so shows it in another state. Without
the package, the break at a log call nearby hides that.
"""

from __future__ import annotations

from typing import NamedTuple

from torch.fx import Node as GraphNode

from compile_safe_log._dynamo.capture.writes import Writes
from compile_safe_log._dynamo.internals import names, variables
from compile_safe_log._dynamo.internals.protocols import Translator, Variable
from compile_safe_log._dynamo.internals.variables import is_a
from compile_safe_log._dynamo.tracing.call_stack import site_of
from compile_safe_log._dynamo.tracing.purity import is_written_since
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._plan.nodes import Site

_FIXED = (
    names.StringFormatVariable,
    names.ConstantVariable,
    names.SymNodeVariable,
    names.TensorVariable,
    names.TupleVariable,
)
_COPIED = names.ListVariable, names.ConstDictVariable, names.SetVariable


class _Text(NamedTuple):
    site: Site
    position: GraphNode | None
    parts: list[Variable]


class _Texts(list[_Text]):
    def __init__(self) -> None:
        self.stale: set[Site] = set()
        self.by_container: dict[Variable, set[Site]] = {}


def break_if_marked(trace: Trace, tx: Translator) -> None:
    if trace.memory.breaks and site_of(tx) in trace.memory.breaks:
        raise names.Unsupported("Text is formatted from a value that the compiled code changes")


def watch(trace: Trace, tx: Translator, result: Variable | None) -> None:
    """Note what is in text that Dynamo has just put off."""
    if is_a(result, names.StringFormatVariable):
        texts = trace.part(_Texts)
        texts.append(_Text(site_of(tx), trace.position, variables.variables_in([result])))
        for part in texts[-1].parts:
            if is_a(part, *_COPIED) and variables.is_new(part):
                texts.by_container.setdefault(part, set()).add(texts[-1].site)


def note_change(trace: Trace, variable: Variable) -> None:
    texts = trace.part(_Texts)
    texts.stale |= texts.by_container.get(variable, set())


def mark_stale(trace: Trace) -> None:
    """Trace again if something in a text may have changed since, or not yet be as it was then."""
    texts, has_writes = trace.part(_Texts), bool(trace.part(Writes).changed)
    for site, position, parts in texts:
        fakes = [variables.fake_of(part) for part in parts if is_a(part, names.TensorVariable)]
        is_written = bool(fakes) and is_written_since(trace.output, position, fakes)
        if is_written or (has_writes and not all(map(_is_plain, parts))):
            texts.stale.add(site)
    if texts.stale:
        trace.memory.breaks |= texts.stale
        trace.restart()


def _is_plain(part: Variable) -> bool:
    is_copied = is_a(part, *_COPIED) and variables.is_new(part)
    return is_copied or is_a(part, *_FIXED) or variables.is_unrealized_scalar(part)
