"""Tell from the source whether a break lies in a log call, or in a value made only for one.

This needs no help from the rest of the package, so it also works after `uninstall()`.
"""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import logging
import re
import types
import warnings
from collections.abc import Iterator, Mapping
from typing import Literal

from compile_safe_log._dynamo.counting.events import UNKNOWN, Position

_LOG_METHOD = re.compile(
    r"(debug|info|warn|warning|error|exception|critical|fatal|trace|success|log)(_once|_advice)?"
    r"|isEnabledFor|getEffectiveLevel|getLogger|getChild"
)
_LOGGER_NAME = re.compile(r"(\w*_)?(log|logger|logging|LOG|LOGGER)|\w*Logger|getChild")


def part_of_log_call(at: Position, reason: str) -> Literal["call", "argument"] | None:
    around = _nodes_around(at)
    for node in around:
        if isinstance(node, ast.Call) and _is_log_call(node, at.names):
            if at.span is None:
                name = _last_name(node.func)
                return "call" if re.search(rf"Logger|\b{name}\b", reason) else "argument"
            arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
            return "argument" if any(argument in around for argument in arguments) else "call"
    return None


def assigns_only_to_log(at: Position) -> bool:
    """Whether the line sets a local that is only logged, like a message built beforehand."""
    around = _nodes_around(at)
    scope = next((n for n in reversed(around) if isinstance(n, ast.FunctionDef)), None)
    target = next(filter(None, map(_assigned_name, around)), None)
    return bool(scope and target and _only_logged(target, scope, at.names))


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


def _only_logged(name: str, scope: ast.FunctionDef, names: Mapping[str, object]) -> bool:
    """Whether a local reaches a log call, directly or through other locals, and nothing else."""
    nodes = list(ast.walk(scope))
    calls = [node for node in nodes if isinstance(node, ast.Call) and _is_log_call(node, names)]
    outer = {
        n for node in nodes if isinstance(node, (ast.Global, ast.Nonlocal)) for n in node.names
    }
    carriers = [name]
    is_logged = False
    for carrier in carriers:  # grows as the value is copied into other locals
        logged = {read for call in calls for read in _reads(call, carrier)}
        is_logged |= bool(logged)
        remaining = _reads(scope, carrier) - logged
        for node in nodes:
            if (target := _assigned_name(node)) and (reads := _reads(node, carrier) & remaining):
                remaining -= reads
                if target not in carriers:
                    carriers.append(target)
        if remaining or carrier in outer:
            return False
    return is_logged


def _assigned_name(node: ast.AST) -> str | None:
    if not isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign)):
        return None
    target, *others = node.targets if isinstance(node, ast.Assign) else [node.target]
    return target.id if isinstance(target, ast.Name) and not others else None


def _reads(node: ast.AST, name: str) -> set[ast.Name]:
    found = (child for child in ast.walk(node) if isinstance(child, ast.Name))
    return {child for child in found if child.id == name and isinstance(child.ctx, ast.Load)}


def _is_log_call(call: ast.Call, names: Mapping[str, object]) -> bool:
    callee = _resolve(call.func, names)
    while isinstance(callee, functools.partial):
        callee = callee.func
    if callee is print or callee is warnings.warn:
        return True
    if isinstance(callee, types.MethodType) and _is_logger(callee.__self__):
        return True
    if isinstance(callee, types.FunctionType) and callee.__module__ == "logging":
        return True
    if not isinstance(call.func, ast.Attribute):
        return False
    receiver = _resolve(call.func.value, names)
    if _is_logger(receiver):
        return True
    name = _last_name(call.func.value)
    if (name, call.func.attr) == ("tqdm", "write"):
        return True
    return bool(_LOGGER_NAME.fullmatch(name) and _LOG_METHOD.fullmatch(call.func.attr))


def _is_logger(value: object) -> bool:
    kind = type(value)
    is_stdlib = issubclass(kind, (logging.Logger, logging.LoggerAdapter))
    return is_stdlib or str(kind.__module__).partition(".")[0] in ("loguru", "structlog")


def _resolve(node: ast.expr, names: Mapping[str, object]) -> object:
    """The object that a dotted name stands for, found without running any of the user's code."""
    if isinstance(node, ast.Name):
        return names.get(node.id, UNKNOWN)
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_resolve(node.value, names), node.attr, UNKNOWN)
    return UNKNOWN


def _last_name(node: ast.expr) -> str:
    if isinstance(node, ast.Call):
        return _last_name(node.func)
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")
