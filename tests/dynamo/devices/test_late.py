"""The mode `late`, against a stand-in whose copies end only when the test says so."""

import contextvars
import functools
import logging
import threading
import time
import types

import pytest
import torch
from compile_support import journal, log, needs_torch, python

import compile_safe_log
from compile_safe_log import _late
from compile_safe_log._dynamo.devices import stand_in

REQUEST = contextvars.ContextVar("request", default=None)
CONFIG = types.SimpleNamespace(name="first")


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(torch._C, "_get_default_device", lambda: "cuda")
    compile_safe_log.install("late")
    with stand_in.counting_reads("cpu") as found:
        yield found
        found.let_copies_end()
        compile_safe_log.uninstall()
    compile_safe_log.install()


def compiled(step, backend="aot_eager"):
    return torch.compile(step, backend=backend, fullgraph=True)


def entries(step, inputs, waits=None):
    """The records of some steps. With `waits`, none of those steps may have waited."""
    with journal() as seen:
        for value in inputs:
            step(torch.full((2,), value))
        assert not waits
        compile_safe_log.flush()
    return seen.entries


def mean(x):
    log.info("mean %.1f", x.mean())
    return x + 1


@functools.cache
def once(text):
    log.warning(text)


def many_forms(x):
    once("slow kernel")
    log.info("%s %r %.2f %d", x, x > 2, x.mean(), x.argmax(), extra={"top": x.max().item()})
    log.info(f"{x.sum().item()} {x.half()} {x.long().tolist()} {x.expand(2000, 2) * 2}")
    if not torch.isfinite(x).all():
        log.error("bad: %s", x, stacklevel=1)
    log.info("done")
    return x + 1


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_no_step_waits_and_the_records_are_eagers(waits, backend):
    inputs = 1.0, torch.inf, 3.0
    once.cache_clear()
    expected = entries(many_forms, inputs)
    once.cache_clear()
    assert entries(compiled(many_forms, backend), inputs, waits) == expected


def test_under_defer_the_same_step_waits_once(waits):
    compile_safe_log.install("defer")
    entries(compiled(mean), [1.0])
    assert len(waits) == 1


def test_calls_are_made_at_the_next_plan_after_their_values_arrive(waits):
    step = compiled(mean)
    with journal() as seen:
        step(torch.ones(2)), step(torch.zeros(2))
        assert seen.messages == []
        waits.copies.pop(0).end()
        step(torch.ones(2))
        assert (seen.messages, waits) == (["mean 1.0"], [])
        waits.let_copies_end()


def test_a_call_keeps_its_time_thread_and_context_variables(waits):
    log.addFilter(lambda record: setattr(record, "request", REQUEST.get()) or True)
    step = compiled(mean)

    def serve():
        REQUEST.set("a")
        step(torch.ones(2))

    with journal() as seen:
        worker = threading.Thread(target=serve, name="worker")
        worker.start(), worker.join()
        between = time.time()
        compile_safe_log.flush()
        log.info("eager")
    late, eager = seen.records
    assert (late.request, late.threadName, late.funcName) == ("a", "worker", "mean")
    assert late.created <= between <= eager.created
    assert (eager.request, eager.threadName) == (None, "MainThread")


def test_loguru_keeps_the_time_too(waits):
    logger, records = pytest.importorskip("loguru").logger, []
    sink = logger.add(lambda message: records.append(message.record))
    compiled(lambda x: logger.bind(n=1).info("{}", x.sum().item()) or x + 1)(torch.ones(2))
    between = time.time()
    assert (records, waits) == ([], [])
    waits.let_copies_end()
    logger.remove(sink)
    assert (records[0]["message"], records[0]["function"]) == ("2.0", "<lambda>")
    assert records[0]["time"].timestamp() <= between


@needs_torch("2.9")
def test_a_call_that_cannot_be_detached_follows_the_queue_and_says_why(waits, caplog):
    def step(x, number):
        log.info("before %.0f", x.mean())
        if number == 2:
            log.info("%s", CONFIG)
        log.info("after %.0f", x.mean())
        return x + 1

    with journal() as seen:
        for number in (1, 2):
            compiled(step)(torch.full((2,), float(number)), number)
            assert bool(waits) == (number == 2)
        assert seen.messages == ["before 1", "after 1", "before 2", str(CONFIG)]
        compile_safe_log.flush()
    assert seen.messages[4:] == ["after 2"]
    assert sum("is made at once, because it is given an object" in m for m in caplog.messages) == 1


def test_a_rule_keeps_errors_at_once(waits):
    compile_safe_log.install("late,error=defer")
    step = compiled(
        lambda x: log.info("%d", x.sum()) or log.error("now") or log.info("then") or x + 1
    )
    with journal() as seen:
        step(torch.ones(2))
        assert seen.messages == ["2", "now"]
        compile_safe_log.flush()
    assert seen.messages[2:] == ["then"]


