"""Methods of Logger: what is logged, from where, and with which values."""

import collections
import enum
import functools
import logging
import threading
import traceback

import pytest
import torch
from compile_support import (
    assert_deferred,
    assert_dropped,
    assert_faithful,
    journal,
    log,
    needs_torch,
    operations,
    run,
)

import compile_safe_log


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_each_method_at_each_depth(backend):
    def inner(x):
        log.error("inner %s", x.min())
        log.log(logging.INFO + 1, "level %d", 21)
        return x * 3

    def step(x):
        log.info("first")
        y = inner(x + 1)
        log.debug("off")
        log.warning(
            "over %s lines",
            y.numel(),
        )
        log.critical("last %s", y)
        return inner(y)

    assert_deferred(step, backend=backend)
    assert_dropped(step, backend=backend)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_tensors_are_logged_as_they_were(backend):
    def step(x):
        seen = {"input": x, "parts": [x[:1], (x + 1,)]}
        log.info("%s", seen, extra={"first": x[0]})
        x.zero_()
        seen["parts"].clear()
        log.info("%(input)s %(parts)s", seen)
        return x + 1

    assert_deferred(step, backend=backend)


Pair = collections.namedtuple("Pair", "low high")


class Phase(enum.Enum):
    TRAIN = 1


@pytest.mark.parametrize(
    "make",
    [
        lambda x: (x.dtype, x.device, x.shape, x.stride(), x.requires_grad),
        lambda x: (None, True, b"\xff", 1.5, float("inf"), float("nan"), -(10**400), 2j, ...),
        lambda x: "quotes ' \" \\ \n {v} %s \N{SNOWMAN}",
        lambda x: ["\udc80"],  # in a list, or pytest-xdist could not send the captured log
        lambda x: Pair(x.min(), x.max()),
        lambda x: x.max(dim=0),
        lambda x: collections.OrderedDict(a=x),
        pytest.param(lambda x: {"a": x, 2: [x + 1]}.items(), marks=needs_torch("2.9")),
        lambda x: ({1}, frozenset({2}), slice(1, 2), range(3), (), [], {}),
        lambda x: (Phase.TRAIN, Pair, type(x), torch.relu),
        lambda x: x.numpy() * 2,
        lambda x: (x > 0, x.int(), x.bfloat16(), x[0], x[:0]),
    ],
)
def test_kinds_of_argument(make):
    def step(x):
        log.info("%s and %r", make(x), make(x))
        return x + 1

    assert_deferred(step)


def test_an_input_container_with_tensors_that_the_graph_changes():
    def step(batch):
        log.info("%s", [batch])
        batch["x"].mul_(2)
        batch["seen"] = True
        log.info("%s", [batch])
        return batch["x"] + 1

    assert_deferred(step, lambda: [({"x": torch.ones(2) * n},) for n in (1, 2)])


def test_a_list_that_grows_outside_does_not_recompile():
    history = []

    def step(x):
        log.info("so far %s", history)
        return x + 1

    assert_deferred(
        step,
        lambda: [(torch.ones(2),)] * 12,
        reset=history.clear,
        after=lambda y: history.append(1),
    )


@pytest.mark.parametrize("stacklevel", [1, 2, 3, 4])
def test_stacklevel_names_the_frames_of_eager_code(stacklevel):
    def helper():
        log.info("who", stacklevel=stacklevel)

    def step(x):
        helper()
        return x + 1

    got, expected = [run(step, backend=backend) for backend in ("eager", None)]
    assert got.entries == expected.entries


def test_stacklevel_counts_the_frames_of_a_module_call():
    class Child(torch.nn.Module):
        def forward(self, x):
            for level in (1, 2, 3, 4):
                log.info("level %d", level, stacklevel=level)
            return x + 1

    child = Child()
    assert_deferred(lambda x: child(x) * 2)


def test_origin_after_a_break():
    def step(x):
        y = x + 1
        torch._dynamo.graph_break()
        y = y + 1
        torch._dynamo.graph_break()
        log.info("here")
        log.info("my caller", stacklevel=2)
        return y * 2

    assert run(step, backend="eager").entries == run(step).entries


