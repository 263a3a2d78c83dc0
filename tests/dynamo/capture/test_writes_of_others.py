"""The program's own writes stay right, as do those of handlers, deferred functions and threads."""

import collections
import dataclasses
import logging
import sys
import threading
import types

import numpy as np
import pytest
import torch
from compile_support import assert_deferred, assert_faithful, log, needs_torch, run

import compile_safe_log

pytestmark = needs_torch("2.9")


def once():
    return [(torch.ones(2),)]


@pytest.mark.parametrize("is_written_later", [False, True])
@pytest.mark.parametrize(
    ("make", "add"),
    [
        (dict, lambda it, key: it.__setitem__(key, 1)),
        (collections.OrderedDict, lambda it, key: it.__setitem__(key, 1)),
        (list, lambda it, key: it.append(key)),
        (lambda: collections.deque(maxlen=2), lambda it, key: it.append(key)),
        (set, lambda it, key: it.add(key)),
    ],
)
def test_what_another_thread_writes_while_a_handler_runs_stays(make, add, is_written_later):
    shared = make()

    class Slow(logging.Handler):
        def emit(self, record):
            thread = threading.Thread(target=add, args=(shared, "other"))
            thread.start(), thread.join()

    log.addHandler(Slow())

    def step(x):
        add(shared, "before")
        log.info("text")
        if is_written_later:
            add(shared, "after")
        return x + 1

    def state(y):
        return y, repr(sorted(shared) if make is set else shared)

    assert_deferred(step, once, reset=shared.clear, after=state)


def test_a_deferred_function_that_empties_a_list():
    pending = []

    @compile_safe_log.deferred
    def flush(items):
        log.info("%d items", len(items))
        items.clear()

    def step(x):
        first = pending[0]
        pending.append("before")
        flush(pending)
        pending.append("after")
        return x + 1, first

    def reset():
        pending[:] = [["old"]]

    assert_deferred(step, once, reset=reset, after=lambda y: (y, repr(pending)))


def test_the_order_of_a_dict_and_the_identity_of_what_is_stored_are_dynamos():
    table, items = {}, []

    def step(x):
        items.append(row := {"x": x + 1})
        log.info("%s %s", table, items)
        table["a"], table["new"] = table.pop("a"), 3
        items.append(0)
        log.info("%s %s", table, items)
        del table["b"]
        return row

    def reset():
        table.clear(), items.clear(), table.update(a=1, b=2)

    assert_deferred(step, once, reset=reset, after=lambda row: (row is items[0], repr(table)))


def test_a_call_that_raises_costs_no_later_write():
    box = type("Box", (), {"value": 0})()
    log.addFilter(lambda record: 1 / 0)

    def step(x):
        log.info("text")
        box.value = 1
        return x + 1

    with pytest.raises(ZeroDivisionError):
        torch.compile(step, backend="eager", fullgraph=True)(torch.ones(1))
    assert box.value == 1


def test_an_array_that_shares_a_tensors_memory():
    array = np.zeros(1, dtype=np.float32)
    tensor = torch.from_numpy(array)

    def step(x, number):
        x = x + 1
        array[0] = number
        log.info("set")
        return x * tensor

    calls = lambda: [(torch.ones(2), n) for n in (1, 2, 3)]  # noqa: E731
    assert_faithful(step, calls, backend="aot_eager", why="a NumPy array")


def test_a_method_that_is_replaced_on_its_class():
    class Scale:
        pass

    def step(x):
        x = x + 1
        Scale.__call__ = two
        log.info("set")
        return x * scale()

    scale, two = Scale(), lambda self: 2
    reset = lambda: setattr(Scale, "__call__", lambda self: 1)  # noqa: E731
    assert run(step, backend="eager", reset=reset).results[0].tolist() == [4, 6, 10]


Row = collections.namedtuple("Row", "loss parts")


@dataclasses.dataclass
class Pair:
    loss: object
    parts: object


@pytest.mark.parametrize(
    "make", [Row, Pair, lambda a, b: dict(zip([a], [b], strict=True)), lambda a, b: (a, b)[::-1]]
)
def test_a_value_that_is_put_off_shows_its_parts_as_they_are_at_the_call(make):
    def step(x):
        parts = {}
        row = make(x.sum().item(), parts)
        parts["max"] = 1
        log.info("%s", row)
        return x * 2

    assert_faithful(step)


def test_a_tensor_that_is_chosen_and_then_changed():
    def step(x):
        left, right = x + 1, x * 3
        larger = left if left.sum() > right.sum() else right
        left /= 2
        right /= 2
        log.info("%s", larger)
        return left + right

    assert_faithful(step)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("method", ["debug", "info"])
def test_a_steps_work_does_not_grow_with_an_object_that_it_logs(method, fullgraph, monkeypatch):
    monkeypatch.setattr(log, "propagate", False)
    log.addHandler(logging.NullHandler())
    say = getattr(log, method)

    def calls_in_a_step(size):
        config = types.SimpleNamespace(labels={n: [str(n)] for n in range(size)})
        cache, calls = torch.zeros(2), []

        def step(x):
            say("using %s", config)
            return cache.add_(x) * 2

        torch.compiler.reset()
        compiled = torch.compile(step, backend="eager", fullgraph=fullgraph)
        compiled(torch.ones(2)), compiled(torch.ones(2))
        sys.setprofile(lambda *_: calls.append(1))
        compiled(torch.ones(2))
        sys.setprofile(None)
        return len(calls)

    assert calls_in_a_step(2000) <= 1.1 * calls_in_a_step(10)
