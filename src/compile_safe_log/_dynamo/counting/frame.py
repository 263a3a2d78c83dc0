"""Follow one frame through Dynamo, and work out how its compilation ended.

Dynamo traces a frame in attempts. An `Unsupported` error is not yet a break, since Dynamo may
catch it and find another way. It becomes one when it fails a speculation, cuts the graph, or ends
the frame. A restart is never a break in itself.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from types import CodeType

from compile_safe_log._decisions import OWN_GUARD, Decision
from compile_safe_log._dynamo.counting.events import FrameOutcome, Interruption, Position
from compile_safe_log._dynamo.counting.stack import running_stack, traced_stack
from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.translators import current_root, operator_of
from compile_safe_log._plan.stand_ins import original_name

_SOFT_ERRORS = (names.Unsupported, names.UserError)
_BREAK_ERRORS = (*_SOFT_ERRORS, names.UncapturedHigherOrderOpError, names.StepUnsupported)
_JUMP = "Data-dependent branching"


class FrameWatch:
    def __init__(self, code: CodeType, namespace: Mapping[str, object], fullgraph: bool) -> None:
        self._namespace = namespace
        name = original_name(code.co_name)
        self.outcome = FrameOutcome(code.co_filename, code.co_firstlineno, name)
        self._breaks_are_errors = fullgraph
        self._attempts = 0
        self._in_doubt: list[Interruption] = []
        self._raised: dict[int, tuple[BaseException, tuple[Position, ...], bool]] = {}
        self._native: dict[tuple[str, int], Decision] = {}
        self._skip_is_a_break = False

    def recompiling(self, causes: list[str]) -> None:
        # The first is the guard that failed in the most recently used version of the frame.
        cause = causes[0].strip() if causes else "PyTorch gave no cause"
        cause = re.sub(r"\A\S*\d+/\d+\S*: ", "", cause).partition("\n")[0]
        outcome = self.outcome
        outcome.recompile_cause = cause.partition("  # ")[0].removesuffix(OWN_GUARD).strip()
        outcome.is_logging_guard = OWN_GUARD in cause
        if place := re.search(r"# (\S+):(\d+) in (\S+)", cause):
            # PyTorch leaves out the start of the path.
            loaded = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
            files = [outcome.filename, *(str(fields.get("__file__")) for fields in loaded)]
            filename = next((file for file in files if file.endswith(place[1])), place[1])
            known = self._namespace if filename == outcome.filename else {}
            outcome.guarded_at = Position(filename, int(place[2]), place[3], None, known)

    def attempt_started(self) -> None:
        self._attempts += 1
        self.outcome.graphs = 0
        self.outcome.fallback_cause = None
        self._raised.clear()
        self._native.clear()

    def left_native(self, decision: Decision) -> None:
        self._native[decision.filename, decision.lineno] = decision

    def package_failed(self, cause: str) -> None:
        self.outcome.package_fault = cause

    def error_created(self, error: BaseException) -> None:
        if not isinstance(error, (*_BREAK_ERRORS, names.SkipFrame)):
            return
        root = current_root()
        operator = root and operator_of(root.output.current_tracer)
        self._raised[id(error)] = error, traced_stack(), "activation_checkpoint" in str(operator)
        if root:
            tx = root.output.current_tx
            self._breaks_are_errors |= bool(vars(tx).get(names.ERROR_ON_BREAK))
            self._skip_is_a_break = not tx.current_instruction.opname.startswith("RETURN_")

    def speculation_failed(self) -> None:
        if error := self._latest_error():
            self._note_error(error)

    def graph_cut(self, arguments: tuple[object, ...]) -> None:
        (reason,) = (value for value in arguments if isinstance(value, names.GraphCompileReason))
        if not reason.graph_break:
            return
        if reason.reason.startswith("generic_jump"):
            # The one break that needs no restart. Only newer releases describe it in an error.
            error = self._latest_error()
            self._note(traced_stack(), str(error) if str(error).startswith(_JUMP) else _JUMP)
        elif not self.outcome.breaks:
            self.outcome.breaks = self._in_doubt
            if not self._in_doubt:
                self._note(traced_stack(), reason.reason)
        if reason.reason == "step_unsupported":
            self.outcome.fallback_cause = "cannot resume after a graph break, so the rest is eager"

    def graph_compiled(self) -> None:
        self.outcome.graphs += 1

    def attempt_failed(self, error: BaseException) -> None:
        self.outcome.graphs = 0
        if isinstance(error, names.SpeculationRestartAnalysis):
            return
        if isinstance(error, names.RestartAnalysis):
            # The next attempt may trace differently, and never meet the breaks seen so far.
            self._in_doubt, self.outcome.breaks = self.outcome.breaks or self._in_doubt, []
        elif isinstance(error, names.SkipFrame) and not self._skip_is_a_break:
            self.outcome.fallback_cause = None  # it reached its return with nothing to compile
        elif isinstance(error, (*_BREAK_ERRORS, names.SkipFrame)):
            self._note_error(error)
            if not self._breaks_are_errors:
                in_loop = "for/while loop" in str(error)
                self.outcome.fallback_cause = (
                    "a graph break in a loop" if in_loop else "cannot resume after a graph break"
                )

    def finished(self, error: BaseException | None) -> None:
        outcome = self.outcome
        if outcome.breaks:
            outcome.callers = running_stack()
        if error is None:
            if not self._attempts:
                outcome.blind_spot = "a frame was compiled without transform_code_object"
            return
        outcome.graphs = 0
        is_soft = isinstance(error, _SOFT_ERRORS)
        runs_eagerly = not self._breaks_are_errors and (
            is_soft or (names.config.suppress_errors and isinstance(error, Exception))
        )
        if not self._attempts and outcome.recompile_cause is not None:
            outcome.fallback_cause = f"the recompile limit, last cause: {outcome.recompile_cause}"
            outcome.recompile_cause = None
        elif outcome.fallback_cause is None:
            first_line = str(error).strip().partition("\n")[0]
            outcome.fallback_cause = f"{type(error).__name__}: {first_line}"
        if not runs_eagerly:
            outcome.fallback_cause = None

    def _latest_error(self) -> BaseException | None:
        return next(reversed(self._raised.values()))[0] if self._raised else None

    def _note_error(self, error: BaseException) -> None:
        # "A break in a loop" and the like are raised while the real cause is being handled.
        while id(cause := error.__cause__ or error.__context__) in self._raised and cause:
            error = cause
        _, stack, is_in_checkpoint = self._raised.get(id(error), (error, (), False))
        reason = str(error).partition("*** While handling")[0].strip()
        # Older releases skip the frame for a branch in a loop, and do not say what broke.
        reason = _JUMP if reason.startswith("Skipping frame because") else reason
        self._note(stack, reason, is_in_checkpoint)

    def _note(self, stack: tuple[Position, ...], reason: str, in_checkpoint: bool = False) -> None:
        frame = self.outcome
        stack = stack or (Position(frame.filename, frame.lineno, frame.function, None, {}),)
        decisions = (self._native.get((at.filename, at.lineno)) for at in stack)
        decision = next(filter(None, decisions), None)
        frame.breaks.append(Interruption(stack, reason, decision, in_checkpoint))
