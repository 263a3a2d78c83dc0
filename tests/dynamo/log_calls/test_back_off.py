"""Guards that only logging needs never take a frame to the recompile limit."""

import contextvars
import gc
import itertools
import logging

import pytest
import torch
from compile_support import assert_deferred, assert_dropped, assert_faithful, log, needs_torch, run

import compile_safe_log

pytestmark = needs_torch("2.9")


def versions(function):
    return len(torch._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__))


def fetches_a_logger_by_name(x, n, extra):
    y = x + 1
    logging.getLogger(extra["name"]).info("text")
    return y * 2


def logs_each_item_in_a_loop(x, n, extra):
    for _ in range(2):
        x = x + 1
        log.info("%s", [item.upper() for item in extra["items"]])
    return x


def logs_each_row(x, n, extra):
    y = x + extra["rows"].sum()
    for row in range(extra["rows"].shape[0]):
        log.info("row %d", row)
    return y


def changing():
    for n in range(12):
        extra = {"name": f"job.{n}"}
        yield torch.ones(2), n, extra | {"items": ["a"] * (n + 1), "rows": torch.ones(n + 2)}


@pytest.mark.parametrize(
    "step",
    [
        pytest.param(fetches_a_logger_by_name, marks=needs_torch("2.13")),
        logs_each_item_in_a_loop,
        logs_each_row,
    ],
)
def test_a_guard_that_fails_twice_leaves_its_call_to_pytorch(step):
    assert_faithful(step, changing, why="has changed twice")
    assert versions(step) <= 3


def logs_in_a_loop_first(x, n, extra):
    for _ in range(2):
        x = x + 1
        log.info("in the loop")
    log.info("%s", [item.upper() for item in extra["items"]])
    return x


def logs_before_that_loop(x, n, extra):
    log.info("before")
    for _ in range(2):
        x = x + 1
        log.info("in the loop")
    log.info("%s", [item.upper() for item in extra["items"]])
    return x


@pytest.mark.parametrize("step", [logs_in_a_loop_first, logs_before_that_loop])
def test_earlier_calls_back_off_too_if_the_guard_outlasts_its_call(step):
    # PyTorch alone leaves a frame with a break in a loop to eager code, and so never guards.
    got = assert_faithful(step, changing, why="a later call needs a guard on `extra['items']`")
    assert len(got.graphs) <= 5


NAMES = []


def with_more_names():
    NAMES.clear()
    for n in range(12):
        NAMES.append(f"n{n}")
        yield (torch.ones(2),)


def checks_a_list_for_its_message(x):
    for _ in range(2):
        x = x + 1
        log.info("in the loop")
    if NAMES:
        log.info("%s", NAMES[-1])
    return x


def logs_through_an_adapter_of_its_own(x):
    adapter = logging.LoggerAdapter(log, {})
    for _ in range(2):
        x = x + 1
        adapter.info("%s", NAMES[-2:])
    return x


@pytest.mark.parametrize(
    "step", [checks_a_list_for_its_message, logs_through_an_adapter_of_its_own]
)
def test_a_frame_that_keeps_giving_the_same_graph_is_left_to_pytorch(step):
    got = assert_faithful(step, with_more_names, why="three more times, to the same graph")
    assert len(got.graphs) == 3


def test_three_stages_that_share_a_graph_keep_it_whole():
    def step(x, stage):
        log.info("between")
        return {f"{stage}_loss": x * 2}[f"{stage}_loss"]

    stages = ("train", "val", "test") * 3
    assert_deferred(step, lambda: [(torch.ones(2), stage) for stage in stages], graphs=3)


def test_graphs_that_differ_only_in_their_dtypes_stay_whole():
    def step(x):
        log.info("between")
        return x * 2

    dtypes = torch.float16, torch.float32, torch.float64, torch.int32, torch.int64
    assert_deferred(step, lambda: [(torch.ones(2, dtype=each),) for each in dtypes], graphs=5)


def test_the_programs_own_guard_beside_a_loop_that_logs_is_left_to_pytorch_at_the_limit():
    def step(x, text):
        for _ in range(2):
            x = x + 1
            log.info("in the loop")
        return x * len(text)

    assert_faithful(step, lambda: [(torch.ones(2), "a" * n) for n in range(12)], why="its parts")


def test_where_a_break_is_an_error_it_goes_on_compiling():
    calls = list(itertools.islice(changing(), 5))
    got = run(fetches_a_logger_by_name, calls.copy, backend="eager", fullgraph=True)
    assert got.messages.count("text") == 5


def test_a_tensor_that_the_program_reads_too_is_not_blamed_on_the_call():
    def step(x):
        log.info("%s", x)
        return x * 2

    assert_deferred(step, lambda: [(torch.ones(n),) for n in range(1, 6)], dynamic=False, graphs=5)


def test_the_versions_of_the_parts_do_not_multiply_up_to_the_limit():
    def step(x, a, b, c, d):
        x = x * len(a) + len(b)
        log.info("between")
        return x * len(c) + len(d)

    def calls():
        return [(torch.ones(2), *texts) for texts in itertools.product(("a", "bb"), repeat=4)]

    with compile_safe_log.count_graph_breaks() as report:
        assert_faithful(step, calls, why="its parts may need fewer")
    assert not report.fallbacks


def test_a_frame_that_would_reach_the_limit_anyway_gets_no_second_one():
    def step(x, text):
        y = x * len(text)
        log.info("between")
        return y + 1

    got = assert_faithful(step, lambda: [(torch.ones(2), "a" * n) for n in range(12)])
    assert len(got.graphs) == torch._dynamo.config.recompile_limit


REQUEST = contextvars.ContextVar("request")


def test_common_lines_that_only_read_cost_no_graph():
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)
    schedules = []

    def step(x, ids):
        log.info(f"{len(ids)} at {schedules[0].get_last_lr()[0]:.4f} for {REQUEST.get()}")
        log.info("%s", REQUEST.get("none"))
        return x + 1

    def calls():
        optimizer.param_groups[0]["lr"] = 0.1
        schedules[:] = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]
        for n in range(10):
            REQUEST.set(f"request {n}")
            yield torch.ones(2), [object()] * n
            optimizer.step(), schedules[0].step()

    assert_deferred(step, calls)
    assert_dropped(step, calls)


def test_a_length_is_that_at_the_call():
    items = []
    other_name = {"items": items}

    def step(x):
        log.info("%d", len(items))
        other_name["items"].append(1)
        log.info("%d, last %d", len(items), items[-1])
        return x + 1

    assert_deferred(step, reset=items.clear, graphs=2)


def test_a_context_variable_that_the_program_uses_is_left_to_pytorch():
    def step(x):
        log.info("%s", value := REQUEST.get())
        return x * value

    def calls():
        for n in range(3):
            REQUEST.set(n)
            yield (torch.ones(2),)

    assert_faithful(step, calls)


def test_a_reset_forgets_it_without_the_garbage_collector():
    gc.disable()
    try:
        assert_faithful(logs_each_row, changing, why="has changed twice")
        got = run(logs_each_row, lambda: itertools.islice(changing(), 1), backend="eager")
    finally:
        gc.enable()
    assert not got.breaks
    assert {decision.mode for decision in got.decisions} == {"defer"}
