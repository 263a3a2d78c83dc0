"""Do a step again in eager code, because its graph raised or ran ahead of a test that was true."""

from __future__ import annotations

import contextlib
import functools
import inspect
import marshal
import random
import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch

from compile_safe_log import _decisions, _late, _state
from compile_safe_log._dynamo.devices import hardware, transfers
from compile_safe_log._dynamo.internals import names
from compile_safe_log._plan import owed
from compile_safe_log._plan.stand_ins import Scope, callers_of, original_name
from compile_safe_log._plan.text import load_function

# An arm backs off at its fourth time, and one time is forgiven for every twenty runs.
_MOST_TIMES = 3.5
_RUNS_TO_FORGIVE = 20
_CALLERS_SHOWN = 8  # as far as a `stacklevel` is likely to reach
_OP_ERRORS = RuntimeError, IndexError, ValueError, ArithmeticError, AssertionError, TypeError
_OP_MODULES = "builtins", "torch", "torch._C"


class Arm(NamedTuple):
    """The place of a branch whose rare arm is not in the graph."""

    filename: str
    line: int
    function: str
    may_back_off: bool


class Failure(NamedTuple):
    """What a watched graph returns in the place of raising."""

    errors: list[BaseException]  # the one to raise, if the step cannot be done again
    report: str = ""  # else its traceback, as text that keeps no tensor alive
    is_the_programs: bool | None = None  # whether the graph's ops fail uncompiled too, if tried


def _failure_of(error: BaseException, can_run_again: bool) -> Failure | None:
    """Return what to make of an exception from a graph, or None if it is no failure."""
    kind = type(error)
    if kind.__module__ == "torch.utils.checkpoint":  # which ends a recomputation this way
        return None
    is_an_ops = isinstance(error, _OP_ERRORS) and kind.__module__ in _OP_MODULES
    if not can_run_again or not is_an_ops or kind.__name__ == "AcceleratorError":
        return Failure([error])
    return Failure([], "".join(traceback.format_exception(error)))


def watched(compiled: Any, can_run_again: bool, uncompiled: Any = None) -> Callable[..., Any]:
    """Return a graph's function that gives a `Failure` in the place of raising.

    Where eager code may succeed for reasons of its own, `uncompiled` tells whose fault it was.
    """

    def run(*inputs: Any) -> Any:
        try:
            return compiled(*inputs)
        except BaseException as error:
            if (failure := _failure_of(error, can_run_again)) is None:
                raise
        if failure.errors or uncompiled is None:
            return failure
        try:
            torch.fx.Interpreter(uncompiled).run(*inputs)
        except Exception as error:
            if _failure_of(error, can_run_again=False) is None:
                raise
            return failure._replace(is_the_programs=True)
        return failure._replace(is_the_programs=False)

    names.skip_code(run.__code__)
    return functools.update_wrapper(run, compiled, updated=())


def after_failure(failure: Failure, calls: owed.Owed, values: list[Any]) -> None:
    """Raise a graph's error after what can be done for its calls. Return if it can run again."""
    _late.flush_briefly()
    if failure.errors:
        try:
            owed.settle(calls, values, failure.errors[0])
        finally:
            raise failure.errors.pop()


