"""Which nodes of Dynamo's graph are known to change nothing."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch

_PURE_OPERATORS = frozenset(
    getattr(operator, name)
    for name in (
        *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "neg", "abs"),
        *("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "xor", "invert", "getitem"),
    )
)
_PURE_METHODS = frozenset(
    {"float", "double", "half", "bfloat16", "int", "long", "bool", "cpu", "to_local"}
)
# Their schemas do not show that they can update running statistics or weights.
_HIDDEN_WRITES = ("batch_norm", "instance_norm", "embedding")


def is_pure(node: Any) -> bool:
    """Dynamo's graph still has in-place and random ops, so what is not known counts as impure."""
    if "out" in node.kwargs or node.meta.get("unbacked_bindings"):
        return False
    target = node.target
    if node.op == "call_method":
        return target in _PURE_METHODS or _is_pure_aten(target)
    if node.op != "call_function":
        return False
    if target is getattr or target in _PURE_OPERATORS:
        return True
    if "inplace" in getattr(getattr(target, "__code__", None), "co_varnames", ()):
        is_set = any(argument is True for argument in (*node.args, *node.kwargs.values()))
        if is_set:
            return False
    module = str(getattr(target, "__module__", None))
    is_core = module in ("torch", "torch.functional", "torch.nn.functional")
    return (is_core or module.startswith("torch._C.")) and _is_pure_aten(target.__name__)


@functools.cache
def _is_pure_aten(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    if packet is None or not hasattr(packet, "overloads") or any(w in name for w in _HIDDEN_WRITES):
        return False
    overloads = [getattr(packet, overload) for overload in packet.overloads()]
    return not any(
        torch.Tag.nondeterministic_seeded in overload.tags
        or any(
            argument.alias_info and argument.alias_info.is_write and not argument.kwarg_only
            for argument in overload._schema.arguments
            if "Tensor" in str(argument.type)
        )
        for overload in overloads
    )
