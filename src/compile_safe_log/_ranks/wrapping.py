"""Wrap other code's functions for a while, beside others who do the same."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Wrappers:
    """Plain functions and not wrapt's proxies, as these stand in the path of every record.

    One that has been wrapped in turn, as Sentry does, must stay, so each needs a way to be idle.
    """

    def __init__(self) -> None:
        self._added: dict[tuple[Any, str], tuple[object, object]] = {}

    def add(self, owner: Any, name: str, wrap: Callable[[Any], object]) -> None:
        """Does nothing if this attribute still has its wrapper."""
        if (owner, name) not in self._added:
            wrapper = wrap(getattr(owner, name))
            self._added[owner, name] = vars(owner).get(name), wrapper
            setattr(owner, name, wrapper)

    def remove(self) -> None:
        for (owner, name), (original, wrapper) in list(self._added.items()):
            if vars(owner).get(name) is wrapper:
                del self._added[owner, name]
                if original is None:  # it was inherited
                    delattr(owner, name)
                else:
                    setattr(owner, name, original)
