"""Tell from the source whether a place exists only for logging.

That is a log call, a value made only for one, or a test or a flag around one. This needs no trace,
so it also works where the package is uninstalled or set to native.
"""

from __future__ import annotations

import ast
import functools
import linecache
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from compile_safe_log._dynamo.counting.events import Position
from compile_safe_log._dynamo.guessing.evidence import is_log_call
from compile_safe_log._plan.nodes import UNKNOWN
from compile_safe_log._policy.bytecode import ADDS_TO_CONTAINER, DottedName

Part = Literal["call", "argument", "test"]
_WRITES = re.compile("write|open$|dump$|save|send$|put$")
_Function = ast.FunctionDef | ast.AsyncFunctionDef


def part_of_log_call(at: Position, reason: str) -> Part | None:
    around = _nodes_around(at)
    for node in around:
        if _is_log_call(node, at.names):
            assert isinstance(node, ast.Call)
            if at.span is None:
                name = _dotted(node.func)[-1]
                return "call" if re.search(rf"Logger|\b{name}\b", reason) else "argument"
            arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
            return "argument" if any(argument in around for argument in arguments) else "call"
    return None


def part_around_log_call(at: Position) -> Part | None:
    """Whether the line is the test of a branch that only logs, or sets what only logging reads."""
    around = _nodes_around(at)
    function = next((node for node in reversed(around) if isinstance(node, _Function)), None)
    statement = next((node for node in reversed(around) if isinstance(node, ast.stmt)), None)
    if function is None or statement is None:
        return None
    logging = _LoggingIn(function, at.names)
    if isinstance(statement, ast.If):
        return "test" if logging.is_test(statement) else None
    target = _target(statement)
    return "argument" if target and logging.is_only_logged(target) else None


def is_a_check(at: Position) -> bool:
    """Return whether the place is the test of an `assert`, or of an `if` that raises."""
    statements = [node for node in _nodes_around(at) if isinstance(node, ast.stmt)]
    if not statements or not isinstance(branch := statements[-1], ast.If):
        return bool(statements) and isinstance(statements[-1], ast.Assert)
    otherwise = branch.orelse
    if isinstance(branch.body[-1], ast.Return) and statements[1:]:
        otherwise = otherwise or getattr(statements[-2], "body", [])
    return any(isinstance(last, ast.Raise) for last in (*branch.body[-1:], *otherwise[-1:]))


def is_a_meter(at: Position) -> bool:
    """Return whether the statement at a place seems only to keep or return a value."""
    match next((node for node in reversed(_nodes_around(at)) if isinstance(node, ast.stmt)), None):
        case ast.Expr(ast.Call(ast.Attribute(_, method))):
            return method in ADDS_TO_CONTAINER
        case ast.Assign([target]) | ast.AugAssign(target):
            return isinstance(target, (ast.Attribute, ast.Subscript))
        case ast.Return(ast.Tuple() | ast.Dict() | ast.Call(ast.Attribute(_, "item" | "tolist"))):
            return True
    return False


def way_to_defer(at: Position) -> str:
    """Return the line that would defer a call at this place which seems only to write, or ""."""
    around = _nodes_around(at)
    function = next((node for node in reversed(around) if isinstance(node, _Function)), None)
    calls = [node for node in around if isinstance(node, ast.Call)]
    statement = next((node for node in reversed(around) if isinstance(node, ast.stmt)), None)
    name = (
        _dotted(calls[0].func)[-1] if calls and isinstance(statement, (ast.Expr, ast.With)) else ""
    )
    if function is None or not _WRITES.match(name):
        return ""
    if not any(isinstance(node, ast.Return) and node.value for node in ast.walk(function)):
        return f"put `@compile_safe_log.deferred` above `def {function.name}`"
    wrapped = f"compile_safe_log.deferred({ast.unparse(calls[0].func)})"
    return f"add `{name} = {wrapped}` outside the compiled code, and call that"


