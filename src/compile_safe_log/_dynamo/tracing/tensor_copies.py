"""Copy tensors and symbolic numbers inside the graph, so that they become outputs of it."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node as GraphNode
from torch.fx import Proxy

from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.protocols import Fake, Translator, Variable
from compile_safe_log._dynamo.internals.variables import (
    constant,
    fake_of,
    field,
    is_a,
    is_tensor,
    variables_in,
)
from compile_safe_log._dynamo.tracing import placement, purity
from compile_safe_log._dynamo.tracing.steps import Input, Moment
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._plan.nodes import UNKNOWN, Call, Literal, Node, Slot, is_literal, method_call

_LARGEST_EXAMPLE = 4096
_AS_IN_EAGER: dict[Any, Any] = {torch.sym_float: float, torch.sym_sqrt: math.sqrt}
DTYPES = {int: torch.int64, float: torch.float64, bool: torch.bool}


class _Copies:
    def __init__(self) -> None:
        self.current: dict[GraphNode, Input] = {}  # by the node copied
        self.checked_at: GraphNode | None = None
        self.clones: list[GraphNode] = []
        self.originals: dict[Input, Variable] = {}
        self.on_side_streams: set[Slot] = set()


def copy_tensor(trace: Trace, tx: Translator, variable: Variable) -> Input:
    """Return a copy, which serves every call until something may have changed the tensor."""
    copies = trace.part(_Copies)
    node, fake = variable.as_proxy().node, fake_of(variable)
    original, options = variable, {}
    if trace.region is not None:  # both branches of a `cond` must agree on strides
        options["memory_format"] = constant(torch.contiguous_format)
    else:
        since = purity.nodes_after(trace.output.graph, copies.checked_at) if copies.current else ()
        if any(purity.written_by(item, trace.output.nn_modules) for item in since):
            copies.current.clear()
        copies.checked_at = trace.position
        if node in copies.current:
            return copies.current[node]
    if fake.requires_grad:
        variable = variable.call_method(tx, "detach", [], {})
    variable = variable.call_method(tx, "clone", [], options)
    copy = as_output(trace, variable, _example(fake))
    if trace.region is None:
        copies.current[node], copies.originals[copy] = copy, original
        copies.clones.append(variable.as_proxy().node)
    return copy


def copy_array(trace: Trace, tx: Translator, variable: Variable) -> Input:
    """Return a copy of a NumPy array, made in the graph."""
    copy = as_output(trace, variable.call_method(tx, "copy", [], {}))
    copy.variable.as_proxy().node.meta[purity.OWN_COPY] = True
    trace.part(_Copies).originals[copy] = variable
    return copy


def on_side_streams(trace: Trace) -> set[Slot]:
    """Return the copies that may be made on another stream than the plan's."""
    return trace.part(_Copies).on_side_streams


def borrow_host_inputs(trace: Trace) -> None:
    """Have the plan copy the CPU inputs, since one CPU node would cost the CUDA graph."""
    for copy, original in trace.part(_Copies).originals.items() if placement.gpu_of(trace) else ():
        if not copy.is_on_device and _is_unchanged_input(trace, original):
            copy.variable, copy.is_borrowed = original, True


def without_graph(trace: Trace, item: Input) -> Input | None:
    """Return an input that has the same value although the graph has failed, if there is one."""
    if item.variable is None:
        return item
    if is_a(item.variable, names.SymNodeVariable):
        symbol = str(field(item.variable, "sym_num"))
        inputs = (node.meta for node in trace.output.graph.find_nodes(op="placeholder"))
        sources = (it["grapharg"].source for it in inputs if str(it["example_value"]) == symbol)
        return next((Input(origin=source) for source in sources), None)
    original = trace.part(_Copies).originals.get(item)
    is_known = original is not None and _is_unchanged_input(trace, original)
    return Input(origin=original.source) if original and is_known and is_tensor(original) else None


def positions_before_first_op(trace: Trace) -> set[GraphNode | None]:
    """Return the points in the graph up to which it has only copied tensors and asked for sizes."""
    found: set[GraphNode | None] = {None}
    for node in trace.output.graph.nodes:
        is_copy = node.op == "call_method" and node.target in ("clone", "detach", "size")
        has_tensor = isinstance(node.meta.get("example_value"), torch.Tensor)
        if node.op.startswith("call_") and not is_copy and (has_tensor or not purity.is_pure(node)):
            break
        found.add(node)
    return found


def _is_unchanged_input(trace: Trace, original: Variable) -> bool:
    is_input = original.as_proxy().node.op == "placeholder" and original.source is not None
    is_number = is_a(original, names.UnspecializedPythonVariable)
    return is_input and not is_number and not purity.has_changed(trace, [original], Moment(None, 0))


def nodes_for_logging(trace: Trace, tx: Translator, kept: Iterable[Input] = ()) -> list[GraphNode]:
    """Return the nodes of the main graph that feed nothing but log calls, other than by `kept`."""
    held = variables_in([tx.stack, [item.variable for item in kept]])
    alive = {item.as_proxy().node for item in held if is_a(item, names.TensorVariable)}
    found: dict[GraphNode, None] = {}
    queue = [node for node in trace.spare_nodes if node.graph is trace.output.graph]
    while queue:
        node = queue.pop()
        if node not in found and node not in alive and all(user in found for user in node.users):
            found[node] = None
            queue += node.all_input_nodes
    return list(found)


def remove_spare_nodes(trace: Trace) -> None:
    """Remove from a finished graph the pure work that no call has come to need."""
    _remove_unused(trace, list(trace.spare_nodes))
    _bypass_needless_copies(trace)
    _remove_unused(trace, trace.part(_Copies).clones)


