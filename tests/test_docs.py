"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from compile_support import needs_torch

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# An example may be followed at once by a block of what it prints.
EXAMPLE = re.compile(
    r"^```python\n(.*?)^```\n(?:\n```output\n(.*?)^```)?", re.DOTALL | re.MULTILINE
)


def examples():
    for page in PAGES:
        for number, (source, output) in enumerate(EXAMPLE.findall(page.read_text("utf-8")), 1):
            marks = [needs_torch("2.9")] * (page.name == "meters.md")
            yield pytest.param(source, output, id=f"{page.name}-{number}", marks=marks)


@pytest.mark.parametrize(("source", "output"), list(examples()))
def test_example(tmp_path, source, output):
    (tmp_path / "example.py").write_text(source, "utf-8")
    done = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout == output or not output


@pytest.mark.parametrize("page", PAGES, ids=os.path.basename)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^.*/pytest\b.*$", PAGES[0].read_text("utf-8"), re.MULTILINE)
    assert command in (ROOT / ".ci/run").read_text("utf-8").splitlines()
