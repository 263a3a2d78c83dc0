"""Copy tensors and symbolic numbers inside the graph, so that they become outputs of it."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any

import torch
from torch._dynamo import variables
from torch._dynamo.variables.builder import wrap_fx_proxy

from compile_safe_log._dynamo.tracing.purity import is_pure
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._plan.nodes import UNKNOWN, Input, Value, attribute, call
from compile_safe_log._policy import refusals

if TYPE_CHECKING:
    from compile_safe_log._dynamo.capture.arguments import Capture

_LARGEST_EXAMPLE = 4096
_DTYPES = {int: torch.int64, float: torch.float64, bool: torch.bool}


def fake_of(variable: Any) -> Any:
    return variable.as_proxy().node.meta["example_value"]


def is_dtensor(value: object) -> bool:
    return any(base.__name__ == "DTensor" for base in type(value).__mro__)


def of_tensor(capture: Capture, variable: Any) -> Value:
    trace, tx = capture.trace, capture.tx
    fake = fake_of(variable)
    if torch._C._functorch.is_functorch_wrapped_tensor(fake):
        trace.spare_nodes.append(variable.as_proxy().node)
        return Value(refusal=refusals.inside("given a tensor under vmap or grad"))
    if is_dtensor(fake):
        return _of_dtensor(capture, variable, fake)
    if is_python_number := hasattr(variable, "need_unwrap"):  # which Dynamo traces as a tensor
        is_python_number = variable.need_unwrap
    copy = _copy(trace, tx, variable)
    if is_python_number and not hasattr(copy.variable, "need_unwrap"):
        return call(attribute(copy, "item"), [], {})
    if capture.may_be_kept and fake.device.type != "cpu":
        # CUDA graphs overwrite their outputs on the next step, and a handler may keep the record.
        return Value([copy, ".clone()"], copy.preview)
    return copy


def of_array(trace: Trace, tx: Any, variable: Any) -> Value:
    if trace.region is not None:
        return Value(refusal=refusals.inside("given a NumPy array in a subgraph"))
    return _output(trace, variable.call_method(tx, "copy", [], {}), UNKNOWN)


def of_number(trace: Trace, tx: Any, variable: Any) -> Value:
    kind = variable.python_type()
    hint = getattr(getattr(variable.sym_num, "node", None), "hint", None)
    example = kind(1 if hint is None else hint)
    if trace.region is None:
        return Input(preview=f"<{kind.__name__}>", example=example, variable=variable)
    tensor = number_as_tensor(trace, tx, variable.as_proxy(), _DTYPES[kind])
    tensor.example = torch.tensor(example, dtype=_DTYPES[kind], device="cpu")
    return Value([tensor, ".item()"], f"<{kind.__name__}>")


def number_as_tensor(trace: Trace, tx: Any, proxy: Any, dtype: torch.dtype) -> Input:
    """Only tensors can leave a subgraph."""
    options = {"dtype": dtype, "device": "cpu"}
    full = tx.output.create_proxy("call_function", torch.full, ((), proxy), options)
    return _output(trace, wrap_fx_proxy(tx, full), UNKNOWN)


def element_of(tx: Any, outputs: Any, index: int, example: Any) -> Any:
    """The variable for one more output of a subgraph's node."""
    proxy = torch.fx.Proxy(outputs, tx.output.current_tracer)
    item = tx.output.create_proxy("call_function", operator.getitem, (proxy, index), {})
    return wrap_fx_proxy(tx, item, example_value=example)


def _copy(trace: Trace, tx: Any, variable: Any) -> Input:
    """One copy serves every call that logs a tensor, until something may have changed it."""
    node, fake = variable.as_proxy().node, fake_of(variable)
    options = {}
    if trace.region is not None:  # both branches of a `cond` must agree on strides
        options["memory_format"] = variables.ConstantVariable.create(torch.contiguous_format)
    elif node in _current_copies(trace):
        return trace.copies[node]
    if fake.requires_grad:
        variable = variable.call_method(tx, "detach", [], {})
    copy = _output(trace, variable.call_method(tx, "clone", [], options), _example(fake))
    if trace.region is None:
        trace.copies[node] = copy
    return copy


def _current_copies(trace: Trace) -> dict[Any, Input]:
    nodes = trace.output.graph.nodes
    for node in reversed(nodes) if trace.copies else ():
        if node is trace.copies_checked_at:
            break
        if not is_pure(node):
            trace.copies.clear()
            break
    trace.copies_checked_at = next(iter(reversed(nodes)), None)
    return trace.copies


def _of_dtensor(capture: Capture, variable: Any, fake: Any) -> Value:
    """Cloning a DTensor of partial sums would reduce it, so only the local part is copied."""
    from compile_safe_log._dynamo.capture.arguments import constant

    local, shape, stride = (
        capture(variable.call_method(capture.tx, name, [], {}))
        for name in ("to_local", "size", "stride")
    )
    layout = constant(fake.device_mesh), constant(tuple(fake.placements))
    whole = call("k.dtensor", [local, *layout, shape, stride], {})
    whole.preview = "<tensor>"
    return whole


def _output(trace: Trace, variable: Any, example: Any) -> Input:
    trace.spare_nodes.append(variable.as_proxy().node)
    return Input(preview="<tensor>", example=example, region=trace.region, variable=variable)


def _example(fake: Any) -> Any:
    shape = [length if isinstance(length, int) else length.node.hint for length in fake.shape]
    is_usual = fake.layout is torch.strided and not fake.is_nested and not fake.is_quantized
    if not is_usual or None in shape or math.prod(shape) > _LARGEST_EXAMPLE:
        return UNKNOWN
    return torch.ones(shape, dtype=fake.dtype, device="cpu")
