"""The parts of Dynamo's main objects that the package uses.

mypy holds the rest of the package to these members, and `names` checks that torch has each of them.
Members that only some releases have are reached through `translators` and `variables`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

if TYPE_CHECKING:
    from torch.fx import Graph, Proxy

Source: TypeAlias = Any
"""How a value is reached from the frame's inputs, such as `L['self'].log`."""
Fake: TypeAlias = Any
"""A tensor with a shape and no data."""


class Variable(Protocol):
    """What Dynamo has in the place of a Python value while it traces."""

    source: Source
    mutation_type: Any

    def realize(self) -> Variable: ...
    def python_type(self) -> type: ...
    def is_python_constant(self) -> bool: ...
    def as_python_constant(self) -> Any: ...
    def as_proxy(self) -> Proxy: ...
    def call_function(
        self, tx: Translator, args: Sequence[Variable], kwargs: Mapping[str, Variable]
    ) -> Variable: ...
    def call_method(
        self, tx: Translator, name: str, args: Sequence[Variable], kwargs: Mapping[str, Variable]
    ) -> Variable: ...


class Instruction(Protocol):
    opname: str
    opcode: int
    arg: int
    argval: Any
    target: Instruction
    starts_line: int | None
    positions: Any
    exn_tab_entry: Any


class Tracer(Protocol):
    """Builds one graph: the main one, or a subgraph such as a checkpoint's."""

    graph: Graph
    parent: Tracer | None


class Output(Protocol):
    """All that the tracing of one frame produces."""

    root_tx: Translator
    current_tx: Translator
    current_tracer: Tracer
    tracers: list[Tracer]
    graph: Graph
    side_effects: Any  # for the module `side_effects` alone
    nn_modules: dict[str, Any]
    random_calls: list[object]
    should_exit: bool
    compiler_fn: Any
    guards: Any
    shape_env: Any

    pregraph_bytecode: list[Instruction]

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any) -> Proxy: ...
    def remove_node(self, node: Any) -> None: ...
    def add_output_instructions(self, prefix: list[Instruction]) -> None: ...
    def new_var(self, name: str) -> str: ...
    def synthetic_graph_input(self, function: Any, args: tuple[()]) -> Variable: ...


class Translator(Protocol):
    """Runs the bytecode of one frame, the compiled one or an inlined one, on variables."""

    output: Output
    f_code: CodeType
    f_globals: dict[str, Any]
    f_locals: dict[str, Any]
    f_builtins: dict[str, Any]
    instructions: list[Instruction]
    indexof: dict[Instruction, int]
    instruction_pointer: int
    current_instruction: Instruction
    lineno: int
    stack: list[Variable]
    block_stack: list[Any]
    symbolic_locals: dict[str, Variable]
    debug_locals: list[Any]
    speculation_log: Any
    current_speculation: Any
    inconsistent_side_effects: bool
    one_graph: bool
    export: bool

    def push(self, value: Variable) -> None: ...
    def pop(self) -> Variable: ...
    def popn(self, count: int) -> list[Variable]: ...
    def step(self) -> bool: ...
    def jump(self, instruction: Instruction) -> None: ...
    def import_source(self, module: str) -> Source: ...
    def BUILD_MAP(self, instruction: Instruction) -> None: ...


class Codegen(Protocol):
    """Writes the bytecode that runs after the graph. Called with a variable, it loads that."""

    def __call__(self, value: Variable | Source) -> None: ...
    def append_output(self, instruction: Instruction) -> None: ...
    def extend_output(self, instructions: Sequence[Instruction]) -> None: ...
    def add_push_null(self, load_function: Any) -> None: ...
    def load_import_from(self, module: str, name: str) -> None: ...
    def create_load(self, name: str) -> Instruction: ...
    def create_load_deref(self, name: str) -> Instruction: ...
    def create_load_closure(self, name: str) -> Instruction: ...
    def create_load_attr(self, name: str) -> Instruction: ...
    def create_store(self, name: str) -> Instruction: ...
    def create_load_const_unchecked(self, value: object) -> Instruction: ...
    def get_instructions(self) -> list[Instruction]: ...
