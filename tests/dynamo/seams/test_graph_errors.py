"""When the graph, a handler or an argument raises."""

import collections
import io
import logging
import sys
import traceback

import pytest
import torch
from compile_support import log
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_graph_that_raises_names_the_pending_calls(caplog, backend):
    def step(x, index):
        for _ in range(3):
            log.info("looking up %d rows", 2)
        log.warning(f"largest index {index.max().item()}")
        return x[index]

    compiled = torch.compile(step, backend=backend, fullgraph=True)
    compiled(torch.ones(3), torch.tensor([0, 1]))
    caplog.clear()
    with pytest.raises(IndexError, match="out of bounds") as caught:
        compiled(torch.ones(3), torch.tensor([0, 9]))
    (notice,) = [r.message for r in caplog.records if not r.name.startswith("torch")]
    line = step.__code__.co_firstlineno + 2
    assert f"{__file__}:{line}: Logger.info: looking up 2 rows (3 times)" in notice
    assert "largest index <number>" in notice
    if sys.version_info >= (3, 11):
        assert notice in caught.value.__notes__

    caplog.clear()
    compiled(torch.ones(3), torch.tensor([2, 2]))
    assert caplog.messages == ["looking up 2 rows"] * 3 + ["largest index 2"]


class Unprintable:
    def __str__(self):
        raise RuntimeError("no text")


def test_a_failing_str_is_reported_by_logging_and_the_step_goes_on(capsys, monkeypatch):
    thing, stream = Unprintable(), io.StringIO()
    log.addHandler(logging.StreamHandler(stream))
    monkeypatch.setattr(log, "propagate", False)

    def step(x):
        log.info("%s", thing)
        log.info("next")
        return x + 1

    assert torch.compile(step, backend="eager", fullgraph=True)(torch.ones(1)).item() == 2
    assert stream.getvalue() == "next\n"
    assert "RuntimeError: no text" in capsys.readouterr().err


def test_a_handler_that_raises_reaches_the_caller_and_costs_no_side_effect():
    class Raising(logging.Handler):
        def emit(self, record):
            raise OSError("disk full")

    steps = []

    def step(x):
        steps.append("begun")
        log.info("text")
        return x + 1

    log.addHandler(Raising())
    with pytest.raises(OSError, match="disk full"):
        torch.compile(step, backend="eager", fullgraph=True)(torch.ones(1))
    assert steps == ["begun"]


def test_the_watch_on_a_graph_adds_one_frame_to_its_stack():
    def frames_above_the_graph(step):
        stacks = []

        def compiler(graph, _):
            return make_boxed_func(lambda x: stacks.append(traceback.extract_stack()) or graph(x))

        torch.compile(step, backend=aot_autograd(fw_compiler=compiler))(torch.ones(1))
        return collections.Counter(frame.name for frame in stacks[0])

    quiet = frames_above_the_graph(lambda x: x + 1)
    logged = frames_above_the_graph(lambda x: log.info("text") or x + 1)
    assert logged - quiet == {"run": 1}
