"""Progress bars, consoles, streams, absl and TensorBoard, each against the real library."""

import contextlib
import inspect
import io
import logging
import pprint
import sys

import pytest
import torch
from compile_support import (
    assert_deferred,
    assert_dropped,
    assert_faithful,
    assert_same_results,
    log,
    run,
)

import compile_safe_log


def steps():
    return [(torch.tensor([1.0, 2.0, 4.0]) * (n - 1), n) for n in range(4)]


def assert_written(step, written, reset, calls=steps, graphs=1):
    """After each step `written()` is what it is in eager code, and nothing has broken the graph."""
    options = {"reset": reset, "after": lambda result: (result, written())}
    expected = run(step, calls, **options)
    assert expected.results[0][1] != expected.results[-1][1], "nothing was written"
    for fullgraph in (False, True):
        got = run(step, calls, backend="eager", fullgraph=fullgraph, **options)
        assert_same_results(got, expected)
        assert (got.breaks, len(got.graphs)) == ([], graphs)


class Holder:
    pass


@pytest.fixture
def ui(monkeypatch):
    tqdm = pytest.importorskip("tqdm").tqdm
    monkeypatch.setattr(tqdm, "monitor_interval", 0)
    ui = Holder()

    bars = contextlib.ExitStack()

    def reset(kind=tqdm):
        bars.close()  # else the next one is drawn a line lower
        ui.file = io.StringIO()
        ui.bar = kind(total=99, file=ui.file, mininterval=0, bar_format="{desc}{n}{postfix}")
        bars.enter_context(ui.bar)

    ui.reset, ui.tqdm = reset, tqdm
    with bars:
        yield ui


@pytest.mark.parametrize("mode", ["", "drop", "tqdm=drop,log=drop,print=drop"])
def test_progress_bar(ui, mode):
    def step(x, n):
        ui.bar.set_description(f"step {n}")
        ui.bar.set_postfix(mean=x.mean().item(), peak=x.max())
        ui.bar.update(n)
        return x * ui.bar.total

    compile_safe_log.install(mode)
    assert_written(step, lambda: ui.file.getvalue(), ui.reset)


def test_a_progress_bar_has_a_rule_of_its_own(ui):
    def step(x, n):
        ui.bar.update()
        return x + 1

    compile_safe_log.install("progress_bar=drop")
    assert run(step, steps, backend="eager", reset=ui.reset, fullgraph=True).graphs
    assert ui.bar.n == 0


@pytest.mark.parametrize(
    "read",
    [
        lambda bar: bar.n,
        lambda bar: getattr(bar, "n", 0),
        lambda bar: vars(bar)["n"],
    ],
)
def test_a_bar_that_is_read_after_its_update_is_up_to_date(ui, read):
    def step(x, n):
        y = x + 1
        ui.bar.update(7)
        return y * read(ui.bar)

    assert_faithful(step, steps, reset=ui.reset, why="goes on to read")


def test_a_bar_that_is_formatted_after_its_update_is_up_to_date(ui):
    def step(x, n):
        ui.bar.update(7)
        return str(ui.bar), ui.bar.format_dict["n"]

    got = run(step, steps, backend="eager", reset=ui.reset)
    assert got.results == [(str(count), count) for count in (7, 14, 21, 28)]


def test_the_result_of_an_update_is_real(ui):
    def step(x, n):
        return x + 1 if ui.bar.update() else x - 1

    assert_faithful(step, steps, reset=ui.reset, why="uses its result")


def test_a_bar_that_the_frame_sets_is_updated_from_there(ui):
    def step(x, n):
        ui.bar.n = 10
        ui.bar.update(2)
        return x + 1

    got = assert_faithful(step, steps, reset=ui.reset, after=lambda _: ui.bar.n)
    assert got.results == [12] * 4


def test_an_override_is_traced_down_to_the_library(ui):
    class Doubling(ui.tqdm):
        def set_postfix(self, x):
            super().set_postfix(peak=x.max().item())
            x.mul_(2)

    def step(x, n):
        ui.bar.set_postfix(x)
        return x + 1

    assert_written(step, lambda: ui.file.getvalue(), lambda: ui.reset(Doubling))


@pytest.fixture
def screen():
    kind = pytest.importorskip("rich.console").Console
    screen = Holder()
    screen.reset = lambda: setattr(screen, "console", kind(file=io.StringIO(), log_time=False))
    screen.text = lambda: screen.console.file.getvalue()
    return screen


def test_rich_shows_the_values_and_the_line(screen):
    def step(x, n):
        screen.console.print(f"[bold]step {n}[/]", x.sum())
        screen.console.log("peak", x.max().item())
        return x + 1

    assert_written(step, screen.text, screen.reset)
    assert "test_writers.py:" in screen.text()


def test_rich_with_the_callers_locals_is_native(screen):
    def step(x, n):
        screen.console.log("here", log_locals=True)
        return x + 1

    assert_faithful(step, steps, reset=screen.reset, why="callers' frames")


def test_a_release_without_a_parameter_of_its_row_is_native(screen, monkeypatch):
    screen.reset()
    method = type(screen.console).log
    signature = inspect.signature(method)
    kept = [item for item in signature.parameters.values() if item.name != "log_locals"]
    monkeypatch.setattr(method, "__signature__", signature.replace(parameters=kept), raising=False)

    def step(x, n):
        screen.console.log("here")
        return x + 1

    assert_faithful(step, steps, why="no parameter `log_locals`")


def to_streams(x, n):
    sys.stdout.write(f"step {n}: {x.sum()}\n")
    sys.stdout.flush()
    sys.stderr.write("peak %s\n" % x.max().item())  # noqa: UP031
    pprint.pprint({"step": n, "x": x})
    pprint.pprint([x.min()], sys.stderr)
    return x + 1


