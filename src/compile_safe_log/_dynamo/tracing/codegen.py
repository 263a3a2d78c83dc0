"""Write the bytecode that hands a plan its inputs."""

from __future__ import annotations

import dis
from collections.abc import Sequence

from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.protocols import Codegen, Instruction
from compile_safe_log._dynamo.tracing.steps import Input

_Listed = Sequence[Input | Instruction]


def load_list(codegen: Codegen, inputs: _Listed) -> None:
    """Push a list of the inputs' values. An instruction stands for what it loads."""
    for item in inputs:
        if not isinstance(item, Input):
            codegen.append_output(item)
        elif item.variable is not None or item.origin is not None:
            codegen(item.origin if item.variable is None else item.variable)
        else:
            codegen.append_output(codegen.create_load_const_unchecked(item.real))
    codegen.append_output(names.create_instruction("BUILD_LIST", arg=len(inputs)))


def call_entry(codegen: Codegen, name: str, *arguments: _Listed | Input | str) -> None:
    """Push the result of a function of `entry`. A string is the name of a local variable."""
    codegen.add_push_null(lambda: codegen.load_import_from("compile_safe_log._dynamo.entry", name))
    for argument in arguments:
        if isinstance(argument, str):
            codegen.append_output(codegen.create_load(argument))
        elif isinstance(argument, Input):
            codegen.append_output(codegen.create_load_const_unchecked(argument.real))
        else:
            load_list(codegen, argument)
    codegen.extend_output(names.create_call_function(len(arguments), False))


def jump_unless_same(codegen: Codegen, *, is_inverted: bool = False) -> Instruction:
    """Pop two values, and jump unless they are one object. Return the instruction to jump to."""
    target: Instruction = names.create_instruction("NOP")
    jump = "POP_JUMP_IF_FALSE" if "POP_JUMP_IF_FALSE" in dis.opmap else "POP_JUMP_FORWARD_IF_FALSE"
    codegen.append_output(names.create_instruction("IS_OP", arg=int(is_inverted)))
    codegen.append_output(names.create_instruction(jump, target=target))
    return target
