"""Variables for values that are taken to be for logging only, until the program shows otherwise.

Dynamo realizes a lazy variable before it does anything with it but pass it on. So these are lazy
variables, and being realized is how they learn that the program uses them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, TypeGuard

from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.protocols import Translator, Variable
from compile_safe_log._dynamo.internals.variables import is_a, real_value, unwrap
from compile_safe_log._dynamo.tracing.call_stack import place_of
from compile_safe_log._dynamo.tracing.steps import Step, ingredients
from compile_safe_log._dynamo.tracing.trace import Trace, site_of
from compile_safe_log._dynamo.tracing.verdicts import Site, Verdict
from compile_safe_log._plan.nodes import UNKNOWN
from compile_safe_log._policy.leaves import family_of


class Speculative(names.LazyVariableTracker):  # type: ignore[misc]
    _nonvar_fields = frozenset(
        {"trace", "step", "site", "look_up", *names.LazyVariableTracker._nonvar_fields}
    )

    def __init__(self, trace: Trace) -> None:
        names.VariableTracker.__init__(self)
        self.trace = trace

    def is_realized(self) -> bool:
        return False

    def unwrap(self) -> Any:
        return self

    def clone(self, **changes: Any) -> Any:
        return self.realize().clone(**changes)

    def peek_value(self) -> Any:
        return self.realize().as_python_constant()

    def peek_type(self) -> type:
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
        """Trace again, and leave this value to Dynamo, because the program uses it."""
        self.trace.deny(ingredients(self.step))

    def lazy_isinstance(self, kind: type) -> bool:
        """Answer the two questions that Dynamo asks of whatever it stores or loads."""
        return kind not in (names.DeletedVariable, names.RemovableHandleVariable) and self.realize()


class MethodReference(Speculative):
    """A method that has been looked up, but not yet by Dynamo, in case the call is ours."""

    def __init__(
        self,
        trace: Trace,
        receiver: Variable,
        method_name: str,
        look_up: Callable[[], Variable],
        site: Site | None,
        after: type | None = None,
    ) -> None:
        """`site` is given if Dynamo's look-up could fail, and so cannot be done just anywhere.

        `after` is the class in which `super()` was called, if it was.
        """
        super().__init__(trace)
        self.receiver = receiver
        self.method_name = method_name
        self.look_up = look_up
        self.site = site
        self.after = after
        self.resolved: Variable | None = None

    def resolve(self) -> Variable:
        """Have Dynamo look the method up."""
        if self.resolved is None:
            self.resolved = self.look_up().realize()
            self.source = self.resolved.source
        return self.resolved

    def realize(self) -> Variable:
        if self.resolved is None and self.site is not None:
            self.trace.restart_with(Verdict.USED, [self.site])
        return self.resolve()

    def is_realized(self) -> bool:
        return self.resolved is not None

    def unwrap(self) -> Any:
        return self if self.resolved is None else self.resolved


def is_host(variable: object) -> TypeGuard[HostValue]:
    """Return whether this is a value that the plan computes."""
    return type(variable) is HostValue


def is_method(variable: object) -> TypeGuard[MethodReference]:
    """Return whether this is a method that Dynamo has not looked up itself."""
    return type(variable) is MethodReference


def record(trace: Trace, tx: Translator, step: Step) -> HostValue:
    """Add a step to the plan, at the place that is being traced."""
    step.site, step.region, step.position = site_of(tx), trace.region, trace.position
    step.path = step.path or place_of(tx)
    if trace.condition is not None:
        step.conditions.append(trace.condition)
    trace.steps.append(step)
    return HostValue(trace, step)


def receiver_value(variable: Variable) -> Any:
    """Return the logger, or the like, that a variable stands for. UNKNOWN if it is none."""
    value = variable.step.example if is_host(variable) else real_value(variable)
    return value if value is not UNKNOWN and family_of(value) else UNKNOWN


def constant_value(variable: Variable) -> Any:
    """Return the value of a constant, which is guarded from now on, or UNKNOWN."""
    if is_a(unwrap(variable), Speculative) or not variable.realize().is_python_constant():
        return UNKNOWN
    return variable.as_python_constant()
