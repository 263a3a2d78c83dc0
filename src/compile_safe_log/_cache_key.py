"""Tell the caches that hold compiled code whether the package is on, and how it is set."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path

from compile_safe_log import _state
from compile_safe_log._policy.modes import leaves_all_native
from compile_safe_log._settings.mode_rules import current_rules
from compile_safe_log._version import VERSION


def cache_key() -> str:
    """Return text that differs wherever the package would compile a function differently."""
    rules = current_rules()
    if not _state.seams or leaves_all_native(rules):
        return "off"
    return f"{VERSION} {_source_digest()} {rules} {','.join(_state.problems)}"


@functools.cache
def _source_digest() -> str:
    """Return a digest of the compiler's side, because a checkout changes without a new version."""
    home, digest = Path(__file__).parent, hashlib.sha256()
    for folder in ("_dynamo", "_plan", "_policy"):
        for path in sorted((home / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
