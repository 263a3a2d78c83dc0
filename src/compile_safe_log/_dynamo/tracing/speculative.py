"""Variables that bet on being used for logging only.

Dynamo realises a lazy variable before it does anything with it but pass it on. So these are lazy
variables, and being realised is how they learn that the bet is lost.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.lazy import LazyVariableTracker

from compile_safe_log._plan.nodes import Site, Step, upstream

if TYPE_CHECKING:
    from compile_safe_log._dynamo.tracing.trace import Trace
    from compile_safe_log._policy.callees import Callee


class Speculative(LazyVariableTracker):  # type: ignore[misc]
    _nonvar_fields = frozenset(
        {"trace", "step", "site", "callee", "look_up", *LazyVariableTracker._nonvar_fields}
    )

    def __init__(self, trace: Trace) -> None:
        VariableTracker.__init__(self)
        self.trace = trace

    def is_realized(self) -> bool:
        return False

    def unwrap(self) -> Any:
        return self

    def clone(self, **changes: Any) -> Any:
        return self.realize().clone(**changes)

    def peek_value(self) -> Any:
        return self.realize().as_python_constant()

    def peek_type(self) -> Any:
        return object  # Dynamo asks this of a first argument, only to learn if it is a Module

    def set_name_hint(self, name: str) -> None:
        pass

    def set_source_location(self, location: object) -> None:
        self.source_location = location

    def with_source_location(self, location: object) -> Speculative:
        self.source_location = location
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    __str__ = __repr__


class HostValue(Speculative):
    """A value, such as `loss.item()` or an f-string, that is computed when the plan runs."""

    def __init__(self, trace: Trace, step: Step) -> None:
        super().__init__(trace)
        self.step = step

    def realize(self) -> NoReturn:
        steps = [slot for slot in upstream([self.step]) if isinstance(slot, Step)]
        self.trace.deny(step.site for step in steps)


class MethodReference(Speculative):
    """A method that has been looked up, but not yet by Dynamo, in case the call is ours."""

    def __init__(
        self,
        trace: Trace,
        receiver: Any,
        method_name: str,
        callee: Callee | None,
        look_up: Callable[[], Any],
        site: Site | None,
    ) -> None:
        """`site` is given if Dynamo's look-up could fail, and so cannot be done just anywhere."""
        super().__init__(trace)
        self.receiver = receiver
        self.method_name = method_name
        self.callee = callee
        self.look_up = look_up
        self.site = site
        self.resolved: Any = None

    def resolve(self) -> Any:
        if self.resolved is None:
            self.resolved = self.look_up().realize()
            self.source = self.resolved.source
        return self.resolved

    def realize(self) -> Any:
        if self.resolved is None and self.site is not None:
            self.trace.deny([self.site])
        return self.resolve()

    def is_realized(self) -> bool:
        return self.resolved is not None

    def unwrap(self) -> Any:
        return self if self.resolved is None else self.resolved