class State:
    """What a graph may change besides tensors: the random generators, gradients and autocast."""

    def __init__(self, gpus: Sequence[torch.device]) -> None:
        self._python, self._cpu = random.getstate(), torch.get_rng_state()
        gpus = [] if hardware.is_capturing() else [gpu for gpu in gpus if gpu.type != "cpu"]
        self._gpus = {gpu: torch.get_device_module(gpu).get_rng_state(gpu) for gpu in gpus}
        self._has_gradients = torch.is_grad_enabled()
        self._autocast = [
            (kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
            for kind in {"cpu", *(gpu.type for gpu in gpus)}
        ]
        self._nesting = _autocast_nesting()

    @staticmethod
    def save(gpus: Sequence[torch.device]) -> State:
        """Return the state as it is now."""
        return State(gpus)

    def restore(self) -> None:
        """Put it all back."""
        random.setstate(self._python)
        torch.set_rng_state(self._cpu)
        for gpu, state in self._gpus.items():
            torch.get_device_module(gpu).set_rng_state(state, gpu)
        torch.set_grad_enabled(self._has_gradients)
        for kind, is_enabled, dtype in self._autocast:
            torch.set_autocast_enabled(kind, is_enabled)
            torch.set_autocast_dtype(kind, dtype)
        while _autocast_nesting() > self._nesting:
            if not torch.autocast_decrement_nesting():
                torch.clear_autocast_cache()


class SecondRun:
    """One version of a compiled frame, and how often each of its rare arms has been taken."""

    def __init__(
        self,
        code: CodeType | bytes,
        scope: Scope,
        tests: str,
        arms: Sequence[Arm],
        on_device: Sequence[int],
    ) -> None:
        """`on_device` are the places of the tests' inputs that are on a GPU.

        Saved code holds these arguments, with `code` marshalled, so they must stay as they are.
        """
        self._copy = marshal.loads(code) if isinstance(code, bytes) else None
        # The code holds its compiled versions, and Python collects no cycle through code.
        self._code: Callable[[], Any] = weakref.ref(self._copy or code)
        self._scope, self._tests, self._arms, self._on_device = scope, tests, arms, on_device
        self._compute_tests = load_function(tests)
        self._runs = 0
        self._times: dict[Arm, tuple[float, int]] = {}  # each with the run that last took it
        self._frequent: set[tuple[str, int]] = set()
        self._checkpoints = weakref.WeakSet[object]()  # each by the hook that unpacks its tensors

    def __reduce__(self) -> tuple[Any, ...]:
        code = marshal.dumps(self._code())
        return SecondRun, (code, self._scope, self._tests, self._arms, self._on_device)

    def first_arm(self, values: list[Any]) -> Arm | None:
        """Return the first rare arm that eager code would take on this step, if there is one."""
        self._runs += 1
        if self._on_device:
            transfers.bring_numbers(values, self._on_device)
        try:
            outcomes = self._compute_tests(*values)
        except Exception:  # eager code will raise this in its place, or not get there
            return self._arms[0]
        return self._arms[outcomes.index(True)] if True in outcomes else None

    def is_still_worthwhile(self, _: object) -> bool:
        """Return False once an arm is taken often. This is the guard of the version.

        A recomputation must use the code of its forward pass, so the answer does not change while
        a `checkpoint` that ran this version is alive.
        """
        if self._frequent and not self._checkpoints:
            _state.frequent_arms.update(self._frequent)
            return False
        if (hooks := names.saved_tensor_hooks(False)) is not None:
            with contextlib.suppress(TypeError):  # only a hook of the user's may not be a function
                self._checkpoints.add(hooks[1])
        return True

    def run_again(self, cause: Arm | Failure, state: State | None, values: list[Any]) -> Any:
        """Return what the frame's own code gives. `values` are its arguments, then its cells."""
        code = self._code()
        _late.flush()  # eager code logs at once
        if state is not None:
            state.restore()
        self._count(cause, code)
        if isinstance(cause, Failure) and cause.is_the_programs is False:
            _blame_the_compiler(code, cause)
        eager = _bind(code, self._scope.namespace(), values)
        callers = [*callers_of(sys._getframe(), _CALLERS_SHOWN), eager]
        try:
            result = callers[0](*callers[1:])
        except BaseException as error:
            for _ in callers:  # leave out this frame and the stand-ins
                error.__traceback__ = getattr(error.__traceback__, "tb_next", None)
            raise
        if isinstance(cause, Failure) and cause.is_the_programs is None:
            _blame_the_compiler(code, cause)
        return result

    def _count(self, cause: Arm | Failure, code: CodeType) -> None:
        if isinstance(cause, Failure):
            where = code.co_filename, code.co_firstlineno, original_name(code.co_name)
            _decisions.publish_second_run(*where, "its graph raised")
            return
        _decisions.publish_second_run(*cause[:3], "it took a rare arm")
        times, last = self._times.get(cause, (0, 0))
        times = max(0, times - (self._runs - last) / _RUNS_TO_FORGIVE) + 1
        self._times[cause] = times, self._runs
        if times > _MOST_TIMES and cause.may_back_off:
            self._frequent.add(cause[:2])
        elif times > _MOST_TIMES:
            message = (
                f"The branch at {cause.filename}:{cause.line} is taken often, and each such step "
                "runs the graph and then eager code. It cannot break the graph instead. Allow "
                "breaks, or write what its arm does with torch.where or torch.cond."
            )
            _state.report_once(message, message)


def _bind(code: CodeType, namespace: dict[str, Any], values: list[Any]) -> Callable[[], Any]:
    """Return a call of the code, under the name that eager code has, that adds no frame."""
    parameters, star, double_star = inspect.getargs(code)
    order = [*parameters, *filter(None, [star, double_star])]
    given = dict(zip(order, values, strict=False))
    args = [*map(given.get, parameters[: code.co_argcount]), *given.get(star or "", ())]
    kwargs = {name: given[name] for name in parameters[code.co_argcount :]}
    if (name := original_name(code.co_name)) != code.co_name:
        code = code.replace(co_name=name)
    function = FunctionType(code, namespace, closure=tuple(values[len(order) :]))
    return functools.partial(function, *args, **kwargs, **given.get(double_star or "", {}))


def _blame_the_compiler(code: CodeType, failure: Failure) -> None:
    _state.log.error(
        "The compiled graph of %s (%s:%d) raised, so eager code did this step. Unless your code "
        "caught the same error there, the cause is a fault of the compiler or a lack of memory. "
        "The graph's error:\n%s",
        *(original_name(code.co_name), code.co_filename, code.co_firstlineno, failure.report),
    )


def _autocast_nesting() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
