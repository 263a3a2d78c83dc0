"""Where a traced instruction is: its frames, and the blocks around it."""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Iterator

import torch

from compile_safe_log._dynamo.internals import names, releases, side_effects
from compile_safe_log._dynamo.internals.protocols import Instruction, Translator, Variable
from compile_safe_log._dynamo.internals.translators import contexts_of, frames_of, parent_of
from compile_safe_log._dynamo.internals.variables import is_a, real_value
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._plan.stand_ins import Path, Scope, is_dynamo_code
from compile_safe_log._policy import bytecode

JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD_NO_INTERRUPT")
EXITS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")


_IN_A_CLAUSE = "PUSH_EXC_INFO", "DUP_TOP", "LOAD_GLOBAL", "BUILD_TUPLE", "CHECK_EXC_MATCH"
_OP_ERRORS = IndexError, NotImplementedError, ValueError, ZeroDivisionError, AssertionError


def line_of(tx: Translator) -> int:
    """Return the line of the instruction that is being traced."""
    return int(getattr(tx.current_instruction.positions, "lineno", None) or tx.lineno)


def place_of(tx: Translator) -> Path:
    """Return the innermost frame alone, for a step that looks no further up."""
    frames = list(frames_of(tx))
    frame = next((frame for frame in frames if not is_dynamo_code(frame.f_code)), frames[-1])
    return ((Scope.of(frame.f_code, frame.f_globals), line_of(frame)),)


def path_of(trace: Trace, tx: Translator) -> Path:
    """Return the frames that eager code would have, from the compiled function down."""
    path: list[tuple[Scope, int]] = []
    for frame in frames_of(tx):
        if path and _calls_module(trace, frame):
            # Dynamo goes straight to `forward`, but `stacklevel` counts these frames.
            skipped = {"forward": 2, "_call_impl": 1}.get(path[-1][0].name, 0)
            path += reversed(_module_call_path()[:skipped])
        if not is_dynamo_code(frame.f_code) or not (path or parent_of(frame)):
            path.append((Scope.of(frame.f_code, frame.f_globals), line_of(frame)))
    return tuple(reversed(path))


def next_opname(tx: Translator) -> str:
    """Return the name of the instruction that will be traced next."""
    instruction = tx.instructions[tx.instruction_pointer]
    while instruction.opname == "JUMP_FORWARD":
        instruction = instruction.target
    return instruction.opname


def loads_method(tx: Translator) -> bool:
    """Return whether the attribute that is being read is called at once, and not passed on."""
    item = tx.current_instruction
    if sys.version_info < (3, 12) or item.opname != "LOAD_ATTR":
        return bool(item.opname == "LOAD_METHOD")
    # Later releases of Dynamo clear the instruction's flag, and spell out what it meant.
    spelled = ["PUSH_NULL"] if sys.version_info >= (3, 13) else ["PUSH_NULL", "SWAP"]
    following = tx.instructions[tx.instruction_pointer : tx.instruction_pointer + len(spelled)]
    return item.arg % 2 == 1 or [each.opname for each in following] == spelled


def is_in_returned_generator(tx: Translator) -> bool:
    """Return whether Dynamo is running a generator that outlives the graph."""
    root = tx.output.root_tx
    is_returning = root.current_instruction.opname.startswith("RETURN_")
    return tx.output.should_exit or (tx is not root and is_returning)


def is_in_unrolled_generator(tx: Translator) -> bool:
    """Return whether this release runs the enclosing generator all at once."""
    frames = () if releases.HAS_LAZY_GENERATORS else frames_of(tx)
    return any(bytecode.suspends(frame.f_code) for frame in frames)


def may_catch(tx: Translator) -> bool:
    """Return whether an exception raised here could be stopped inside the compiled code."""
    handlers = ((frame, start) for frame in frames_of(tx) for start in _handlers(frame))
    return any(_is_except_block(frame, start) for frame, start in handlers) or any(
        _may_suppress(tx, context) for context in contexts_of(tx)
    )


