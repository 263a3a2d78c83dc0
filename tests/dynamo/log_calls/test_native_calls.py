"""Calls that could not be deferred faithfully, and near misses that can."""

import contextlib
import dataclasses
import io
import logging
import warnings

import pytest
import torch
from compile_support import (
    assert_deferred,
    assert_faithful,
    assert_left_to_eager,
    journal,
    log,
    needs_torch,
    run,
)

import compile_safe_log


class Box:
    def __init__(self, content):
        self.content = content

    def __repr__(self):
        return f"Box({self.content})"


@pytest.mark.parametrize("show", [lambda box: box, lambda box: f"{box}", lambda box: [box]])
def test_an_object_that_has_been_changed(show):
    box = Box(Box(0))

    def step(x):
        box.content.content = 1
        log.info("%s", show(box))
        box.content.content = 0
        return x + 1

    assert_deferred(step)


def test_an_object_that_is_changed_only_afterwards_is_deferred():
    box = Box(0)

    def step(x):
        log.info("%s", box)
        box.content = "changed"
        return x + 1

    assert_deferred(step, reset=lambda: box.__init__(0))


def test_an_object_whose_tensor_is_updated_in_place():
    box = Box(None)

    def step(x):
        log.info("%s", box)
        box.content.add_(x)
        return x + 1

    assert_faithful(step, reset=lambda: box.__init__(torch.zeros(3)), why="may hold a tensor")


def test_flat_options_cost_no_graph_until_they_hold_the_tensor():
    box, cache = Box(None), torch.zeros(3)

    def step(x):
        log.info("%s", box)
        cache.add_(x)
        return x + 1

    def calls(*contents):
        cache.zero_()
        for box.content in contents:
            yield (torch.ones(3),)

    assert_deferred(step, lambda: calls(None, 1, "text"))
    assert_faithful(step, lambda: calls(None, cache), why="may hold a tensor")


def test_an_object_that_is_made_in_the_frame():
    @dataclasses.dataclass
    class Stats:
        total: object

    def step(x):
        stats = Stats(x.sum())
        log.info("%s", stats)
        stats.total = None
        return x + 1

    assert_deferred(step)


PHASE = "idle"


def test_a_filter_that_reads_what_the_frame_sets():
    def add_phase(record):
        record.phase = PHASE
        return True

    log.addFilter(add_phase)

    def step(x):
        global PHASE
        PHASE = "forward"
        log.info("working")
        PHASE = "idle"
        return x + 1

    assert_deferred(step)


def test_an_adapter_whose_context_the_frame_sets():
    adapter = logging.LoggerAdapter(log, {"layer": None})

    def step(x):
        adapter.extra["layer"] = 1
        adapter.info("working")
        adapter.extra["layer"] = None
        return x + 1

    assert_deferred(step)


def test_a_deferred_method_whose_object_has_been_changed():
    class Meter:
        count = 0

        @compile_safe_log.deferred
        def show(self):
            log.info("%s", self.count)

    meter = Meter()

    def step(x):
        meter.count = 5
        meter.show()
        meter.count = 0
        return x + 1

    assert_deferred(step)


def guarded(x):
    try:
        log.info(f"{x.sum().item():.1f}")
    except RuntimeError:
        return x - 1
    return x + 1


def refuse(record):
    raise RuntimeError("refused")


class Raising(logging.Handler):
    def emit(self, record):
        raise RuntimeError("refused")


def test_a_call_in_a_try_is_deferred_if_nothing_suggests_that_it_raises():
    assert_deferred(guarded)


@pytest.mark.parametrize(
    "spoil", [lambda: log.addFilter(refuse), lambda: log.addHandler(Raising())]
)
@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_call_in_a_try_that_may_raise(spoil, steps_before):
    def calls():
        log.filters.clear()
        log.handlers.clear()
        yield from [(torch.ones(2),)] * steps_before
        spoil()
        yield (torch.ones(2),)

    assert_faithful(guarded, calls, why="could not catch")


def test_a_call_in_a_try_that_raises_unexpectedly_is_reported_then_native(caplog):
    class Broken(logging.Handler):
        def emit(self, record):
            torch.ones(2).item()

    log.addHandler(Broken())
    compiled = torch.compile(guarded, backend="eager")
    compiled(torch.ones(1))
    assert "too late for the `try`" in caplog.text
    assert compiled(torch.ones(1)).item() == 0


