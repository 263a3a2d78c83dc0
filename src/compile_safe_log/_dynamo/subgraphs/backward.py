"""A custom op for calls in a backward pass, which runs long after the graph's own plan has.

An op takes only tensors. So before the graph, the calls' Python values are put behind a token, and
that is one more input. No guard is needed on them, and they live as long as autograd keeps it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Proxy

from compile_safe_log._dynamo import entry, tokens
from compile_safe_log._dynamo.internals import names, releases, variables
from compile_safe_log._dynamo.internals.protocols import Translator, Variable
from compile_safe_log._dynamo.subgraphs import regions
from compile_safe_log._dynamo.tracing import placement, tensor_copies
from compile_safe_log._dynamo.tracing.codegen import call_entry
from compile_safe_log._dynamo.tracing.guards import guard
from compile_safe_log._dynamo.tracing.log_only import IS_LOG_CALL
from compile_safe_log._dynamo.tracing.steps import Input, Step, inputs_of, upstream
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._dynamo.tracing.verdicts import Stage
from compile_safe_log._policy import refusals


class _Calls:
    def __init__(self) -> None:
        self.table = tokens.Calls()
        self.token: Variable | None = None
        self.values: list[Input] = []


def run_in_graph(trace: Trace, tx: Translator, call: Step) -> None:
    """Add the node that makes a call when the backward pass reaches it."""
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
    calls, tensors = trace.part(_Calls), list[Proxy]()
    calls.token = calls.token or tx.output.synthetic_graph_input(tokens.blank, ())
    layout = [_hand_over(trace, tx, item, tensors) for item in inputs]
    plan, notes = placement.write(trace, steps, inputs)
    calls.table.plans.append((plan, layout, notes))
    arguments = [calls.token.as_proxy(), *tensors], len(calls.table.plans) - 1
    proxy = tx.output.create_proxy("call_function", _operator(), arguments, {})
    proxy.node.meta.update({"example_value": None, IS_LOG_CALL: True})
    trace.has_own_nodes = True


def make_token(trace: Trace) -> None:
    """Have the compiled code fill the token in, just before the graph."""
    calls = trace.part(_Calls)
    if calls.token is not None:
        codegen = names.PyCodegen(trace.output.root_tx)
        call_entry(codegen, "make_token", [Input(real=calls.table), *calls.values])
        codegen.append_output(codegen.create_store(calls.token.source.local_name))
        trace.output.pregraph_bytecode += codegen.get_instructions()
        # `backward()` under `trace_autograd_ops` guards every input, and this one has no value yet.
        trace.output.guards.remove_guards_with_source(calls.token.source)
        _save_for_backward(trace, variables.fake_of(calls.token))


def _save_for_backward(trace: Trace, token: object) -> None:
    """Have each Function save the token properly. Compiled autograd loses what is put on `ctx`."""
    for node in (node for graph in regions.all_graphs(trace) for node in graph.nodes):
        if (indexes := node.kwargs.get("saved_for_backward_idx")) is not None:
            saved = trace.output.nn_modules[node.args[0].target].graph.output_node().args[0][1]
            found = (n for n, item in enumerate(saved) if item.meta.get("example_value") is token)
            node.update_kwarg("saved_for_backward_idx", [*indexes, *found])
        elif "args_tensor_mask" in node.kwargs:
            _align_token(trace.output.nn_modules[node.args[0].target], node.args, token)


def _align_token(forward: Any, arguments: Sequence[Any], token: object) -> None:
    """Move the token's parameter to its argument's place. Torch 2.6 puts it before the sizes."""
    parameters = forward.graph.find_nodes(op="placeholder")
    for offset in range(1, len(arguments) - 1):
        if arguments[-offset].meta.get("example_value") is token:
            own = next(it for it in parameters if it.meta.get("example_value") is token)
            [it for it in parameters if it is not own][-offset].append(own)
            forward.recompile()


def keep_calls(graph: Graph) -> None:
    """Keep our op in the graph of compiled autograd, which drops those with effect tokens."""
    if not _operator.cache_info().currsize:
        return
    for node in graph.find_nodes(op="call_function", target=names.with_effects):
        if node.args[1] is _operator():
            with graph.inserting_before(node):
                graph.call_function(_operator(), node.args[2:])
            for user in list(node.users):
                user.replace_all_uses_with(node.args[0])
                graph.erase_node(user)
            graph.erase_node(node)


def _hand_over(trace: Trace, tx: Translator, item: Input, tensors: list[Proxy]) -> int | str:
    """Return an input's index behind the token, or else add it to `tensors` and say what it is."""
    variable = item.variable
    if variable is None:
        guard(trace, item.origin, "TYPE_MATCH")
        trace.part(_Calls).values.append(item)
        return len(trace.part(_Calls).values) - 1
    if variables.is_a(variable, names.SymNodeVariable):
        dtype = tensor_copies.DTYPES[variable.python_type()]
        # No CUDA graph holds the op in any case, and on the CPU the number costs no wait.
        number = tensor_copies.number_as_tensor(trace, tx, variable.as_proxy(), dtype, "cpu")
        tensors.append(number.variable.as_proxy())
        return "number"
    tensors.append(variable.as_proxy())
    return "tensor"


def _replay(tensors: list[torch.Tensor], index: int) -> None:
    if (token := tokens.find(tensors[0])) is None:
        return
    plan, layout, notes = token.calls.plans[index]
    # Inductor reuses the memory of an op's inputs, and a handler may keep the record.
    copies = (tensor.clone() for tensor in tensors[1:])

    def given(place: int | str) -> object:
        if isinstance(place, int):
            return token.values[place]
        return next(copies).item() if place == "number" else next(copies)

    if notes:
        entry.replay_on_device(plan, [*map(given, layout)], None, notes)
    else:
        entry.replay(plan, [*map(given, layout)])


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
