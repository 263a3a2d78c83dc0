"""Find what a deferred call could look at through an object that it is handed."""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
from dataclasses import dataclass, field
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from compile_safe_log._policy import bytecode
from compile_safe_log._policy.raising import handlers_of

_LIMIT = 200_000
_ATOMS = frozenset({str, bytes, int, float, bool, complex, type(None)})
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
# The methods through which logging calls into an object of the user's.
_HOOKS = ("__str__", "__repr__", "__format__", "filter", "format", "process", "emit")
# Their functions read no state of the user's, except through their arguments.
_LIBRARIES = ("torch", "numpy", "compile_safe_log")


@dataclass
class Reach:
    objects: dict[int, object] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)  # the globals that its functions mention
    tensors: list[Any] = field(default_factory=list)
    is_complete: bool = True


def reach_of(root: object, tensor_type: type) -> Reach:
    reach = Reach()
    queue = [root]
    while queue:
        item = queue.pop()
        if type(item) in _ATOMS or id(item) in reach.objects:
            continue
        if len(reach.objects) == _LIMIT:
            reach.is_complete = False
            break
        reach.objects[id(item)] = item
        if issubclass(type(item), tensor_type):
            reach.tensors.append(item)
        else:
            queue += _children(item, reach)
    return reach


def _is_library(module_name: object) -> bool:
    return bytecode.is_stdlib(module_name) or str(module_name).split(".")[0] in _LIBRARIES


def _children(item: Any, reach: Reach) -> list[object]:
    kind: Any = type(item)
    if issubclass(kind, ModuleType):
        return []
    if issubclass(kind, logging.Logger):
        # Not the handlers' own state: one that keeps records would reach all that was ever logged.
        handlers = handlers_of(item)
        parts = [part for h in handlers for part in (type(h), h.filters, h.formatter)]
        return [item.filters, *parts]
    if issubclass(kind, type):
        bases = [base for base in item.__mro__ if not _is_library(base.__module__)]
        return [vars(base).get(name) for base in bases for name in _HOOKS]
    if kind is FunctionType:
        if _is_library(item.__globals__.get("__name__")):
            return [vars(item).get("__wrapped__")]
        mentioned = bytecode.names_in(item.__code__)
        reach.names |= mentioned
        return [*(item.__closure__ or ()), *map(item.__globals__.get, mentioned)]
    if kind is CellType:
        with contextlib.suppress(ValueError):
            return [item.cell_contents]
        return []
    if kind is MethodType:
        return [item.__self__, item.__func__]
    children: list[object] = [kind]
    if issubclass(kind, functools.partial):
        children += [item.func, item.args, item.keywords]
    elif issubclass(kind, dict):
        children += [*dict.keys(item), *dict.values(item)]
    for base in _SEQUENCES:
        if issubclass(kind, base):
            children += base.__iter__(item)
    with contextlib.suppress(AttributeError):
        children.append(object.__getattribute__(item, "__dict__"))
    for slot in _slots(kind):
        with contextlib.suppress(AttributeError):
            children.append(slot.__get__(item))
    return children


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> list[MemberDescriptorType]:
    members = (vars(base).values() for base in kind.__mro__ if "__slots__" in vars(base))
    return [slot for values in members for slot in values if type(slot) is MemberDescriptorType]
