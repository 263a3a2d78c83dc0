"""The one way to Dynamo's table of the changes that a frame makes to Python objects."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.protocols import Output, Variable
from compile_safe_log._dynamo.internals.variables import field, is_a, real_value, unwrap


def output_of(table: Any) -> Output | None:
    """Return the output graph that a table belongs to."""
    return table.output_graph_weakref()  # type: ignore[no-any-return]


def tracked_variables(output: Output) -> Iterable[Variable]:
    """Return the variables whose changes Dynamo will write back."""
    return output.side_effects.id_to_variable.values()  # type: ignore[no-any-return]


def all_stored_fields(output: Output) -> Mapping[Variable, Mapping[str, Variable]]:
    """Return the attributes, globals and cells that the frame has set, by their owners."""
    return output.side_effects.store_attr_mutations  # type: ignore[no-any-return]


def stored_fields(output: Output, owner: Variable) -> Mapping[str, Variable]:
    """Return what the frame has set on an object, even if this variable for it is unrealized."""
    table = all_stored_fields(output)
    if is_a(owner, names.NewGlobalVariable):  # each write to a global makes another of these
        scopes = (fields for other, fields in table.items() if type(other) is type(owner))
        return {name: value for fields in scopes for name, value in fields.items()}
    tracked = output.side_effects.id_to_variable.get(id(real_value(owner)), unwrap(owner))
    return table.get(unwrap(owner)) or table.get(tracked, {})


def cell_contents(output: Output, cell: Variable) -> Variable | None:
    """Return the variable in a cell without realizing it, or None if the cell is empty."""
    stored = all_stored_fields(output).get(cell, {})
    return stored.get("cell_contents", vars(cell).get("pre_existing_contents"))


def store_field(output: Output, owner: Variable, name: str, value: Variable) -> bool:
    """Set an attribute that no descriptor stands behind. Return False if Dynamo cannot."""
    table = output.side_effects
    if not table.is_attribute_mutation(owner):
        return False
    is_object = is_a(owner, names.UserDefinedObjectVariable)
    is_in_dict = names.STORE_IN_DICT and is_object and hasattr(field(owner, "value"), "__dict__")
    getattr(table, names.STORE_IN_DICT if is_in_dict else "store_attr")(owner, name, value)
    return True


def forget_field(output: Output, owner: Variable, name: str) -> None:
    """Keep Dynamo from writing an attribute back."""
    table = output.side_effects.store_attr_mutations
    del table[owner][name]
    if not table[owner]:
        del table[owner]


def count_hooks(output: Output) -> int:
    """Return how many hooks the frame has put on tensors."""
    return len(output.side_effects.tensor_hooks)


@contextlib.contextmanager
def keeping_table(output: Output, is_wanted: Callable[[], bool]) -> Iterator[None]:
    """Undo Dynamo's swap of the table for a copy after a subgraph, and keep the copy's contents.

    An object's variable holds on to the first table, and would go on writing where nothing reads.
    """
    table = output.side_effects
    yield
    if output.side_effects is not table and is_wanted():
        vars(table).update(vars(output.side_effects))
        output.side_effects = table
