"""A message as far as it is known without running the graph, to show if the graph raises."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence

from compile_safe_log._dynamo.tracing.steps import Notes
from compile_safe_log._plan.nodes import (
    Attribute,
    Call,
    Items,
    Literal,
    Node,
    Operation,
    RuntimeName,
)

_PLACEHOLDER = re.compile(r"%[-+ #0-9.]*[a-zA-Z]")
_SHOW_THEIR_ARGUMENT = {f"builtins.{n}" for n in ("str", "repr", "format", "float", "int", "round")}
_LONGEST = 1000


def preview(node: Node) -> str:
    match node:
        case Notes():
            return node.preview
        case Literal(value):
            return str(value)[:_LONGEST]
        case Items(_, items):
            return f"[{', '.join(map(preview, items))}]"[:_LONGEST]
        case Call(Attribute(_, "item")):
            return "<number>"
        case Call(Attribute(Literal(str(glue)), "join"), [Items(_, items)]):
            return glue.join(map(preview, items))[:_LONGEST]
        case Call(Attribute(owner, _)):
            return preview(owner)
        case Call(RuntimeName(path), [first, *_]) if path in _SHOW_THEIR_ARGUMENT:
            return preview(first)
        case Operation("%", [Literal(str()) as template, values]):
            return message([template, *(values.items if isinstance(values, Items) else [values])])
        case Operation("+", operands):
            return "".join(map(preview, operands))[:_LONGEST]
    return "<?>"


def message(arguments: Sequence[Node]) -> str:
    """Return a log call's arguments as text, filled into the format if there is one."""
    texts = [*map(preview, arguments)]
    for index, text in enumerate(texts):
        rest = list(arguments[index + 1 :])
        if rest and len(_PLACEHOLDER.findall(text)) == len(rest):
            return _PLACEHOLDER.sub(lambda spec: _fill(spec[0], rest.pop(0)), text)  # noqa: B023
    return " ".join(texts)


def _fill(spec: str, node: Node) -> str:
    if isinstance(node, Literal):
        with contextlib.suppress(TypeError, ValueError):
            return spec % (node.value,)
    return preview(node)
