"""Leave a site to PyTorch when guards that only it needs would compile the frame again and again.

A guard is put down to the site that had Dynamo read its value, unless the program reads that too.
Where that guess misses, the whole frame is left to PyTorch: when compiling it again keeps giving
the same graph, or else at Dynamo's limit.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node as GraphNode
from torch.fx.node import map_arg

from compile_safe_log._dynamo.conditions import branches
from compile_safe_log._dynamo.guessing import guess
from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.protocols import Source, Translator, Variable
from compile_safe_log._dynamo.internals.translators import frames_of
from compile_safe_log._dynamo.internals.variables import is_a, source_name
from compile_safe_log._dynamo.tracing.call_stack import line_of
from compile_safe_log._dynamo.tracing.outside import is_dynamos_own
from compile_safe_log._dynamo.tracing.steps import Step, ingredients, inputs_of
from compile_safe_log._dynamo.tracing.tensor_copies import nodes_for_logging
from compile_safe_log._dynamo.tracing.trace import Trace, site_of
from compile_safe_log._dynamo.tracing.verdicts import History, Lines, Site, Verdict
from compile_safe_log._policy import refusals
from compile_safe_log._policy.refusals import Refusal

_SUBJECT = re.compile(r"\b[LG]\['[^']*'\](?:\.\w+\b(?!\()|\[[^\]]*\])*")
_SIZE = re.compile(" == |size mismatch")
_CHANGING = list, dict, set, collections.deque, torch.Tensor


class _Read(NamedTuple):
    """Dynamo has guarded on a value for the sake of logging."""

    subject: str
    variable: Variable | None
    branch: tuple[Verdict, Site] | None  # if it was in an arm: the verdict to give its branch
    call: int  # else the index of the next log call
    is_changing: bool  # whether such values are expected to change from step to step


class _Reads(list[_Read]):
    def __init__(self) -> None:
        self.programs: set[str] = set()  # the subjects that the program reads too


class _Lines(dict[Site, Lines]):
    """The lines that lead to each log call, which are the same in the parts of a split function."""


def earlier_refusal(trace: Trace, tx: Translator) -> Refusal | None:
    """Return why a call was left to PyTorch before a break split its function, if it was."""
    if trace.must_compile or not (trace.history.failures or trace.history.backed_off):
        return None
    lines = trace.part(_Lines)[site_of(tx)] = _lines_to(tx)
    return trace.history.backed_off.get(lines)


def note_failures(history: History, failed_guards: Iterable[Sequence[str]]) -> None:
    """Note what each version of a frame was compiled for, of all that no longer holds."""
    history.failures = {}
    for parts in failed_guards:
        codes = [part.partition("  # ")[0] for part in parts]
        for subject in {*map(_subject, codes)} - {""}:
            history.failures.setdefault(subject, []).append("; ".join(codes))


def at_limit(history: History) -> None:
    """Leave the frame to PyTorch with a limit of its own, unless that would be reached as well."""
    is_hopeless = any(len(set(ways)) == history.versions for ways in history.failures.values())
    is_hopeless &= not history.logs_in_loop  # a break there leaves the frame to eager code
    if history.may_break and not history.uncounted_versions and not is_hopeless:
        history.uncounted_versions = history.versions
        history.verdicts[Verdict.NATIVE, ()] = refusals.too_many_versions(history.versions)


def note_read(trace: Trace, source: Source, value: object, variable: Variable) -> None:
    """Note that Dynamo has made a variable, and with it guards, for a value from outside."""
    reads, branch = trace.part(_Reads), branches.costly_verdict(trace)
    if not (branch or reads or trace.history.failures):
        return
    tx, subject = trace.output.current_tx, _subject(source_name(source))
    if branch or (subject in trace.history.failures and guess.is_inside_logging(trace, tx)):
        is_changing = issubclass(type(value), _CHANGING) and not is_dynamos_own(source)
        is_changing &= type(value) is not torch.nn.Parameter and "._buffers" not in subject
        is_changing &= not branches.is_in_hidden_arm(trace)  # only a guard that fails is worth that
        reads.append(_Read(subject, variable, branch, _next_call(trace, tx), is_changing))
    else:
        reads.programs.add(subject)


def note_size_guard(trace: Trace, tx: Translator) -> None:
    """Note that the call just traced has put a constraint on a symbolic size."""
    if guess.is_inside_logging(trace, tx):
        failures = trace.history.failures.items()
        for subject in (subject for subject, ways in failures if _SIZE.search("".join(ways))):
            trace.part(_Reads).append(
                _Read(f"{subject} ", None, None, _next_call(trace, tx), False)
            )


def check(trace: Trace, tx: Translator, steps: Sequence[Step]) -> None:
    """Trace a finished graph again, without the sites whose guards fail or are expected to."""
    history, reads = trace.history, trace.part(_Reads)
    history.has_calls |= bool(trace.call_sites)
    history.may_break |= bool(trace.call_sites) and not trace.must_compile
    history.logs_in_loop |= len(set(trace.call_sites)) < len(trace.call_sites)
    if not trace.call_sites:
        return
    for step in (step for step in steps if step.is_call and history.failures):
        origins = filter(None, (item.origin for item in inputs_of(ingredients(step))))
        call = trace.call_sites.index(step.site) if step.site in trace.call_sites else -1
        reads += (_Read(_subject(source_name(it)), None, None, call, False) for it in origins)
    spare = set(nodes_for_logging(trace, tx)) if reads or history.failures else set()
    verdicts: dict[tuple[Verdict, Site], Refusal] = {}
    ends_at_native_call = _lines_to(tx) in history.backed_off
    for subject, variable, branch, call, is_changing in reads:
        node = variable.as_proxy().node if is_a(variable, names.TensorVariable) else None  # type: ignore[union-attr]
        if subject in reads.programs or (node is not None and node.users and node not in spare):
            continue
        ways = set(history.failures.get(subject.strip(), ()))
        if branch and (ways or is_changing):
            verdicts[branch] = refusals.arm_reads(_spoken(subject))
        elif len(ways) > 1 and 0 <= call < len(trace.call_sites):
            site = trace.call_sites[call]
            verdicts[Verdict.NATIVE, site] = refusals.keeps_failing(_spoken(subject))
        elif call == len(trace.call_sites) and len(ways) > (0 if ends_at_native_call else 1):
            # That call is PyTorch's already, and still needs the guard. With a break at an earlier
            # call PyTorch would not get this far in the same frame, or in a loop at all.
            verdicts |= _all_native(trace, refusals.later_call_keeps_failing(_spoken(subject)))
    if not verdicts and (changing := _changes_in_vain(trace, spare)):
        verdicts = _all_native(trace, refusals.same_graph(_spoken(changing)))
    if trace.must_compile:  # running ahead is the one way back that needs no break
        verdicts = {key: why for key, why in verdicts.items() if key[0] is Verdict.COSTLY_FORK}
    if verdicts.keys() - trace.verdicts.keys():
        history.verdicts |= verdicts
        lines = trace.part(_Lines)
        for (_, site), why in verdicts.items():
            path = lines.get(site, ())  # each helper on the way now becomes a frame of its own
            history.backed_off.update((path[: end + 1], why) for end in range(len(path)))
        trace.restart()


def _all_native(trace: Trace, why: Refusal) -> dict[tuple[Verdict, Site], Refusal]:
    """Return verdicts on the frame, and on each call so that the parts of the frame follow them."""
    return {(Verdict.NATIVE, site): why for site in (*trace.call_sites, ())}


def _changes_in_vain(trace: Trace, spare: set[GraphNode]) -> str | None:
    """Return a value whose last three changes have each given the program the same graph."""
    history = trace.history
    if not history.failures:
        return None
    nodes = [node for node in trace.output.graph.nodes if node not in spare]
    places = {node: index for index, node in enumerate(nodes)}
    outline = [
        (str(node.target), map_arg((node.args, node.kwargs), places.get), _tensor_kind(node))
        for node in nodes
        if node.users or node.op != "placeholder"
    ]
    history.graphs[history.versions] = hash(repr(outline))
    if len({history.graphs.get(history.versions - back) for back in range(3)}) > 1:
        return None
    return next((it for it, ways in history.failures.items() if len(set(ways)) > 2), None)


def _tensor_kind(node: GraphNode) -> object:
    fake = node.meta.get("example_value")
    return isinstance(fake, torch.Tensor) and (fake.shape, fake.dtype, fake.device)


def _lines_to(tx: Translator) -> Lines:
    return tuple((frame.f_code.co_filename, line_of(frame)) for frame in frames_of(tx))


def _next_call(trace: Trace, tx: Translator) -> int:
    """Return the index of the log call that is being traced, or else of the one to come."""
    return len(trace.call_sites) - (trace.call_sites[-1:] == [site_of(tx)])


def _subject(text: str) -> str:
    """Return the value that a guard's code or a source's name is about."""
    return found[0] if (found := _SUBJECT.search(text)) else ""


def _spoken(subject: str) -> str:
    return re.sub(r"\A[LG]\['([^']*)'\]", r"\1", subject).strip()
