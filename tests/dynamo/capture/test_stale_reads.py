"""A change that is read by another route. The break at the log call used to make Dynamo see it."""

import sys
import types

import pytest
import torch
from compile_support import assert_deferred, assert_faithful, log, needs_torch

pytestmark = needs_torch("2.9")  # 2.6 loses a write to an attribute of a dict, break or no break


class Fields(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Plain:
    def __init__(self, calls):
        self.calls = calls


def with_its_dict(kind):
    owner = kind(calls=0)
    return owner, vars(owner)


def steps():
    return [(torch.ones(2), key) for key in "abc"]


@pytest.mark.parametrize("kind", [Fields, Plain])
@pytest.mark.parametrize("is_logged", [True, False])
def test_an_item_that_is_read_as_an_attribute(kind, is_logged):
    owner, items = with_its_dict(kind)

    def logs_it(x, key):
        items["calls"] += 1
        log.info("call %d", items["calls"])
        return x * owner.calls

    def sets_it(x, key):
        items["calls"] = ord(key)
        log.info("set")
        return x * owner.calls

    step = logs_it if is_logged else sets_it
    assert_faithful(step, steps, reset=lambda: items.update(calls=0), why="another way")


@pytest.mark.parametrize("kind", [Fields, Plain])
@pytest.mark.parametrize("read", [lambda items: items["calls"], lambda items: items.get("calls")])
def test_an_attribute_that_is_read_as_an_item(kind, read):
    if kind is Fields and sys.version_info >= (3, 14):
        pytest.skip("PyTorch alone loses this write on Python 3.14, break or no break")
    owner, items = with_its_dict(kind)

    def step(x, key):
        owner.calls += 1
        log.info("call %d", owner.calls)
        return x * read(items)

    assert_faithful(step, steps, reset=lambda: items.update(calls=0), why="another way")


def test_one_route_to_each_object_makes_no_break():
    by_name, by_key = Plain(calls=0), {}

    def step(x, key):
        by_name.calls += 1
        by_key["calls"] = by_key.get("calls") + 1
        log.info("calls %d and %d", by_name.calls, by_key["calls"])
        return x + 1

    def reset():
        by_name.calls = by_key["calls"] = 0

    assert_deferred(step, steps, reset=reset, graphs=2)


def test_a_count_that_is_read_through_a_proxy():
    counts = {}
    proxy = types.MappingProxyType(counts)

    def step(x, key):
        log.info("first")
        counts["calls"] += 1
        log.info("call %d", counts["calls"])
        return x * proxy["calls"]

    why = "another way" if torch.__version__ >= "2.16" else None  # older ones break at the proxy
    assert_faithful(step, steps, reset=lambda: counts.update(calls=0), why=why)


@pytest.mark.parametrize("view_of", [types.MappingProxyType, dict.keys])
def test_a_view_of_another_dict_costs_nothing(view_of):
    counts, view = {}, view_of({"scale": 2})

    def step(x, key):
        counts["calls"] += 1
        log.info("call %d", counts["calls"])
        return x * len(view)

    assert_deferred(step, steps, reset=lambda: counts.update(calls=0))


def test_a_view_of_the_keys_that_was_made_earlier():
    counts = {}
    keys = counts.keys()

    def step(x, key):
        counts[key] = counts.get(key, 0) + 1
        log.info("call %d", counts[key])
        return x * len(keys)

    assert_faithful(step, steps, reset=counts.clear, why="another way")
