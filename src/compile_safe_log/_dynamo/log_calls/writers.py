"""Hold a call to what its row says: the limits on its arguments, its state and its collectives."""

from __future__ import annotations

import collections
import inspect
from collections.abc import Iterator
from types import FunctionType

import torch

from compile_safe_log._dynamo.internals import variables
from compile_safe_log._dynamo.internals.protocols import Translator, Variable
from compile_safe_log._dynamo.internals.variables import real_value
from compile_safe_log._dynamo.log_calls.targets import Target
from compile_safe_log._dynamo.subgraphs import regions
from compile_safe_log._dynamo.tracing.outside import Outside
from compile_safe_log._dynamo.tracing.speculative import constant_value
from compile_safe_log._dynamo.tracing.steps import Step
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._policy import held_tensors, refusals
from compile_safe_log._policy.families import METRICS, Limit
from compile_safe_log._policy.leaves import Leaf, family_of, is_instance
from compile_safe_log._policy.refusals import Refusal

_CONTAINERS = (list, dict, set, collections.deque)


class _Calls:
    def __init__(self) -> None:
        # By the row and the receiver, so that a read costs the same however many calls there are.
        self.with_state: dict[tuple[int, int], tuple[Leaf, list[Step]]] = {}
        self.first_to_sync: tuple[Step, Refusal] | None = None


def check_arguments(target: Target, leaf: Leaf) -> None:
    """Refuse a call that may be neither deferred nor dropped."""
    for limit in leaf.family.limits:
        if _exceeds(target, leaf, limit):
            raise limit.refusal(limit.parameter)
    for part in leaf.receiver.modules() if leaf.family.trusts_overrides else ():
        if is_instance(part, leaf.family.untrusted) or list(part.parameters(recurse=False)):
            raise refusals.more_than_a_metric(type(part).__name__)
    if (switch := leaf.family.syncs_if) and leaf.name != leaf.family.methods[0]:
        if any(vars(module).get(switch) for module in leaf.receiver.modules()):
            raise refusals.joins_collective(switch)


def note_call(trace: Trace, tx: Translator, step: Step, target: Target, leaf: Leaf) -> None:
    """Record a call that goes into the plan. What follows may still have it refused."""
    calls, family = trace.part(_Calls), leaf.family
    for value in _given_objects(target) if METRICS in family.other_names else ():
        if issubclass(type(value), torch.nn.Module) and not family_of(value, "__call__"):
            raise refusals.object_with_state(type(value).__name__)
    if family.collective is not None and _exceeds(target, leaf, family.collective):
        refusal = family.collective.refusal(family.collective.parameter)
        if regions.is_in_backward(trace, tx):
            raise refusal
        calls.first_to_sync = calls.first_to_sync or (step, refusal)
    if family.state or family.streams:
        calls.with_state.setdefault((id(family), id(leaf.receiver)), (leaf, []))[1].append(step)


def note_read(trace: Trace, owner: Variable, name: str) -> None:
    """Refuse the earlier calls that may change an attribute which the frame now reads."""
    for leaf, steps in trace.part(_Calls).with_state.values():
        real, family = real_value(owner), leaf.family
        is_changed = real is leaf.receiver if family.streams else is_instance(real, family.state)
        if not is_changed or name in (*family.methods, *family.steady_fields):
            continue
        # Dynamo traces a method or a property, so what that reads is noted in its turn.
        if type(inspect.getattr_static(real, name, None)) not in (FunctionType, property):
            trace.refuse(steps, refusals.state_is_read(f"{type(real).__name__}.{name}"))


def check_graph(trace: Trace) -> None:
    """Refuse the calls that a later collective or read in the finished graph rules out."""
    calls = trace.part(_Calls)
    if calls.first_to_sync is not None:  # whatever follows a later one follows this one too
        step, refusal = calls.first_to_sync
        if regions.may_communicate_after(trace, step.position):
            trace.refuse([step], refusal)
    seen = trace.part(Outside).routes() if calls.with_state else {}
    for leaf, steps in calls.with_state.values():
        if leaf.family.streams and any(id(item) in seen for item in _containers_of(leaf)):
            trace.refuse(steps, refusals.state_is_read("what the stream keeps"))


def _exceeds(target: Target, leaf: Leaf, limit: Limit) -> bool:
    if limit.methods and leaf.name not in limit.methods:
        return False
    if not any(p.name == limit.parameter or p.kind is p.VAR_KEYWORD for p in leaf.parameters):
        raise refusals.unknown_release(leaf.label, limit.parameter)
    if (given := target.argument(limit.parameter)) is None:
        return False
    value = constant_value(given)
    return not (isinstance(value, int) and limit.is_safe(value))


def _given_objects(target: Target) -> Iterator[object]:
    for variable in variables.variables_in([target.args, target.kwargs]):
        yield (value := real_value(variable))
        yield from value.values() if type(value) is dict else ()


def _containers_of(leaf: Leaf) -> Iterator[object]:
    """Return where a stream that is written in Python could put its text."""
    method = getattr(leaf.receiver, leaf.name, None)
    function = getattr(method, "__func__", method)
    held = [leaf.receiver, *getattr(leaf.receiver, "__dict__", {}).values()]
    if type(function) is FunctionType:
        held += held_tensors.read_by(function)
    return (item for item in held if isinstance(item, _CONTAINERS))
