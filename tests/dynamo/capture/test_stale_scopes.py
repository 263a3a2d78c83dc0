"""A global or a class attribute that is read by another route than it was written."""

import sys
import types

import pytest
import torch
from compile_support import (
    assert_faithful,
    assert_same_results,
    log,
    needs_torch,
    run,
)

pytestmark = needs_torch("2.9")  # 2.6 gets most of these wrong, break or no break

TOTAL = 0
OWN_MODULE, OWN_GLOBALS = sys.modules[__name__], globals()


def steps():
    return [(torch.ones(2), key) for key in "abc"]


def reset_total():
    OWN_MODULE.TOTAL = 0


def total_as_an_item(x, key):
    globals()["TOTAL"] = ord(key)
    log.info("set")
    return x * TOTAL


def total_by_update(x, key):
    globals().update(TOTAL=ord(key))
    log.info("set")
    return x * TOTAL


def total_for_a_later_call(x, key):
    globals()["TOTAL"] += 1
    log.info("set")
    log.info("total %d", TOTAL)
    return x + 1


def total_counted_for_a_call(x, key):
    scope = globals()
    scope["TOTAL"] += 1
    log.info("total %d", scope["TOTAL"])
    return x * TOTAL


def total_as_an_attribute(x, key):
    OWN_MODULE.TOTAL = ord(key)
    log.info("set")
    return x * TOTAL


@pytest.mark.parametrize(
    "step",
    [
        total_as_an_item,
        total_by_update,
        total_for_a_later_call,
        total_counted_for_a_call,
        total_as_an_attribute,
    ],
)
def test_a_global_that_was_set_by_another_route(step):
    assert_faithful(step, steps, reset=reset_total, why="only where the graph breaks")


@pytest.mark.parametrize(
    "read",
    [
        lambda: OWN_GLOBALS["TOTAL"],
        lambda: OWN_GLOBALS.get("TOTAL"),
        lambda: {**OWN_GLOBALS}["TOTAL"],
    ],
)
def test_a_global_that_is_read_as_an_item(read):
    def step(x, key):
        global TOTAL
        TOTAL = ord(key)
        log.info("set")
        return x * read()

    assert_faithful(step, steps, reset=reset_total, why="only where the graph breaks")


def test_such_a_write_still_compiles_where_a_break_is_an_error():
    def step(x, key):
        OWN_MODULE.TOTAL = 1
        log.info("first")
        log.info("second")
        return torch.relu(x)

    got = run(step, steps, backend="eager", fullgraph=True, reset=reset_total)
    assert (got.entries, TOTAL) == (run(step, steps).entries, 1)


def assert_like_eager(step, reset):
    """Whether the call is deferred depends on where each release can break the graph."""
    expected, got = (run(step, steps, backend=b, reset=reset) for b in (None, "eager"))
    assert got.messages == expected.messages != []
    assert_same_results(got, expected)


def test_a_global_that_is_read_with_getattr():
    def step(x, key):
        global TOTAL
        TOTAL = ord(key)
        log.info("set")
        return x * getattr(OWN_MODULE, "TOTAL", 1)

    assert_like_eager(step, reset_total)


@pytest.mark.parametrize("ask", [hasattr, lambda owner, name: getattr(owner, name, False)])
def test_a_flag_that_the_module_lacks_at_first(ask):
    def warn_once(text):
        global HAS_WARNED
        if not ask(OWN_MODULE, "HAS_WARNED"):
            HAS_WARNED = True
            log.warning(text)

    def step(x, key):
        warn_once("first")
        warn_once("second")
        return x + 1

    assert_like_eager(step, lambda: OWN_GLOBALS.pop("HAS_WARNED", None))


@needs_torch("2.16")  # earlier releases lose a write to a function's `__dict__`
def test_a_flag_that_a_function_lacks_at_first():
    def warn_once(text):
        if not getattr(warn_once, "is_done", False):
            warn_once.__dict__["is_done"] = True
            log.warning(text)

    def step(x, key):
        warn_once("first")
        warn_once("second")
        return x + 1

    assert_like_eager(step, vars(warn_once).clear)


def test_a_global_that_hides_a_builtin():
    def step(x, key):
        global oct
        oct = ord
        log.info("set")
        return x * len(str(oct(1 if oct is not ord else key)))

    try:
        assert_like_eager(step, lambda: OWN_GLOBALS.pop("oct", None))
    finally:
        OWN_GLOBALS.pop("oct", None)


def test_a_module_that_is_imported_after_the_write(monkeypatch):
    options = types.ModuleType("stale_options")
    monkeypatch.setitem(sys.modules, options.__name__, options)

    def step(x, key):
        options.scale = ord(key)
        log.info("set")
        from stale_options import scale

        return x * scale

    assert_like_eager(step, lambda: setattr(options, "scale", 0))


class Base:
    scale = 0


class Child(Base):
    def inherited(self):
        return super().scale


CHILD = Child()


def reset_scale():
    Base.scale = 0


@pytest.mark.parametrize(
    "read",
    [
        lambda: Child().scale,
        lambda: getattr(CHILD, "scale", 1),
        lambda: CHILD.inherited(),
        # Older releases get these wrong with no log call.
        pytest.param(lambda: getattr(Child, "scale", 1), marks=needs_torch("2.13")),
        pytest.param(lambda: Base.__dict__["scale"], marks=needs_torch("2.13")),
        pytest.param(lambda: vars(Base).get("scale"), marks=needs_torch("2.13")),
    ],
)
def test_a_class_attribute_that_is_read_by_another_route(read):
    def step(x, key):
        Base.scale = ord(key)
        log.info("set")
        return x * read()

    assert_like_eager(step, reset_scale)


def test_a_class_attribute_that_a_deletion_uncovers():
    def step(x, key):
        Base.scale = ord(key)
        CHILD.scale = 1
        del CHILD.scale
        log.info("set")
        return x * CHILD.scale

    def reset():
        Base.scale, CHILD.scale = 0, 9

    try:
        assert_like_eager(step, reset)
    finally:
        vars(CHILD).pop("scale", None)


@needs_torch("2.13")  # before which a write to a class breaks the graph
def test_a_new_object_with_its_own_attribute():
    def step(x, key):
        Base.scale = 2
        log.info("set")
        child = Child()
        child.scale = 3
        return x * child.scale * Base.scale

    assert_like_eager(step, reset_scale)


def test_a_default_that_is_changed():
    def scaled(x, *, scale=0):
        return x * scale

    def step(x, key):
        scaled.__kwdefaults__["scale"] = ord(key)
        log.info("set")
        return scaled(x)

    assert_like_eager(step, lambda: scaled.__kwdefaults__.update(scale=0))