class _LoggingIn:
    def __init__(self, function: _Function, names: Mapping[str, object]) -> None:
        self._names = names
        self._nodes = list(ast.walk(function))
        self._assumed: set[DottedName] = set()
        # What runs, if an `if` does not leave, until the end of the function or of the loop's turn.
        self._rest: dict[ast.stmt, tuple[type, Sequence[ast.stmt]]] = {}
        for node in self._nodes:
            if node is function or isinstance(node, (ast.For, ast.While)):
                body = node.body
                leaving = ast.Return if node is function else ast.Continue
                self._rest |= {item: (leaving, body[i + 1 :]) for i, item in enumerate(body)}

    def is_test(self, branch: ast.If) -> bool:
        statements = [*branch.body, *branch.orelse]
        leaving, rest = self._rest.get(branch, (None, ()))
        if type(last := branch.body[-1]) is leaving and getattr(last, "value", None) is None:
            statements = [*branch.body[:-1], *branch.orelse, *rest]
            statements = [s for s in statements if type(s) is not leaving or vars(s).get("value")]
        nodes = (node for statement in statements for node in ast.walk(statement))
        has_call = any(_is_log_call(node, self._names) for node in nodes)
        return has_call and all(map(self._only_logs, statements))

    def is_only_logged(self, name: DottedName) -> bool:
        """Whether all that this function reads of a variable or an attribute is for logging."""
        if name in self._assumed:
            return True
        self._assumed.add(name)
        unexplained, is_logged = set(_reads(self._nodes, name)), False
        for node in self._nodes:
            reads = unexplained and unexplained.intersection(ast.walk(getattr(node, "test", node)))
            if reads and self._is_logging(node):
                unexplained -= reads
                is_logged |= _target(node) != name
        self._assumed.discard(name)
        return is_logged and not unexplained

    def _is_logging(self, node: ast.AST) -> bool:
        if isinstance(node, ast.If):
            return self.is_test(node)
        target = _target(node)
        return self.is_only_logged(target) if target else _is_log_call(node, self._names)

    def _only_logs(self, statement: ast.stmt) -> bool:
        if isinstance(statement, (ast.If, ast.For)):
            return all(map(self._only_logs, [*statement.body, *statement.orelse]))
        if isinstance(statement, ast.Expr) and _is_log_call(statement.value, self._names):
            return True
        target = _target(statement)
        return self.is_only_logged(target) if target else isinstance(statement, ast.Pass)


def _nodes_around(at: Position) -> list[ast.AST]:
    tree = _parse("".join(linecache.getlines(at.filename)))
    return list(_enclosing(tree, at)) if tree else []


@functools.lru_cache(maxsize=8)
def _parse(source: str) -> ast.Module | None:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return None


def _enclosing(node: ast.AST, at: Position) -> Iterator[ast.AST]:
    """The nodes that hold the position, outermost first."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, (ast.expr, ast.stmt)):
            yield from _enclosing(child, at)
        elif _holds(child, at):
            yield child
            yield from _enclosing(child, at)


def _holds(node: ast.expr | ast.stmt, at: Position) -> bool:
    last_line = node.end_lineno or node.lineno
    if at.span is None:
        return node.lineno <= at.lineno <= last_line
    start, end = (node.lineno, node.col_offset), (last_line, node.end_col_offset or 0)
    return start <= at.span[:2] and at.span[2:] <= end


def _target(node: ast.AST) -> DottedName | None:
    """What a statement assigns to, or adds to."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        *owner, method = _dotted(node.value.func)
        return tuple(owner) if method in ("add", "append") and all(owner) else None
    if not isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign)):
        return None
    target, *others = node.targets if isinstance(node, ast.Assign) else [node.target]
    name = _dotted(target.value if isinstance(target, ast.Subscript) else target)
    return name if all(name) and not others else None


def _reads(nodes: Sequence[ast.AST], name: DottedName) -> Iterator[ast.AST]:
    for node in nodes:
        is_read = isinstance(node, (ast.Name, ast.Attribute)) and isinstance(node.ctx, ast.Load)
        if is_read and _dotted(node) == name:
            yield node


def _is_log_call(node: ast.AST, names: Mapping[str, object]) -> bool:
    is_call = isinstance(node, ast.Call)
    return is_call and is_log_call(_dotted(node.func), lambda name: names.get(name, UNKNOWN))  # type: ignore[attr-defined]


def _dotted(node: ast.AST) -> DottedName:
    """`a.b().c` gives ("", "b", "c"): what a call returns is not known."""
    if isinstance(node, ast.Attribute):
        return (*_dotted(node.value), node.attr)
    if isinstance(node, ast.Call):
        return "", _dotted(node.func)[-1]
    return (getattr(node, "id", ""),)
