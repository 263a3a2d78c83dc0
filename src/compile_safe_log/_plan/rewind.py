"""Show each deferred call the program's state as it was at that call.

A plan runs before Dynamo writes the frame's changes back, so it finds the state as it was on entry.
It makes the frame's changes itself as it goes, and takes them back at its end, because Dynamo's
code counts on finding the old values. What the plan or a handler changed in the same places is put
in again after Dynamo's writes.
"""

from __future__ import annotations

import collections
import contextlib
from typing import Any, Final

ABSENT: Final[Any] = object()
"""The value of an attribute, an item or a member that is not there."""


class _Place:
    """One item of a dict. The subclasses are other things that hold one value."""

    def __init__(self, owner: Any, key: Any) -> None:
        self.owner, self.key = owner, key
        self.original = self.shown = self.final = self.get()

    def get(self) -> Any:
        return dict.get(self.owner, self.key, ABSENT)

    def set(self, value: Any) -> None:
        is_ordered = isinstance(self.owner, collections.OrderedDict)
        kind: Any = collections.OrderedDict if is_ordered else dict
        if value is not ABSENT:
            kind.__setitem__(self.owner, self.key, value)
        elif self.get() is not ABSENT:
            kind.__delitem__(self.owner, self.key)

    def undo(self) -> None:
        self.final = self.get()
        self.set(self.original)

    def redo(self) -> None:
        if self.final is not self.shown:
            self.set(self.final)


class _Member(_Place):
    def get(self) -> Any:
        return True if set.__contains__(self.owner, self.key) else ABSENT

    def set(self, value: Any) -> None:
        (set.discard if value is ABSENT else set.add)(self.owner, self.key)


class _Field(_Place):
    """An attribute of a class, or one that is in no `__dict__`: a slot, a cell's, a gradient."""

    def get(self) -> Any:
        if isinstance(self.owner, type):
            return vars(self.owner).get(self.key, ABSENT)
        try:
            return object.__getattribute__(self.owner, self.key)
        except (AttributeError, ValueError):  # the second from an empty cell
            return ABSENT

    def set(self, value: Any) -> None:
        kind: Any = type if isinstance(self.owner, type) else object
        if value is not ABSENT:
            kind.__setattr__(self.owner, self.key, value)
        else:
            with contextlib.suppress(AttributeError):
                kind.__delattr__(self.owner, self.key)


class _Sequence:
    """A list or a deque, which Dynamo writes back whole, over what a handler has appended."""

    def __init__(self, real: Any) -> None:
        self.real = real
        self.kind: Any = list if isinstance(real, list) else collections.deque
        self.original = list(self.kind.__iter__(real))
        self.length = len(self.original)  # as the frame has it
        self.appended: list[tuple[int, object]] = []  # each with the frame's length at the time

    def splice(self, kept: int, items: list[object]) -> None:
        self._notice_appended()
        is_cleared = kept == 0 and len(items) < self.length
        moved = [item for index, item in self.appended if index > kept and not is_cleared]
        self.appended = [(index, item) for index, item in self.appended if index <= kept]
        self._cut(kept + len(self.appended))
        self.kind.extend(self.real, [*items, *moved])
        self.length = kept + len(items)

    def undo(self) -> None:
        self._notice_appended()
        self.kind.clear(self.real)
        self.kind.extend(self.real, self.original)

    def redo(self) -> None:
        for index, item in reversed(self.appended):
            self.kind.insert(self.real, index, item)

    def _notice_appended(self) -> None:
        new = range(self.length + len(self.appended), self.kind.__len__(self.real))
        self.appended += [(self.length, self.kind.__getitem__(self.real, index)) for index in new]

    def _cut(self, length: int) -> None:
        while self.kind.__len__(self.real) > length:
            self.kind.pop(self.real)


class Rewind:
    """Saved plans call these methods by name. `how` is "attribute", "item" or "member"."""

    def __init__(self) -> None:
        self._places: dict[tuple[int, object], _Place] = {}
        self._sequences: dict[int, _Sequence] = {}

    def show(self, how: str, owner: object, key: object, value: object) -> None:
        """Make a change that Dynamo will make again."""
        place = self._place(how, owner, key)
        place.set(value)
        place.shown = value

    def keep(self, how: str, owner: object, key: object, value: object) -> None:
        """Make a change that only the plan knows of."""
        place = self._place(how, owner, key)
        place.set(value)
        place.shown = place

    def get(self, how: str, owner: object, key: str) -> object:
        return getattr(owner, key) if how == "attribute" else owner[key]  # type: ignore[index]

    def overwrite(self, how: str, owner: object, key: object) -> None:
        """Let Dynamo have the last word here: the frame writes it after its last call."""
        place = self._place(how, owner, key)
        place.shown = place.get()

    def splice(self, real: Any, kept: int | None = None, *items: object) -> None:
        """Put `items` after the first `kept` items. With no `kept`, only watch the sequence."""
        if id(real) not in self._sequences:
            self._sequences[id(real)] = _Sequence(real)
        if kept is not None:
            self._sequences[id(real)].splice(kept, list(items))

    def undo(self) -> None:
        for change in reversed(self._changes()):
            change.undo()

    def redo(self) -> None:
        for change in self._changes():
            change.redo()

    def _changes(self) -> list[_Place | _Sequence]:
        return [*self._places.values(), *self._sequences.values()]

    def _place(self, how: str, owner: Any, key: Any) -> _Place:
        kind = _Member if how == "member" else _Place
        if how == "attribute":
            is_field = hasattr(type(getattr(type(owner), key, None)), "__set__")
            if is_field or isinstance(owner, type):
                kind = _Field
            else:
                owner = vars(owner)
        if (place := self._places.get((id(owner), key))) is None:
            place = self._places[id(owner), key] = kind(owner, key)
        return place