def may_catch_op_error(tx: Translator) -> bool:
    """Return whether the compiled code could stop an exception that a tensor op raised here."""
    handlers = ((frame, start) for frame in frames_of(tx) for start in _handlers(frame))
    blocks = (handler for handler in handlers if _is_except_block(*handler))
    return not all(_catches_only_others(*block) for block in blocks) or any(
        _may_suppress(tx, context) for context in contexts_of(tx)
    )


def _catches_only_others(tx: Translator, start: Instruction) -> bool:
    """Return whether each clause of an `except` names only global classes that no op raises."""
    while start.opname != "RERAISE":
        rest = tx.instructions[tx.indexof[start] :]
        *clause, jump = rest[: next((n + 1 for n, i in enumerate(rest) if i.target), 1)]
        loaded = [item.argval for item in clause if item.opname == "LOAD_GLOBAL"]
        kinds = [tx.f_globals.get(name, tx.f_builtins.get(name)) for name in loaded]
        if not kinds or any(item.opname not in _IN_A_CLAUSE for item in clause):
            return False
        if not all(isinstance(kind, type) and _is_no_ops(kind) for kind in kinds):
            return False
        start = jump.target
    return True


def _is_no_ops(kind: type) -> bool:
    is_torchs = kind.__module__.partition(".")[0] == "torch"
    return not is_torchs and not any(issubclass(error, kind) for error in _OP_ERRORS)


def _handlers(tx: Translator) -> Iterator[Instruction]:
    """Yield the first instruction of each block to which an exception would go."""
    if sys.version_info < (3, 11):
        yield from (b.target for b in tx.block_stack if b.inst.opname == "SETUP_FINALLY")
    entry, seen = tx.current_instruction.exn_tab_entry, set()
    while entry is not None and entry.target not in seen:
        seen.add(entry.target)
        yield entry.target
        entry = entry.target.exn_tab_entry


def _is_except_block(tx: Translator, start: Instruction) -> bool:
    """Return False for a `with`, and for a `finally` that always raises again."""
    opnames, seen, queue = [], set(), [tx.indexof[start]]
    while queue:
        index = queue.pop()
        while index not in seen:
            seen.add(index)
            item = tx.instructions[index]
            if item.opname == "WITH_EXCEPT_START" and len(seen) <= 2:
                return False
            opnames.append(item.opname)
            if item.target is not None:
                queue.append(tx.indexof[item.target])
            if item.opname not in (*JUMPS, *EXITS):
                index += 1
    return bytecode.catches(opnames)


def _may_suppress(tx: Translator, context: Variable) -> bool:
    if not is_a(
        context, names.GenericContextWrappingVariable
    ):  # one of PyTorch's own, such as `no_grad`
        return False
    generator = side_effects.stored_fields(tx.output, context).get("gen")
    if is_a(generator, names.LocalGeneratorObjectVariable):
        return bytecode.has_except(generator.get_code())  # type: ignore[union-attr]
    if (manager := vars(context).get("cm_obj")) is None:
        return False  # it is one of PyTorch's own too, as those of `vmap` and `grad` are
    leave = bytecode.python_function(type(manager).__exit__)
    return leave is None or not bytecode.only_returns(leave.__code__, None, False)


def _calls_module(trace: Trace, tx: Translator) -> bool:
    function = trace.calling.get(tx)
    return function is not None and issubclass(type(real_value(function)), torch.nn.Module)


@functools.cache
def _module_call_path() -> Path:
    """Return the two frames of `Module.__call__`, found by following its calls."""
    path = []
    function = bytecode.python_function(torch.nn.Module.__call__)
    for callee in ("_call_impl", "forward_call"):
        if function is None:
            return ()
        lines = dict(dis.findlinestarts(function.__code__))
        line = None
        for instruction in dis.get_instructions(function):
            line = lines.get(instruction.offset, line)
            if line and instruction.opname.startswith("LOAD_") and instruction.argval == callee:
                path.append((Scope.of(function.__code__, function.__globals__), line))
                break
        function = bytecode.python_function(getattr(torch.nn.Module, callee, None))
    return tuple(path)
