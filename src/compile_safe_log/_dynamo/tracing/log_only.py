"""The proof that a stretch of traced code does nothing but log.

A cached helper must have one to be deferred whole, and a branch to be traced without a break.
It holds if the code adds only pure nodes to the graph, changes no object that was there before it,
draws no random number and sets no hook. An exception or a graph break ends the trace anyway.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator

from torch.fx import Node

from compile_safe_log._dynamo.internals import side_effects
from compile_safe_log._dynamo.internals.protocols import Translator, Variable
from compile_safe_log._dynamo.internals.translators import frames_of
from compile_safe_log._dynamo.internals.variables import (
    is_iterator,
    is_new,
    unwrap,
    variables_in,
)
from compile_safe_log._dynamo.tracing import purity
from compile_safe_log._dynamo.tracing.purity import Effect
from compile_safe_log._dynamo.tracing.trace import Trace

IS_LOG_CALL = "compile_safe_log_call"
"""In the `meta` of a node that makes a log call, and tests the call's conditions itself."""


class Proof:
    """What a stretch of code has done since the proof was opened."""

    def __init__(
        self, trace: Trace, tx: Translator, is_conditional: bool, handed: Iterable[object]
    ) -> None:
        """Conditional code runs in the graph on every step, so it must not be able to fail."""
        self.is_conditional = is_conditional
        self.may_use_up_iterators = False
        self.nodes: list[Node] = []
        self.outcomes: set[str] = set()  # the modes of the log calls that it has met
        self._trace, self._tx = trace, tx
        self._graph = tx.output.current_tracer.graph
        self._position = next(iter(reversed(self._graph.nodes)), None)
        self._changes = len(trace.changes)
        self._obstacle = ""
        self._counts = self._count()
        self._roots = [*handed, *([*f.stack, *f.symbolic_locals.values()] for f in frames_of(tx))]

    def obstacle(self) -> str:
        """Return what the code has done besides logging, to follow the word "it", or ""."""
        new = list(purity.nodes_after(self._graph, self._position))[::-1]
        self._position = new[-1] if new else self._position
        self.nodes += new
        self._obstacle = self._obstacle or next(filter(None, map(self._objection, new)), "")
        changed, self._changes = self._trace.changes[self._changes :], len(self._trace.changes)
        if any(
            self.is_older(v) and not (self.may_use_up_iterators and is_iterator(v)) for v in changed
        ):
            self.object_to("changes an object that the program can read")

        for what, before, now in zip(_COUNTED, self._counts, self._count(), strict=True):
            self._obstacle = self._obstacle or (what if now != before else "")
        return self._obstacle

    def object_to(self, obstacle: str) -> None:
        """Record that the code has done something besides logging."""
        self._obstacle = self._obstacle or obstacle

    def is_older(self, variable: Variable) -> bool:
        """Return whether an object was there before this code began."""
        is_outside = not is_new(variable) and not is_iterator(variable)
        return is_outside or id(variable) in self._older

    @functools.cached_property
    def _older(self) -> set[int]:
        # Looked for late, which is safe: nothing older can come to hold something new unnoticed.
        output = self._tx.output
        outside = [item for item in side_effects.tracked_variables(output) if not is_new(item)]
        found: set[int] = set()
        queue: list[object] = [*self._roots, *outside]
        while queue:
            new = [item for item in variables_in(queue) if id(item) not in found]
            found.update(map(id, new))
            queue = [side_effects.all_stored_fields(output).get(item, {}) for item in new]
        return found

    def _objection(self, node: Node) -> str:
        if node.meta.get(IS_LOG_CALL):
            return ""
        effect, name = purity.effect_of_node(node), getattr(node.target, "__name__", node.target)
        if effect > Effect.PURE and not purity.sets_grad_mode(node):
            return f"calls {name}, which may write, draw random numbers or talk to other ranks"
        if self.is_conditional and node.op.startswith("call_"):
            if any(purity.is_dtensor(n.meta.get("example_value")) for n in node.all_input_nodes):
                return "computes with a DTensor, which may talk to other ranks"
            if effect is Effect.PURE or not purity.works_on_examples(node):
                return f"calls {name}, which may fail where the test is false"
        return ""

    def _count(self) -> tuple[int, ...]:
        output = self._tx.output
        prints = sum(len(vars(frame).get("debug_locals", ())) for frame in frames_of(self._tx))
        return len(output.random_calls), side_effects.count_hooks(output), prints


_COUNTED = "draws a random number", "registers a hook", "makes a call that PyTorch reorders"


class _Open(list[Proof]):
    """The proofs that are under way, the outermost first."""


def open_proofs(trace: Trace) -> list[Proof]:
    """Return the proofs that are under way, the outermost first."""
    return trace.part(_Open)


def is_in_whole_helper(trace: Trace) -> bool:
    """Return whether a cached helper is being traced, to be deferred whole."""
    return not all(proof.is_conditional for proof in open_proofs(trace))


@contextlib.contextmanager
def proving(
    trace: Trace, tx: Translator, *, is_conditional: bool, handed: Iterable[object] = ()
) -> Iterator[Proof]:
    """Yield a proof that watches the code which is traced inside the block."""
    open_proofs(trace).append(proof := Proof(trace, tx, is_conditional, handed))
    try:
        yield proof
    finally:
        open_proofs(trace).remove(proof)


def note_operands(trace: Trace, operands: Iterable[Variable | None]) -> None:
    """Count each iterator as changed, because Dynamo does not always do so."""
    if open_proofs(trace):
        trace.changes += map(unwrap, filter(is_iterator, operands))
