"""What a NaN guard adds to a graph and to its compilation."""

import pytest
import torch
from compile_support import log, needs_seam, operations, run

from compile_safe_log._dynamo.tracing.trace import Trace

pytestmark = needs_seam("branches")


def guarded(blocks, report):
    def step(x):
        for index in range(blocks):
            x = x.sin()
            if not torch.isfinite(x).all():
                report(index, x)
        return x

    return step


@pytest.mark.parametrize(
    ("report", "copies"),
    [
        (lambda index, x: log.warning("bad values in block %d", index), 0),
        (lambda index, x: log.warning("largest %s", x.abs().max()), 0),
        (lambda index, x: log.warning("%s and again %s", x, x), 3),
    ],
)
def test_a_guard_copies_only_the_tensors_that_its_body_shows(report, copies):
    (graph,) = run(guarded(3, report), backend="eager", fullgraph=True).graphs
    assert operations(graph).count("clone") == copies


def test_a_hundred_guards_are_traced_as_often_as_one(monkeypatch):
    traces, begin = [], Trace.__init__
    monkeypatch.setattr(Trace, "__init__", lambda *args: traces.append(blocks) or begin(*args))
    for blocks in (1, 100):
        run(guarded(blocks, lambda index, x: log.warning("%d", index)), backend="eager")
    assert traces == [1, 100]
