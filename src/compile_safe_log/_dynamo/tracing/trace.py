"""What is recorded while Dynamo traces one graph, and what is remembered when it starts again."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

import torch
from torch.fx import Node as GraphNode

from compile_safe_log import _state
from compile_safe_log._decisions import Decision
from compile_safe_log._dynamo.internals import names, translators
from compile_safe_log._dynamo.internals.protocols import Output, Tracer, Translator, Variable
from compile_safe_log._plan.nodes import Node, Site, Step
from compile_safe_log._policy.leaves import is_logging_module
from compile_safe_log._policy.modes import Rules, leaves_all_native
from compile_safe_log._policy.refusals import Refusal
from compile_safe_log._settings.mode_rules import current_rules

_ATTRIBUTE = "_compile_safe_log"
_Part = TypeVar("_Part")


class Stage(enum.Enum):
    """How much of the package an attempt at a frame uses."""

    WHOLE = enum.auto()
    WITHOUT_PLAN = enum.auto()  # to learn whether the backend fails on our nodes or on the user's
    OFF = enum.auto()


@dataclass
class Memory:
    """What earlier attempts at the same frame have found out."""

    stage: Stage = Stage.WHOLE
    error: Exception | None = None  # which ended the attempt with the whole package
    is_our_error: bool | None = None  # None until the attempt without the package has told
    restarts: int = 0
    restarted_before_any_log_call: bool = False  # a guess was lost before anything had logged
    denied: set[Site] = field(default_factory=set)  # the program itself uses the value made here
    refused: dict[Site, Refusal] = field(default_factory=dict)  # these calls and all under them
    refused_branches: dict[tuple[int, int], Refusal] = field(default_factory=dict)
    copies_containers: set[Site] = field(default_factory=set)
    needs_no_default: set[Site] = field(default_factory=set)  # these calls of `getattr`
    breaks: set[Site] = field(default_factory=set)  # text that must be made outside any graph


class Trace:
    def __init__(self, output: Output, rules: Rules) -> None:
        self.output = output
        self.rules = rules
        self.memory = memory_of(output.root_tx)
        self.is_one_graph = output.root_tx.one_graph
        self.is_saved = False  # whether another process may load the compiled code
        self.has_guards = False  # whether a guard that is a Python function is sure to be checked
        self.steps: list[Step] = []
        self.condition: Node | None = None  # under which the code that is being traced runs
        self.decisions: list[Decision] = []
        self.has_logged = False  # whether a log call has been met, or a logger asked or entered
        self.has_doubt = False  # whether a value was put off on a guess that rests on no leaf
        self.autocast = autocast_state()
        self.has_own_nodes = False
        self.refusal_behind_break: Refusal | None = None  # while Dynamo has what was refused
        self.is_restarting = False
        self.spare_nodes: list[GraphNode] = []  # to be removed from the graph if nothing uses them
        self.calling: dict[Translator, Variable] = {}  # what each frame is calling now
        self.pending_calls: list[str] = []
        self._parts: dict[object, Any] = {}

    def part(self, kind: Callable[[], _Part]) -> _Part:
        """The one instance of a class in which a module keeps its own notes on this trace."""
        if kind not in self._parts:
            self._parts[kind] = kind()
        return self._parts[kind]  # type: ignore[no-any-return]

    @property
    def region(self) -> Tracer | None:
        """The tracer of the subgraph that is being traced, or None in the main graph."""
        tracer = self.output.current_tracer
        return None if tracer.parent is None else tracer

    @property
    def position(self) -> GraphNode | None:
        """The last node of the main graph."""
        return next(iter(reversed(self.output.tracers[0].graph.nodes)), None)

    def deny(self, steps: Iterable[Step]) -> NoReturn:
        """Trace again, and leave the instructions that made these values to Dynamo."""
        for step in steps:
            self.memory.denied.add(step.site)
            if step.objection is not None:
                self.memory.refused_branches.setdefault(*step.objection)
        self.restart()

    def refuse(self, steps: Iterable[Step], refusal: Refusal) -> NoReturn:
        """Trace again, and leave these steps native."""
        for step in steps:
            if step.is_call:
                self.memory.refused[step.site] = refusal
            else:
                self.memory.denied.add(step.site)
        self.restart()

    def leave_frame(self, refusal: Refusal) -> NoReturn:
        """Trace again, and leave every call in the frame native."""
        if () in self.memory.refused:
            self.memory.stage = Stage.OFF
        self.memory.refused[()] = refusal
        self.restart()

    def restart(self) -> NoReturn:
        self.memory.restarts += not self.is_restarting
        self.memory.restarted_before_any_log_call |= not self.has_logged
        self.is_restarting = True  # in case Dynamo swallows the exception
        start_again(self.output.root_tx)


def autocast_state() -> set[tuple[str, bool, torch.dtype]]:
    """Dynamo sets the real state as it traces."""
    return {
        (device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
        for device in ("cpu", "cuda", "xpu", "mps")
    }


def start_again(root: Translator) -> NoReturn:
    root.speculation_log.clear()
    raise names.RestartAnalysis(restart_reason="compile_safe_log is leaving something to Dynamo")


def memory_of(root: Translator) -> Memory:
    # The speculation log is the one object that Dynamo keeps from one attempt to the next.
    return vars(root.speculation_log).setdefault(_ATTRIBUTE, Memory())  # type: ignore[no-any-return]


def begin_trace(root: Translator) -> Trace | None:
    """None where all is left to PyTorch."""
    rules = current_rules()
    if rules not in _state.rules_compiled_with:
        _state.rules_compiled_with.append(rules)
    # Dynamo also compiles the insides of a call that was left to it. That is no second call.
    is_inside = is_logging_module(str(root.f_globals.get("__name__")))
    is_off = memory_of(root).stage is Stage.OFF or leaves_all_native(rules)
    if is_inside or is_off or translators.is_exporting(root):
        return None
    trace = vars(root.output)[_ATTRIBUTE] = Trace(root.output, rules)
    return trace


def trace_of(output: Output) -> Trace | None:
    return vars(output).get(_ATTRIBUTE)


def end_trace(output: Output) -> None:
    vars(output).pop(_ATTRIBUTE, None)
