"""Seam: the key of PyTorch's cache of whole compiled functions, and the loading of a saved one."""

from __future__ import annotations

import hashlib
import os
from typing import Any

from compile_safe_log import _state
from compile_safe_log._cache_key import cache_key
from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.patches import Original, Patches


def patch(patches: Patches) -> None:
    for place, handler in (names.PACKAGE_KEY, _key), (names.LOAD_SAVED, _load):
        if place.name:  # older releases save no code
            patches.wrap(place, handler)


def _key(original: Original) -> Any:
    return hashlib.sha256(f"{original()} {cache_key()}".encode()).hexdigest()


def _load(original: Original, file: object) -> Any:
    if isinstance(path := getattr(file, "name", None), str):
        _state.loaded_files.add(os.path.abspath(path))
    return original()
