"""Only leaves are deferred or dropped. What merely looks like a log call is traced."""

import functools
import logging

import pytest
import torch
from compile_support import (
    assert_deferred,
    assert_dropped,
    assert_faithful,
    assert_same_results,
    journal,
    log,
    needs_torch,
    run,
)

import compile_safe_log


class Options:
    is_on, debug, scale = False, False, 1.0


class Auditor(logging.Logger):
    def audit(self, text):
        self.warning("audit: %s", text)

    def clip(self, gradient):
        self.info("clipping")
        gradient.clamp_(max=1.5)

    def debug(self, text, value):
        super().info(text)
        return value + 1

    def require(self, is_met):
        if not is_met:
            self.error("not met")
            raise ValueError("not met")

    notice = functools.partialmethod(logging.Logger.log, 25)


auditor = Auditor("auditor")
auditor.parent = log


@pytest.mark.parametrize(
    "step",
    [
        lambda x: auditor.clip(x) or x * 2,
        lambda x: auditor.debug("result", x),
        lambda x: sum(map(lambda t: auditor.debug("mapped", t), [x, x])),  # noqa: C417
    ],
)
def test_a_method_that_does_more_keeps_doing_it(step):
    assert_deferred(step)
    assert_dropped(step)


def test_a_partial_method_of_log():
    assert_deferred(lambda x: auditor.notice("%s", x) or x + 1)


def test_a_method_that_raises_does_so_in_its_place_even_when_dropping():
    def step(x):
        auditor.require(len(x) == 4)
        return x @ torch.ones(4)

    for mode in ("defer", "drop"):
        compile_safe_log.install(mode)
        assert run(step, backend="eager").results == ["ValueError('not met')"] * 2


@needs_torch("2.9")
def test_a_wrapper_in_the_place_of_a_method_is_no_leaf(monkeypatch):
    seen, original = [], logging.Logger.info

    @functools.wraps(original)
    def info(self, text, *args, **kwargs):
        if self is log:
            seen.append(text)
        original(self, text, *args, **kwargs)

    monkeypatch.setattr(logging.Logger, "info", info)
    options = {"reset": seen.clear, "after": lambda y: (y, len(seen)), "graphs": 2}
    assert_deferred(lambda x: log.info("text") or x + 1, **options)
    assert_dropped(lambda x: log.info("text") or x + 1, **options)


def test_an_override_of_is_enabled_for_is_asked_at_each_call():
    switch = Options()

    class Switched(logging.Logger):
        def isEnabledFor(self, level):
            return switch.is_on

    logger = Switched("switched")
    logger.parent = log

    def step(x):
        logger.info("off %s", x)
        switch.is_on = True
        logger.info("on %s", x)
        switch.is_on = False
        return x + 1

    assert_deferred(step)


@pytest.mark.parametrize(
    ("settings", "messages", "has_breaks"),
    [
        ({"mode": "audit=drop"}, ["other"], False),
        ({"mode": "drop,audit=defer"}, ["audit: a"], False),
        ({"disable_logs": True, "exclude_methods": "audit"}, ["audit: a"], True),
    ],
)
def test_a_rule_that_names_a_helper_covers_its_leaves(settings, messages, has_breaks):
    def step(x):
        auditor.audit("a")
        log.warning("other")
        return x + 1

    compile_safe_log.install(**settings)
    got = run(step, lambda: [(torch.ones(1),)], backend="eager")
    assert (got.messages[:-1], bool(got.breaks)) == (messages, has_breaks)


def test_a_cached_function_that_only_mentions_debug_is_left_alone():
    options = Options()

    @functools.cache
    def set_up():
        options.scale = 1.0 if options.debug else 5.0

    def step(x):
        set_up()
        log.info("running")
        return x * options.scale

    assert_deferred(
        step, graphs=2, reset=lambda: (set_up.cache_clear(), setattr(options, "scale", 1.0))
    )


@pytest.mark.parametrize(
    ("more", "why"),
    [
        (lambda counts, x: counts.append(1), "changes an object"),
        (lambda counts, x: torch.rand(1), "random numbers"),
        (lambda counts, x: log.info("%s", x), "reads a tensor"),
    ],
)
def test_a_cached_function_that_does_more_than_log_runs_once(more, why):
    counts, weight = [], torch.ones(1)

    @functools.cache
    def announce():
        log.info("ready")
        more(counts, weight)

    def step(x):
        announce()
        return x * len(counts) + torch.rand(3)

    options = {"reset": lambda: (announce.cache_clear(), counts.clear())}
    assert_faithful(step, why=why, **options)
    compile_safe_log.install("drop")
    assert_same_results(run(step, backend="eager", **options), run(step, **options))


