"""Seam: one attempt at tracing a frame. No fault of the package gets past it.

If our code fails, or Dynamo or the backend fails on a trace that we have changed, the frame is
traced again without the package. What goes wrong then is the user's or PyTorch's, and is raised.
"""

from __future__ import annotations

import os
import traceback
from typing import Any, NoReturn

from compile_safe_log import _decisions, _state
from compile_safe_log._dynamo.failures import run_ahead
from compile_safe_log._dynamo.internals import names, translators
from compile_safe_log._dynamo.internals.patches import Original, Patches
from compile_safe_log._dynamo.internals.protocols import Translator
from compile_safe_log._dynamo.log_calls.deferral import DeferredResultError
from compile_safe_log._dynamo.seams import compilation
from compile_safe_log._dynamo.tracing.trace import (
    Trace,
    begin_trace,
    end_trace,
    memory_of,
    start_again,
    trace_of,
)
from compile_safe_log._dynamo.tracing.verdicts import History, Memory, Stage
from compile_safe_log._plan.stand_ins import original_name
from compile_safe_log._settings.mode_rules import STRICT, is_strict
from compile_safe_log._settings.values import SettingError

_BREAKS = names.Unsupported, names.UserError, names.StepUnsupported, names.SkipFrame


def patch(patches: Patches) -> None:
    patches.wrap(names.RUN, _attempt)


def recover(error: Exception, original: Original) -> Any:
    """Deal with an error that left a seam, and did not come from the function that it wraps."""
    if isinstance(
        error, (names.TorchDynamoException, SettingError)
    ):  # how Dynamo is told what to do
        raise error
    root = translators.current_root()
    if root is not None and (trace := trace_of(root.output)) is not None:
        trace.memory.error, trace.memory.is_our_error = error, True
        trace.restart()
    if is_strict():
        raise error
    _report(error, "a frame")
    return original.result if original.is_done else original()


def _attempt(original: Original, root: Translator) -> None:
    memory = memory_of(root)
    now = compilation.current.get()
    trace = begin_trace(root, History() if now is None else now.history)
    if trace is not None:
        is_ahead_of_time = now is None and "compilation" in _state.seams
        trace.is_saved = is_ahead_of_time or translators.has_package(root.output)
        trace.has_guards = not trace.is_saved and now is not None and now.keeps_every_guard
    try:
        original()
    except Exception as error:
        if trace is not None:
            _after_failure(root, trace, error)
        elif memory.error is not None and isinstance(error, _BREAKS):
            _conclude(root, memory)
        raise
    else:
        if trace is not None and memory.stage is Stage.WITHOUT_PLAN:
            memory.is_our_error = True
            _retry(root, Stage.OFF)
        if memory.error is not None:
            _conclude(root, memory)
    finally:
        end_trace(root.output)


def _after_failure(root: Translator, trace: Trace, error: Exception) -> None:
    """Trace again if that may help. Return if the error is to be raised as it is."""
    memory = trace.memory
    if memory.is_our_error:
        _retry(root, Stage.OFF)
    if trace.is_restarting:  # whatever Dynamo has made of our own exception
        start_again(root)
    if (
        isinstance(error, (*_BREAKS, names.SpeculationRestartAnalysis))
        and trace.has_doubt
        and not trace.has_logged
    ):
        memory.restarted_before_any_log_call = True  # with no guess, it would have broken earlier
        start_again(root)
    is_clear = isinstance(error, (names.RestartAnalysis, names.BackendCompilerFailed))
    if not is_clear and not (trace.is_one_graph and isinstance(error, names.TorchDynamoException)):
        if run_ahead.blame_error(trace, error):
            start_again(root)
    if isinstance(error, (*_BREAKS, names.RestartAnalysis, DeferredResultError)):
        _explain(trace, error)
        return
    if not (trace.has_logged or trace.steps):
        return
    if isinstance(error, names.BackendCompilerFailed) and trace.has_own_nodes:
        memory.error = error
        _retry(root, Stage.WITHOUT_PLAN)
    is_users = isinstance(
        error,
        (names.TorchRuntimeError, names.BackendCompilerFailed, names.UncapturedHigherOrderOpError),
    )
    if is_users and (trace.is_one_graph or isinstance(error, names.UncapturedHigherOrderOpError)):
        _explain(trace, error)
        return
    # Even an error of the user's is better met without us: the calls before it are then made.
    memory.error = None if is_users else error
    _retry(root, Stage.OFF)


def _retry(root: Translator, stage: Stage) -> NoReturn:
    memory = memory_of(root)
    memory.stage = stage
    if memory.is_our_error and memory.error is not None and is_strict():
        raise memory.error
    start_again(root)


def _conclude(root: Translator, memory: Memory) -> None:
    """Report our fault, now that the frame has been traced without it."""
    error, memory.error = memory.error, None
    assert error is not None
    if is_strict():
        raise error
    code = root.f_code
    cause = _report(
        error, f"{original_name(code.co_name)} ({code.co_filename}:{code.co_firstlineno})"
    )
    _decisions.publish_fault(cause)


def _explain(trace: Trace, error: Exception) -> None:
    """Add our reason to what `fullgraph=True` shows."""
    if (refusal := trace.refusal_behind_break) is not None and error.args:
        note = f"compile_safe_log left this call to PyTorch: {refusal.why}. {refusal.advice}"
        error.args = (f"{error.args[0]}\n\n{note}\n", *error.args[1:])


def _report(error: Exception, frame: str) -> str:
    error = getattr(error, "inner_exception", error)
    first_line = str(error).strip().partition("\n")[0]
    cause = f"{type(error).__name__}: {first_line}"
    places = [
        f"{os.path.basename(at.filename)}:{at.lineno}"
        for at in traceback.extract_tb(error.__traceback__)
    ]
    _state.report_once(
        (type(error).__name__, *places[-1:]),
        f"compile_safe_log failed on {frame}, which is compiled without it, so its log calls may "
        f"break the graph. Cause, at {''.join(places[-1:])}: {cause}. Other frames with this cause "
        f"are listed by the graph-break counter. {STRICT}=1 gives a traceback for a bug report.",
    )
    return cause
