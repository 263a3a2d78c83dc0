"""Our faults never reach the user's compile, and the user's errors arrive unchanged."""

import functools
import importlib

import pytest
import torch
from compile_support import assert_same_results, log, run, without_resume_names

import compile_safe_log
from compile_safe_log._dynamo.seams import activation

STATE = {"phase": None}


@functools.cache
def once():
    log.warning("once")


def step(x):
    """Goes through every seam that tracing a forward pass can."""
    STATE["phase"] = "forward"
    once()
    try:
        raise KeyError("key")
    except KeyError:
        pass
    total = x.sum().item()
    if x[0] > 0:
        log.info(" ".join(f"{total * n}" for n in range(2)))
    return x + 1


def fail(*_, **__):
    raise AttributeError("a bug of ours")


@pytest.fixture
def lenient(monkeypatch):
    monkeypatch.delenv("COMPILE_SAFE_LOG_STRICT")
    compile_safe_log.uninstall()  # which forgets the causes that were reported
    compile_safe_log.install()


def notices(caplog):
    return [r.getMessage() for r in caplog.records if r.name == "compile_safe_log"]


# For each seam, a function that only its own code calls.
INSIDE = {
    "boundary": "seams.boundary.begin_trace",
    "output": "log_calls.plans.finish",
    "calls": "log_calls.dispatch.attribute",
    "caches": "log_calls.dispatch.call_wrapper",
    "writes": "log_calls.back_off.note_read",
    "compilation": "seams.compilation.current_rules",
    "opcodes": "messages.operators.format_value",
    "closures": "seams.closures._closes_over_message",
    "exceptions": "capture.exceptions.note_frame",
    "dead_code": "tracing.tensor_copies.remove_spare_nodes",
    "branches": "conditions.branches._truth",
    "graph_errors": "failures.recovery.after_graph",
    "own_frames": "seams.own_frames._FOLDERS",
    "region_reuse": "subgraphs.regions.may_reuse_last_region",
    "backward": "subgraphs.backward.keep_calls",
    # These two take no part in tracing.
    "stance": None,
    "saved_code": None,
}


def through(seam):
    if seam == "caches":
        return cached
    if seam == "region_reuse":
        region = torch.compiler.nested_compile_region(lambda x: x.sin())
        return lambda x: log.info("text") or region(x)
    return step


@functools.cache
def width():
    return 2


def cached(x):
    log.info("text")
    return x * width()


def test_every_seam_is_tried():
    assert set(INSIDE) == set(activation._SEAMS)


@pytest.mark.parametrize("seam", [seam for seam in INSIDE if INSIDE[seam] and seam != "backward"])
def test_an_error_inside_a_seam(lenient, monkeypatch, caplog, seam):
    if seam == "region_reuse" and torch.__version__ < "2.13":
        pytest.skip("this torch does not reuse regions")
    module, _, name = f"compile_safe_log._dynamo.{INSIDE[seam]}".rpartition(".")
    function = through(seam)
    expected = run(function, reset=once.cache_clear)
    monkeypatch.setattr(importlib.import_module(module), name, fail)
    got = run(function, backend="aot_eager", reset=once.cache_clear)
    assert without_resume_names(got.entries) == expected.entries
    assert_same_results(got, expected)
    (notice,) = notices(caplog)
    assert "compile_safe_log failed on" in notice


def test_an_error_inside_the_seam_of_compiled_autograd(lenient, monkeypatch, caplog):
    monkeypatch.setattr(f"compile_safe_log._dynamo.{INSIDE['backward']}", fail)
    x = torch.ones(2, requires_grad=True)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        (x * 3).sum().backward()
    assert x.grad.tolist() == [3, 3]
    assert len(notices(caplog)) == 1


def test_one_warning_for_a_cause_and_every_frame_in_the_report(lenient, monkeypatch, caplog):
    def first(x):
        log.info("first")
        return x + 1

    def second(x):
        log.info("second")
        return x + 2

    monkeypatch.setattr("compile_safe_log._dynamo.log_calls.deferral.trace_call", fail)
    with compile_safe_log.count_graph_breaks() as report:
        assert [run(function, backend="eager").messages[0] for function in (first, second)] == [
            "first",
            "second",
        ]
    (notice,) = notices(caplog)
    assert f"first ({__file__}:{first.__code__.co_firstlineno})" in notice
    assert "AttributeError: a bug of ours" in notice
    assert [item.function for item in report.package_faults] == ["first", "second"]


def test_strict_mode_raises(monkeypatch):
    monkeypatch.setattr("compile_safe_log._dynamo.log_calls.deferral.trace_call", fail)
    with pytest.raises(Exception, match="a bug of ours"):
        run(step, backend="eager")


def logs_its_input(x):
    y = x + 1
    log.info("%s", x)
    return y.cos()


def failing_on(target):
    def backend(graph, _):
        if any(node.target == target for node in graph.graph.nodes):
            raise RuntimeError(f"cannot compile {target}")
        return graph

    return backend


def test_a_backend_that_fails_on_our_nodes(lenient, caplog):
    compiled = torch.compile(logs_its_input, backend=failing_on("clone"))
    assert torch.equal(compiled(torch.ones(1)), torch.tensor([2.0]).cos())
    assert "tensor([1.])" in caplog.messages
    (notice,) = notices(caplog)
    assert "cannot compile clone" in notice


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_backend_that_fails_on_the_users_nodes(lenient, caplog, fullgraph):
    compiled = torch.compile(logs_its_input, backend=failing_on("cos"), fullgraph=fullgraph)
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="cannot compile cos"):
        compiled(torch.ones(1))
    assert notices(caplog) == []


@pytest.mark.parametrize("fullgraph", [False, True])
def test_an_error_in_the_users_code(lenient, caplog, fullgraph):
    def mismatched(x):
        log.info("about to multiply")
        return x @ torch.ones(5)

    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        torch.compile(mismatched, backend="eager", fullgraph=fullgraph)(torch.ones(3))
    assert notices(caplog) == []
    assert fullgraph or "about to multiply" in caplog.messages
