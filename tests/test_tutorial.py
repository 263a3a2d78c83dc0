"""The tutorial's commands, as they are written, print what it shows."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ranks.rank_jobs import TIMEOUT, free_port, wait_until

ROOT = Path(__file__).parent.parent


def steps():
    """Yield each command, with the output that is shown under it."""
    page = (ROOT / "docs/tutorial.md").read_text("utf-8")
    for block in re.findall(r"^```console\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            yield step.split("\n", 1)


def matches(shown, printed):
    pattern = re.escape(shown).replace(re.escape("...\n"), ".*").replace(re.escape("..."), ".*")
    return re.fullmatch(pattern, printed, re.DOTALL)


@contextlib.contextmanager
def in_background(words, console, **options):
    with console.open("w") as stream, subprocess.Popen(words, stdout=stream, **options) as job:
        try:
            wait_until(lambda: job.poll() is not None or console.read_text().count("loss") == 3)
            assert job.poll() is None, console.read_text()
            yield
        finally:
            job.terminate()


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="it shows torch 2.13's text")
@pytest.mark.slow
def test_tutorial(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    variables = {
        **os.environ,
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
        "PET_MASTER_PORT": str(free_port()),
    }
    options = {"cwd": tmp_path, "env": variables, "stderr": subprocess.STDOUT, "text": True}
    with contextlib.ExitStack() as job:
        for command, shown in steps():
            words = shlex.split(command)
            if words[0] == "export":
                variables.update([words[1].split("=", 1)])
            elif words[-1] == "&":
                job.enter_context(in_background(words[:-1], tmp_path / "console", **options))
            elif words == ["kill", "$!"]:
                job.close()
            else:
                done = subprocess.run(words, stdout=subprocess.PIPE, timeout=TIMEOUT, **options)
                assert matches(shown, done.stdout), f"$ {command}\n{done.stdout}"
                assert done.returncode == (1 if "diagnose" in words else 0)