@needs_torch("2.9")
def test_state_is_kept_at_once_and_its_line_comes_late(waits):
    state = type("State", (), {})()
    state.steps = 0

    def step(x):
        state.steps += 1
        if state.steps % 2 == 0:
            log.info("step %d of %s: %.0f", state.steps, f"{CONFIG}", x.mean())
        return x + 1

    expected, state.steps = entries(step, [1.0, 2.0, 3.0, 4.0]), 0
    assert entries(compiled(step), [1.0, 2.0, 3.0, 4.0], waits) == expected
    assert state.steps == 4


@needs_torch("2.9")
def test_a_meter_that_raises_keeps_the_calls_before_it_and_none_after(waits):
    history = []

    def step(x):
        log.info("before %s", x.mean().item())
        history.append(int(x.sum().item()))
        log.info("after %s", x.mean().item())
        return x + 1

    with journal() as seen:
        with pytest.raises(ValueError, match="NaN"):
            compiled(step)(torch.full((2,), torch.nan))
        compile_safe_log.flush()
    assert seen.messages == ["before nan"]


@needs_torch("2.9")
def test_a_guard_that_raises_waits_and_its_step_follows_the_queue(waits, caplog):
    def step(x):
        log.info("mean %.0f", x.mean())
        if x.isnan().any():
            log.error("NaN")
            raise ValueError("NaN")
        return x + 1

    with journal() as seen, pytest.raises(ValueError, match="NaN"):
        [compiled(step)(torch.full((2,), value)) for value in (1.0, torch.nan)]
    assert seen.messages == ["mean 1", "mean nan", "NaN"]
    assert any("does more than log, and is decided at once" in m for m in caplog.messages)


def test_the_exception_that_the_caller_is_handling_is_logged(waits):
    step = compiled(lambda x: log.exception("%d", x.sum()) or x + 1)
    with journal() as seen:
        try:
            raise KeyError("key")
        except KeyError:
            step(torch.ones(2))
    assert seen.records[0].exc_info[0] is KeyError


def test_a_full_queue_waits_for_its_oldest(waits, monkeypatch):
    monkeypatch.setattr(_late, "MOST_PLANS", 3)
    with journal() as seen:
        for value in range(5):
            compiled(mean)(torch.full((2,), float(value)))
        assert (seen.messages, len(waits)) == (["mean 0.0", "mean 1.0"], 2)
        waits.let_copies_end()


@pytest.mark.parametrize(
    "close",
    [
        compile_safe_log.uninstall,
        compile_safe_log.teardown_logging,
        compile_safe_log.install,
        lambda: log.setLevel(logging.ERROR),
        lambda: log.addFilter(lambda record: False),
        lambda: logging.root.handlers[-1].setLevel(logging.ERROR),
        lambda: log.removeHandler(logging.NullHandler()),
    ],
)
def test_the_queue_is_emptied_before_its_records_could_be_lost(waits, close):
    with journal() as seen:
        compiled(mean)(torch.ones(2))
        waits.let_copies_end()
        close()
        assert seen.messages == ["mean 1.0"]


def test_a_writer_gets_its_values_and_their_time_before_it_is_closed(waits, tmp_path):
    pytest.importorskip("tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        step = compiled(
            lambda x, n: (
                writer.add_scalar("mean", x.mean().bfloat16(), n)
                or writer.add_histogram("all", x.repeat(999), n)
                or x + 1
            )
        )
        for number in range(3):
            step(torch.full((2,), float(number)), number)
        between = time.time()
        waits.let_copies_end()
    assert waits == []
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("mean")
    assert [(e.step, e.value) for e in events] == [(0, 0), (1, 1), (2, 2)]
    assert events[-1].wall_time <= between


def test_a_late_call_that_raises_ends_nothing(waits, caplog):
    step = compiled(lambda x: log.info("%d", int(x.sum())) or x + 1)
    found = entries(step, [torch.nan, 1.0], waits)
    assert [entry[1] for entry in found] == ["2"]
    assert any("A late call" in message for message in caplog.messages)


@needs_torch("2.13")
def test_a_backward_pass_and_log_layers_do_not_wait(waits, caplog):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))

    def step(x):
        y = model(x)
        y.register_hook(lambda gradient: log.info("gradient %s", gradient))
        return y.sum()

    with (
        torch._dynamo.config.patch(skip_nnmodule_hook_guards=True),
        journal() as seen,
        compile_safe_log.log_layers(model),
    ):
        compiled(step)(torch.ones(2)).backward()
        assert (any(caplog.messages), waits) == (False, [])
        assert len(waits.copies) == 3
    assert [text[:6] for text in caplog.messages].count("step 0") == 4
    assert "gradient tensor([1., 1.], device='cpu')" in seen.messages


