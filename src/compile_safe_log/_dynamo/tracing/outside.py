"""The objects from outside the frame that Dynamo has looked into, in any graph or subgraph."""

from __future__ import annotations

import collections
import gc
from collections.abc import Iterable
from types import MappingProxyType
from typing import Any, NamedTuple

from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.protocols import Source, Variable
from compile_safe_log._dynamo.internals.variables import builtin_part, is_a, last_name
from compile_safe_log._dynamo.tracing.guards import guard_together
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._plan.nodes import UNKNOWN

_VIEWS: tuple[type, ...] = MappingProxyType, type({}.keys()), type({}.values()), type({}.items())


class Seen(NamedTuple):
    """An object, and where Dynamo first found it."""

    real: Any
    source: Source


class Outside(dict[Variable, Seen]):
    """Each such object, by its variable."""

    def real(self, variable: Variable) -> Any:
        """Return the object behind a variable, or behind the part of one that holds its items."""
        wholes = (item for whole, item in self.items() if builtin_part(whole) is variable)
        found = self.get(variable) or next(wholes, None)
        return UNKNOWN if found is None else found.real

    def routes(self) -> collections.Counter[int]:
        """Count, by the id of a container, the objects through which its items can be read."""
        objects = {id(item.real): item.real for item in self.values()}
        found = collections.Counter(objects.keys())
        for real in objects.values():
            found.update(map(id, gc.get_referents(real) if type(real) in _VIEWS else []))
            found.update([id(fields)] if (fields := namespace_of(real)) is not None else [])
        return found


def namespace_of(real: object) -> Any:
    """Return an object's `__dict__`, or None, with no code of the user's run."""
    try:
        return object.__getattribute__(real, "__dict__")
    except AttributeError:
        return None


def is_dynamos_own(source: Source) -> bool:
    """Return whether this is a container that Dynamo reads to find an attribute or a default."""
    return (name := last_name(source)) in names.MODULE_FIELDS or name.startswith("__")


def guard_apart(trace: Trace, changed: Iterable[Seen], *, only_arguments: bool) -> None:
    """Compile again if one of these objects turns out to be another that Dynamo has read."""
    by_type = collections.defaultdict(list)
    for item in trace.part(Outside).values():
        by_type[type(item.real)].append(item)
    for real, source in changed:
        is_any = not only_arguments or is_a(source, names.LocalSource)
        others = [
            other.source
            for other in by_type[type(real)]
            if other.real is not real and not is_dynamos_own(other.source)
            if is_any or is_a(other.source, names.LocalSource)
        ]
        if others and source is not None:
            claim = "an object that is changed is not another that is read"
            guard_together(trace, [source, *others], claim, lambda it, *r: id(it) not in map(id, r))
