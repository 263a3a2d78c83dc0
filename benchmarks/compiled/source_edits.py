"""Take the log lines out of a library's module, in memory, as a person would edit its source."""

import ast
import gc
import inspect
import types
from collections.abc import Callable, Iterator


def remove_log_lines(module: types.ModuleType, *, by_hand: bool) -> Callable[[], None]:
    """Delete each `logger.x(...)` statement in the module's functions.

    With `by_hand`, the statement hands out the values that it would show instead, and the function
    returned here runs the real statements on them, to be called after the model.
    """
    editor = _Editor(module, by_hand)
    tree = ast.fix_missing_locations(editor.visit(ast.parse(inspect.getsource(module))))
    edited = {
        (code.co_name, code.co_firstlineno): code
        for code in _nested(compile(tree, module.__file__, "exec"))
    }
    for function in gc.get_objects():  # decorators and properties hide some from the module
        if type(function) is types.FunctionType and function.__globals__ is vars(module):
            old = function.__code__
            new = edited.get((old.co_name, old.co_firstlineno))
            if new and "logger" in old.co_names and new.co_freevars == old.co_freevars:
                function.__code__ = new
    pending = module.pending_log_lines = []

    def log_pending() -> None:
        for index, *values in pending:
            editor.statements[index](*values)
        pending.clear()

    return log_pending


class _Editor(ast.NodeTransformer):
    def __init__(self, module: types.ModuleType, by_hand: bool) -> None:
        self.statements: list[Callable[..., None]] = []
        self._globals = vars(module)
        self._by_hand = by_hand

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        if not isinstance(node.value, ast.Call) or not ast.unparse(node).startswith("logger."):
            return node
        if not self._by_hand:
            return ast.copy_location(ast.Pass(), node)
        values = []

        def take(value: ast.expr) -> ast.expr:
            values.append(ast.unparse(value))
            return ast.parse(f"values[{len(values) - 1}]", mode="eval").body

        for index, argument in enumerate(node.value.args):
            if isinstance(argument, ast.JoinedStr):
                for field in argument.values:
                    if isinstance(field, ast.FormattedValue):
                        field.value = take(field.value)
            elif not isinstance(argument, ast.Constant):
                node.value.args[index] = take(argument)
        entry = f"({len(self.statements)}, {', '.join(values)})"
        self.statements.append(eval(f"lambda *values: {ast.unparse(node)}", self._globals))
        hand_out = ast.parse(f"pending_log_lines.append({entry})").body[0]
        return ast.increment_lineno(hand_out, node.lineno - 1)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)
