"""Look a private name of torch up, and note the feature that is lost if it has gone."""

from __future__ import annotations

import dataclasses
import importlib
import inspect
import re
from collections import defaultdict
from typing import Any

import torch

CORE = "core"
"""The feature without which nothing can be deferred."""
RELEASE = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))

missing: defaultdict[str, list[str]] = defaultdict(list)
"""By feature. It describes the torch that is installed, and so never changes."""
sought: list[tuple[str, str]] = []
"""Each name that this release must have, with its feature."""


class Absent(Exception):
    """Stands for a class that this release does not have. It has no instances, and catches none."""


@dataclasses.dataclass(frozen=True)
class Place:
    """A function to patch, and the parameters with which it must begin."""

    owner: Any
    name: str
    parameters: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Finder:
    """`first` and `last` are the tested releases between which a name must exist.

    Outside them it is used if it is there. Inside them its absence means a rename, and must not be
    taken for an older way of doing things.
    """

    feature: str = CORE
    first: tuple[int, ...] = (0,)
    last: tuple[int, ...] = (99,)

    def since(self, *release: int) -> Finder:
        """Return a finder for names that exist from a release on."""
        return dataclasses.replace(self, first=release)

    def until(self, *release: int) -> Finder:
        """Return a finder for names that exist up to a release."""
        return dataclasses.replace(self, last=release)

    def __call__(self, path: str, members: str = "") -> Any:
        """`path` is "module:name", from `torch._dynamo` if it begins with a dot.

        Paths that differ between releases are joined by "|". `members` are the attributes that
        are used on what is found, or on its instances.
        """
        found = next(
            (item for item in map(_resolve, path.split("|")) if item is not Absent), Absent
        )
        self._note(path, found is not Absent)
        for member in members.split() if found is not Absent else ():
            self.member(found, member)
        return found

    def member(self, owners: Any, names: str) -> str:
        """Return the one of `names`, joined by "|", that a class or its instances have, or ""."""
        owners = owners if isinstance(owners, tuple) else (owners,)
        if owners[0] is Absent:
            return ""
        found = next((n for n in names.split("|") if any(_has(owner, n) for owner in owners)), "")
        self._note(f"{getattr(owners[0], '__name__', '')}:{names}", bool(found))
        return found

    def mention(self, owner: Any, method: str, name: str) -> None:
        """Check that a method still uses an attribute on which the package relies."""
        if owner is not Absent:
            self._note(f"{owner.__name__}.{method}:{name}", name in _names(owner, method))

    def place(self, owner: Any, name: str, parameters: str = "") -> Place:
        """Return a function to patch, with the parameters that it must begin with."""
        return Place(owner, self.member(owner, name), tuple(parameters.split()))

    def _note(self, path: str, is_found: bool) -> None:
        if self.first <= RELEASE <= self.last:
            sought.append((path, self.feature))
            if not is_found:
                missing[self.feature].append(path.lstrip(".:").replace(":", "."))


def _resolve(path: str) -> Any:
    module, _, name = path.partition(":")
    try:
        found: Any = importlib.import_module(module or "torch._dynamo", "torch._dynamo")
    except ImportError:
        return Absent
    for part in filter(None, name.split(".")):
        found = getattr(found, part, Absent)
    return found


def _has(owner: Any, name: str) -> bool:
    if hasattr(owner, name) or name in getattr(owner, "__dataclass_fields__", ()):
        return True
    return any(name in _names(base, "__init__") for base in getattr(owner, "__mro__", ()))


def _names(owner: Any, method: str) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(vars(owner).get(method, len)), "__code__", None)
    return () if code is None else code.co_names
