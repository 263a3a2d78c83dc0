"""What an operation on tensors is known to do. Whatever is not listed here may do anything."""

from __future__ import annotations

import enum
import functools
import math
import operator
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch.fx import GraphModule, Node

from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.protocols import Variable
from compile_safe_log._dynamo.internals.variables import fake_of, is_a
from compile_safe_log._dynamo.tracing.steps import Moment
from compile_safe_log._dynamo.tracing.trace import Trace


class Effect(enum.IntEnum):
    HARMLESS = 0  # pure and cheap, and it fails on no values of its operands
    PURE = 1
    READS = 2  # it writes no tensor, but may draw random numbers or talk to other ranks
    WRITES_FIRST = 3  # it changes its first operand, and no other
    UNKNOWN = 4


def _words(*lines: str) -> frozenset[str]:
    return frozenset(" ".join(lines).split())


def _members(owner: object, words: str) -> frozenset[object]:
    return frozenset(getattr(owner, word) for word in words.split() if hasattr(owner, word))


_F = torch.nn.functional
_HARMLESS_OPERATORS = _members(
    operator, "add sub mul truediv neg pos abs eq ne lt le gt ge and_ or_ xor invert not_ getitem"
) | {getattr}
_PURE_OPERATORS = _members(operator, "floordiv mod pow matmul lshift rshift")
_MAY_FAIL_ON_NUMBERS = _PURE_OPERATORS | {operator.truediv}
_UPDATES = _members(operator, "setitem iadd isub imul itruediv ifloordiv imod ipow iand ior ixor")
# Functions written in Python have no schema. These draw no random numbers.
_PURE_IN_PYTHON = _members(
    torch, "norm einsum split unique unique_consecutive cdist tensordot broadcast_tensors"
) | (
    _members(_F, "relu silu elu selu leaky_relu softmax log_softmax sigmoid tanh normalize pad")
    | _members(_F, "layer_norm group_norm rms_norm embedding interpolate max_pool2d max_pool1d")
    | _members(_F, "mse_loss l1_loss smooth_l1_loss cross_entropy nll_loss kl_div")
    | _members(_F, "binary_cross_entropy binary_cross_entropy_with_logits")
)
_CONVERSIONS = "float double half bfloat16 int long bool"
_PURE_METHODS = _words(
    _CONVERSIONS,
    "cpu to_local tolist numpy unique unique_consecutive type _get_data_attr _log_api_usage_once",
)
_HARMLESS = _words(
    _CONVERSIONS,
    "sum nansum mean nanmean std var max min amax amin aminmax argmax argmin all any prod",
    "norm count_nonzero linalg_norm linalg_vector_norm abs square where",
    "isfinite isnan isinf isclose isposinf isneginf",
    "detach clone contiguous to type_as zeros_like ones_like full size numel dim stride",
    "view reshape flatten squeeze unsqueeze transpose permute t expand stack cat",
)
# Their results are on the host, or have sizes that depend on the data.
READS_DATA = _words(
    "item tolist numpy cpu equal allclose",
    "nonzero argwhere masked_select unique unique_consecutive bincount",
)
# Pointwise, but they raise on an integer zero.
_DIVISIONS = ("div", "divide", "floor_divide", "remainder", "fmod")
# Their schemas do not show that they update running statistics.
_HIDDEN_WRITES = ("batch_norm", "instance_norm")
_TAKE_SIZES = ("view", "reshape", "expand", torch.reshape)
_LARGEST_TRIED = 1 << 16
_SET_GRAD_MODE = names.set_grad_enabled
OWN_COPY = "compile_safe_log_copy"  # marks our copy of a NumPy array, which has no schema


