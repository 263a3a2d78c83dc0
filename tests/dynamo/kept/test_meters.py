"""Numbers that a step only keeps or returns cost no graph."""

import collections
import csv
import io
import math

import pytest
import torch
from compile_support import assert_deferred, assert_dropped, log, needs_torch, run

import compile_safe_log
from compile_safe_log._dynamo.devices import stand_in

pytestmark = needs_torch("2.9")
TOTAL = 0.0


class Stats:
    def __init__(self):
        global TOTAL
        self.total, self.count, self.mean, TOTAL = 0, 0, 0.0, 0.0
        self.best, self.last = math.inf, None
        self.history, self.window, self.seen = [], collections.deque(maxlen=3), set()
        self.table = {"train": collections.defaultdict(list), "sums": collections.Counter()}

    def update(self, value, count):
        self.total += value * count
        self.count += count
        self.mean = self.total / self.count

    def state(self, result):
        return result, repr((vars(self), TOTAL))


def calls():
    return [(torch.tensor([1.0, 4.0 - n % 5 * n]), f"set {n % 3}") for n in range(10)]


def average(stats, loss, name):
    stats.update(loss.item(), loss.numel())


def extremes(stats, loss, name):
    stats.best = min(stats.best, loss.item())
    if (value := float(loss)) > stats.mean:
        stats.mean = value


def in_a_global(stats, loss, name):
    global TOTAL
    TOTAL += loss.item()


def histories(stats, loss, name):
    stats.history.append({"name": name, "loss": loss.item(), "tensor": loss.detach()})
    stats.seen.add(round(loss.item()))
    stats.last = {"loss": loss.item()}


def nested(stats, loss, name):
    stats.table["train"][name].append(loss.item())
    stats.table["sums"][name] += loss.item()
    stats.table.setdefault("other", []).append(name)


def logged_window(stats, loss, name):
    stats.window.append(loss.item())
    log.info("%.3f, peak %s", sum(stats.window) / len(stats.window), max(stats.window))


def check(report, assertion=assert_deferred, *, logs=True, **options):
    stats = Stats()

    def step(x, name):
        y = x * 2
        report(stats, y.mean(), name)
        if logs:
            log.info("done")
        return y + 1

    return assertion(step, calls, reset=stats.__init__, after=stats.state, **options)


METERS = average, extremes, in_a_global, histories, nested, logged_window


@pytest.mark.parametrize("report", METERS)
def test_in_a_frame_that_logs(report):
    check(report)
    check(report, assert_dropped)


@pytest.mark.parametrize("report", METERS[:-1])
def test_a_frame_that_never_logs_needs_the_rule_which_the_counter_advises(report):
    expected = check(report, run, logs=False)
    with compile_safe_log.count_graph_breaks() as counted:
        check(report, run, logs=False, backend="eager")
    assert counted.breaks
    assert report is in_a_global or "meters=defer" in counted.breaks[0].advice
    compile_safe_log.install("meters=defer")
    got = check(report, run, logs=False, backend="eager", fullgraph=True)
    assert (str(got.results), len(got.graphs)) == (str(expected.results), 1)


def test_the_counter_advises_the_rule_for_a_list_that_grows():
    def report(stats, loss, name):
        stats.history.append(loss.detach())

    with compile_safe_log.count_graph_breaks() as counted:
        check(report, run, logs=False, backend="eager")
    assert "meters=defer" in counted.recompilations[0].advice
    assert "meters=defer" in str(counted)


@pytest.mark.parametrize(
    "read",
    [
        *(lambda stats: stats.mean, lambda stats: vars(stats)["count"]),
        *(lambda stats: len(stats.history), lambda stats: len(stats.table["train"]["set 0"])),
    ],
)
def test_what_the_program_reads_back_is_left_to_pytorch(read):
    def report(stats, loss, name):
        average(stats, loss, name), histories(stats, loss, name), nested(stats, loss, name)
        stats.window.append(loss * read(stats))

    with torch._dynamo.config.patch(recompile_limit=2):
        got, expected = (check(report, run, backend=name) for name in ("eager", None))
    assert (str(got.results), got.messages) == (str(expected.results), expected.messages)


def test_a_kept_tensor_is_the_tensor_itself_with_its_history():
    history, weight = [], torch.ones(2, requires_grad=True)

    def step(x):
        history.append(y := x * weight)
        log.info("kept")
        return y

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    with compile_safe_log.count_graph_breaks() as counted:
        results = [compiled(torch.full((2,), float(n))) for n in range(4)]
    assert all(a is b for a, b in zip(results, history, strict=True))
    sum(history).sum().backward()
    assert (weight.grad.tolist(), counted.graphs) == ([6, 6], 1)


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_row_that_the_program_still_has_is_the_row_that_is_kept(is_changed):
    history = []

    def step(x):
        history.append(row := [x.sum().item()])
        log.info("kept")
        if is_changed:
            return row.append("more")
        return row

    result = torch.compile(step, backend="eager")(torch.ones(2))
    assert history == [[2.0, "more"]] if is_changed else history[0] is result


Output = collections.namedtuple("Output", "loss numbers")


def returns_numbers(x, name):
    log.info("%s", x.max().item())
    numbers = {name: round(x.mean().item(), 2), "rows": x.tolist()}
    return Output(x.sum(), numbers), float(x.min())


def test_numbers_that_are_only_returned_leave_a_gpu_with_the_rest():
    fixed = lambda: [(x, "mean") for x, _ in calls()]  # noqa: E731
    assert type(assert_deferred(returns_numbers, fixed).results[0][0]) is Output
    with stand_in.counting_reads("cpu") as reads:
        got = run(returns_numbers, fixed, backend="eager")
    assert len(reads) == len(got.results)


def test_the_counter_gives_the_line_that_defers_a_writer_of_the_users():
    writer = csv.writer(io.StringIO())

    def write_row(loss):
        writer.writerow([loss.item()])

    def step(x):
        write_row(x.sum())
        writer.writerow(["end"])
        return x + 1

    with compile_safe_log.count_graph_breaks() as counted:
        run(step, backend="eager")
    first, last = counted.breaks
    assert "put `@compile_safe_log.deferred` above `def write_row`" in first.advice
    assert "`writerow = compile_safe_log.deferred(writer.writerow)`" in last.advice


def peak_of_the_history(stats, loss, name):
    stats.history.append(loss.item())
    stats.last = loss / max(stats.history)


def stack_of_skips(stats, loss, name):
    stats.history.append(loss * 2)
    stats.last = stats.history.pop() + 1


def stored_and_deleted(stats, loss, name):
    stats.last = loss.item()
    log.info("%s", stats.last)
    del stats.last


@pytest.mark.parametrize("report", [peak_of_the_history, stack_of_skips, stored_and_deleted])
def test_state_is_handed_back_before_dynamo_finds_it_empty(report):
    got, expected = (check(report, run, backend=name) for name in ("eager", None))
    assert (str(got.results), got.messages) == (str(expected.results), expected.messages)
    assert got.graphs


def test_one_dict_that_is_returned_twice_is_one_dict():
    def step(x):
        log.info("step")
        numbers = {"loss": x.sum().item()}
        return numbers, numbers

    first, second = torch.compile(step, backend="eager")(torch.ones(1))
    assert first is second
