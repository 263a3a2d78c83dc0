"""Copying an argument never fails and never changes it."""

import contextlib
import json
import sys
import warnings

import numpy as np
import pytest
import torch
from compile_support import (
    assert_deferred,
    assert_faithful,
    assert_left_to_eager,
    log,
    needs_torch,
    run,
)


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2).as_subclass(Tagged),
        lambda: torch.ones(1).expand(10**6, 10**6),
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.nn.LazyLinear(2),
        lambda: np.float32(0.5),
    ],
)
def test_an_odd_value_from_outside_is_handed_over_itself(make):
    value = make()
    assert_deferred(lambda x: log.info("%r", value) or x + 1)


def test_a_huge_view_that_the_frame_makes_is_left():
    assert_faithful(
        lambda x: log.info("%s", x[0].expand(10**6, 10**6)) or x + 1, why="expanded view"
    )


def test_a_numpy_scalar_that_the_program_uses_too_stays_a_scalar():
    rate = np.float64(0.25)

    def step(x):
        y = x * rate
        log.info(json.dumps([rate]))
        return y

    assert_deferred(step)


def test_an_input_under_a_function_transform():
    def step(x):
        return torch.func.grad(lambda t: log.info("%s", x) or (t * x).sum())(x + 1)

    assert_deferred(step)


def test_an_op_that_is_put_off_keeps_its_autocast():
    def step(x):
        with torch.autocast("cpu"):
            log.info("%s", x.expand(3, 3)[x > 0] @ (x.expand(3, 3) / 7))
        return x + 1

    assert_deferred(step)


def test_print_options_at_the_time_of_the_step():
    def calls():
        for precision in (1, 4):
            torch.set_printoptions(precision=precision)
            yield (torch.tensor([1 / 3]),)

    assert_deferred(lambda x: log.info(f"{x}") or x + 1, calls)


def test_trying_an_op_on_an_example_does_not_warn():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "Guards may run slower")  # torch 2.16 on Python 3.13.0
        step = torch.compile(
            lambda x: log.info("%s", x.unique().std()) or x + 1, backend="eager", fullgraph=True
        )
        assert step(torch.arange(3.0)).tolist() == [1, 2, 3]


@needs_torch("2.13")
def test_a_message_that_may_raise_under_try_is_computed_in_place():
    def step(x, text):
        try:
            shown = float(text)
        except ValueError:
            shown = "unknown"
        log.info("%s", shown)
        return x + 1

    assert_faithful(step, lambda: [(torch.ones(1), "2"), (torch.ones(1), "auto")])


@needs_torch("2.13")
def test_the_text_of_an_exception_that_dynamo_simulates_is_pythons():
    def step(x):
        try:
            x.dim().shape  # noqa: B018
        except AttributeError as error:
            log.info("%s", error)
        return x + 1

    assert_left_to_eager(step)


@needs_torch("2.9")
def test_a_stacklevel_past_a_context_manager():
    @contextlib.contextmanager
    def section():
        log.info("begin", stacklevel=3)
        yield

    def step(x):
        with section():
            return x + 1

    assert_faithful(step, why="from a generator")


def test_a_whole_stack_that_is_deep():
    compiled = torch.compile(lambda x: log.info("a", stack_info=True) or x + 1, backend="eager")
    compiled(torch.ones(1))

    def descend(depth):
        return descend(depth - 1) if depth else compiled(torch.ones(1))

    # A low limit, as Python 3.12 has one of its own while a frame hook is on.
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(650)
    try:
        got = run(lambda: descend(350), lambda: [()], reset=lambda: compiled(torch.ones(1)))
    finally:
        sys.setrecursionlimit(limit)
    assert got.messages == ["a", ""]


@needs_torch("2.9")
def test_integers_and_truth_values_under_cond_in_training():
    def taken(t):
        log.info("%s %s", t.argmax() - 2**60, t > 1)
        return t.sin()

    def program(choose):
        return lambda x: (choose(x.sum() > 0, taken, torch.cos, (x,)).sum(), x)

    def calls():
        return [(torch.tensor([1.0, 2.0], requires_grad=True),)]

    options = {"backend": "aot_eager", "after": lambda pair: torch.autograd.grad(*pair)}
    eager = program(lambda test, first, second, args: (first if test else second)(*args))
    assert_deferred(program(torch.cond), calls, eager=eager, **options)
