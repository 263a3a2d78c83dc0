"""Programs with breaks at known lines, marked `# break` or `# logging break`."""

import importlib.util
import re
import sys
import textwrap
import uuid
from pathlib import Path

import torch

from compile_safe_log import count_graph_breaks

PREAMBLE = """\
import logging
import warnings
import torch
from torch._dynamo import graph_break
log = logging.getLogger("planted")
"""


def load(folder: Path, source: str):
    path = folder / f"planted_{uuid.uuid4().hex}.py"
    path.write_text(PREAMBLE + textwrap.dedent(source), encoding="utf-8")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # Dynamo imports an inlined function's module by name
    spec.loader.exec_module(module)
    return module


def planted(module) -> set[tuple[str, int, bool]]:
    lines = Path(module.__file__).read_text(encoding="utf-8").splitlines()
    marks = {n: re.search(r"# (logging )?break$", line) for n, line in enumerate(lines, start=1)}
    return {(module.__file__, n, bool(mark[1])) for n, mark in marks.items() if mark}


def found(report) -> set[tuple[str, int, bool]]:
    lines = {(item.filename, item.lineno, item.is_logging) for item in report.breaks}
    assert len(lines) == len(report.breaks)
    return lines


def count(function, *, backend="eager", **options):
    """Compile `function`, call it twice, and hold its result against eager's."""
    x = torch.ones(3)
    compiled = torch.compile(function, backend=backend, **options)
    with count_graph_breaks() as report:
        results = [compiled(x), compiled(x)]
    torch.testing.assert_close(results, [function(x)] * 2)
    return report
