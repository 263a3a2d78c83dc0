"""Run the real command in a real process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

COMMAND = [sys.executable, "-m", "compile_safe_log"]
_SETTINGS = ("COMPILE_SAFE_LOG", "DISABLE_LOGS", "LOGGER_METHODS", "PYTEST_", "NO_COLOR")

# Line 9 logs, and line 11 branches on data.
MODEL = """\
import logging
import torch

log = logging.getLogger("model")

@torch.compile(backend="eager")
def step(x):
    x = x + 1
    log.warning("stepping")
    x = x * 2
    if x.sum() > 0:
        x = x + 1
    return x
"""


def environment(**variables: str) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_SETTINGS)}
    return {**kept, **variables}


def execute(words, folder: Path, *, stdin="", **variables) -> subprocess.CompletedProcess:
    return subprocess.run(
        [str(word) for word in words],
        cwd=folder,
        env=environment(**variables),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=600,
    )


def command(folder: Path, *words, **options) -> subprocess.CompletedProcess:
    return execute([*COMMAND, *words], folder, **options)


def write(path: Path, *parts: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(map(textwrap.dedent, parts)), encoding="utf-8")
    return path


def rows(text: str) -> list[str]:
    """The lines of a table, without its padding."""
    return [" ".join(line.split()) for line in text.splitlines()]


def assert_refused(result: subprocess.CompletedProcess, *phrases: str) -> None:
    assert result.returncode == 2, result.stderr
    (line,) = result.stderr.splitlines()
    for phrase in phrases:
        assert phrase in line
