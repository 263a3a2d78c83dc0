"""Numbers that the compiled function only returns: the plan reads them, and builds its result."""

from __future__ import annotations

from compile_safe_log._dynamo.guessing import guess
from compile_safe_log._dynamo.internals import variables
from compile_safe_log._dynamo.internals.protocols import Translator
from compile_safe_log._dynamo.kept.values import Keeper, has_host_value
from compile_safe_log._dynamo.tracing.steps import Step
from compile_safe_log._dynamo.tracing.trace import Trace


def take(trace: Trace, tx: Translator) -> bool:
    """Leave the return value to the plan if it has a host value in it. Dynamo then returns None."""
    is_the_end = tx is trace.output.root_tx and trace.condition is None
    if is_the_end and has_host_value(tx.stack[-1]) and guess.may_speculate(trace, tx):
        keeper = Keeper(trace, tx)
        if (value := keeper.exactly(tx.stack[-1])) is not None:
            trace.result = keeper.write(Step(value)).step
            tx.stack[-1] = variables.constant(None)
    return False