def test_stack_info_shows_no_frame_of_the_machinery():
    def step(x):
        log.info("where", stack_info=True)
        return x + 1

    with journal() as seen:
        for function in (step, torch.compile(step, backend="eager", fullgraph=True)):
            function(torch.ones(1))
    eager, compiled = (
        [line for line in record.stack_info.splitlines() if line.startswith("  File")]
        for record in seen.records
    )
    assert compiled == eager


def fail(reason):
    raise KeyError(reason)


@pytest.mark.parametrize(
    "report",
    [
        lambda error: log.exception("failed"),
        lambda error: log.warning("failed", exc_info=True),
        lambda error: log.warning("failed", exc_info=error),
        lambda error: log.info("failed: %r", error),
        lambda error: log.info(f"failed: {error}"),
        lambda error: logging.exception("failed"),
        lambda error: log.info("no exception", exc_info=False),
    ],
)
def test_the_exception_being_handled(report):
    def step(x):
        try:
            fail("no such kernel")
        except KeyError as error:
            report(error)
        log.info("after", exc_info=True)
        return x + 1

    assert_deferred(step)


@needs_torch("2.13")
def test_a_chain_of_the_users_exceptions():
    class KernelError(Exception):
        pass

    def step(x):
        try:
            try:
                fail("flash")
            except KeyError as error:
                raise KernelError("flash") from error
        except KernelError:
            log.exception("falling back")
        return x + 1

    with journal() as seen:
        for function in (step, torch.compile(step, backend="eager", fullgraph=True)):
            function(torch.ones(1))
    eager, compiled = (
        [
            line
            for line in "".join(traceback.format_exception(*r.exc_info)).splitlines()
            if "^" not in line
        ]
        for r in seen.records
    )
    assert compiled == eager


def test_reading_a_logger():
    def step(x):
        if log.isEnabledFor(logging.INFO) and log.hasHandlers() and log.propagate:
            log.info("%s %s %s", log.name, log.level, log.getEffectiveLevel())
        return x + log.getEffectiveLevel() + len(log.name) + log.parent.level

    assert_deferred(step)


