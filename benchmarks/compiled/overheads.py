"""What the package costs code that is not compiled: its import, and eager logging."""

import logging
import os
import subprocess
import sys
import timeit

import torch

import compile_safe_log

_TIMED_IMPORT = """\
import sys, time
started = time.perf_counter()
import {}
print(time.perf_counter() - started)
assert "torch" not in sys.modules
"""
_CALLS = 2000


def measure(rounds: int) -> dict:
    """For each cost, seconds per round with the package, and for what it is held against."""
    samples = {name: {"package": [], "baseline": []} for name in ("import", "eager_logging")}
    _import_seconds("compile_safe_log")  # writes the bytecode that an installed package has
    turns = (["package", "baseline", "baseline", "package"] * rounds)[: 2 * rounds]
    for side in turns:
        modules = "compile_safe_log" if side == "package" else "logging, wrapt"
        samples["import"][side].append(_import_seconds(modules))
    for side in turns:
        samples["eager_logging"][side].append(_logging_seconds(side == "package"))
    compile_safe_log.uninstall()
    return samples


def _import_seconds(modules: str) -> float:
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    code = _TIMED_IMPORT.format(modules)
    return float(subprocess.check_output([sys.executable, "-c", code], env=environment))


def _logging_seconds(is_installed: bool) -> float:
    """One enabled call and one disabled call, with Dynamo loaded so that the patches are in."""
    torch.compiler.reset()
    if is_installed:
        compile_safe_log.install("defer")
    else:
        compile_safe_log.uninstall()
    log = logging.getLogger("eager")
    log.handlers, log.propagate = [logging.NullHandler()], False
    log.setLevel(logging.INFO)
    calls = 'log.info("step %d", 1); log.debug("step %d", 1)'
    return min(timeit.repeat(calls, globals={"log": log}, number=_CALLS, repeat=3)) / _CALLS
