"""Capture a traced value as it is now, as an expression that gives it back after the graph.

A tensor, and whatever the frame has made, is copied. An object from outside the frame is handed
over itself, and `writes` shows the call the changes that the frame has made to it so far.
"""

from __future__ import annotations

import collections
import enum
import pathlib
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from compile_safe_log._dynamo.capture import exceptions
from compile_safe_log._dynamo.internals import names, side_effects, variables
from compile_safe_log._dynamo.internals.protocols import Source, Translator, Variable
from compile_safe_log._dynamo.internals.variables import field, is_a, real_value, unwrap
from compile_safe_log._dynamo.tracing import purity, tensor_copies
from compile_safe_log._dynamo.tracing.outside import Outside
from compile_safe_log._dynamo.tracing.speculative import is_host, is_method
from compile_safe_log._dynamo.tracing.steps import Input, Moment, Refused, Step, refusal_in, try_out
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._dynamo.tracing.verdicts import Verdict
from compile_safe_log._plan import nodes
from compile_safe_log._plan.nodes import (
    SCALARS,
    UNKNOWN,
    Attribute,
    Call,
    Items,
    Literal,
    Node,
    Pairs,
    RuntimeName,
    method_call,
    runtime_call,
)
from compile_safe_log._policy import refusals
from compile_safe_log._policy.leaves import family_of
from compile_safe_log._policy.operations import Kind, pure_function

