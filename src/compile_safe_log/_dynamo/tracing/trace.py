"""What is recorded while Dynamo traces one graph, and how it is made to start again."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar

import torch
from torch.fx import Node as GraphNode

from compile_safe_log import _state
from compile_safe_log._decisions import Decision
from compile_safe_log._dynamo.internals import names, translators
from compile_safe_log._dynamo.internals.protocols import Output, Tracer, Translator, Variable
from compile_safe_log._dynamo.internals.translators import frames_of
from compile_safe_log._dynamo.tracing.steps import Moment, Step
from compile_safe_log._dynamo.tracing.verdicts import (
    History,
    Memory,
    Objection,
    Site,
    Stage,
    Verdict,
)
from compile_safe_log._plan.nodes import Node
from compile_safe_log._policy.leaves import is_logging_module
from compile_safe_log._policy.modes import Rules, leaves_all_native
from compile_safe_log._policy.refusals import Refusal
from compile_safe_log._settings.mode_rules import METERS, current_rules

_ATTRIBUTE = "_compile_safe_log"
_Part = TypeVar("_Part")


class Trace:
    """One attempt at one graph."""

    def __init__(self, output: Output, rules: Rules, history: History) -> None:
        self.output = output
        self.rules = rules
        self.memory = memory_of(output.root_tx)
        self.history = history
        self.verdicts = self.memory.verdicts
        self.verdicts |= history.verdicts
        self.is_one_graph = output.root_tx.one_graph
        self.must_compile = self.is_one_graph  # whether a break at a log call would be an error
        self.is_saved = False  # whether another process may load the compiled code
        self.has_guards = False  # whether a guard that is a Python function is sure to be checked
        self.steps: list[Step] = []
        self.changes: list[Variable] = []  # the owner of each write to a Python object, in order
        self.condition: Node | None = None  # under which the code that is being traced runs
        self.objection: Objection | None = None  # to the open branch, if its arm reads a tensor
        self.decisions: list[Decision] = []
        self.call_sites: list[Site] = []  # of the calls that have not been left to PyTorch
        self.sites_in_try: list[Site] = []  # those where the program could catch an op's error
        self.has_logged = False  # whether a log call has been met, or a logger asked or entered
        self.has_doubt = False  # whether a value was put off on a guess that rests on no leaf
        self.meters_by_rule = rules.by_name.get(METERS) == "defer"
        self.has_missed_meter = False  # whether state was left to Dynamo before any log call
        self.result: Step | None = None  # the function's return value, if the plan builds it
        self.autocast = autocast_state()
        self.has_own_nodes = False
        self.refusal_behind_break: Refusal | None = None  # while Dynamo has what was refused
        self.is_restarting = False
        self.spare_nodes: list[GraphNode] = []  # to be removed from the graph if nothing uses them
        self.calling: dict[Translator, Variable] = {}  # what each frame is calling now
        self._parts: dict[object, Any] = {}

    def part(self, kind: Callable[[], _Part]) -> _Part:
        """Return the one instance of a class in which a module keeps its notes on this trace."""
        if kind not in self._parts:
            self._parts[kind] = kind()
        return self._parts[kind]  # type: ignore[no-any-return]

    @property
    def region(self) -> Tracer | None:
        """Return the tracer of the subgraph that is being traced, or None in the main graph."""
        tracer = self.output.current_tracer
        return None if tracer.parent is None else tracer

    @property
    def position(self) -> GraphNode | None:
        """Return the last node of the main graph."""
        return next(iter(reversed(self.output.tracers[0].graph.nodes)), None)

    @property
    def now(self) -> Moment:
        """Return the point that the trace has reached."""
        return Moment(self.position, len(self.changes))

    def has_verdict(self, verdict: Verdict, tx: Translator) -> bool:
        """Return whether an earlier attempt reached a verdict on the current instruction."""
        return bool(self.verdicts) and (verdict, site_of(tx)) in self.verdicts

    def why_native(self, site: Site) -> Refusal | None:
        """Return why all at a site is left to PyTorch, if it or a caller has that verdict."""
        callers = (site[start:] for start in range(len(site) + 1) if self.verdicts)
        return next(filter(None, (self.verdicts.get((Verdict.NATIVE, s)) for s in callers)), None)

    def restart_with(
        self, verdict: Verdict, sites: Iterable[Site], why: Refusal | None = None
    ) -> NoReturn:
        """Trace again, with a verdict on these sites."""
        self.verdicts |= {(verdict, site): why for site in sites}
        self.restart()

    def deny(self, steps: Iterable[Step]) -> NoReturn:
        """Trace again, and leave the instructions that made these values to Dynamo.

        If a branch on data is to blame, running ahead of it may do away with the use instead.
        """
        steps = list(steps)
        objections = dict(step.objection for step in steps if step.objection)
        if self.objection is not None and any(step.has_tensor for step in steps):
            objections.setdefault(*self.objection)
        new = {key: why for key, why in objections.items() if key not in self.verdicts}
        self.verdicts |= new
        if not any(verdict is Verdict.CANNOT_FORK for verdict, _ in new):
            self.verdicts |= {(Verdict.USED, step.site): None for step in steps}
        self.restart()

    def refuse(self, steps: Iterable[Step], refusal: Refusal) -> NoReturn:
        """Trace again, and leave these steps native."""
        for step in steps:
            self.verdicts[Verdict.CANNOT_DEFER if step.is_call else Verdict.USED, step.site] = (
                refusal
            )
        self.restart()

    def leave_frame(self, refusal: Refusal) -> NoReturn:
        """Trace again, and leave every call in the frame native."""
        if (Verdict.NATIVE, ()) in self.verdicts:
            self.memory.stage = Stage.OFF
        self.restart_with(Verdict.NATIVE, [()], refusal)

    def restart(self) -> NoReturn:
        """Have Dynamo trace the frame again."""
        self.memory.restarts += not self.is_restarting
        self.memory.restarted_before_any_log_call |= not self.has_logged
        self.is_restarting = True  # in case Dynamo swallows the exception
        start_again(self.output.root_tx)


def site_of(tx: Translator) -> Site:
    """Return the site of the instruction that is being traced."""
    return tuple((id(frame.f_code), frame.instruction_pointer) for frame in frames_of(tx))


def autocast_state() -> set[tuple[str, bool, torch.dtype]]:
    """Return the state of autocast, which Dynamo sets for real as it traces."""
    return {
        (device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
        for device in ("cpu", "cuda", "xpu", "mps")
    }


def start_again(root: Translator) -> NoReturn:
    """Have Dynamo forget its failed speculations, and trace the frame again."""
    root.speculation_log.clear()
    raise names.RestartAnalysis(restart_reason="compile_safe_log is leaving something to Dynamo")


def memory_of(root: Translator) -> Memory:
    """Return what earlier attempts at this trace have found out."""
    # The speculation log is the one object that Dynamo keeps from one attempt to the next.
    return vars(root.speculation_log).setdefault(_ATTRIBUTE, Memory())  # type: ignore[no-any-return]


def begin_trace(root: Translator, history: History) -> Trace | None:
    """Attach a trace to Dynamo's output graph. Return None if all is left to PyTorch."""
    rules = current_rules()
    if rules not in _state.rules_compiled_with:
        _state.rules_compiled_with.append(rules)
    # Dynamo also compiles the insides of a call that was left to it. That is no second call.
    is_inside = is_logging_module(str(root.f_globals.get("__name__")))
    is_off = memory_of(root).stage is Stage.OFF or leaves_all_native(rules)
    if is_inside or is_off or translators.is_exporting(root):
        return None
    trace = vars(root.output)[_ATTRIBUTE] = Trace(root.output, rules, history)
    return trace


def trace_of(output: Output) -> Trace | None:
    """Return the trace of an output graph, if the package takes part in it."""
    return vars(output).get(_ATTRIBUTE)


def end_trace(output: Output) -> None:
    """Let go of a trace, and of the program's objects that its parts hold."""
    if (trace := vars(output).pop(_ATTRIBUTE, None)) is not None:
        trace._parts.clear()
        _state.forget_classes()