def effect_of(target: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] = {}) -> Effect:
    """Return what a function, or the tensor method of this name, is known to do."""
    if kwargs.get("out") is not None:
        return Effect.UNKNOWN
    if isinstance(target, str):
        return _by_name(target)
    if isinstance(target, (names.OpOverload, names.OpOverloadPacket)):
        return _by_schema(target)
    if type(target) is BuiltinFunctionType:
        if target in _HARMLESS_OPERATORS or target in _PURE_OPERATORS:
            return Effect.HARMLESS if target in _HARMLESS_OPERATORS else Effect.PURE
        if target in _UPDATES or target is _SET_GRAD_MODE:
            return Effect.WRITES_FIRST if target in _UPDATES else Effect.READS
        is_torchs = str(target.__module__).partition(".")[0] == "torch"
        return _by_name(target.__name__) if is_torchs else Effect.UNKNOWN
    if not is_functional(target):
        return Effect.UNKNOWN
    options = dict(zip(target.__code__.co_varnames, args, strict=False)) | dict(kwargs)
    if options.get("inplace", False) is not False or options.get("max_norm") is not None:
        return Effect.UNKNOWN
    is_frozen = target is _F.batch_norm and options.get("training", False) is False
    if options.get("running_mean") is not None and not is_frozen:
        return Effect.UNKNOWN
    if target is torch.norm:
        return Effect.HARMLESS
    return Effect.PURE if target in _PURE_IN_PYTHON else Effect.READS


def is_functional(target: object) -> bool:
    """Return whether this is one of PyTorch's ops in Python, which write only if an option says."""
    module = getattr(target, "__module__", "") if type(target) is FunctionType else ""
    return module in ("torch.functional", "torch.nn.functional") or (
        bool(module) and target in _PURE_IN_PYTHON
    )


def effect_of_node(node: Node) -> Effect:
    """Return what a node of the graph is known to do."""
    if node.op in ("placeholder", "get_attr", "output"):
        return Effect.HARMLESS
    if node.meta.get(OWN_COPY):
        return Effect.HARMLESS
    if node.op == "call_module":
        return Effect.UNKNOWN
    effect = effect_of(node.target, node.args, node.kwargs)
    fakes = [item.meta.get("example_value") for item in (node, *node.all_input_nodes)]
    if effect <= Effect.PURE and not any(isinstance(fake, torch.Tensor) for fake in fakes):
        # Arithmetic on sizes, which fails only on some values of a right operand that may change.
        is_open = node.target in _MAY_FAIL_ON_NUMBERS and isinstance(node.args[1], Node)
        effect = Effect.PURE if is_open else Effect.HARMLESS
    elif node.target is operator.getitem and any(isinstance(f, torch.Tensor) for f in fakes[2:]):
        effect = Effect.PURE  # an index may be out of range
    elif node.target is operator.pow and type(node.args[1]) in (int, float):
        effect = Effect.HARMLESS
    # The rest of the graph may count on a size that it finds out.
    return max(effect, Effect.READS) if node.meta.get("unbacked_bindings") else effect


def is_pure(node: Node) -> bool:
    """Return whether a node does nothing but compute its result."""
    return effect_of_node(node) <= Effect.PURE


def works_on_examples(node: Node) -> bool:
    """Return whether the real kernel takes these shapes and dtypes without a complaint."""
    fakes = {item: item.meta.get("example_value") for item in node.all_input_nodes}
    tensors = [fake for fake in fakes.values() if isinstance(fake, torch.Tensor)]
    if not tensors:
        return True
    is_large = any(math.prod(map(_hint, fake.shape)) > _LARGEST_TRIED for fake in tensors)

    def example(item: Node) -> Any:
        fake: Any = fakes[item]
        if not isinstance(fake, torch.Tensor):
            return _hint(fake)
        shape = [min(_hint(length), 2) if is_large else _hint(length) for length in fake.shape]
        return torch.ones(shape, dtype=fake.dtype, device="cpu")

    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), example)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            if isinstance(node.target, str) and node.target != "to":
                getattr(args[0], node.target)(*args[1:], **kwargs)
            elif callable(node.target):
                node.target(*args, **{k: v for k, v in kwargs.items() if k != "device"})
    except Exception:
        # Sizes that were cut down may no longer fit the op's other arguments.
        return is_large and (node.target is operator.getitem or node.target in _TAKE_SIZES)
    return True


def _hint(number: Any) -> Any:
    is_symbolic = isinstance(number, (torch.SymInt, torch.SymFloat, torch.SymBool))
    return (number.node.hint or 0) if is_symbolic else number


def has_one_element(tensor: Any) -> bool:
    """Return whether a tensor is known to, without a guard on a symbolic size."""
    return all(type(length) is int and length == 1 for length in tensor.shape)


