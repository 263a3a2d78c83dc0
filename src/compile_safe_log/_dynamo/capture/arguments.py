"""Capture a traced value as it is now, as an expression that gives it back after the graph."""

from __future__ import annotations

import collections
import enum
import types
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.variables.lazy import LazyVariableTracker

from compile_safe_log._dynamo.capture import tensors
from compile_safe_log._dynamo.capture.mutations import is_changed, reach_from
from compile_safe_log._dynamo.tracing.speculative import HostValue, MethodReference
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._dynamo.tracing.variables import (
    is_a,
    is_unread,
    items_of,
    real_value,
    settled,
)
from compile_safe_log._plan.nodes import (
    UNKNOWN,
    Input,
    Value,
    attribute,
    call,
    is_literal,
    literal,
    mapping,
    sequence,
    try_out,
)
from compile_safe_log._policy import refusals

_BRACKETS: dict[type, tuple[str, str]] = {
    list: ("[", "]"),
    tuple: ("(", ")"),
    set: ("k.builtins.set((", "))"),
    frozenset: ("k.builtins.frozenset((", "))"),
    torch.Size: ("k.size(", ")"),
    slice: ("k.builtins.slice(", ")"),
}
_VIEWS = {type({}.keys()): "keys", type({}.values()): "values", type({}.items()): "items"}
_IMMUTABLE = (
    *(int, float, complex, str, bytes, range, type, enum.Enum, type(...)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
    *(types.BuiltinFunctionType, types.FunctionType, types.ModuleType),
)
_MAX_DEPTH = 20  # also ends a container that holds itself


def constant(value: object) -> Value:
    if is_literal(value):
        return literal(value)
    return Input(preview=str(value) if isinstance(value, _IMMUTABLE) else "<?>", real=value)


class Capture:
    def __init__(self, trace: Trace, tx: Any, *, may_be_kept: bool = True) -> None:
        """`may_be_kept` is False if the values are turned into text or numbers at once."""
        self.trace = trace
        self.tx = tx
        self.may_be_kept = may_be_kept
        self._depth = 0

    def __call__(self, variable: Any) -> Value:
        if self._depth == _MAX_DEPTH:
            return Value(refusal=refusals.unsupported_value("a deeply nested container"))
        self._depth += 1
        try:
            return self._capture(settled(variable))
        finally:
            self._depth -= 1

    def by_reference(self, value: object, source: Any) -> Value:
        """An object from outside the frame. The plan runs before the frame's changes to it."""
        reach = reach_from(self.trace, value)
        if is_changed(self.trace, reach):
            return Value(refusal=refusals.changed_object(f"state of a {type(value).__name__}"))
        is_scalar = type(value) in (int, float, bool, str, type(None))
        item = Input(
            example=value if is_scalar else UNKNOWN,
            preview=f"<{type(value).__name__}>",
            origin=source,
            real=value,
            live_tensors=reach.tensors,
        )
        return self.trace.references.setdefault((source, id(value)), item)

    def _capture(self, variable: Any) -> Value:
        if is_a(variable, HostValue):
            if any(fake._version != version for fake, version in variable.step.views):
                variable.realize()
            step: Value = variable.step
            return step
        if is_a(variable, MethodReference):
            return attribute(self(variable.receiver), variable.method_name)
        if is_unread(variable):
            value = real_value(variable)
            whole = self.by_reference(value, variable.source)
            has_tensors = isinstance(whole, Input) and bool(whole.live_tensors)
            can_copy = isinstance(value, (torch.Tensor, list, tuple, dict, set, collections.deque))
            if not (can_copy and (whole.refusal or has_tensors)) and not _is_array(value):
                return whole
        if is_a(variable, LazyVariableTracker):
            arguments = getattr(variable._cache, "args", None)
            if arguments is not None:  # arithmetic that Dynamo itself has put off
                return call(constant(variable._cache.op), [*map(self, arguments)], {})
            variable = variable.realize()
        if is_a(variable, variables.NumpyNdarrayVariable):
            return tensors.of_array(self.trace, self.tx, variable)
        if is_a(variable, variables.TensorVariable):
            return tensors.of_tensor(self, variable)
        if is_a(variable, variables.SymNodeVariable):
            return tensors.of_number(self.trace, self.tx, variable)
        if is_a(variable, variables.StringFormatVariable):
            kwargs = {name: self(item) for name, item in variable.sym_kwargs.items()}
            template = attribute(literal(variable.format_string), "format")
            text = call(template, [*map(self, variable.sym_args)], kwargs)
            try:
                try_out(text)
            except Exception:
                return Value(refusal=refusals.cannot_format())
            return text
        return self._object(variable)

    def _object(self, variable: Any) -> Value:
        kind = _python_type(variable)
        value = real_value(variable)
        is_plain = kind is None or not issubclass(kind, (list, tuple, dict, set, frozenset))
        if is_a(variable, variables.ConstantVariable) and is_plain and variable.source is None:
            return constant(value)
        if is_a(variable, variables.ConstantVariable) and is_literal(value):
            return literal(value)
        if kind is not None and (copy := self._container(variable, kind)) is not None:
            return copy
        if "New" in type(variable.mutation_type).__name__ or hasattr(variable, "exc_type"):
            if kind is not None and issubclass(kind, BaseException):
                return self._exception(variable, kind)
        elif value is not UNKNOWN and variable.source is not None:
            return self.by_reference(value, variable.source)
        elif _is_layout(value):
            return constant(value)
        elif type(variable).__name__ == "FetchedLogger":
            return self.by_reference(value, None)
        elif isinstance(value := _constant_or_unknown(variable), _IMMUTABLE):
            return constant(value)
        return Value(refusal=refusals.unsupported_value(kind.__name__ if kind else "an object"))

    def _container(self, variable: Any, kind: type) -> Value | None:
        if is_a(variable, variables.ConstantVariable) and kind in (tuple, frozenset, torch.Size):
            return constant(variable.value)
        if kind in _BRACKETS:
            items = variable.items if kind is slice else items_of(self.tx, variable)
            opening, closing = _BRACKETS[kind]
            return sequence(opening, map(self, items), closing)
        if kind in _VIEWS and hasattr(variable, "dv_dict"):
            return call(attribute(self(variable.dv_dict), _VIEWS[kind]), [], {})
        if kind in (dict, collections.OrderedDict, collections.defaultdict):
            return self._dictionary(variable, kind)
        if issubclass(kind, tuple) and hasattr(kind, "_make"):
            items = sequence("(", map(self, items_of(self.tx, variable)), ")")
            return call(attribute(constant(kind), "_make"), [items], {})
        if issubclass(kind, tuple) and kind.__module__ == "torch.return_types":
            items = sequence("(", map(self, items_of(self.tx, variable)), ")")
            return call(constant(kind), [items], {})
        return None

    def _dictionary(self, variable: Any, kind: type) -> Value | None:
        items_of(self.tx, variable)  # for the guard on its keys
        storage = vars(variable).get("_base_vt") or variable
        if not isinstance(items := vars(storage).get("items"), dict):
            return None
        plain = mapping((self(key.vt), self(item)) for key, item in items.items())
        if kind is collections.defaultdict:
            return call(constant(kind), [self(variable.default_factory), plain], {})
        return plain if kind is dict else call(constant(kind), [plain], {})

    def _exception(self, variable: Any, kind: type) -> Value:
        core = vars(variable).get("_base_vt") or vars(variable).get("exc_vt") or variable
        fields = dict(self.trace.output.side_effects.store_attr_mutations.get(variable, {}))
        for name in ("__context__", "__cause__", "__suppress_context__"):
            if (item := vars(core).get(name)) is not None and real_value(item) is not None:
                fields[name] = item
        frames = [frame for _, frame in self.trace.tracebacks.get(variable, ())]
        parts = [
            constant(kind),
            sequence("(", map(self, core.args), ")"),
            mapping((literal(name), self(item)) for name, item in fields.items()),
            Value([repr(frames)]),
        ]
        error = call("k.exception", parts, {})
        error.preview = kind.__name__ + parts[1].preview
        return error


def _is_layout(value: object) -> bool:
    """A DTensor's mesh and placements never change, and the tensor's guard covers them."""
    return any(
        base.__name__ in ("DeviceMesh", "Placement") and base.__module__.startswith("torch.")
        for base in type(value).__mro__
    )


def _is_array(value: object) -> bool:
    """NumPy arrays are traced as tensors, so the graph may change them."""
    return type(value).__name__ == "ndarray"


def _python_type(variable: Any) -> type | None:
    try:
        kind: type = getattr(variable, "exc_type", None) or variable.python_type()
    except NotImplementedError:
        return None
    return kind


def _constant_or_unknown(variable: Any) -> Any:
    return variable.as_python_constant() if variable.is_python_constant() else UNKNOWN