@needs_torch("2.9")
def test_each_replay_logs_its_own_values_and_the_rest_is_named(waits, caplog):
    def step(x):
        log.info("mean %.0f of %s", x.mean(), x)
        if x.max() > 2:
            log.warning("large")
        log.info("%s %s", CONFIG, x.sum())
        return x + 1

    x = torch.zeros(1)
    with stand_in.cuda_graphs() as backend, journal() as seen:
        graph, idle = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        compiled(step, backend)(x)
        waits.let_copies_end()
        with stand_in.capture_of(graph):
            compiled(step, backend)(x)
        with stand_in.capture_of(idle):
            pass
        waits.clear()
        for value in (1, 3):
            x.fill_(value)
            graph.replay(), idle.replay()
        assert waits == []
        compile_safe_log.flush()
    texts = [f"mean {n} of tensor([{n}.], device='cpu')" for n in (1, 3)]
    assert seen.messages[2:] == [*texts, "large"]
    (warning,) = (text for text in caplog.messages if "being captured" in text)
    assert warning.count("Logger.") == 1
    assert "COMPILE_SAFE_LOG_MODE=late" in warning


def test_on_a_cpu_it_is_defer(monkeypatch):
    monkeypatch.setenv("COMPILE_SAFE_LOG_MODE", "late")
    with journal() as seen:
        compiled(mean)(torch.ones(2))
        assert seen.messages == ["mean 1.0"]


@pytest.mark.slow
def test_a_job_that_falls_quiet_forks_and_fails_loses_and_doubles_nothing(tmp_path):
    source = """
        import atexit, logging, os, sys, threading, types, torch
        from compile_safe_log._dynamo.devices import stand_in
        logging.basicConfig(format="%(message)s")
        arrived = threading.Event()
        logging.root.addHandler(types.SimpleNamespace(level=0, handle=lambda _: arrived.set()))
        step = torch.compile(lambda x: logging.warning("%d", x.sum()) or x + 1, backend="eager")
        stand = stand_in.counting_reads("cpu")
        waits = stand.__enter__()
        step(torch.ones(1))
        waits.let_copies_end()
        print("quiet:", arrived.wait(60), file=sys.stderr)
        step(torch.ones(2))
        if not os.fork():
            waits.let_copies_end()
            sys.exit()
        os.wait()
        waits.let_copies_end()
        atexit.register(lambda: (step(torch.ones(3)), waits.let_copies_end()))
        1 / 0
    """
    done = python(tmp_path, source, check=False, COMPILE_SAFE_LOG_MODE="late")
    lines = [line[:11] for line in done.stderr.splitlines() if line[:1] in "123qT"]
    assert lines == ["1", "quiet: True", "2", "Traceback (", "3"]


def test_what_may_change_before_a_late_call_keeps_it_at_once(waits):
    prometheus = pytest.importorskip("prometheus_client")
    adapter, gauge = logging.LoggerAdapter(log, {}), prometheus.Gauge("loss", "", registry=None)
    step = compiled(lambda x: adapter.info("%d", x.sum()) or gauge.set(x.sum().item()) or x + 1)
    with journal() as seen:
        step(torch.ones(2))
        adapter.extra["phase"] = "later"
        gauge.set(0)
        compile_safe_log.flush()
    assert (hasattr(seen.records[0], "phase"), gauge.collect()[0].samples[0].value) == (False, 0)


def test_a_line_whose_level_is_off_does_not_wait(waits):
    step = compiled(lambda x: log.info("%d", x.sum()) or log.debug("%s", CONFIG) or x + 1)
    assert len(entries(step, [1.0, 2.0], waits)) == 2


def test_a_handler_that_flushes_does_not_wait_for_ever_for_another_thread(waits, monkeypatch):
    monkeypatch.setattr(_late, "_PATIENCE_SECONDS", 0.05)
    has_begun, may_end = threading.Event(), threading.Event()
    _late.submit(lambda: has_begun.set() or may_end.wait(), [], 0)
    other = threading.Thread(target=compile_safe_log.flush)
    other.start(), has_begun.wait()
    compile_safe_log.flush()
    assert other.is_alive()
    may_end.set(), other.join()


def test_a_call_that_runs_other_compiled_code_doubles_nothing(waits):
    inner = compiled(lambda x: log.info("%s", CONFIG) or x + 1)

    @compile_safe_log.deferred
    def check():
        inner(torch.ones(1))

    def step(x):
        log.info("before %d", x.sum())
        check()
        log.info("after %d", x.sum())
        return x + 1

    found = entries(compiled(step), [1.0])
    assert [entry[1] for entry in found] == ["before 2", str(CONFIG), "after 2"]
