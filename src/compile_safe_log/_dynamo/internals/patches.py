"""Patches to Dynamo that check the shape of what they replace, and can be undone."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import wrapt

# The seams that are patched now. Features that depend on a seam look it up here.
active_seams: set[str] = set()


class SeamChangedError(Exception):
    """PyTorch no longer has the shape that a patch relies on."""


def require(owner: Any, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise SeamChangedError(f"{owner.__name__}.{name} is missing")


def require_mention(owner: Any, name: str, attribute: str) -> None:
    """Check that a method still uses an attribute that we set for it."""
    require(owner, name)
    if attribute not in inspect.unwrap(getattr(owner, name)).__code__.co_names:
        raise SeamChangedError(f"{owner.__name__}.{name} no longer uses {attribute}")


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any], *leading: str) -> None:
        """Wrap a function whose parameters begin with `leading`."""
        require(owner, name)
        parameters = tuple(inspect.signature(getattr(owner, name)).parameters)
        if parameters[: len(leading)] != leading:
            raise SeamChangedError(f"{owner.__name__}.{name} now takes {', '.join(parameters)}")
        is_live = True

        def enabled() -> bool:
            return is_live

        handle = wrapt.wrap_object(owner, name, wrapt.FunctionWrapper, (wrapper, enabled))

        def undo() -> None:
            nonlocal is_live
            is_live = False  # all that can be done if someone else's closure now holds the wrapper
            with contextlib.suppress(wrapt.WrapperNotOutermostError):
                wrapt.unwrap_object(owner, name, handle, missing_ok=True)

        self._undo.append(undo)

    def replace_item(self, table: list[Any], index: int, value: object) -> None:
        original, table[index] = table[index], value

        def undo() -> None:
            if table[index] is value:
                table[index] = original

        self._undo.append(undo)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
