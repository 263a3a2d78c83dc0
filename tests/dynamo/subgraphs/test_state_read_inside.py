"""Logging changes an object that the program then reads in a subgraph, and nowhere else."""

import contextlib
import sys

import pytest
import torch
from compile_support import assert_same_results, log, run
from torch.utils.checkpoint import checkpoint


def in_a_checkpoint(read, x):
    return checkpoint(lambda t: t * read(), x, use_reentrant=False)


def in_the_first_arm(read, x):
    return torch.cond(x.sum() > 0, lambda t: t * read(), torch.clone, (x,))


def in_the_second_arm(read, x):
    return torch.cond(x.sum() < 0, lambda t: t.clone(), lambda t: t * read(), (x,))


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, read):
        return x * read()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def in_a_function(read, x):
    return Scale.apply(x, read)


pytestmark = pytest.mark.parametrize(
    "subgraph", [in_a_checkpoint, in_the_first_arm, in_the_second_arm, in_a_function]
)


def steps():
    return [(torch.ones(2, requires_grad=True), text) for text in "abc"]


def assert_eagers_results(step, reset):
    expected = run(step, steps, reset=reset)
    # Torch 2.16 itself fails on a sum of dynamic numbers that is first used in a subgraph.
    got = run(step, steps, backend="eager", reset=reset, dynamic=False)
    assert_same_results(got, expected)
    assert got.messages == expected.messages


def test_a_count_in_a_dict(subgraph):
    stats = {}

    def step(x, text):
        stats["calls"] += 1
        log.info("call %d", stats["calls"])
        return subgraph(lambda: stats["calls"], x)

    assert_eagers_results(step, lambda: stats.update(calls=0))


def test_a_set_of_what_has_been_said(subgraph):
    said = set()

    def step(x, text):
        if text not in said:
            said.add(text)
            log.warning(text)
        return subgraph(lambda: len(said), x)

    assert_eagers_results(step, said.clear)


def test_a_dict_that_turns_out_to_be_the_one_that_is_read(subgraph):
    first, second = {}, {}

    def step(x, counts, scales):
        counts["calls"] += 1
        log.info("call %d", counts["calls"])
        return subgraph(lambda: scales["calls"], x)

    def calls():
        first["calls"] = second["calls"] = 1
        return [(torch.ones(2, requires_grad=True), counts, second) for counts in (first, second)]

    got = run(step, calls, backend="eager")
    assert [result[0] for result in got.results] == [1, 2]


def test_what_a_stream_keeps(subgraph):
    lines = []

    class Collector:
        def write(self, text):
            lines.append(text)

    def step(x):
        sys.stderr.write("text")
        return subgraph(lambda: len(lines), x)

    with contextlib.redirect_stderr(Collector()):
        result = torch.compile(step, backend="eager")(torch.ones((), requires_grad=True))
    assert (result, lines) == (1, ["text"])
