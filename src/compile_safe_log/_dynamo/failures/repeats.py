"""Prove that a graph leaves nothing behind, so that eager code can do its step again."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from compile_safe_log._dynamo.internals import names, translators
from compile_safe_log._dynamo.tracing import placement, purity
from compile_safe_log._dynamo.tracing.log_only import IS_LOG_CALL
from compile_safe_log._dynamo.tracing.purity import Effect
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._plan.stand_ins import original_name

_SUBGRAPHS = (
    *("tag_activation_checkpoint", "wrap_activation_checkpoint", "wrap", "cond"),
    *("autograd_function_apply", "invoke_subgraph", "flex_attention", "register_hook"),
)
# These set a mode for a block, which the graph then sets back.
_SWITCHES = (
    *("_enter_autocast", "_exit_autocast", "_enter_inference_mode", "_exit_inference_mode"),
    *("_sdpa_kernel", "_backend_from_string"),
)
# LAPACK's routines and the samplers that reject draws may crash or never end on a NaN.
_ITERATES = re.compile(
    r"^linalg_|svd|eig|cholesky|inverse|solve|det$|^qr|^lu|matrix_exp|grid_sample"
    r"|binomial|poisson|gamma|dirichlet"
)
_CHECKS_VALUES = re.compile("multinomial|bernoulli|^normal$|binary_cross_entropy$|assert")
_DIVIDES = re.compile("div|mod|remainder")


class Obstacle(NamedTuple):
    """What a graph does that rules a second run out, to follow the word "it"."""

    what: str
    node: Node | None = None  # of the main graph


def find_obstacle(trace: Trace) -> Obstacle | None:
    """Return the first thing in a finished graph that must not happen twice, if there is one."""
    name = trace.output.root_tx.f_code.co_name
    if trace.is_saved and original_name(name) != name:  # such code holds live objects
        return Obstacle("is saved, and follows a break")
    if translators.gives_up_arguments(trace.output.root_tx):
        return Obstacle("frees its arguments as it goes")
    nodes = list(trace.output.graph.nodes)
    inputs = purity.storages_of(_fake(n) for n in nodes if n.op in ("placeholder", "get_attr"))
    for node in nodes:
        for part in _with_bodies(trace, node):
            if not _is_known(part):
                return Obstacle(f"uses {_name(part)}, whose effects are not known", node)
        if inputs & purity.storages_of(purity.written_by(node, trace.output.nn_modules)):
            return Obstacle(f"writes to one of its inputs with {_name(node)}", node)
    return None


def find_danger(trace: Trace, tested: Sequence[Node], first_test: Node | None) -> Obstacle | None:
    """Return the first op that the tested values could make crash or hang, and not just raise."""
    suspects, is_ahead = _sources_of(tested), False
    if any(node.op == "placeholder" and not _is_float(node) for node in suspects):
        suspects.update(trace.output.graph.find_nodes(op="placeholder"))  # a flag may be about any
    is_on_gpu = placement.gpu_of(trace) is not None
    # A GPU is lost after a failed assertion, and so is a process whose OpenMP thread throws.
    may_be_inductor = translators.uses_inductor(trace.output) or not trace.must_compile
    checks_are_fatal = is_on_gpu or (torch.get_num_threads() > 1 and may_be_inductor)
    for node in trace.output.graph.nodes:
        if node in suspects or not suspects.isdisjoint(node.all_input_nodes):
            suspects.add(node)
            for part in _with_bodies(trace, node) if is_ahead else ():
                operands = [n for n in part.all_input_nodes if part is not node or n in suspects]
                if operands and not _survives(part, operands, checks_are_fatal, is_on_gpu):
                    return Obstacle(f"goes on to {_name(part)}, which a bad value may crash", node)
        is_ahead |= node is first_test
    return None


def _survives(node: Node, bad: Sequence[Node], checks_are_fatal: bool, is_on_gpu: bool) -> bool:
    """Return whether an op at worst raises, whatever the values of these operands."""
    name, tensors = _name(node), [item for item in bad if isinstance(_fake(item), torch.Tensor)]
    if not tensors or _is_harmless(node):
        return True
    if _ITERATES.search(name) or (is_on_gpu and _CHECKS_VALUES.search(name)):
        return False
    is_exact = not _is_float(node) and _DIVIDES.search(name)
    return not (any(map(_is_integer, tensors)) and (checks_are_fatal or is_exact))


def changes_global_state(trace: Trace) -> bool:
    """Return whether the graph may draw random numbers, or switch gradients or autocast."""
    parts = (part for node in trace.output.graph.nodes for part in _with_bodies(trace, node))
    others = (part for part in parts if not isinstance(_fake(part), (torch.SymInt, torch.SymFloat)))
    return bool(trace.output.random_calls) or not all(map(purity.is_pure, others))


def _sources_of(tested: Iterable[Node]) -> set[Node]:
    """Return the tensors that tests are about: back to the first that a real computation made."""
    found, queue = set[Node](), list(tested)
    while queue:
        if (node := queue.pop()) not in found and not isinstance(_fake(node), torch.SymInt):
            found.add(node)
            is_subgraph = isinstance(node.target, names.HigherOrderOperator)
            if _is_harmless(node) or not (_is_float(node) or is_subgraph):
                queue += node.all_input_nodes
    return found


def _with_bodies(trace: Trace, node: Node) -> Iterator[Node]:
    """Yield a node, or else the nodes of the subgraphs that it is known just to run."""
    if not isinstance(node.target, names.HigherOrderOperator) or _name(node) not in _SUBGRAPHS:
        yield node
        return
    for operand in node.all_input_nodes:
        if isinstance(body := trace.output.nn_modules.get(str(operand.target)), GraphModule):
            for inner in body.graph.nodes:
                yield from _with_bodies(trace, inner)


def _is_known(node: Node) -> bool:
    """Return whether a node can change nothing but tensors that it is given, and global state."""
    fakes = [*map(_fake, (node, *node.all_input_nodes))]
    tensors = [fake for fake in fakes if isinstance(fake, torch.Tensor)]
    if not all(type(fake) in (names.FakeTensor, torch.Tensor) for fake in tensors):
        return False  # a subclass, such as a DTensor, gives each op a meaning of its own
    if node.meta.get(IS_LOG_CALL) or _name(node) in _SWITCHES:
        return True
    if isinstance(node.target, (names.OpOverload, names.OpOverloadPacket)):
        return str(node.target).startswith(("aten.", "prims.")) and "print" not in _name(node)
    if purity.effect_of_node(node) is not Effect.UNKNOWN or purity.is_functional(node.target):
        return node.kwargs.get("generator") is None
    # These are arithmetic on sizes, and assertions.
    return getattr(node.target, "__module__", "") in ("torch", "math") and not tensors


def _is_harmless(node: Node) -> bool:
    return purity.effect_of_node(node) is Effect.HARMLESS


def _is_float(node: Node) -> bool:
    return getattr(_fake(node), "dtype", torch.bool).is_floating_point


def _is_integer(node: Node) -> bool:
    dtype = getattr(_fake(node), "dtype", torch.bool)
    return not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)


def _fake(node: Node) -> Any:
    return node.meta.get("example_value")


def _name(node: Node) -> str:
    if node.op == "placeholder":
        return f"a {type(_fake(node)).__name__}"
    return str(getattr(node.target, "__name__", node.target))
