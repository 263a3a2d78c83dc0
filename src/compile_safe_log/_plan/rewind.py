"""Show each deferred call the program's state as it was at that call.

A plan runs after Dynamo has written the frame's changes back. A change that came after a log call
is hidden when the plan begins, and made again in its turn. Nothing is taken back at the end, so
what a handler or another thread has done in the meantime stays.
"""

from __future__ import annotations

import collections
import contextlib
import operator
from collections.abc import Collection
from typing import Any, Final

ABSENT: Final[Any] = object()
"""The value of an attribute, an item or a member that is not there."""


class Place:
    """One item of a dict. The subclasses are other things that hold one value."""

    def __init__(self, owner: Any, key: Any) -> None:
        self.owner, self.key = owner, key
        self.original = self.final = self.get()

    def get(self) -> Any:
        """Return the value, with no code of the user's run."""
        return dict.get(self.owner, self.key, ABSENT)

    def set(self, value: Any) -> None:
        """Store or delete the value, with no code of the user's run."""
        is_ordered = isinstance(self.owner, collections.OrderedDict)
        kind: Any = collections.OrderedDict if is_ordered else dict
        if value is not ABSENT:
            kind.__setitem__(self.owner, self.key, value)
        elif self.get() is not ABSENT:
            kind.__delitem__(self.owner, self.key)

    def write(self, value: Any, kept: int = 0) -> None:
        """Make one of the frame's changes."""
        self.set(value)


class _Member(Place):
    def get(self) -> Any:
        return True if set.__contains__(self.owner, self.key) else ABSENT

    def set(self, value: Any) -> None:
        (set.discard if value is ABSENT else set.add)(self.owner, self.key)


class _Field(Place):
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


class Contents(Place):
    """All the items of a list or a deque."""

    def __init__(self, owner: Any, key: None = None) -> None:
        self._kind: Any = list if isinstance(owner, list) else collections.deque
        super().__init__(owner, key)
        self._shown = self.get()  # the items as the frame has them

    def get(self) -> list[Any]:
        return list(self._kind.__iter__(self.owner))

    def set(self, value: list[Any]) -> None:
        self._kind.clear(self.owner)
        self._kind.extend(self.owner, value)

    def splice(self, kept: int, items: tuple[Any, ...]) -> None:
        """Make the frame's change that puts `items` after the first `kept`."""
        if kept == len(self._shown):
            self._kind.extend(self.owner, items)
            self._shown += items
        else:
            self.write([*self._shown[:kept], *items])

    def write(self, value: list[Any], kept: int = 0) -> None:
        """Give the frame's items their new values, and keep what others have added or removed.

        The first `kept` are not new, even where the plan has shown a copy of one.
        """
        now, shown, self._shown = self.get(), self._shown, list(value)
        if len(now) == len(shown) and all(map(operator.is_, now, shown)):
            self.set(value)
            return
        is_full = len(value) == getattr(self.owner, "maxlen", None)
        for start in range(len(shown) if is_full else 0):  # an append pushes the oldest items out
            if all(map(operator.is_, shown[start:], value)):
                self._kind.extend(self.owner, value[len(shown) - start :])
                return
        indexes = collections.defaultdict(list)
        for index, item in reversed(list(enumerate(shown))):
            indexes[id(item)].append(index)
        merged, unplaced = [], dict(enumerate(value))
        for item in now:
            if not indexes.get(id(item)):
                merged.append(item)
            elif (index := indexes[id(item)].pop()) in unplaced:
                merged.append(unplaced.pop(index))
        for index, item in unplaced.items():
            if index >= len(shown) or (index >= kept and id(item) not in indexes):
                merged.append(item)
        self.set(merged)


def place_of(how: str, owner: Any, key: Any) -> Place:
    """Return the place of an "attribute", an "item", a set's "member" or a list's "contents"."""
    if how != "attribute":
        return {"item": Place, "member": _Member, "contents": Contents}[how](owner, key)
    is_field = hasattr(type(getattr(type(owner), key, None)), "__set__")
    return _Field(owner, key) if is_field or isinstance(owner, type) else Place(vars(owner), key)


def hide(places: Collection[Place]) -> None:
    """Put the original values back, and keep the present ones as the final ones."""
    for place in places:
        place.final = place.get()
    for place in places:
        place.set(place.original)


def store(how: str, owner: object, key: object, value: object) -> None:
    """Make one of the frame's changes, as `place_of` names it."""
    place_of(how, owner, key).set(value)


class Rewind:
    """The places that the frame changes after a log call. It is made before Dynamo writes them."""

    def __init__(self, *places: tuple[str, object, object]) -> None:
        self._places: list[Any] = [place_of(*place) for place in places]
        self._hidden = set(range(len(places)))

    def hide(self) -> None:
        """Put every place back as it was when the frame began."""
        hide(self._places)

    def splice(self, index: int, kept: int, *items: object) -> None:
        """Make a change to a list or a deque that is not the frame's last."""
        self._places[index].splice(kept, items)

    def restore(self, index: int, kept: int = 0) -> None:
        """Make the frame's last change to a place, with the very value that Dynamo put there."""
        self._hidden.remove(index)
        self._places[index].write(self._places[index].final, kept)

    def restore_rest(self) -> None:
        """Make the changes that the plan did not get to, because a call raised."""
        for index in sorted(self._hidden):
            self.restore(index)