@pytest.mark.parametrize(
    ("mode", "fullgraph"), [("", True), ("print=defer", False), ("drop", True)]
)
def test_streams_and_pprint_follow_the_rule_for_print(capsys, mode, fullgraph):
    for arguments in steps():
        to_streams(*arguments)
    expected = capsys.readouterr()
    compile_safe_log.install(mode)
    compiled = torch.compile(to_streams, backend="eager", fullgraph=fullgraph)
    with compile_safe_log.count_graph_breaks() as report:
        for arguments in steps():
            compiled(*arguments)
    got = capsys.readouterr()
    assert (got, len(report.breaks), report.graphs) == (expected, 0, 1)


@pytest.mark.parametrize(
    "say", [lambda: sys.stderr.write("1"), lambda: pprint.pprint(1, sys.stderr)]
)
def test_streams_and_pprint_are_native_by_default(say):
    assert_faithful(lambda x, n: (say(), x + 1)[1], steps, why="where a job hangs")


def test_a_stream_of_the_users_gets_the_text():
    def step(x, n):
        sys.stdout.write(f"sum {x.sum()}")
        return x + 1

    compile_safe_log.install("print=defer")
    assert_deferred(step, steps)


@pytest.mark.parametrize("through_stream", [False, True])
def test_a_stream_that_the_frame_reads_back_is_up_to_date(through_stream):
    lines = []

    class Collector:
        count = 0

        def write(self, text):
            self.count += 1
            lines.append(text)

    def step(x):
        sys.stderr.write("text")
        return x * (sys.stderr.count if through_stream else len(lines))

    with contextlib.redirect_stderr(Collector()):
        result = torch.compile(step, backend="eager", fullgraph=True)(torch.ones(()))
    assert (result, lines) == (1, ["text"])


def test_another_file_is_not_taken_for_a_standard_stream():
    file = io.StringIO()

    def step(x, n):
        file.write("kept")
        return x + 1

    compile_safe_log.install("print=drop")
    run(step, steps, backend="eager")
    assert file.getvalue() == "kept" * 4


@pytest.fixture
def absl():
    absl = pytest.importorskip("absl.logging")
    level = absl.get_absl_logger().level
    absl.get_absl_logger().setLevel(logging.INFO)
    yield absl
    absl.get_absl_logger().setLevel(level)


def with_absl(absl):
    def step(x, n):
        absl.debug("off %s", x.std())
        absl.info("step %d: %s", n, x.sum())
        absl.log_every_n(absl.INFO, "every other %s", 2, x.min())
        absl.log_first_n(absl.WARNING, "first two %s", 2, x.max())
        absl.log_if(absl.ERROR, "negative", x.sum() < 0)
        absl.get_absl_logger().warning("direct %s", n)
        return x + 1

    return step


def test_absl_counts_and_names_the_callers_line(absl):
    got = assert_deferred(with_absl(absl), steps, reset=absl._log_counter_per_token.clear)
    assert "std" not in got.graphs[0].code


def test_absl_is_dropped_like_other_logging(absl):
    assert_dropped(with_absl(absl), steps)
    compile_safe_log.install("drop,error=defer")
    got = run(with_absl(absl), steps, backend="eager", fullgraph=True)
    assert [text for text in got.messages if text] == ["negative"]


def test_absl_fatal_is_neither_moved_nor_dropped(absl):
    def step(x, n):
        absl.fatal("first")
        absl.log(absl.FATAL, "second")
        absl.get_absl_logger().critical("third")
        return x + 1

    compile_safe_log.install("drop")
    # Only absl's own handler aborts, and that is not installed here.
    assert absl.get_absl_handler() not in logging.root.handlers
    assert_faithful(step, lambda: steps()[:1], why="may end the process")


@pytest.mark.parametrize("module", ["torch.utils.tensorboard", "tensorboardX"])
def test_tensorboard_files_hold_eagers_events(tmp_path, module):
    loader = pytest.importorskip("tensorboard.backend.event_processing.event_file_loader")
    kind, board, folders = pytest.importorskip(module).SummaryWriter, Holder(), []
    logging.getLogger("tensorboard").disabled = True

    def reset():
        folders.append(tmp_path / str(len(folders)))
        board.writer = kind(str(folders[-1]))

    def events(folder):
        files = sorted(folder.rglob("events.*"), key=lambda path: path.parent)
        loaded = (event for f in files for event in loader.LegacyEventFileLoader(str(f)).Load())
        return [(event.step, str(event.summary)) for event in loaded if event.summary.value]

    def step(x, n):
        y = x + 1
        board.writer.add_scalar("mean", y.mean(), n)
        board.writer.add_scalars("ends", {"low": y.min(), "high": y.max().item()}, global_step=n)
        board.writer.add_histogram("all", y, n)
        board.writer.add_text("note", f"sum {y.sum():.2f}", n)
        board.writer.add_image("picture", y.sigmoid().expand(3, 3, 3), n)
        return y.mul_(2)

    compile_safe_log.install("drop,log=drop")
    for options in {}, {"backend": "aot_eager", "fullgraph": True}:
        got = run(step, steps, reset=reset, **options)
        board.writer.close()
    assert len(got.graphs) == 1
    assert events(folders[1]) == events(folders[0])
    assert len(events(folders[0])) == 6 * 4


def test_a_writer_keeps_its_order_among_log_lines(ui):
    def step(x, n):
        log.info("before")
        ui.bar.set_description("between")
        log.info("after")
        return x + 1

    def reset():
        ui.reset()
        ui.bar.sp = print

    assert assert_deferred(step, steps, reset=reset).messages[1].startswith("between")
