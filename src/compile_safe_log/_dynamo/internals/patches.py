"""Patches to Dynamo that check the shape of what they replace, and can be undone."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import wrapt

from compile_safe_log._dynamo.internals.lookup import Place

Handler = Callable[..., Any]


class SeamChangedError(Exception):
    """PyTorch no longer has the shape that a patch relies on."""


class Original:
    """The call that was intercepted. Calling this makes it, with other arguments if any are given.

    It remembers how that went, which tells PyTorch's errors from those of the patch.
    """

    def __init__(self, function: Handler, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.is_done = False
        self.result: Any = None
        self.error_id: int | None = None  # not the error, whose traceback leads back here

    def __call__(self, *args: Any) -> Any:
        try:
            if args:
                self.result = self.function(*args, *self.args[len(args) :], **self.kwargs)
            else:
                self.result = self.function(*self.args, **self.kwargs)
        except Exception as error:
            self.error_id = id(error)
            raise
        self.is_done = True
        return self.result


class Patches:
    def __init__(self) -> None:
        # Called, in the place of a handler, with an error that is the handler's own.
        self.recover: Callable[[Exception, Original], Any] | None = None
        self._undo: list[Callable[[], object]] = []

    def wrap(self, place: Place, handler: Handler) -> None:
        """Have `handler(original, ...)` called with the parameters that `place` lists."""
        owner, name, wanted = place.owner, place.name, place.parameters
        parameters = tuple(inspect.signature(getattr(owner, name)).parameters)
        if parameters[: len(wanted)] != wanted:
            raise SeamChangedError(f"{owner.__name__}.{name} now takes {', '.join(parameters)}")
        is_live = True

        def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
            given = args if instance is None else (instance, *args)
            leading = (*given[: len(wanted)], *(kwargs[key] for key in wanted[len(given) :]))
            original = Original(wrapped, args, kwargs)
            try:
                return handler(original, *leading)
            except Exception as error:
                if self.recover is None or id(error) == original.error_id:
                    raise
                return self.recover(error, original)

        handle: Any = wrapt.wrap_object(
            owner, name, wrapt.FunctionWrapper, (wrapper, lambda: is_live)
        )

        def undo() -> None:
            nonlocal is_live
            is_live = False  # all that can be done if someone else's closure now holds the wrapper
            inner = handle.__wrapped__
            outer: Any = vars(owner).get(name)  # wrapt 1 has no unwrap_object()
            if outer is handle:
                setattr(owner, name, inner)
            while isinstance(outer, wrapt.FunctionWrapper):
                if outer.__wrapped__ is handle:
                    outer.__wrapped__ = inner
                outer = outer.__wrapped__

        self._undo.append(undo)

    def replace(self, place: Place, make: Callable[[Handler], Handler]) -> None:
        """Put `make(original)` in a function's place, where `wrap` would cost too much."""
        original = getattr(place.owner, place.name)
        setattr(place.owner, place.name, replacement := make(original))

        def undo() -> None:
            if getattr(place.owner, place.name) is replacement:
                setattr(place.owner, place.name, original)

        self._undo.append(undo)

    def precede(self, table: list[Any], index: int, handler: Handler) -> None:
        """Put `handler` before an entry of a table of opcodes. If it returns true, that is all."""
        following = table[index]

        def run(*args: Any) -> Any:
            try:
                is_done = handler(*args)
            except Exception as error:
                if self.recover is None:
                    raise
                return self.recover(error, Original(following, args, {}))
            return None if is_done else following(*args)

        def undo() -> None:
            if table[index] is run:
                table[index] = following

        table[index] = run
        self._undo.append(undo)

    def undo(self) -> None:
        """Remove the patches, the newest first."""
        while self._undo:
            self._undo.pop()()
