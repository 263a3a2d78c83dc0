"""Tests on the step, and the flags, counters and sets that only logging uses."""

import logging

import pytest
import torch
from compile_support import (
    assert_deferred,
    assert_dropped,
    assert_faithful,
    assert_same_results,
    log,
    needs_torch,
    operations,
    run,
)
from torch.utils.checkpoint import checkpoint

pytestmark = needs_torch("2.9")  # before that, Dynamo looks at whatever it stores

STEP, WARNED, FAILURES = 0, False, 0


class Model(torch.nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body
        self.register_buffer("counter", torch.tensor(0))
        self.reset()

    def reset(self):
        global WARNED, FAILURES
        FAILURES = 0
        self.step, self.calls, self.said, self.seen, WARNED = 0, 0, set(), {}, False
        self.counter.zero_()
        vars(self).pop("warned", None)
        vars(flag_on_a_function).clear()
        count_on_a_function.calls = 0

    def state(self, result):
        fields = self.calls, sorted(self.said), dict(self.seen), vars(self).get("warned", "unset")
        fields += vars(flag_on_a_function), count_on_a_function.calls
        return result, repr(fields), WARNED, FAILURES, self.counter.item()

    def forward(self, x, number):
        self.body(self, x, number)
        return x + 1


def check(body, assertion=assert_deferred, **options):
    model = Model(body)

    def calls():
        global STEP
        for STEP in range(10):
            model.step = STEP
            yield torch.full((2,), float(STEP)), STEP

    def step(x, number):
        return model(x, number)

    return assertion(step, calls, reset=model.reset, after=model.state, **options)


def by_argument(self, x, number):
    if number % 4 == 1:
        log.info("%d: %s", number, x.std().item())


def by_attribute(self, x, number):
    if self.step < 3:
        log.info("%s", x.std())


def by_global(self, x, number):
    if not STEP % 4:
        log.info(f"{x.std()}")


def by_own_count(self, x, number):
    self.calls += 1
    if self.calls % 4 == 0:
        log.info("%d: %s", self.calls, x.std())


def by_buffer(self, x, number):
    self.counter.add_(1)
    if self.counter % 4 == 0:
        log.info("%s", x.std())


@pytest.mark.parametrize(
    "body",
    [by_argument, by_attribute, by_global, by_own_count],
)
def test_a_test_on_the_step_makes_two_graphs_and_one_does_none_of_the_work(body):
    graphs = check(body, graphs=2).graphs
    assert sorted("std" in operations(graph) for graph in graphs) == [False, True]
    check(body, assert_dropped, graphs=2)


def test_a_count_in_a_buffer_is_data():
    check(by_buffer)


def test_many_periods_stay_under_the_recompile_limit():
    def body(self, x, number):
        for period in (2, 3, 5, 7):
            if number % period == 0:
                log.info("every %d", period)

    check(body, graphs=5)


def flag_that_is_not_there_yet(self, x, number):
    if x[0] > 3 and not getattr(self, "warned", False):
        self.warned = True
        log.warning("large: %s", x)


def flag_by_its_presence(self, x, number):
    if not hasattr(self, "warned"):
        log.warning("slow path")
        self.warned = True


def flag_on_a_function(self, x, number):
    if x[0] > 3 and not getattr(flag_on_a_function, "warned", False):
        flag_on_a_function.warned = True
        log.warning("large: %s", x)


def count_on_a_function(self, x, number):
    count_on_a_function.calls += 1
    log.info("call %d", count_on_a_function.calls)


def global_flag(self, x, number):
    global WARNED
    if not WARNED:
        WARNED = True
        log.warning("slow path")


def first_three_times(self, x, number):
    if self.calls < 3:
        self.calls += 1
        log.warning("time %d", self.calls)


def count_of_failures(self, x, number):
    if x[0] > 6:
        self.calls += 1
    log.info("%d so far", self.calls)


def global_count_of_failures(self, x, number):
    global FAILURES
    if x[0] > 6:
        FAILURES += 1
        log.info("failure %d", FAILURES)


def set_of_messages(self, x, number):
    text = f"group {number // 4}"
    if text not in self.said:
        self.said.add(text)
        log.warning(text)


def dict_of_keys(self, x, number):
    if number // 3 in self.seen:
        return
    self.seen[number // 3] = True
    log.warning("new")


@pytest.mark.parametrize(
    "body",
    [
        *(flag_that_is_not_there_yet, flag_by_its_presence, global_flag),
        *(flag_on_a_function, count_on_a_function),
        *(
            first_three_times,
            count_of_failures,
            global_count_of_failures,
            set_of_messages,
            dict_of_keys,
        ),
    ],
)
def test_state_that_only_logging_uses_has_eagers_value_and_makes_one_graph(body):
    check(body)
    check(body, assert_dropped)


@pytest.mark.parametrize(
    "read",
    [
        lambda self, x: x * self.calls,
        lambda self, x: x * vars(self)["calls"],
        lambda self, x: checkpoint(lambda t: t * self.calls, x, use_reentrant=False),
        lambda self, x: x * len(self.said),
    ],
)
def test_state_that_the_program_reads_too(read):
    def body(self, x, number):
        self.calls += 1
        log.info("call %d", self.calls)
        set_of_messages(self, x, number)
        x.copy_(read(self, x))

    with torch._dynamo.config.patch(recompile_limit=3):
        check(body, assert_faithful)


@pytest.mark.parametrize(
    "read",
    [
        lambda: count_on_a_function.calls,
        lambda: vars(count_on_a_function)["calls"],
        lambda: count_on_a_function.__dict__["calls"],
    ],
)
def test_a_count_on_a_function_that_the_program_reads_too(read):
    def step(x):
        log.info("%s", x + 1)
        count_on_a_function(None, x, 0)
        return x * read()

    model = Model(None)
    expected, got = (
        run(step, lambda: [(torch.ones(2),)] * 3, backend=b, reset=model.reset, after=model.state)
        for b in (None, "eager")
    )
    assert got.messages == expected.messages
    assert_same_results(got, expected)


def test_a_counter_that_is_read_through_a_subclass_or_an_alias():
    class Base:
        count = 0

    class Derived(Base):
        pass

    def step(x, counted, read):
        counted.count += 1
        log.info("%d", counted.count)
        return x * read.count

    def calls():
        first, Base.count = Base(), 0
        pairs = (Base(), Base()), (first, first), (Base, Derived())
        return [(torch.ones(1), *pair) for pair in pairs]

    assert_faithful(step, calls)


def test_the_old_value_of_a_counter_is_still_the_old_one():
    model = Model(None)

    def before():
        return model.calls

    def step(x):
        old = before()
        by_own_count(model, x, 0)
        return x + 1, old

    assert_faithful(step, lambda: [(torch.ones(2),)] * 5, reset=model.reset, after=model.state)


def test_a_logger_that_counts_its_warnings():
    class Counting(logging.Logger):
        count = 0

        def warning(self, text):
            self.count += 1
            super().warning(text, stacklevel=2)

    logger = Counting("counting")
    logger.parent = log
    options = {"reset": lambda: vars(logger).pop("count", 0), "after": lambda y: (y, logger.count)}
    assert_deferred(lambda x: logger.warning("w") or x + 1, **options)
    assert_dropped(lambda x: logger.warning("w") or x + 1, **options)
