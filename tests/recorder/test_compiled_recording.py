"""Recorder calls in compiled code: one graph, and the entries that eager code leaves."""

import logging
import re

import pytest
from ranks.rank_jobs import python, records, script
from recorder.ring_files import ring_in

import compile_safe_log
from compile_safe_log._recorder.ring.reader import COMPILATION

log = logging.getLogger("job")


def spans(recorder, x, step):
    with recorder.span("forward", step=step):
        with recorder.span("layer", total=x.sum(), input=x):
            log.info("inside %d", step)
            x = x.sin()
        with recorder.span("layer"):
            x = x.cos()
        recorder.record("left open")
    return x


def record_and_retire(recorder, x, step):
    trace = recorder.record("all_reduce", step=step, total=x.sum().item())
    try:
        return x.sin()
    finally:
        recorder.retire(trace)


def retire_by_fields(recorder, x, step):
    first, second = recorder.record("first"), recorder.record("second")
    recorder.retire(first.id, first.reset_epoch)
    recorder.retire(second.id)
    return x.sin()


def reset(recorder, x, step):
    with recorder.span("stale"):
        recorder.reset()
        recorder.record(f"epoch {step}")
    return x.sin()


def entries_left_by(function, folder):
    import torch

    compile_safe_log.setup_logging(folder, flight_recorder=100)
    for step in range(4):
        function(compile_safe_log.get_flight_recorder(), torch.full((2,), float(step)), step)
    return [
        (each.name, each.text, each.span_id, each.epoch, each.occurrence, each.is_open)
        for each in ring_in(folder).entries
        if each.key != COMPILATION
    ]


@pytest.mark.parametrize(
    ("function", "count"), [(spans, 20), (record_and_retire, 4), (retire_by_fields, 8), (reset, 8)]
)
def test_recorder_calls_cause_no_break_and_land_in_the_ring(tmp_path, function, count):
    import torch

    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    eager = entries_left_by(function, tmp_path / "eager")
    assert entries_left_by(compiled, tmp_path / "compiled") == eager
    assert (len(eager), len(graphs)) == (count, 1)


@pytest.mark.parametrize("level", ["INFO", "ERROR"])
def test_each_compilation_is_an_entry_and_a_recompilation_is_a_record_too(tmp_path, level):
    import torch

    def double(x):
        return x * 2

    torch.compiler.reset()
    compile_safe_log.setup_logging(tmp_path, flight_recorder=100, format="json", level=level)
    compiled = torch.compile(double, backend="eager", dynamic=False)
    for size in (2, 2, 3):
        compiled(torch.ones(size))
    compile_safe_log.teardown_logging()
    compiled(torch.ones(4))
    once, again = (each.text for each in ring_in(tmp_path).entries)
    what = r"compiled double \(test_compiled_recording.py:\d+\) in \d+\.\d\ds"
    assert re.fullmatch(what, once)
    assert re.fullmatch(f"re{what}, because of .* expected 2, actual 3", again)
    logged = [record["message"] for each in records(tmp_path).values() for record in each]
    assert logged == [again] * (level == "INFO")


def uses_results(recorder, x, step):
    trace = recorder.record("unpacked")
    y = x.sin()
    return y.cos() if recorder.retire(*trace) else y


def breaks_in_a_span(recorder, x, step):
    import torch

    with recorder.span("broken", total=x.sum()):
        torch._dynamo.graph_break()
    return x.sin()


@pytest.mark.parametrize("function", [uses_results, breaks_in_a_span])
def test_calls_that_cannot_be_deferred_run_in_place_and_uncompiled(tmp_path, function):
    import torch

    torch.compiler.reset()
    eager = entries_left_by(function, tmp_path / "eager")
    with compile_safe_log.count_graph_breaks() as report:
        compiled = entries_left_by(torch.compile(function, backend="eager"), tmp_path / "compiled")
    assert compiled == eager
    assert {item.filename for item in report.breaks} == {__file__}
    assert report.graphs > 0 or function is breaks_in_a_span


def test_the_counter_may_be_the_first_to_import_the_compiler(tmp_path):
    body = """
        compile_safe_log.setup_logging("logs", flight_recorder=5)
        with compile_safe_log.count_graph_breaks():
            import torch
            torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    """
    python(tmp_path, script(tmp_path, body))
    assert [each.key for each in ring_in(tmp_path / "logs").entries] == [COMPILATION]
