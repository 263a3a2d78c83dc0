"""Activation works however the package is installed, and nothing stays after it is removed.

Run by `nox -s installs`, with a Python that has torch. pip fetches the build backend. The install
from git is of the last commit.
"""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = """
import logging, torch
def step(x):
    logging.warning("stepping")
    return x + 1
torch.compile(step, backend="eager", fullgraph=True)(torch.ones(1))
"""


def pip(*words):
    subprocess.run([sys.executable, "-m", "pip", "-q", *map(str, words)], check=True)


def check(folder, *requirement):
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    python = folder / "bin/python"
    before = set(folder.rglob("*"))
    pip("--python", python, "install", "--no-deps", *requirement)

    # Linked only now, or pip would see a copy of the package that they may hold.
    (site / "z.pth").write_text("\n".join(p for p in sys.path if p.endswith("-packages")))
    for switch, compiles_whole in ("1", True), ("0", False):
        variables = {**os.environ, "COMPILE_SAFE_LOG_ACTIVATE": switch}
        done = subprocess.run(
            [python, "-c", PROGRAM], cwd=folder, env=variables, capture_output=True
        )
        assert (done.returncode == 0) == compiles_whole, done.stderr.decode()
    (site / "z.pth").unlink()

    pip("--python", python, "uninstall", "-y", "compile-safe-log")
    left = {path for path in folder.rglob("*") if path.is_file()} - before
    assert not left, left
    assert not list(folder.rglob("*compile_safe*"))
    print("ok:", *requirement)


with tempfile.TemporaryDirectory() as name:
    scratch = Path(name)
    pip("wheel", "--no-deps", "-w", scratch, ROOT)
    check(scratch / "wheel", *scratch.glob("*.whl"))
    check(scratch / "git", f"git+{ROOT.as_uri()}")
    check(scratch / "editable", "-e", ROOT)
