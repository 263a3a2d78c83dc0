"""Where a traced instruction is: its frames, and the blocks around it."""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo.variables import functions

from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._dynamo.tracing.variables import bound_method, real_value, settled
from compile_safe_log._plan.nodes import UNKNOWN, Site
from compile_safe_log._plan.runner import Path
from compile_safe_log._plan.stand_ins import Scope, is_dynamo_code
from compile_safe_log._policy import bytecode


def translators(tx: Any) -> Iterator[Any]:
    """The translator of each inlined frame, the innermost first."""
    while tx is not None:
        yield tx
        tx = getattr(tx, "parent", None)


def site_of(tx: Any) -> Site:
    return tuple((id(frame.f_code), frame.instruction_pointer) for frame in translators(tx))


def line_of(tx: Any) -> int:
    positions = getattr(tx.current_instruction, "positions", None)
    return int(getattr(positions, "lineno", None) or tx.lineno)


def place_of(tx: Any) -> Path:
    """The innermost frame alone, for a step that looks no further. It saves calls on every step."""
    frames = list(translators(tx))
    frame = next((frame for frame in frames if not is_dynamo_code(frame.f_code)), frames[-1])
    return ((Scope.of(frame.f_code, frame.f_globals), line_of(frame)),)


def path_of(trace: Trace, tx: Any) -> Path:
    """The frames that eager code would have on its stack, from the compiled function down."""
    path: list[tuple[Scope, int]] = []
    for frame in translators(tx):
        if path and _calls_module(trace, frame):
            # Dynamo goes straight to `forward`, but `stacklevel` counts these frames.
            skipped = {"forward": 2, "_call_impl": 1}.get(path[-1][0].name, 0)
            path += reversed(_module_call_path()[:skipped])
        if not is_dynamo_code(frame.f_code) or not (path or getattr(frame, "parent", None)):
            path.append((Scope.of(frame.f_code, frame.f_globals), line_of(frame)))
    return tuple(reversed(path))


def next_opname(tx: Any) -> str:
    instruction = tx.instructions[tx.instruction_pointer]
    while instruction.opname == "JUMP_FORWARD":
        instruction = instruction.target
    return str(instruction.opname)


def discards_result(tx: Any) -> bool:
    """Whether the result of the call that is being traced is thrown away."""
    for frame in translators(tx):
        if (opname := next_opname(frame)) != "RETURN_VALUE":
            return opname == "POP_TOP" and "CALL" in frame.current_instruction.opname
    return False


def is_in_cached_function(trace: Trace, tx: Any) -> bool:
    for frame in translators(getattr(tx, "parent", None)):
        if (function := trace.calling.get(frame)) is not None:
            real = real_value(function)
            real = bound_method(settled(function))[0] if real is UNKNOWN else real
            if type(getattr(real, "__func__", real)) is bytecode.LRU_CACHE_WRAPPER:
                return True
    return False


def is_in_returned_generator(tx: Any) -> bool:
    """Dynamo runs a generator that outlives the graph to its end, when the graph ends."""
    root = tx.output.root_tx
    is_returning = root.current_instruction.opname.startswith("RETURN_")
    return bool(tx.output.should_exit or (tx is not root and is_returning))


def has_lazy_generators() -> bool:
    """Older releases run a generator to its end as soon as it is made."""
    return hasattr(functions, "LocalGeneratorObjectVariable")


def is_in_unrolled_generator(tx: Any) -> bool:
    frames = () if has_lazy_generators() else translators(tx)
    return any(bytecode.suspends(frame.f_code) for frame in frames)


def contexts(tx: Any) -> Iterator[Any]:
    """The variable of each context manager that has been entered."""
    for frame in translators(tx):
        yield from getattr(frame, "active_generic_context_managers", ())
        for item in frame.stack:
            if type(item).__name__ == "WithExitFunctionVariable":
                yield item.ctx


def may_catch(tx: Any) -> bool:
    """Whether an exception raised here could be stopped inside the compiled code."""
    return any(map(_has_except_block, translators(tx))) or any(
        _may_suppress(tx, context) for context in contexts(tx)
    )


def _has_except_block(tx: Any) -> bool:
    if sys.version_info < (3, 11):
        targets = (b.target for b in tx.block_stack if b.inst.opname == "SETUP_FINALLY")
        return any(target.opname in ("DUP_TOP", "POP_TOP") for target in targets)
    entry, seen = tx.current_instruction.exn_tab_entry, set()
    while entry is not None and entry.target not in seen:
        seen.add(entry.target)
        if entry.target.opname == "PUSH_EXC_INFO":
            start = tx.indexof[entry.target] + 1
            if tx.instructions[start].opname == "POP_TOP":  # a bare `except:`
                return True
            for instruction in tx.instructions[start : start + 50]:
                if instruction.opname == "CHECK_EXC_MATCH":
                    return True
                if not instruction.opname.startswith(("LOAD_", "BUILD_TUPLE")):
                    break  # a `finally` or a `with`
        entry = entry.target.exn_tab_entry
    return False


def _may_suppress(tx: Any, context: Any) -> bool:
    manager = vars(context).get("cm_obj")
    if manager is None:  # one of PyTorch's own, such as `no_grad`
        return False
    generator = tx.output.side_effects.store_attr_mutations.get(context, {}).get("gen")
    if generator is not None and hasattr(generator, "get_code"):
        return bytecode.has_except(generator.get_code())
    leave = bytecode.python_function(type(manager).__exit__)
    return leave is None or not bytecode.only_returns(leave.__code__, None, False)


def _calls_module(trace: Trace, tx: Any) -> bool:
    function = trace.calling.get(tx)
    return function is not None and issubclass(type(real_value(function)), torch.nn.Module)


@functools.cache
def _module_call_path() -> Path:
    path = []
    for method, callee in (("_wrapped_call_impl", "_call_impl"), ("_call_impl", "forward_call")):
        function = bytecode.python_function(getattr(torch.nn.Module, method, None))
        if function is None:
            return ()
        lines = dict(dis.findlinestarts(function.__code__))
        line = None
        for instruction in dis.get_instructions(function):
            line = lines.get(instruction.offset, line)
            is_load = instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_FAST", "LOAD_DEREF")
            if line and is_load and instruction.argval == callee:
                path.append((Scope.of(function.__code__, function.__globals__), line))
                break
    return tuple(path)
