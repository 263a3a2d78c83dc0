"""What the report says beyond its counts."""

import logging
import zlib

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import compile_safe_log
from compile_safe_log import GraphBreakReport, count_graph_breaks
from compile_safe_log._breaks.job_reports import Job

WEIGHT = torch.ones(2, requires_grad=True)
log = logging.getLogger("advice.model")


@torch.compiler.disable
def disabled(x):
    return x + 1


@compile_safe_log.deferred
def note_down(x):
    pass


def count(function):
    with count_graph_breaks() as report:
        torch.compile(function, backend="eager")(torch.ones(2))
    return report


@pytest.mark.parametrize(
    ("function", "phrase"),
    [
        (lambda x: x + 1 if x.sum() > 0 else x, "torch.where or torch.cond"),
        (lambda x: x * x.sum().item(), "capture_scalar_outputs"),
        (lambda x: x * x.tolist()[0], ".tolist() outside"),
        (lambda x: x[x > 0] + 1, "Keep the shape fixed"),
        (lambda x: x + torch.equal(x, x), "returns a tensor"),
        (lambda x: (x * WEIGHT).sum().backward(), "backward() outside"),
        (lambda x: torch._dynamo.graph_break() or x + 1, "asks for this break"),
        (lambda x: disabled(x + 1) + 1, "has torch.compiler.disable"),
        (lambda x: x + zlib.crc32(b"a"), "custom_op"),
    ],
)
def test_a_common_break_gets_advice(function, phrase):
    (item,) = count(function).breaks
    assert phrase in item.advice
    assert not item.is_logging


FLAG = "skip_fwd_side_effects_in_bwd_under_checkpoint"


@pytest.mark.skipif(not hasattr(torch._dynamo.config, FLAG), reason="this release lacks the flag")
def test_the_checkpoint_flag_is_advised_only_where_it_removes_the_break():
    seen = []

    def block(x):
        seen.append(1)
        return x.sin()

    class Noting(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + 1)
        backward = staticmethod(lambda ctx, x: block(x))

    def checkpointed(x):
        return checkpoint(block, x * WEIGHT, use_reentrant=False)

    (item,) = count(checkpointed).breaks
    assert f"{FLAG} = True" in item.advice
    (other,) = count(lambda x: Noting.apply(x * WEIGHT)).breaks
    assert other.source == item.source and FLAG not in other.advice
    torch.compiler.reset()
    with torch._dynamo.config.patch({FLAG: True}):
        count(checkpointed).assert_within(max_breaks=0)


def test_only_an_unknown_rule_that_matched_nothing_is_reported():
    def step(x):
        log.info("a")
        note_down(x)
        return x + 1

    fine = "note_down=drop,critical=drop,logger:advice=defer,logger:root=defer"
    compile_safe_log.install(f"{fine},scribble=drop,logger:advise=drop")
    report = count(step)
    assert report.unmatched_rules == ["scribble=drop", "logger:advise=drop"]
    assert str(report).endswith("matched nothing\n  scribble=drop\n  logger:advise=drop")

    other_rank = GraphBreakReport(graphs=1, unmatched_rules=["scribble=drop"])
    assert Job({"a": report, "b": other_rank}).total.unmatched_rules == ["scribble=drop"]