def _remove_unused(trace: Trace, queue: list[GraphNode]) -> None:
    subgraphs = set()
    while queue:
        node = queue.pop()
        if (
            node.op.startswith("call_")
            and not node.users
            and not node._erased
            and purity.is_pure(node)
        ):
            queue += node.all_input_nodes
            if node.graph is trace.output.graph:
                trace.output.remove_node(node)
            else:
                node.graph.erase_node(node)
                subgraphs.add(node.graph)
    for graph in subgraphs:
        if graph.owning_module is not None:
            graph.owning_module.recompile()


def _bypass_needless_copies(trace: Trace) -> None:
    """Skip the copy of a new tensor that nothing else uses, such as a logged sum."""
    for clone in trace.part(_Copies).clones:
        if clone._erased or clone.target != "clone":
            continue
        node = clone.all_input_nodes[0]
        while len(node.users) == 1 and node.target == "detach":
            node = node.all_input_nodes[0]
        made, *operands = (item.meta.get("example_value") for item in (node, *node.all_input_nodes))
        is_fresh = purity.storages_of([made]).isdisjoint(purity.storages_of(operands))
        is_computed = node.op.startswith("call_") and node.target not in (operator.getitem, getattr)
        if len(node.users) == 1 and is_computed and is_fresh and purity.is_pure(node):
            clone.replace_all_uses_with(clone.all_input_nodes[0])


def copy_number(trace: Trace, tx: Translator, variable: Variable) -> Node:
    """Return the expression for a symbolic number."""
    kind = variable.python_type()
    hint = getattr(getattr(field(variable, "sym_num"), "node", None), "hint", None)
    example = kind(1 if hint is None else hint)
    if trace.region is None:
        formula = _formula(trace, tx, variable.as_proxy().node) if kind is float else None
        return formula or Input(example=example, variable=variable)
    tensor = number_as_tensor(trace, tx, variable.as_proxy(), DTYPES[kind])
    tensor.example = torch.tensor(example, dtype=DTYPES[kind], device="cpu")
    return method_call(tensor, "item")


def _formula(trace: Trace, tx: Translator, node: Any) -> Node | None:
    """Return how a number is computed from sizes. A float would leave the graph as a CPU tensor."""
    if not isinstance(node, GraphNode):
        return Literal(node) if is_literal(node) else None
    if isinstance(fake := node.meta.get("example_value"), torch.SymInt):
        size = names.SymNodeVariable(Proxy(node, tx.output.current_tracer), fake)  # type: ignore[arg-type]
        return copy_number(trace, tx, size)
    function = _AS_IN_EAGER.get(node.target, node.target)
    is_arithmetic = getattr(function, "__module__", "") in ("_operator", "math", "builtins")
    if node.op != "call_function" or not is_arithmetic or not isinstance(fake, torch.SymFloat):
        return None
    operands = [part for item in node.args if (part := _formula(trace, tx, item)) is not None]
    if node.kwargs or len(operands) < len(node.args):
        return None
    trace.spare_nodes.append(node)
    return Call(Input(example=function, real=function), operands)


def number_as_tensor(
    trace: Trace, tx: Translator, proxy: Proxy, dtype: torch.dtype, device: str | None = None
) -> Input:
    """Return an output that holds a number, because only tensors can leave a subgraph."""
    options = {"dtype": dtype, "device": device or placement.gpu_of(trace) or "cpu"}
    full = tx.output.create_proxy("call_function", torch.full, ((), proxy), options)
    return as_output(trace, names.wrap_fx_proxy(tx, full))


def element_of(tx: Translator, outputs: GraphNode, index: int, example: Fake) -> Variable:
    """Return the variable for one more output of a subgraph's node."""
    proxy = Proxy(outputs, tx.output.current_tracer)  # type: ignore[arg-type]
    item = tx.output.create_proxy("call_function", operator.getitem, (proxy, index), {})
    return names.wrap_fx_proxy(tx, item, example_value=example)  # type: ignore[no-any-return]


def as_output(trace: Trace, variable: Variable, example: Any = UNKNOWN) -> Input:
    """Return the plan's input for a tensor that the graph is to give out."""
    trace.spare_nodes.append(variable.as_proxy().node)
    copy = Input(example=example, region=trace.region, has_tensor=True, variable=variable)
    copy.is_on_device = placement.is_on_gpu(fake_of(variable))
    if copy.is_on_device and placement.may_be_on_side_stream(trace):
        trace.part(_Copies).on_side_streams.add(copy)
    return copy


def why_not_copied(tensor: Any, kind: type | None) -> str:
    """Return what a real or fake tensor is, unless it is known that a copy of it is the same."""
    if kind not in (torch.Tensor, torch.nn.Parameter) and not purity.is_dtensor(tensor):
        return f"a tensor of the class {getattr(kind, '__name__', 'Unknown')}"
    if names.is_functorch_wrapped_tensor(tensor) or names.peek_interpreter_stack() is not None:
        return "a tensor under vmap or grad"
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return "a sparse, nested or quantized tensor"
    shape, strides = _hints(tensor.shape), _hints(tensor.stride())
    if None not in (*shape, *strides):
        span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        if math.prod(shape) > max(_LARGEST_EXAMPLE**2, 2 * span):
            return "an expanded view, far larger than its memory"
    return ""


def _hints(numbers: Any) -> list[Any]:
    return [number if isinstance(number, int) else number.node.hint for number in numbers]


def _example(fake: Fake) -> Any:
    shape = _hints(fake.shape)
    if None in shape or math.prod(shape) > _LARGEST_EXAMPLE:
        return UNKNOWN
    return torch.ones(shape, dtype=fake.dtype, device="cpu")
