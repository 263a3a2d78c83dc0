"""Flags and counters that logging keeps in a dict."""

import collections

import numpy as np
import pytest
import torch
from compile_support import (
    assert_deferred,
    assert_dropped,
    assert_faithful,
    count_traces,
    journal,
    log,
    needs_torch,
    run,
)
from torch.utils.checkpoint import checkpoint

import compile_safe_log

pytestmark = needs_torch("2.9")  # before that, Dynamo looks at whatever it stores

TOTALS = {}


class Model(torch.nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body
        self.reset()

    def reset(self):
        self.stats = {"calls": 0, "warned": False}
        self.counts, self.sums = collections.Counter(), collections.defaultdict(float)
        TOTALS.clear()

    def state(self, result):
        return result, repr((self.stats, self.counts, self.sums, TOTALS))

    def forward(self, x, number):
        self.body(self, x, number)
        return x + 1


def check(body, assertion=assert_deferred, steps=10, **options):
    model = Model(body)

    def calls():
        return [(torch.full((2,), float(number)), number) for number in range(steps)]

    return assertion(lambda *a: model(*a), calls, reset=model.reset, after=model.state, **options)


def flag(self, x, number):
    if x[0] > 3 and not self.stats["warned"]:
        self.stats["warned"] = True
        log.warning("large: %s", x)


def flag_by_get(self, x, number):
    if not TOTALS.get("warned"):
        log.warning("slow path")
        TOTALS["warned"] = True


def count_of_calls(self, x, number):
    self.stats["calls"] += 1
    log.info("call %d of %s", self.stats["calls"], str(self.stats))


def count_through_a_local(self, x, number):
    stats = self.stats
    stats["calls"] = stats["calls"] + 1
    log.info("call %d", stats["calls"])


def first_two_of_each_key(self, x, number):
    key = f"group {number // 4}"
    TOTALS[key] = TOTALS.get(key, 0) + 1
    if TOTALS[key] <= 2:
        log.warning("%s: time %d", key, TOTALS[key])


def count_that_is_set_up_first(self, x, number):
    if "calls" not in TOTALS:
        TOTALS["calls"] = 0
    TOTALS["calls"] += 1
    log.info("call %d", TOTALS["calls"])


def count_by_setdefault(self, x, number):
    TOTALS.setdefault("calls", 0)
    TOTALS["calls"] += 1
    log.info("call %d", TOTALS["calls"])


def count_of_failures(self, x, number):
    if x[0] > 6:
        self.counts["large"] += 1
        log.warning(f"failure {self.counts['large']}")


def running_mean(self, x, number):
    self.sums["loss"] += x.mean().item()
    self.counts["loss"] += 1
    if self.counts["loss"] % 4 == 0:
        log.info(f"mean {self.sums['loss'] / self.counts['loss']:.2f}")
        self.sums["loss"], self.counts["loss"] = 0.0, 0


@pytest.mark.parametrize(
    "body",
    [
        *(flag, flag_by_get, count_of_calls, count_through_a_local, first_two_of_each_key),
        *(count_that_is_set_up_first, count_by_setdefault, count_of_failures, running_mean),
    ],
)
def test_it_has_eagers_value_and_makes_one_graph(body):
    check(body)
    check(body, assert_dropped)


@pytest.mark.parametrize(
    "read",
    [
        lambda self, x: x * self.stats["calls"],
        lambda self, x: x * self.stats.get("calls"),
        lambda self, x: x * sum(self.stats.values()),
        lambda self, x: x * self.stats.pop("warned", 3),
        lambda self, x: checkpoint(lambda t: t * self.stats["calls"], x, use_reentrant=False),
    ],
)
def test_a_dict_that_the_program_reads_too(read):
    def body(self, x, number):
        count_through_a_local(self, x, number)
        x.copy_(read(self, x))

    check(body, assert_faithful, steps=3)


def test_a_missing_key_is_still_caught():
    def body(self, x, number):
        try:
            self.stats["calls"] += 1
            log.info("call %d", self.stats["calls"])
        except KeyError:
            x.add_(1)

    model = Model(body)

    def calls():
        for number in range(3):
            yield torch.ones(2), number
            model.stats.clear()

    assert_faithful(lambda *a: model(*a), calls, reset=model.reset, after=model.state)


def test_a_factory_of_the_users_runs_in_its_place():
    made = []
    counts = collections.defaultdict(lambda: made.append(1) or 0)

    def step(x):
        counts["calls"] += 1
        log.info("call %d", counts["calls"])
        return x * len(made)

    assert_faithful(step, reset=lambda: (made.clear(), counts.clear()))


def test_a_count_that_is_never_logged_is_left_to_pytorch():
    def body(self, x, number):
        self.stats["calls"] += 1

    def traces():
        return count_traces(lambda: check(body, run, steps=3, backend="eager"))

    with_package = traces()
    compile_safe_log.uninstall()
    assert with_package == traces() > 0


def test_a_dict_that_gives_its_items_as_attributes_is_asked_for_none():
    class Counts(dict):
        def __getattr__(self, name):
            return self.setdefault(name, 0)

    counts = Counts()

    def step(x):
        counts["calls"] += 1
        log.info("call %d", counts["calls"])
        return x + 1

    assert_deferred(step, reset=lambda: counts.update(calls=0))
    assert "__missing__" not in counts


def item_under_try(self, x, number):
    try:
        self.stats["calls"] = self.stats.get("calls", 0) + 1
        log.info("call %s", self.stats.get("calls"))
    except TypeError:
        self.stats["calls"] = 0


def attribute_under_try(self, x, number):
    try:
        self.calls += 1
        log.info("call %s", self.calls)
    except TypeError:
        self.calls = 0


def item_that_is_added_to(self, x, number):
    self.stats["calls"] += 1
    log.info("call %s", self.stats["calls"])
    x.add_(1)


def attribute_that_is_added_to(self, x, number):
    self.calls += 1
    log.info("call %s", self.calls)
    x.add_(1)


@pytest.mark.parametrize(
    "body, make",
    [
        (item_under_try, lambda x: None),
        (attribute_under_try, lambda x: "text"),
        (item_that_is_added_to, lambda x: x),
        (attribute_that_is_added_to, lambda x: x),
    ],
)
def test_a_count_that_outside_code_replaces_with_another_kind_of_value(body, make):
    model = Model(body)

    def calls():
        model.calls = 0
        yield torch.ones(2), 0
        x = torch.ones(2)
        model.stats["calls"] = model.calls = make(x)
        yield x, 1

    assert_faithful(lambda *a: model(*a), calls, reset=model.reset, after=model.state)


@needs_torch("2.16")
def test_a_count_that_becomes_a_float_is_not_formatted_as_an_int_after_the_try():
    def body(self, x, number):
        self.calls += 1
        try:
            log.info(f"call {self.calls:03d}")
        except ValueError:
            x.add_(1)

    model = Model(body)

    def calls():
        for model.calls in 0, 0.5:
            yield torch.ones(2), 0

    assert_faithful(lambda *a: model(*a), calls)


def test_a_count_may_become_any_number():
    model = Model(attribute_that_is_added_to)

    def calls():
        for model.calls in 0, 0.5, np.float32(2), np.int64(3):
            yield torch.ones(2), 0

    assert_deferred(lambda *a: model(*a), calls)


def test_a_dict_that_becomes_a_private_attribute_which_the_program_reads():
    def body(self, x, number):
        item_that_is_added_to(self, x, number)
        x.mul_(self._scales["calls"])

    model = Model(body)

    def calls():
        for scales in {"calls": 1}, model.stats:
            model._scales = scales
            yield torch.ones(2), 0

    assert_faithful(lambda *a: model(*a), calls, reset=model.reset)


def test_a_key_that_outside_code_removes_raises_in_its_place():
    model = Model(item_that_is_added_to)
    x = torch.zeros(2)
    with journal():
        (compiled := torch.compile(model, backend="eager"))(x, 0)
        model.stats.clear()
        with pytest.raises(KeyError):
            compiled(x, 0)
    assert x.tolist() == [1, 1]
