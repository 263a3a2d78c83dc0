"""Have every Python process below this one start the package, however it was launched.

The environment names the spool of each `run --subprocesses` above a process. An installed package
finds that through its .pth file, and any other through a `sitecustomize` on PYTHONPATH.
"""

from __future__ import annotations

import functools
import os
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import wrapt

SPOOLS = "_COMPILE_SAFE_LOG_SPOOLS"
_HOOK_FOLDER = str(Path(__file__).parents[2] / "_compile_safe_log_startup" / "python_path")


def spools() -> list[Path]:
    return [Path(entry) for entry in _entries(os.environ, SPOOLS)]


def reach(spool: Path) -> None:
    wanted = {SPOOLS: str(spool), "PYTHONPATH": _HOOK_FOLDER}
    os.environ.update(_additions(os.environ, wanted))
    wrapt.wrap_function_wrapper(subprocess.Popen, "__init__", functools.partial(_popen, wanted))


def _popen(wanted: Mapping[str, str], wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """A launcher often gives its workers an environment, or a PYTHONPATH, of their own."""
    given = os.environ if kwargs.get("env") is None else kwargs["env"]
    environment = {os.fsdecode(name): value for name, value in given.items()}
    if additions := _additions(environment, wanted):
        kwargs = {**kwargs, "env": environment | additions}
    return wrapped(*args, **kwargs)


def _additions(environment: Mapping[str, str], wanted: Mapping[str, str]) -> dict[str, str]:
    return {
        name: os.pathsep.join([entry, *_entries(environment, name)])
        for name, entry in wanted.items()
        if entry not in _entries(environment, name)
    }


def _entries(environment: Mapping[str, str], name: str) -> list[str]:
    text = os.fsdecode(environment.get(name, ""))
    return text.split(os.pathsep) if text else []