def sets_grad_mode(node: Node) -> bool:
    """Return whether a node switches gradients on or off."""
    return node.target is _SET_GRAD_MODE


def written_by(node: Node, modules: Mapping[str, object]) -> list[Any]:
    """Return the fake tensors that a node may change. `modules` holds its subgraphs."""
    effect = effect_of_node(node)
    operands = node.all_input_nodes
    if isinstance(node.target, names.HigherOrderOperator):
        bodies = [modules.get(str(item.target)) for item in operands if item.op == "get_attr"]
        graphs = [body.graph for body in bodies if isinstance(body, GraphModule)]
        if graphs and not any(written_by(n, modules) for graph in graphs for n in graph.nodes):
            return []
    elif effect <= Effect.READS:
        return []
    elif effect is Effect.WRITES_FIRST and node.args and isinstance(node.args[0], Node):
        operands = [node.args[0]]
    fakes = (item.meta.get("example_value") for item in operands)
    return [fake for fake in fakes if isinstance(fake, torch.Tensor)]


def nodes_after(graph: Any, position: Node | None) -> Iterator[Node]:
    """Yield the nodes that have been added since `position`, the newest first."""
    for node in reversed(graph.nodes):
        if node is position:
            return
        yield node


def has_changed(trace: Trace, parts: Iterable[Variable], since: Moment) -> bool:
    """Return whether the frame has written to one of these tensors or objects since a moment."""
    parts = list(parts)
    if not set(parts).isdisjoint(trace.changes[since.changes :]):
        return True
    storages = storages_of(fake_of(part) for part in parts if is_a(part, names.TensorVariable))
    later = nodes_after(trace.output.tracers[0].graph, since.node) if storages else ()
    return any(storages & storages_of(written_by(n, trace.output.nn_modules)) for n in later)


def storages_of(tensors: Iterable[Any]) -> set[int]:
    """Return a key for the memory of each tensor, which its views share."""
    storages = set()
    for tensor in tensors:
        try:
            storages.add(tensor.untyped_storage()._cdata)
        except (AttributeError, RuntimeError, ValueError):  # sparse and lazy tensors have none
            storages.add(id(tensor))
    return storages


def is_dtensor(value: object) -> bool:
    """Return whether a value is a DTensor, without importing that."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and issubclass(type(value), kind)


@functools.cache
def _by_name(name: str) -> Effect:
    packet = getattr(torch.ops.aten, name, None)
    if name in _PURE_METHODS:
        effect = Effect.PURE
    else:
        effect = (
            _by_schema(packet) if isinstance(packet, names.OpOverloadPacket) else Effect.UNKNOWN
        )
    return Effect.HARMLESS if effect is Effect.PURE and name in _HARMLESS else effect


@functools.cache
def _by_schema(op: Any) -> Effect:
    overloads = (
        [op] if isinstance(op, names.OpOverload) else [getattr(op, n) for n in op.overloads()]
    )
    namespace, _, name = overloads[0]._schema.name.partition("::")
    effect, is_pointwise = Effect.PURE, False
    for overload in overloads:
        schema = overload._schema
        tensors = [item for item in schema.arguments if "Tensor" in str(item.type)]
        writes = [item for item in tensors if item.alias_info and item.alias_info.is_write]
        if overload is not op and (any(item.kwarg_only for item in writes) or not tensors):
            # An `out=` form, or one that TorchScript has for numbers and lists.
            is_random = torch.Tag.nondeterministic_seeded in overload.tags
            effect = max(effect, Effect.READS if is_random else Effect.PURE)
            continue
        is_pointwise |= torch.Tag.pointwise in overload.tags
        if any(word in name for word in _HIDDEN_WRITES) or writes[1:]:
            return Effect.UNKNOWN
        if writes:
            is_first = writes[0].name == schema.arguments[0].name
            effect = max(effect, Effect.WRITES_FIRST if is_first else Effect.UNKNOWN)
        elif namespace != "aten" or not schema.returns:
            effect = max(effect, Effect.READS if name != "backward" else Effect.UNKNOWN)
        elif torch.Tag.nondeterministic_seeded in overload.tags:
            effect = max(effect, Effect.READS)
    is_harmless = effect is Effect.PURE and is_pointwise and name not in _DIVISIONS
    return Effect.HARMLESS if is_harmless else effect
