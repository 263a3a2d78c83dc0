"""When a handler or an argument raises, and what the watch on a graph costs."""

import collections
import io
import logging
import traceback

import pytest
import torch
from compile_support import log
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd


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