class Block(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.log = logging.getLogger(f"job.{name}")

    def forward(self, x):
        self.log.debug("%s has %s", self.log.name, x.sum())
        self.log.info("text")
        return x + 1


def test_layers_share_a_graph_until_their_levels_differ():
    blocks = [Block(f"block{index}") for index in range(10)]

    def calls():
        for level in (logging.INFO, logging.DEBUG, logging.ERROR, logging.INFO):
            blocks[3].log.setLevel(level)
            yield from ((block, torch.ones(2)) for block in blocks)

    assert_deferred(lambda block, x: block(x), calls, graphs=2)


@pytest.mark.parametrize(
    "switch_on",
    [
        lambda block: block.log.setLevel(logging.DEBUG),
        lambda block: log.setLevel(logging.DEBUG),
        lambda block: setattr(block.log, "debug", block.log.warning),
    ],
)
def test_a_disabled_call_comes_back(switch_on):
    model = torch.nn.Sequential(Block("only"))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with journal() as seen:
        for _ in range(3):
            compiled(torch.ones(2))
        switch_on(model[0])
        compiled(torch.ones(2))
    assert seen.messages == ["text"] * 3 + ["job.only has tensor(2.)", "text"]


def test_logging_disable_is_obeyed_both_ways():
    def step(x):
        log.info("%s", x.sum())
        return x + 1

    def calls():
        for level in (logging.CRITICAL, logging.NOTSET, logging.CRITICAL, logging.NOTSET):
            logging.disable(level)
            yield (torch.ones(2),)

    assert_deferred(step, calls, graphs=2)


def test_a_level_change_does_not_recompile_text():
    def step(x):
        log.debug("text")
        return x + 1

    def calls():
        for level in (logging.INFO, logging.DEBUG):
            log.setLevel(level)
            yield (torch.ones(2),)

    assert_deferred(step, calls)


@pytest.mark.parametrize(("mode", "method"), [("drop", "info"), ("defer", "debug")])
def test_work_for_a_call_that_will_not_run_stays_out_of_the_graph(mode, method):
    def step(x):
        y = x + 1
        getattr(log, method)("%s %s", (y.float() - y.mean()).abs().max(), torch.linalg.norm(y))
        getattr(log, method)(f"{torch.softmax(y, 0).sum().item():.2f} {y.shape}")
        return y

    compile_safe_log.install(mode)
    assert operations(run(step, backend="eager", fullgraph=True).graphs[0]) == ["add"]


def test_a_tensor_is_copied_again_only_after_it_may_have_changed():
    def step(x):
        y = x + 1
        for change in (y.abs, y[1:].neg_, y.data.zero_, y.sum):
            log.info("%s", y)
            change()
        log.info("%s", y)
        return y * 2

    assert operations(assert_deferred(step).graphs[0]).count("clone") == 3


def test_dropping_keeps_work_that_has_effects():
    norm = torch.nn.BatchNorm1d(1)

    def step(x):
        y = x - 2
        log.info("%s %s", y.add_(1).sum(), torch.nn.functional.relu(y, inplace=True))
        log.info("%s %s", torch.rand(2), norm(x[:, None]))
        return y + torch.rand(3) + norm.running_mean

    assert_dropped(step, reset=norm.reset_running_stats, after=torch.Tensor.detach)


def test_a_dropped_call_after_the_last_break_is_dropped():
    def step(x):
        y = x + 1
        torch._dynamo.graph_break()
        log.info("%s", y)
        return y

    compile_safe_log.install("drop")
    assert run(step, backend="eager").messages == ["", ""]


def test_an_override_sees_calls_below_the_level():
    class Verbose(logging.Logger):
        def debug(self, msg, *args):
            self._log(logging.WARNING, "debug: " + msg, args, stacklevel=2)

    verbose = Verbose("verbose", logging.ERROR)
    verbose.parent = log

    def step(x):
        verbose.debug("%s", x.sum())
        return x + 1

    assert_deferred(step)


def test_helpers_added_to_the_class_or_an_instance(monkeypatch):
    @functools.cache
    def notice_once(self, text):
        self.warning(text, stacklevel=2)

    seen = set()

    def first_time(text):
        if text not in seen:
            seen.add(text)
            log.info(text)

    monkeypatch.setattr(logging.Logger, "notice_once", notice_once, raising=False)
    monkeypatch.setattr(log, "first_time", first_time, raising=False)
    monkeypatch.setattr(log, "trace", functools.partial(log.log, 25), raising=False)

    def step(x):
        log.notice_once("cached")
        log.first_time("remembered")
        log.trace("partial %s", x)
        return x + 1

    def reset():
        notice_once.cache_clear()
        seen.clear()

    assert_deferred(step, reset=reset, graphs=1 if torch.__version__ >= "2.9" else 2)


def test_methods_that_do_not_log_are_left_alone(monkeypatch):
    def quiet(self):
        self.info("going quiet")
        self.setLevel(logging.ERROR)

    def count(self):
        self.info("counting")
        return 5

    monkeypatch.setattr(logging.Logger, "quiet", quiet, raising=False)
    monkeypatch.setattr(logging.Logger, "count", count, raising=False)

    def step(x):
        y = x + log.count()
        log.quiet()
        return y + log.getEffectiveLevel()

    assert_faithful(
        step,
        reset=lambda: log.setLevel(logging.NOTSET),
    )


def test_threads_get_their_own_records():
    def step(x):
        log.info("%d", x.sum().item())
        return x + 1

    compiled = torch.compile(step, backend="eager", fullgraph=True)

    def work(number):
        for _ in range(50):
            compiled(torch.tensor([number]))

    with journal() as seen:
        work(0)
        threads = [threading.Thread(target=work, args=(n,), name=str(n)) for n in (1, 2, 3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    pairs = collections.Counter((r.threadName, r.getMessage()) for r in seen.records[50:])
    assert pairs == {("1", "1"): 50, ("2", "2"): 50, ("3", "3"): 50}


def test_handlers_are_not_compiled():
    class Computing(logging.Handler):
        def emit(self, record):
            self.total = record.args[0].sin().sum()
            self.was_compiling = torch.compiler.is_compiling()

    handler = Computing()
    log.addHandler(handler)

    def step(x):
        log.info("%s", x)
        return x + 1

    assert_deferred(step)
    assert handler.was_compiling is False
