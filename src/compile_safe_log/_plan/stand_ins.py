"""Stand-in frames: functions whose file, name, line and globals are those of a call site."""

from __future__ import annotations

import ast
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from compile_safe_log import _state

_RESUME_NAME = re.compile(r"(?:torch_dynamo_resume_in_)+(.+?)(?:_at_\d+)+\Z")
_DYNAMO_FILE = os.path.join("", "torch", "_dynamo", "")
_OWN_FILE = os.path.dirname(os.path.dirname(__file__)) + os.sep
RUNNER_FILE = os.path.join(os.path.dirname(__file__), "runner.py")
_FEW_FRAMES = 20
_ROOM_FOR_HANDLERS = 150


class Scope(NamedTuple):
    """A function that a log call was made from."""

    filename: str
    name: str
    qualname: str
    module: str
    token: str

    @classmethod
    def of(cls, code: CodeType, namespace: dict[str, Any]) -> Scope:
        """Return the scope of a function's code and globals."""
        module, token = str(namespace.get("__name__")), ""
        if getattr(sys.modules.get(module), "__dict__", None) is not namespace:
            token = f"{os.getpid()}:{id(namespace)}"
            _state.namespaces[token] = namespace
        return cls(code.co_filename, *_names(code), module, token)

    def namespace(self) -> dict[str, Any]:
        """Return the function's globals, or as much of them as this process has."""
        if self.token in _state.namespaces:
            return _state.namespaces[self.token]
        if not self.token and self.module in sys.modules:
            return vars(sys.modules[self.module])
        return {"__name__": self.module}


# The frames of a call, the outermost first, each with its line.
Path = tuple[tuple[Scope, int], ...]


def is_dynamo_code(code: CodeType) -> bool:
    """Return whether code is one of Dynamo's own wrappers or polyfills."""
    return _DYNAMO_FILE in code.co_filename


def original_name(name: str) -> str:
    """Return a function's own name, where Dynamo has renamed the part after a break."""
    # This runs on every step, and the first test is faster than the pattern.
    return _RESUME_NAME.sub(r"\1", name) if name.startswith("torch_dynamo_") else name


def _names(code: CodeType) -> tuple[str, str]:
    name = original_name(code.co_name)
    owner, dot, _ = getattr(code, "co_qualname", "").rpartition(".")
    return name, owner + dot + name


def compile_stand_in(
    filename: str, name: str, qualname: str, parameters: str, body: Iterable[tuple[int, str]]
) -> CodeType:
    """Compile statements into a function, each on the line given with it."""
    module = ast.parse(f"def stand_in({parameters}): pass")
    statements = []
    for line, source in body:
        for statement in ast.parse(source).body:
            for node in ast.walk(statement):
                # No columns: they would point into the user's line at random.
                vars(node).update(lineno=line, end_lineno=line, col_offset=-1, end_col_offset=-1)
            statements.append(statement)
    vars(module.body[0])["body"] = statements
    constants = compile(module, filename, "exec", dont_inherit=True).co_consts
    code = next(constant for constant in constants if isinstance(constant, CodeType))
    if sys.version_info >= (3, 11):
        code = code.replace(co_qualname=qualname)
    return code.replace(co_name=name)


@_state.cached
def forwarder(filename: str, name: str, qualname: str, line: int) -> CodeType:
    """Code that calls its first argument with the others."""
    return compile_stand_in(filename, name, qualname, "f, *args", [(line, "return f(*args)")])


def callers_of(frame: FrameType | None, count: int) -> list[Callable[..., Any]]:
    """Stand-ins for the callers of the compiled function above `frame`, the outermost first."""
    found: list[Callable[..., Any]] = []
    past_compiled_function = False
    while frame is not None and len(found) < count:
        code = frame.f_code
        if _DYNAMO_FILE not in code.co_filename and not code.co_filename.startswith(_OWN_FILE):
            if past_compiled_function:
                # Cached by name: code that Dynamo has rewritten may hold a dict, and not hash.
                stand_in = forwarder(code.co_filename, *_names(code), frame.f_lineno or 1)
                found.append(FunctionType(stand_in, frame.f_globals))
            # A function that a break has split is on the stack once for each part.
            past_compiled_function = past_compiled_function or not _RESUME_NAME.match(code.co_name)
        frame = frame.f_back
    if len(found) > _FEW_FRAMES:  # each stand-in is a frame more, on top of the real one
        del found[max(_FEW_FRAMES, sys.getrecursionlimit() - _depth() - _ROOM_FOR_HANDLERS) :]
    return found[::-1]


def _depth() -> int:
    return sum(1 for _ in traceback.walk_stack(sys._getframe()))
