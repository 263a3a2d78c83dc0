"""What is recorded while Dynamo traces one graph, and what is remembered when it starts again."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NoReturn

import torch
from torch._dynamo.exc import RestartAnalysis

from compile_safe_log._decisions import Decision
from compile_safe_log._dynamo.internals.patches import active_seams
from compile_safe_log._dynamo.messages.flow import Flow
from compile_safe_log._plan.nodes import Input, Site, Step
from compile_safe_log._policy.callees import is_inside_log_call
from compile_safe_log._policy.modes import leaves_all_native
from compile_safe_log._policy.reach import Reach
from compile_safe_log._policy.refusals import Refusal
from compile_safe_log._settings.mode_rules import Rules, current_rules
from compile_safe_log._settings.values import SettingError

_ATTRIBUTE = "_compile_safe_log"
_rules_compiled_with: list[Rules] = []


@dataclass
class Memory:
    """What earlier attempts at the same frame have found out."""

    restarts: int = 0
    denied: set[Site] = field(default_factory=set)  # the program itself uses the value made here
    refused: dict[Site, Refusal] = field(default_factory=dict)
    # The text that a refused call was handed, and the text that must be made outside any graph.
    text_sites: dict[Site, list[Site]] = field(default_factory=dict)
    breaks: dict[Site, Decision | None] = field(default_factory=dict)


class Trace:
    def __init__(self, output: Any, rules: Rules) -> None:
        self.output = output
        self.rules = rules
        self.memory: Memory = vars(output.root_tx.speculation_log).setdefault(_ATTRIBUTE, Memory())
        self.steps: list[Step] = []
        self.decisions: dict[Decision, None] = {}
        self.has_logged = False
        self.is_restarting = False
        self.doubtful_sites: list[Site] = []  # of host values with little sign of being logged
        # Copies that are still current, by the node copied, and the last node that was checked.
        self.copies: dict[Any, Input] = {}
        self.copies_checked_at: Any = None
        self.references: dict[object, Input] = {}
        self.late_text: list[tuple[Site, Any, int]] = []  # tensors in text, with their versions
        self.spare_nodes: list[Any] = []  # to be removed from the graph if nothing uses them
        self.calling: dict[Any, Any] = {}  # what each translator is calling now
        # By the id of the code. Not kept longer: Dynamo rewrites the instructions.
        self.flows: dict[int, tuple[CodeType, Flow]] = {}
        self.tracebacks: dict[Any, list[Any]] = {}
        self.guarded: set[object] = set()
        self.reaches: dict[int, Reach] = {}
        self.unreusable_regions: set[Any] = set()
        self.nodes_without_collectives: set[Any] | None = set()
        self.pending_calls: list[str] = []

    @property
    def region(self) -> Any:
        """The tracer of the subgraph that is being traced, or None in the main graph."""
        tracer = self.output.current_tracer
        return None if tracer.parent is None else tracer

    @property
    def is_saved(self) -> bool:
        """Whether the compiled code may be loaded by another process."""
        return getattr(self.output, "package", None) is not None

    @property
    def has_guards(self) -> bool:
        """Whether a guard of ours, which is a Python function, is sure to be checked."""
        if self.is_saved or "compilation" not in active_seams:
            return False
        from compile_safe_log._dynamo.seams.compilation import keeps_every_guard

        return keeps_every_guard()

    def deny(self, sites: Iterable[Site]) -> NoReturn:
        """Trace again, and leave the instructions at these sites to Dynamo."""
        self.memory.denied.update(sites)
        self.restart()

    def refuse(self, steps: Iterable[Step], refusal: Refusal) -> NoReturn:
        """Trace again, and leave these steps native."""
        for step in steps:
            if step.is_call:
                self.memory.refused[step.site] = refusal
            else:
                self.memory.denied.add(step.site)
        self.restart()

    def restart(self) -> NoReturn:
        self.memory.restarts += not self.is_restarting
        self.is_restarting = True  # in case Dynamo swallows the exception
        self.output.root_tx.speculation_log.clear()
        raise RestartAnalysis(restart_reason="compile_safe_log is leaving a value to Dynamo")


def trace_of(tx: Any) -> Trace | None:
    """The trace that a translator belongs to, or None where all is left to PyTorch."""
    state = vars(tx.output)
    if _ATTRIBUTE not in state:
        rules = current_rules()
        if rules not in _rules_compiled_with:
            _rules_compiled_with.append(rules)
        is_exporting = tx.export or getattr(torch.compiler, "is_exporting", bool)()
        # Dynamo also compiles the insides of a call that was left to it. That is no second call.
        root = tx.output.root_tx
        is_inside = is_inside_log_call(root.f_code, root.f_globals, root.f_locals)
        is_off = is_exporting or is_inside or leaves_all_native(rules)
        state[_ATTRIBUTE] = None if is_off else Trace(tx.output, rules)
    trace: Trace | None = state[_ATTRIBUTE]
    return trace


def existing_trace(output: Any) -> Trace | None:
    trace: Trace | None = vars(output).get(_ATTRIBUTE)
    return trace


def end_trace(output: Any) -> None:
    vars(output)[_ATTRIBUTE] = None


def rules_have_changed() -> bool:
    try:
        return any(rules != current_rules() for rules in _rules_compiled_with)
    except SettingError:
        return True


def forget_rules() -> None:
    _rules_compiled_with.clear()
