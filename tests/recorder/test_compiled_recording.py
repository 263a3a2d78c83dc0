"""Recorder calls in compiled code: one graph, and the entries that eager code leaves."""

import logging

import pytest
from recorder.ring_files import ring_in

import compile_safe_log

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
