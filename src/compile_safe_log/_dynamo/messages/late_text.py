"""Break the graph where Dynamo would otherwise format text too late.

Dynamo formats a tensor or an object when the graph ends, and so shows it in another state. Without
the package, the break at a log call nearby hides that.
"""

from __future__ import annotations

from typing import Any

from torch._dynamo import variables
from torch._dynamo.exc import Unsupported

from compile_safe_log import _decisions
from compile_safe_log._dynamo.capture.tensors import fake_of
from compile_safe_log._dynamo.tracing.call_stack import site_of
from compile_safe_log._dynamo.tracing.speculative import HostValue
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._dynamo.tracing.variables import is_a, leaves, settled
from compile_safe_log._plan.nodes import Step, upstream
from compile_safe_log._policy.refusals import Refusal


def break_if_marked(trace: Trace, tx: Any) -> None:
    if trace.memory.breaks and (site := site_of(tx)) in trace.memory.breaks:
        if native := trace.memory.breaks[site]:
            _decisions.publish(native)
        raise Unsupported("Text is formatted from a value that the compiled code changes")


def watch(trace: Trace, tx: Any, result: Any) -> None:
    """Note the tensors in text that Dynamo has just put off."""
    if is_a(result, variables.StringFormatVariable):
        fakes = [fake_of(leaf) for leaf in leaves(result) if is_a(leaf, variables.TensorVariable)]
        for fake in fakes:
            if not fake.is_inference():  # which has no version
                trace.late_text.append((site_of(tx), fake, fake._version))


def mark_stale(trace: Trace) -> None:
    """Trace again if a tensor has changed since its text was put off."""
    if sites := [site for site, fake, version in trace.late_text if fake._version != version]:
        trace.memory.breaks.update(dict.fromkeys(sites))
        trace.restart()


def hand_back(
    trace: Trace, tx: Any, arguments: list[Any], refusal: Refusal, native: _decisions.Decision
) -> None:
    """Trace again if a refused call's text is the obstacle, and can be made in another way."""
    site = site_of(tx)
    for leaf in arguments:
        if is_a(leaf, HostValue) and leaf.step.refusal is refusal:
            # Dynamo may do better with it than we did, as by tracing a `__str__`.
            steps = [slot for slot in upstream([leaf.step]) if isinstance(slot, Step)]
            trace.memory.text_sites.setdefault(site, []).extend(s.site for s in steps if s.refusal)
            leaf.realize()
    is_put_off = any(is_a(settled(leaf), variables.StringFormatVariable) for leaf in arguments)
    if is_put_off and (sites := trace.memory.text_sites.pop(site, None)):
        trace.memory.breaks.update(dict.fromkeys(sites, native))
        trace.restart()
