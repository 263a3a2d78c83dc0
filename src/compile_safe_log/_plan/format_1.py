"""What saved plans of format 1 need. They run before Dynamo writes the frame's changes back.

Such a plan makes the changes itself, and undoes them at its end, because Dynamo's code counts on
finding the old values. What it or a handler changed besides is put in again after Dynamo's writes.
"""

from __future__ import annotations

from typing import Any

from compile_safe_log._plan.rewind import Contents, Place, hide, place_of


class Changes:
    """Saved plans call these methods by name."""

    def __init__(self) -> None:
        self._places: dict[tuple[int, object], Any] = {}
        self._dynamos: dict[Place, object] = {}  # the values that Dynamo's writes are to replace

    def show(self, how: str, owner: object, key: object, value: object) -> None:
        """Make a change that Dynamo will make again."""
        self.keep(how, owner, key, value)
        self.overwrite(how, owner, key)

    def keep(self, how: str, owner: object, key: object, value: object) -> None:
        """Make a change that only the plan knows of."""
        (place := self._place(how, owner, key)).set(value)
        self._dynamos[place] = place

    def get(self, how: str, owner: Any, key: str) -> object:
        """Return an attribute or a global."""
        return getattr(owner, key) if how == "attribute" else owner[key]

    def overwrite(self, how: str, owner: object, key: object) -> None:
        """Let Dynamo have the last word on a place."""
        place = self._place(how, owner, key)
        self._dynamos[place] = place.get()

    def splice(self, real: Any, kept: int | None = None, *items: object) -> None:
        """Put `items` after the first `kept` items. With no `kept`, only watch the sequence."""
        place = self._place("contents", real, None)
        if kept is not None:
            place.splice(kept, items)

    def undo(self) -> None:
        """Put the old values back for Dynamo."""
        hide(self._places.values())

    def redo(self) -> None:
        """Make the changes again that Dynamo does not know of."""
        for place in self._places.values():
            if isinstance(place, Contents):
                written = place.get()
                place.set(place.final)
                place.write(written)
            elif place.final is not self._dynamos[place]:
                place.set(place.final)

    def _place(self, how: str, owner: object, key: object) -> Any:
        place = place_of(how, owner, key)
        return self._places.setdefault((id(place.owner), key), place)


def finish(later: list[Any]) -> None:
    """Redo a plan's changes and raise its error, once Dynamo has made the frame's changes."""
    if later and isinstance(later[-1], Changes):
        later.pop().redo()
    if later:
        raise later.pop()