_VIEWS = {type({}.keys()): "keys", type({}.values()): "values", type({}.items()): "items"}
_MUTABLE = (list, dict, set, collections.deque)
TABLES = (*_MUTABLE, tuple, frozenset)
_INERT = (
    *(*SCALARS, complex, bytes, range, type(...)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
)
_IMMUTABLE = (type, enum.Enum, types.BuiltinFunctionType, types.FunctionType, types.ModuleType)
_HOLD_NO_TENSOR = enum.Enum, pathlib.PurePath
_DEEPEST = 20
_IS_HEAP_TYPE = 1 << 9


class Purpose(enum.Enum):
    CALL = enum.auto()  # a handler may keep the value, and a deferred function may change it
    VALUE = enum.auto()  # something is computed from it, which may hold on to it
    READ = enum.auto()  # it is turned into text or numbers at once
    STATE = enum.auto()  # the frame has stored it where others can look: its tensors are not copied


class _References(dict[tuple[Source, int], Input]):
    """So that an object is loaded once, however many calls get it."""


class Examples(dict[int, object]):
    """For each container that the plan changes, by its id: a copy with those changes made."""


class _UsedUp(set[Step]):
    """The iterators that have been handed to something."""


def constant(value: object) -> Node:
    """Return the expression for a value that is the same on every step."""
    if nodes.is_literal(value):
        return Literal(value)  # type: ignore[arg-type]
    if (known := pure_function(value)) and known.kind is not Kind.GAUGE:
        return RuntimeName(known.path)
    is_inert = is_plain_data(value)
    return Input(example=value if is_inert else UNKNOWN, is_inert=is_inert, real=value)


def reference(trace: Trace, value: object, source: Source, *, is_live: bool = True) -> Input:
    """Return the input for an object from outside. Unless `is_live`, no tensor is read in it."""
    is_inert = is_plain_data(value)
    item = Input(
        example=value if is_inert else UNKNOWN,
        is_inert=is_inert,
        origin=source,
        real=value,
        is_live=is_live
        and type(value) not in _INERT
        and not issubclass(type(value), _HOLD_NO_TENSOR)
        and not family_of(value, "__call__"),  # a metric, whose tensors only its own calls change
    )
    item = trace.part(_References).setdefault((source, id(value) + item.is_live), item)
    if is_inert:
        item.example = trace.part(Examples).get(id(value), value)
    return item


class Capture:
    def __init__(
        self, trace: Trace, tx: Translator, purpose: Purpose, may_write: bool = False
    ) -> None:
        self._may_write = may_write  # whether the values go to code of the user's
        self.trace = trace
        self.tx = tx
        self.purpose = purpose
        self.copied: list[
            tuple[Variable, Moment]
        ] = []  # the tensors and containers that it has read
        self._open: list[Variable] = []
        self._copies_containers = trace.has_verdict(Verdict.COPY, tx)

    def __call__(self, variable: Variable) -> Node:
        variable = unwrap(variable)
        if len(self._open) == _DEEPEST or any(variable is other for other in self._open):
            return Refused(refusals.unsupported_value("a deeply nested container"))
        self._open.append(variable)
        try:
            return self._capture(variable)
        finally:
            self._open.pop()

    def call(
        self, function: Node, args: Iterable[Variable], kwargs: Mapping[str, Variable]
    ) -> Call:
        """Return the expression that calls `function` with these arguments as they are now."""
        return Call(function, [*map(self, args)], {n: self(item) for n, item in kwargs.items()})

    def _capture(self, variable: Variable) -> Node:
        if is_host(variable):
            if any(purity.has_changed(self.trace, [it], then) for it, then in variable.step.holds):
                variable.realize()
            self.copied += variable.step.holds
            if variable.step.is_iterator:  # a call that is left out would not use it up
                if variable.step in self.trace.part(_UsedUp):
                    variable.realize()
                self.trace.part(_UsedUp).add(variable.step)
            return variable.step
        if is_method(variable):
            if variable.after is not None:
                return Refused(refusals.unsupported_value("a method of super()"))
            return Attribute(self(variable.receiver), variable.method_name)
        value = real_value(variable)
        if variables.is_unrealized(variable) and not self._needs_copy(value):
            if pure_function(value) is None:
                return reference(self.trace, value, variable.source)
        elif arithmetic := variables.lazy_arithmetic(variable):
            function = Input(example=arithmetic[0], real=arithmetic[0])
            return self.call(function, arithmetic[1], {})
        variable = variable.realize()
        if is_a(variable, names.TensorVariable):
            return self._tensor(variable)
        if is_a(variable, names.SymNodeVariable):
            return tensor_copies.copy_number(self.trace, self.tx, variable)
        if is_a(variable, names.StringFormatVariable):
            return self._text(variable)
        return self._object(variable)

    def _text(self, variable: Variable) -> Node:
        """Capture a `StringFormatVariable`, which Dynamo has not tried to format."""
        template = Attribute(Literal(field(variable, "format_string")), "format")
        text = self.call(template, field(variable, "sym_args"), field(variable, "sym_kwargs"))
        try:
            if refusal_in(text) is None:
                try_out(text)
        except Exception:
            return Refused(refusals.cannot_format())
        return text

    def _needs_copy(self, value: object) -> bool:
        """Return whether an unrealized value from outside is better traced than handed over."""
        if self.purpose is Purpose.STATE:
            return False
        if isinstance(value, torch.Tensor):
            return not tensor_copies.why_not_copied(value, type(value))
        is_array = type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)
        return is_array or (self._copies_containers and isinstance(value, (*_MUTABLE, tuple)))

    def _tensor(self, variable: Variable) -> Node:
        trace, tx, fake = self.trace, self.tx, variables.fake_of(variable)
        is_array = is_a(variable, names.NumpyNdarrayVariable)
        obstacle = "" if is_array else tensor_copies.why_not_copied(fake, variable.python_type())
        real = trace.part(Outside).get(variable, [UNKNOWN])[0]
        if is_array and isinstance(real, sys.modules["numpy"].generic):
            # Dynamo takes a NumPy scalar for an array, which prints differently.
            return reference(trace, real, variable.source, is_live=False)
        if self.purpose is Purpose.STATE:
            is_outside = variable.as_proxy().node.graph is trace.output.tracers[0].graph
            if not is_outside or names.is_functorch_wrapped_tensor(fake):
                return Refused(refusals.unsupported_value("a tensor of a subgraph"))
            return Input(has_tensor=True, variable=variable)
        self.copied.append((variable, trace.now))
        if is_array and trace.region is not None:
            return Refused(refusals.inside("given a NumPy array in a subgraph"))
        if is_array:
            return tensor_copies.copy_array(trace, tx, variable)
        if obstacle:
            trace.spare_nodes.append(variable.as_proxy().node)
            if real is UNKNOWN:
                return Refused(refusals.unsupported_tensor(obstacle))
            return reference(trace, real, variable.source)
        if purity.is_dtensor(fake):
            # Cloning a DTensor of partial sums would reduce it, so only the local part is copied.
            local, *shape = (
                self(variable.call_method(tx, name, [], {}))
                for name in ("to_local", "size", "stride")
            )
            layout = (Input(real=part) for part in (fake.device_mesh, tuple(fake.placements)))
            return runtime_call("dtensor", local, *layout, *shape)
        copy = tensor_copies.copy_tensor(trace, tx, variable)
        is_number = is_a(variable, names.UnspecializedPythonVariable) and field(
            variable, "need_unwrap"
        )
        if is_number and not is_a(copy.variable, names.UnspecializedPythonVariable):
            return method_call(copy, "item")
        if self.purpose is not Purpose.READ and (copy.is_on_device or not fake.is_cpu):
            # CUDA graphs overwrite their outputs on the next step, and a handler may keep them.
            return (
                runtime_call("torch:clone", copy) if self._may_write else method_call(copy, "clone")
            )
        return copy

    def _object(self, variable: Variable) -> Node:
        kind, value = variables.python_type(variable), real_value(variable)
        is_outside = variable.source is not None and not variables.is_new(variable)
        if is_a(variable, names.ConstantVariable) and (is_plain_data(value) or not is_outside):
            return constant(value)
        if kind is None:
            return Refused(refusals.unsupported_value("an object"))
        keeps_identity = is_outside and self.purpose in (Purpose.CALL, Purpose.STATE)
        if keeps_identity and issubclass(kind, _MUTABLE) and not self._copies_containers:
            if (real := self.trace.part(Outside).real(variable)) is not UNKNOWN:
                return reference(self.trace, real, variable.source)
        if (copy := self._container(variable, kind)) is not None:
            return copy
        if issubclass(kind, BaseException) and not (is_outside and value is not UNKNOWN):
            return exceptions.rebuild(self.trace, variable, constant(kind), self)
        if variables.is_new(variable) and is_a(variable, names.UserDefinedObjectVariable):
            return self._instance(variable, kind)
        if value is UNKNOWN and variable.is_python_constant() and not variables.is_new(variable):
            value = variable.as_python_constant()
        if value is not UNKNOWN and pure_function(value) is None:
            if is_outside or is_a(variable, names.LoggingLoggerVariable):
                return reference(self.trace, value, variable.source)
        if is_plain_data(value) or isinstance(value, _IMMUTABLE) or _is_layout(value):
            return constant(value)
        return Refused(refusals.unsupported_value(kind.__name__))

    def _container(self, variable: Variable, kind: type) -> Node | None:
        self.copied += [(it, self.trace.now) for it in {variable, variables.builtin_part(variable)}]
        if kind is slice:
            return runtime_call("builtins.slice", *map(self, field(variable, "items")))
        if kind in _VIEWS and is_a(variable, names.DictViewVariable):
            return method_call(self(field(variable, "dv_dict")), _VIEWS[kind])
        if kind in (dict, collections.OrderedDict, collections.defaultdict):
            pairs = self._pairs(variable)
            if kind is collections.defaultdict:
                factory = self(field(variable, "default_factory"))
                return runtime_call("collections.defaultdict", factory, pairs)
            return pairs if kind is dict else runtime_call("collections.OrderedDict", pairs)
        is_named = issubclass(kind, tuple) and hasattr(kind, "_make")
        is_result = issubclass(kind, tuple) and kind.__module__ == "torch.return_types"
        if not (is_named or is_result or kind in (*TABLES, torch.Size)):
            return None
        items = Items(
            list if kind is list else tuple, [*map(self, variables.items_of(self.tx, variable))]
        )
        if kind is torch.Size:
            return runtime_call("size", *items.items)
        if kind is collections.deque:
            return runtime_call("collections.deque", items, self(field(variable, "maxlen")))
        if kind in (set, frozenset):
            return Call(constant(kind), [items])
        if is_named or is_result:
            maker = Input(example=kind, real=kind)
            return Call(Attribute(maker, "_make") if is_named else maker, [items])
        return items

    def _pairs(self, variable: Variable) -> Node:
        table = variables.builtin_part(variable)
        if not is_a(table, names.ConstDictVariable):
            return Refused(refusals.unsupported_value("a mapping"))
        variables.items_of(self.tx, table)  # for the guard on its keys
        return Pairs(
            [(self(key.vt), self(item)) for key, item in variables.entries_of(table).items()]
        )

    def _instance(self, variable: Variable, kind: type) -> Node:
        """Capture an instance of a Python class, whose only state is what Dynamo has seen."""
        base = next(base for base in kind.__mro__ if not base.__flags__ & _IS_HEAP_TYPE)
        fields = side_effects.stored_fields(self.trace.output, variable)
        attributes = Pairs(
            [
                (Literal(name), self(v))
                for name, v in fields.items()
                if not is_a(v, names.DeletedVariable)
            ]
        )
        parts = [constant(kind), attributes, Input(real=base)]
        if base in (dict, collections.OrderedDict):
            parts.append(self._pairs(variable))
        elif base in (list, set):
            contents = variables.items_of(self.tx, variables.builtin_part(variable))
            parts.append(Items(list, [*map(self, contents)]))
        elif base not in (object, types.SimpleNamespace):
            return Refused(refusals.unsupported_value(kind.__name__))
        if hasattr(kind, "__del__") or not _has_plain_constructor(kind, base):
            return Refused(refusals.unsupported_value(kind.__name__))
        return runtime_call("instance", *parts)


def _has_plain_constructor(kind: type, base: type) -> bool:
    """Return False for a class from an extension, which may keep hidden state."""
    makers = (vars(item).get("__new__") for item in kind.__mro__[: kind.__mro__.index(base)])
    return not any(isinstance(maker, types.BuiltinFunctionType) for maker in makers)


def is_plain_data(value: Any, depth: int = 2) -> bool:
    """Return whether a value is plain data, on which no operation runs code of the user's."""
    if type(value) in TABLES and depth:
        items = (*value, *value.values()) if type(value) is dict else value
        return all(is_plain_data(item, depth - 1) for item in items)
    return type(value) in _INERT


def _is_layout(value: object) -> bool:
    """Return whether this is a DTensor's mesh or placement, which its guard covers."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, (module.DeviceMesh, module.Placement))
