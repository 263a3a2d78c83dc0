"""Write the bytecode that hands a plan its inputs."""

from __future__ import annotations

from collections.abc import Sequence

from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.protocols import Codegen
from compile_safe_log._dynamo.tracing.steps import Input


def load_list(codegen: Codegen, inputs: Sequence[Input]) -> None:
    """Push a list of the inputs' values."""
    for item in inputs:
        if item.variable is not None or item.origin is not None:
            codegen(item.origin if item.variable is None else item.variable)
        else:
            codegen.append_output(codegen.create_load_const_unchecked(item.real))
    codegen.append_output(names.create_instruction("BUILD_LIST", arg=len(inputs)))


def call_entry(codegen: Codegen, name: str, *arguments: Sequence[Input] | Input | str) -> None:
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
