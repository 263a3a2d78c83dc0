"""A custom op for calls in a backward pass, which runs long after the graph's own plan has."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch
from torch.fx import Graph, Proxy

from compile_safe_log import _state
from compile_safe_log._dynamo import entry
from compile_safe_log._dynamo.internals import names, releases, variables
from compile_safe_log._dynamo.internals.protocols import Translator
from compile_safe_log._dynamo.tracing import placement, tensor_copies
from compile_safe_log._dynamo.tracing.guards import guard
from compile_safe_log._dynamo.tracing.log_only import IS_LOG_CALL
from compile_safe_log._dynamo.tracing.trace import Stage, Trace
from compile_safe_log._plan.device_notes import write_notes
from compile_safe_log._plan.nodes import SCALARS, Input, Step, inputs_of, upstream
from compile_safe_log._plan.text import write_plan
from compile_safe_log._policy import refusals

_TENSOR, _NUMBER = object(), object()
# An op takes only tensors and numbers, so it is given a key. None is ever used twice.
_keys = itertools.count()


def run_in_graph(trace: Trace, tx: Translator, call: Step) -> None:
    call.must_run = False  # it runs here, not with the plan
    needed = upstream([call])
    steps = [step for step in trace.steps if step in needed]
    for step in steps:
        functions = [scope.name for scope, _ in step.path]
        if "backward" in functions:  # the frames above it are those of the forward pass
            step.path = step.path[functions.index("backward") :]
        step.outer_frames = 0
    inputs = inputs_of(steps)
    if any(step.is_stateful for step in steps):
        raise refusals.inside("in a backward pass, and given a value that the forward pass read")
    if torch.cuda.is_available() and not releases.HAS_CUDAGRAPH_UNSAFE_TAG:
        raise refusals.needs_seam("a call in a backward that CUDA graphs may replay")
    if trace.memory.stage is not Stage.WHOLE:
        return
    key = next(_keys)
    tensors: list[Proxy] = []
    values = [_hand_over(trace, tx, item, tensors) for item in inputs]
    notes = write_notes(steps, inputs) if placement.gpu_of(trace) else ""
    _state.backward_calls[key] = write_plan(steps, inputs), values, notes
    proxy = tx.output.create_proxy("call_function", _operator(), (tensors, key), {})
    proxy.node.meta.update({"example_value": None, IS_LOG_CALL: True})
    trace.has_own_nodes = True


def keep_calls(graph: Graph) -> None:
    """Compiled autograd drops a compiled backward's effect tokens, and the ops that take one."""
    if not _state.backward_calls:
        return
    for node in graph.find_nodes(op="call_function", target=names.with_effects):
        if node.args[1] is _operator():
            with graph.inserting_before(node):
                graph.call_function(_operator(), node.args[2:])
            for user in list(node.users):
                user.replace_all_uses_with(node.args[0])
                graph.erase_node(user)
            graph.erase_node(node)


def is_call(node: torch.fx.Node) -> bool:
    return bool(_state.backward_calls) and node.target is _operator()


def _hand_over(trace: Trace, tx: Translator, item: Input, tensors: list[Proxy]) -> object:
    """The input itself if it is the same on every step. Else it is added to `tensors`."""
    variable = item.variable
    if variable is None and item.origin is not None and type(item.real) is int:
        # Dynamo makes it a symbol once it has changed, as a step number does.
        variable = variables.variable_for(tx, item.real, item.origin).realize()
    if variable is not None and variables.is_a(variable, names.SymNodeVariable):
        dtype = tensor_copies.DTYPES[variable.python_type()]
        # No CUDA graph holds the op in any case, and on the CPU the number costs no wait.
        number = tensor_copies.number_as_tensor(trace, tx, variable.as_proxy(), dtype, "cpu")
        tensors.append(number.variable.as_proxy())
        return _NUMBER
    if item.variable is not None:
        tensors.append(item.variable.as_proxy())
        return _TENSOR
    guard(trace, item.origin, "CONSTANT_MATCH" if type(item.real) in SCALARS else "ID_MATCH")
    return item.real


def _replay(tensors: list[torch.Tensor], key: int) -> None:
    if key not in _state.backward_calls:
        message = (
            "uninstall() came between a forward and its backward, whose log calls are not made."
        )
        _state.report_once(message, message)
        return
    plan, values, notes = _state.backward_calls[key]
    # Inductor reuses the memory of an op's inputs, and a handler may keep the record.
    copies = (tensor.clone() for tensor in tensors)

    def given(value: object) -> object:
        if value is _NUMBER:
            return next(copies).item()
        return next(copies) if value is _TENSOR else value

    if notes:
        entry.replay_on_device(plan, [*map(given, values)], None, notes)
    else:
        entry.replay(plan, [*map(given, values)])


@functools.cache  # an op cannot be unregistered
def _operator() -> Any:
    name = "compile_safe_log::log_in_backward"
    tags = [torch.Tag.cudagraph_unsafe] if releases.HAS_CUDAGRAPH_UNSAFE_TAG else []
    torch.library.define(name, "(Tensor[] tensors, int index) -> ()", tags=tags)
    torch.library.impl(name, "CompositeExplicitAutograd", _replay)
    torch.library.register_fake(name, lambda tensors, index: None)
    operator = torch.ops.compile_safe_log.log_in_backward.default
    names.register_effect(operator, names.EffectType.ORDERED)
    torch.fx.node.has_side_effect(operator)
    names.kept_by_autograd.add(operator)  # in older releases it goes by this list alone
    return operator
