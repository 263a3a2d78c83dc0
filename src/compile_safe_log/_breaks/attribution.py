"""Turn a break as Dynamo raised it into a row of the report: whose line, and is it logging?"""

from __future__ import annotations

import functools
import linecache
import os
import re
import sys
import sysconfig

from compile_safe_log._breaks.entries import IN_ARGUMENTS, IN_TEST, NOT_HANDLED, GraphBreak
from compile_safe_log._breaks.source_lines import (
    is_a_check,
    is_a_meter,
    part_around_log_call,
    part_of_log_call,
    way_to_defer,
)
from compile_safe_log._decisions import BRANCH
from compile_safe_log._dynamo.counting.events import Interruption, Position
from compile_safe_log._install import is_installed
from compile_safe_log._policy.modes import leaves_all_native
from compile_safe_log._settings.mode_rules import CHECKS, METERS, MODE, current_rules

_ADVICE = {
    IN_ARGUMENTS: (
        'Pass the tensor itself, as in log.info("loss %s", loss), and keep the call in defer or '
        "drop mode."
    ),
    IN_TEST: "Test a tensor of one element, or a number that is read from one.",
    NOT_HANDLED: (
        "Move the call into a function decorated with @compile_safe_log.deferred. "
        "`compile-safe-log doctor` shows what is active."
    ),
}
_ADVICE_FOR_CHECK = (
    f"Set {MODE}={CHECKS}=defer. The check then costs no graph, and eager code does the step "
    "again if it fails."
)
_ADVICE_FOR_METER = (
    f"Set {MODE}={METERS}=defer. A number that is only kept or returned is then read after the "
    "graph, and costs no break and no guard."
)
_CHECKPOINT_FLAG = "skip_fwd_side_effects_in_bwd_under_checkpoint"
_ADVICE_FOR_CHECKPOINT = (
    f"Set torch._dynamo.config.{_CHECKPOINT_FLAG} = True, if this write need not be made again "
    "when the backward pass recomputes the checkpoint."
)
_WRITES_OUTSIDE = re.compile(r"Unsafe side effect|Mutating a variable not in the current scope")
_READS_NUMBERS = re.compile(r"Tensor\.item|tolist")
_READS_DATA = re.compile(r"data.dependent|Tensor\.item|generic_jump", re.IGNORECASE)
_LOGGER_REASON = re.compile(r"Logger (method )?not supported")


def attribute(interruption: Interruption, callers: tuple[Position, ...]) -> GraphBreak:
    if not any(_is_user_file(at.filename) for at in interruption.stack):
        # After a break at `log.info("%s", tensor)`, Dynamo compiles Logger.info as a frame of its
        # own, and breaks again. So it does in PyTorch's Python code. It is the caller's break.
        caller = [at for at in callers if _is_user_file(at.filename)][-1:]
        interruption = interruption._replace(stack=(*caller, *interruption.stack))
    at = ([at for at in interruption.stack if _is_user_file(at.filename)] or interruption.stack)[-1]
    why, advice = _explain(interruption, at)
    decision = interruption.decision
    advice = advice if why else _way_to_widen(interruption, at)
    return GraphBreak(
        filename=at.filename,
        lineno=at.lineno,
        function=at.function,
        source=linecache.getline(at.filename, at.lineno).strip(),
        reason=interruption.reason,
        is_logging=bool(why) and not (decision and decision.callee == BRANCH),
        why=why,
        advice=advice,
    )


def is_for_logging(at: Position | None) -> bool:
    """Whether the line whose guard failed exists only for a log call."""
    return at is not None and bool(part_of_log_call(at, "") or part_around_log_call(at))


def advice_for_guard(at: Position | None) -> str:
    """Return the rule that would do away with a guard that has failed at this place, or ""."""
    return _ADVICE_FOR_METER if at is not None and is_a_meter(at) and _is_off(METERS) else ""


def _way_to_widen(interruption: Interruption, at: Position) -> str:
    """Return the setting that would remove a break that is left alone by default, or ""."""
    reason = interruption.reason.partition("\n")[0]
    if interruption.is_in_checkpoint and _WRITES_OUTSIDE.search(reason):
        has_flag = hasattr(sys.modules["torch._dynamo.config"], _CHECKPOINT_FLAG)
        return _ADVICE_FOR_CHECKPOINT if has_flag else ""
    if _READS_DATA.search(reason) and is_a_check(at) and _is_off(CHECKS):
        return _ADVICE_FOR_CHECK
    if line := way_to_defer(at):
        return f"If this only writes, {line}. It is then made after the graph."
    return advice_for_guard(at) if _READS_NUMBERS.search(reason) else ""


def _is_off(rule: str) -> bool:
    return current_rules().by_name.get(rule) != "defer"


def _explain(interruption: Interruption, line: Position) -> tuple[str, str]:
    """Why a logging break happened and what to do about it; for other breaks, nothing."""
    stack, reason, decision, _ = interruption
    if decision is not None:
        return decision.why or "the call was left to PyTorch", decision.advice
    part = next(filter(None, (part_of_log_call(at, reason) for at in stack)), None)
    part = part or part_around_log_call(line)
    if part is None and not _LOGGER_REASON.search(reason.partition("\n")[0]):
        return "", ""
    # In these two states the package never looks at a call, so it publishes no decision.
    if not is_installed():
        return "compile_safe_log is uninstalled", "Call compile_safe_log.install()."
    if leaves_all_native(current_rules()):
        return f"{MODE} says native", "Change it to defer."
    why = {"argument": IN_ARGUMENTS, "test": IN_TEST}.get(part or "", NOT_HANDLED)
    return why, _ADVICE[why]


@functools.cache
def _is_user_file(filename: str) -> bool:
    """Anything but PyTorch, the standard library and this package. Model libraries count."""
    if filename.startswith("<frozen "):
        return False
    path = os.path.realpath(filename)
    if any(path.startswith(_folder(name)) for name in ("torch", "compile_safe_log")):
        return False
    stdlib = os.path.realpath(sysconfig.get_path("stdlib")) + os.sep
    return not path.startswith(stdlib) or "-packages" in path[len(stdlib) :]


def _folder(package: str) -> str:
    return os.path.realpath(sys.modules[package].__path__[0]) + os.sep
