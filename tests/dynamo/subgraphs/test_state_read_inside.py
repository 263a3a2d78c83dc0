"""Dynamo forgets that it has read an object, if it did so only in a subgraph."""

import contextlib
import sys

import pytest
import torch
from compile_support import assert_same_results, log, run
from torch.utils.checkpoint import checkpoint


class Settings:
    def __init__(self):
        self.scale, self.calls = 2, 0


STATS, SETTINGS = {}, Settings()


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
    def step(x, text):
        STATS["calls"] += 1
        log.info("call %d", STATS["calls"])
        return subgraph(lambda: STATS["calls"], x)

    assert_eagers_results(step, lambda: STATS.update(calls=0))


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


def test_a_dict_that_is_first_read_inside_and_then_changed(subgraph):
    def step(x, text):
        y = subgraph(lambda: STATS["scale"], x)
        log.info("between")
        STATS["calls"] += 1
        return y * STATS["calls"]

    assert_eagers_results(step, lambda: STATS.update(scale=2, calls=0))


def test_an_object_that_is_first_read_inside_and_then_changed(subgraph):
    def step(x, text):
        y = subgraph(lambda: SETTINGS.scale, x)
        log.info("between")
        SETTINGS.calls += 1
        return y * SETTINGS.calls

    assert_eagers_results(step, SETTINGS.__init__)