def test_an_argument_that_may_raise_in_a_try():
    def step(x):
        try:
            log.info("%s", 1 / (x[0].item() - 1))
        except ZeroDivisionError:
            return x - 1
        return x + 1

    assert_left_to_eager(step)


@needs_torch("2.13")
def test_a_try_in_a_caller_counts():
    log.addFilter(refuse)

    def inner():
        log.info("inner")

    def step(x):
        with contextlib.suppress(RuntimeError):
            inner()
        try:
            inner()
        except:  # noqa: E722
            x = x * 2
        return x + 1

    assert_faithful(step, why="can raise")


class Timer:
    def __enter__(self):
        return self

    def __exit__(self, *error):
        return False


@contextlib.contextmanager
def section():
    try:
        yield
    finally:
        pass


@pytest.mark.parametrize("block", [Timer, pytest.param(section, marks=needs_torch("2.9"))])
def test_blocks_that_catch_nothing_do_not_count(block):
    log.addFilter(lambda record: True)

    def step(x):
        try:
            with block():
                log.info("%s", round(x.sum().item() / 2))
        finally:
            x = x + 1
        return x

    assert_deferred(step)


def test_a_warning_that_is_an_error_is_caught():
    def step(x):
        try:
            warnings.warn("old", FutureWarning, stacklevel=1)
        except FutureWarning:
            return x - 1
        return x + 1

    compiled = torch.compile(step, backend="eager")
    with journal():
        assert compiled(torch.ones(1)).item() == 2
        warnings.simplefilter("error", FutureWarning)
        assert compiled(torch.ones(1)).item() == 0


def test_a_warning_inside_catch_warnings():
    def step(x):
        with warnings.catch_warnings(record=True):
            warnings.warn("kept inside", stacklevel=1)
        return x + 1

    assert assert_faithful(step, why="redirects or can read warnings").messages == ["", ""]


def test_print_inside_a_redirect():
    compile_safe_log.install("print=defer")
    sink = io.StringIO()

    def step(x):
        with contextlib.redirect_stdout(sink):
            print("kept inside")
        return x + 1

    assert assert_left_to_eager(step).messages == ["", ""]


def test_print_to_an_object_that_the_program_reads():
    compile_safe_log.install("print=defer")

    class Lines(list):
        def write(self, text):
            self.append(text)

    lines = Lines()

    def step(x):
        print("one", file=lines)
        return x + len(lines)

    assert_faithful(step, reset=lines.clear, why="the file")


def test_a_generator_that_is_returned():
    def parts(x):
        for index in range(2):
            log.info("part %d", index)
            yield x + index

    def consume(generator):
        log.info("returned")
        return list(generator)

    assert_faithful(lambda x: parts(x + 1), after=consume, why="in a generator")


def test_records_before_a_raise_in_the_frame():
    def step(x):
        y = x + 1
        log.error("bad %s", y)
        raise ValueError("bad")

    assert_left_to_eager(step)


@pytest.mark.parametrize("settings", [{"mode": "drop,info=native"}, {"exclude_methods": "info"}])
def test_the_insides_of_a_native_call_are_not_dropped(settings):
    def step(x):
        log.info("%s", x + 1)
        return x * 2

    compile_safe_log.install(disable_logs=True, **settings)
    assert_faithful(step, why="info")


@pytest.mark.parametrize("nested", [False, True])
def test_order_across_breaks_in_callees(nested):
    if nested and not hasattr(torch._dynamo.config, "nested_graph_breaks"):
        pytest.skip("this torch has no nested graph breaks")

    def inner(x):
        log.info("inner %s", x)
        torch._dynamo.graph_break()
        log.info(f"inner again {x.sum().item()}")
        return x * 2

    def step(x):
        log.info("outer %s", x)
        y = inner(inner(x + 1))
        log.info("outer again %s", y)
        return y + 1

    with torch._dynamo.config.patch({"nested_graph_breaks": True} if nested else {}):
        assert_faithful(step)


def test_fullgraph_says_why_a_call_is_native():
    def step(x):
        log.info("%s", lambda: x)
        return x + 1

    with pytest.raises(Exception, match=r"left this call to PyTorch: an argument"):
        run(step, backend="eager", fullgraph=True)
