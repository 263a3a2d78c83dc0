"""Switching the package on and off."""

import importlib
import logging

import pytest
import torch
import wrapt
from compile_support import assert_deferred, journal, log, python, run
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.testing import CompileCounter

import compile_safe_log
from compile_safe_log._dynamo.seams import activation


def step(x):
    y = x + 1
    log.info("total %s", y.sum())
    return y * 2


def test_the_import_is_light_and_leaves_logging_alone(tmp_path):
    source = """
        import logging, sys, warnings
        def state():
            return dict(vars(logging)), dict(vars(logging.Logger)), logging.root.handlers[:]
        before = state()
        import compile_safe_log
        print(compile_safe_log.is_installed(), "torch" in sys.modules, state() == before)
        import torch
        print("torch._dynamo" in sys.modules)
    """
    assert python(tmp_path, source).stdout.split() == ["True", "False", "True", "False"]


@pytest.mark.parametrize("imports", ["compile_safe_log, torch", "torch._dynamo, compile_safe_log"])
def test_either_import_order_with_variables_set_afterwards(tmp_path, imports):
    source = f"""
        import logging, os, sys, {imports}
        os.environ["COMPILE_SAFE_LOG_MODE"] = "info=drop"
        logging.basicConfig(level="INFO", stream=sys.stdout, format="%(message)s")

        @torch.compile(backend="eager", fullgraph=True)
        def step(x):
            logging.info("dropped")
            logging.warning("%s", x)
            return x + 1

        step(torch.ones(1))
    """
    assert python(tmp_path, source).stdout == "tensor([1.])\n"


def test_compiled_code_follows_each_change():
    counter = CompileCounter()
    compiled = torch.compile(step, backend=counter)

    def graphs_and_records():
        counter.clear()
        with journal() as seen:
            compiled(torch.ones(1))
        return counter.frame_count, len(seen.records)

    assert graphs_and_records() == (1, 1)
    compile_safe_log.install()
    assert graphs_and_records() == (0, 1)
    compile_safe_log.install("drop")
    assert graphs_and_records() == (1, 0)
    for _ in range(2):
        compile_safe_log.uninstall()
    assert not compile_safe_log.is_installed()
    graphs, records = graphs_and_records()
    assert graphs > 1
    assert records == 1
    for _ in range(2):
        compile_safe_log.install()
    assert compile_safe_log.is_installed()
    assert graphs_and_records() == (1, 1)


def test_uninstall_leaves_no_patch():
    def patches():
        names = "convert_frame", "output_graph", "side_effects", "symbolic_convert", "trace_rules"
        modules = [importlib.import_module(f"torch._dynamo.{name}") for name in names]
        members = [member for module in modules for member in vars(module).values()]
        members += [
            m
            for kind in members
            if type(kind) is not wrapt.FunctionWrapper and isinstance(kind, type)
            for m in vars(kind).values()
        ]
        wrappers = [member for member in members if type(member) is wrapt.FunctionWrapper]
        functions = [w._self_wrapper for w in wrappers] + InstructionTranslator.dispatch_table
        homes = [getattr(function, "__module__", "") for function in functions]
        return [h for h in homes if h.startswith("compile_safe_log") and "counting" not in h]

    count = len(patches())
    compile_safe_log.uninstall()
    assert patches() == []
    compile_safe_log.install()
    assert len(patches()) == count > 0


def test_uninstall_under_a_patch_of_someone_elses(monkeypatch):
    ours = InstructionTranslatorBase.call_function
    with monkeypatch.context() as patch:
        patch.setattr(
            InstructionTranslatorBase,
            "call_function",
            lambda self, fn, args, kwargs: ours(self, fn, args, kwargs),
        )
        compile_safe_log.uninstall()
        got = run(step, backend="eager")
        assert (got.messages, bool(got.breaks)) == (run(step).messages, True)
    InstructionTranslatorBase.call_function = ours.__wrapped__
    compile_safe_log.install()
    assert_deferred(step)


@pytest.mark.parametrize(
    ("method", "seam", "still_defers"),
    [("compile_subgraph", "output", False), ("remove_unused_graphargs", "dead_code", True)],
)
def test_a_changed_seam_is_reported_once(monkeypatch, caplog, method, seam, still_defers):
    compile_safe_log.uninstall()
    original = getattr(OutputGraph, method)
    with monkeypatch.context() as patch:
        patch.setattr(OutputGraph, method, lambda *args, **kwargs: original(*args, **kwargs))
        for _ in range(2):
            compile_safe_log.install()
        (report,) = (r for r in caplog.records if r.name == "compile_safe_log")
        assert report.levelno == logging.WARNING
        assert f"{seam!r} seam" in report.getMessage()
        assert method in report.getMessage()
        assert not next(s for s in activation.seam_states() if s.name == seam).active
        got = run(step, backend="eager")
        assert (got.messages, bool(got.breaks)) == (run(step).messages, not still_defers)
        compile_safe_log.uninstall()
