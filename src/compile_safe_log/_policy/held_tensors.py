"""Find the tensors that a deferred call could read through an object that it is handed."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from compile_safe_log._policy import bytecode, leaves

_MOST_OBJECTS = 200_000
_ATOMS = frozenset({str, bytes, int, float, bool, complex, type(None)})
# Their functions read no state of the user's, except through their arguments.
_LIBRARIES = frozenset({"torch", "numpy", "compile_safe_log", *sys.stdlib_module_names})


def tensors_held_by(roots: Iterable[object], tensor_type: type) -> list[Any] | None:
    """Return the tensors that objects lead to, or None if there is too much to look at."""
    tensors, seen, queue = [], set[int](), list(roots)
    while queue:
        item: Any = queue.pop()
        kind = type(item)
        if kind in _ATOMS or id(item) in seen:
            continue
        if len(seen) == _MOST_OBJECTS:
            return None
        seen.add(id(item))
        if issubclass(kind, tensor_type):
            tensors.append(item)
            queue.append(item.grad if item.is_leaf else None)
        elif kind is FunctionType:
            queue += read_by(item)
        elif issubclass(kind, type):
            queue += [getattr(item, name, None) for name in bytecode.PRINTERS]
        elif not issubclass(kind, ModuleType) and not _is_writer(item):
            # Not into a logger: a handler that keeps its records holds all that was ever logged.
            queue += gc.get_referents(item)
    return tensors


def _is_writer(item: object) -> bool:
    family = leaves.family_of(item)
    return family is not None and not family.is_base_class


def read_by(function: FunctionType) -> list[object]:
    """Return the objects that a function can reach without its arguments."""
    if str(function.__globals__.get("__name__")).partition(".")[0] in _LIBRARIES:
        return [vars(function).get("__wrapped__")]
    names = bytecode.names_in(function.__code__)
    found = [function.__globals__.get(name) for name in names]
    modules = [vars(module) for module in found if type(module) is ModuleType]
    own = [fields for fields in modules if fields["__name__"].partition(".")[0] not in _LIBRARIES]
    members = (fields.get(name) for fields in own for name in names)
    cells = gc.get_referents(*function.__closure__ or ())
    return [*cells, function.__defaults__, *found, *members]
