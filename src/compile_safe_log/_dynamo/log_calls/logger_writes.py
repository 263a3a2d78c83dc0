"""A write to a logger that the plan does not make. Torch 2.16 traces it and then forgets it."""

from __future__ import annotations

import logging

from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.protocols import Translator, Variable
from compile_safe_log._dynamo.internals.translators import frames_of
from compile_safe_log._dynamo.internals.variables import real_value
from compile_safe_log._dynamo.tracing.trace import Trace


def break_if_lost(trace: Trace, tx: Translator, owner: Variable) -> None:
    """Breaks only in code that PyTorch alone would not have traced this far."""
    kind = type(real_value(owner))
    if not issubclass(kind, logging.Logger):
        return
    codes = [frame.f_code for frame in frames_of(tx)]
    methods = [
        getattr(vars(base).get(c.co_name), "__code__", None) for base in kind.__mro__ for c in codes
    ]
    if any(code in methods for code in codes) or (trace.has_logged and len(codes) > 1):
        raise names.Unsupported("An attribute of a logger is set")
