"""The rule `hidden=defer`: `is_compiling()` is false for a branch that only logs."""

from __future__ import annotations

import torch

from compile_safe_log._dynamo.guessing import guess
from compile_safe_log._dynamo.guessing.evidence import Evidence
from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.protocols import Translator, Variable
from compile_safe_log._dynamo.internals.variables import real_value
from compile_safe_log._dynamo.tracing.speculative import HostValue, record
from compile_safe_log._dynamo.tracing.steps import Step, ingredients
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._plan.nodes import Literal
from compile_safe_log._settings.mode_rules import HIDDEN

_QUESTIONS = torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling, *names.IS_COMPILING


class _Answers(set[Step]):
    """The steps that stand for `is_compiling()`."""


def is_behind(trace: Trace, test: Step) -> bool:
    """Return whether a test goes by such an answer, so that eager code does take its arm."""
    return bool(answers := trace.part(_Answers)) and not answers.isdisjoint(ingredients(test))


def answer(trace: Trace, tx: Translator, function: Variable) -> HostValue | None:
    """If the program goes by the answer for anything else, it gets Dynamo's after all."""
    if trace.rules.by_name.get(HIDDEN) != "defer":
        return None
    is_ours = str(tx.f_globals.get("__name__")).startswith("compile_safe_log.")
    if is_ours or not any(real_value(function) is question for question in _QUESTIONS):
        return None
    evidence = guess.for_value(trace, tx)
    if evidence < Evidence.LIKELY or not guess.may_speculate(trace, tx, evidence):
        return None
    function.realize()
    trace.part(_Answers).add(step := Step(Literal(False), example=False, is_stateful=True))
    return record(trace, tx, step)