@functools.cache
def once(text):
    log.warning(text)


@pytest.mark.parametrize(
    "say",
    [
        lambda x: list(map(once, "ab")),
        lambda x: functools.partial(once, "partial")(),
        pytest.param(lambda x: once(f"{x.shape[0]} rows"), marks=needs_torch("2.9")),
    ],
)
def test_once_stays_once(say):
    def calls():
        return [(torch.ones(rows),) for rows in (3, 4, 3, 4)]

    assert_deferred(lambda x: (say(x), x + 1)[1], calls, reset=once.cache_clear, dynamic=True)


def test_a_cached_function_that_is_given_a_tensor_is_left():
    weight = torch.ones(1)
    assert_faithful(lambda x: once(weight) or x + 1, reset=once.cache_clear, why="another key")


@needs_torch("2.13")
def test_a_cached_property_logs_once():
    class Table:
        @property
        @functools.cache  # noqa: B019
        def size(self):
            log.info("loading")
            return 2

    table = Table()
    assert_faithful(
        lambda x: x * table.size, reset=Table.size.fget.cache_clear, why="returns a value"
    )


def test_a_subclass_of_set_logs_once():
    class Said(set):
        def say(self, text):
            if text not in self:
                log.warning(text)
                self.add(text)

    said = Said()
    expected = run(lambda x: said.say("slow") or x + 1, reset=said.clear)
    with compile_safe_log.count_graph_breaks() as report:
        got = run(lambda x: said.say("slow") or x + 1, reset=said.clear, backend="eager")
    assert got.messages == expected.messages == ["slow", "", ""]
    assert report.graphs


@needs_torch("2.9")
def test_a_property_that_is_read_with_a_default_logs_once():
    class Layer(torch.nn.Module):
        @property
        def gain(self):
            log.warning("gain is deprecated")
            return 3

    layer = Layer()
    assert_deferred(lambda x: x * getattr(layer, "gain", 1))


def test_a_map_whose_function_has_effects_is_not_put_off():
    seen = []

    def step(x):
        log.info("%s", list(map(seen.append, x.tolist())))
        return x + 1

    compile_safe_log.install("drop")
    got = run(step, backend="eager", after=lambda _: len(seen))
    assert got.results == [3, 6]
    assert got.decisions or got.breaks


def test_dropping_leaves_the_random_stream_as_it_is():
    def step(x):
        pooled = torch.nn.functional.fractional_max_pool2d(x.expand(1, 3, 3), 2, output_size=1)
        log.info("%s", pooled)
        log.info(f"{torch.rand(2).sum().item()}")
        return x + torch.rand(3)

    assert_dropped(step, backend="aot_eager")


def test_an_is_enabled_for_that_pytorch_ignores_stays_ignored():
    """DeepSpeed's switch puts it on that list, and so skips the whole `if`."""

    def step(x):
        if log.isEnabledFor(logging.INFO):
            torch._dynamo.graph_break()
        return x + 1

    config = torch._dynamo.config
    name = "ignore_logging_functions"
    with config.patch(
        {name if hasattr(config, name) else "ignore_logger_methods": {log.isEnabledFor}}
    ):
        compile_safe_log.install(disable_logs=True)
        assert run(step, backend="eager", fullgraph=True).breaks == []


@pytest.mark.parametrize("where", ["instance", "subclass", "override", "base"])
def test_an_override_that_is_replaced_after_compiling(where):
    def messages(wrap):
        class Base(logging.Logger):
            pass

        class Override(Base):
            def info(self, message):
                super().info(f"own {message}")

        class Subclass(Override):
            pass

        logger = Subclass("own")
        step = wrap(lambda x: logger.info("a") or x + 1)
        owners = {"instance": logger, "subclass": Subclass, "override": Override, "base": Base}
        with journal(logger) as seen:
            step(torch.ones(1))
            owners[where].info = lambda *_: logger.warning("replaced")
            step(torch.ones(1))
        return seen.messages

    compiled = messages(torch.compile(backend="eager", fullgraph=True))
    assert compiled == messages(lambda step: step) == ["own a", "replaced"]
