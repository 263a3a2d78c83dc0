"""The plugin, in suites of its users."""

import dataclasses
import re
import sys

import pytest
from cli.command_line import MODEL, execute, rows, write

from compile_safe_log import GraphBreakReport
from compile_safe_log._breaks.entries import GraphBreak
from compile_safe_log._breaks.gate.baseline import Baseline, dumps
from compile_safe_log._breaks.gate.findings import Key
from compile_safe_log._cli.suite_gate import SuiteGate


def run_pytest(folder, *options):
    # Named outright, so that the plugin is tested whether or not the package is installed.
    words = [sys.executable, "-m", "pytest", "-p", "_compile_safe_log_pytest", "--strict-markers"]
    return execute(
        [*words, "-v", *options], folder, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", COLUMNS="200"
    )


def test_an_unrelated_suite_imports_neither_torch_nor_the_package(tmp_path):
    source = """
        import sys
        def test_untouched():
            assert not {"torch", "compile_safe_log", "wrapt"} & set(sys.modules)
        """
    write(tmp_path / "test_other.py", source)
    result = run_pytest(tmp_path)
    assert result.returncode == 0, result.stdout


def test_fixture_and_marker(tmp_path):
    source = """
        import pytest

        def test_fixture(graph_breaks):
            step(torch.ones(2))
            assert [item.lineno for item in graph_breaks.breaks] == [11]

        @pytest.mark.graph_breaks(max_breaks=1, max_logging_breaks=0)
        def test_within_after_a_warm_cache(graph_breaks):
            step(torch.ones(2))
            assert graph_breaks.graphs == 2

        @pytest.mark.graph_breaks
        def test_over():
            step(torch.ones(2))

        @pytest.mark.graph_breaks(5)
        def test_idle():
            pass

        @pytest.mark.graph_breaks(max_brakes=1)
        def test_typo():
            pass

        @pytest.mark.graph_breaks(max_breaks="1")
        def test_text():
            pass

        @pytest.mark.graph_breaks
        def test_own_failure():
            raise KeyError("its own")

        @pytest.mark.graph_breaks
        def test_skipped():
            pytest.skip()

        @pytest.mark.graph_breaks(1)
        def test_eager():
            @torch.compile(backend="eager")
            def looping(x):
                for _ in range(2):
                    x = x + 1 if x.sum() > 0 else x
            looping(torch.ones(2))
        """
    write(tmp_path / "test_model.py", MODEL, source)
    output = run_pytest(tmp_path).stdout

    assert dict(re.findall(r"^test_model.py::test_(\w+) ([A-Z]+)", output, re.MULTILINE)) == {
        "fixture": "PASSED",
        "within_after_a_warm_cache": "PASSED",
        "over": "FAILED",
        "idle": "FAILED",
        "typo": "ERROR",
        "text": "FAILED",
        "own_failure": "FAILED",
        "skipped": "SKIPPED",
        "eager": "PASSED",
    }
    for phrase in (
        "Over budget: 1 graph break, at most 0 allowed.",
        "if x.sum() > 0:",
        "nothing was compiled",
        "graph_breaks(max_brakes=1) is not a budget",
        "max_breaks='1' is not a count",
        "KeyError: 'its own'",
        "test_model.py::test_eager: Within budget, but with 1 function left to eager",
    ):
        assert phrase in output


@pytest.mark.slow
def test_a_baseline_serves_the_whole_suite(tmp_path):
    source = """
        import pytest

        @torch.compile(backend="eager")
        def looping(x):
            for _ in range(2):
                x = x + 1 if x.sum() > 0 else x
            return x

        @pytest.mark.graph_breaks
        def test_step():
            step(torch.ones(2))

        @pytest.mark.graph_breaks(max_recompilations=0, baseline="own.json")
        def test_looping():
            looping(torch.ones(2))
        """
    write(tmp_path / "test_model.py", MODEL, source)
    write(tmp_path / "pytest.ini", "[pytest]\ngraph_breaks_baseline = ci/all.json")
    gone = Key("test_model.py", "gone", "fallback")
    shared = Baseline.at(write(tmp_path / "ci/all.json", dumps([gone])), "")

    result = run_pytest(tmp_path, "-p", "xdist", "-n1", "-ktest", "--graph-breaks-update-baseline")
    assert result.returncode == 0, result.stdout
    assert shared.read().keys == [gone, Key("test_model.py", "step", "break", "if x.sum() > 0:")]
    own = Baseline.at(tmp_path / "own.json", "").read().keys
    assert [key.kind for key in own] == ["break", "fallback"]

    write(tmp_path / "test_model.py", "\n\n", MODEL, source)
    result = run_pytest(tmp_path)
    assert result.returncode == 0, result.stdout
    assert "test_model.py gone fallback" in rows(result.stdout)


def test_a_baseline_that_no_test_uses_does_not_pass(tmp_path):
    write(tmp_path / "test_other.py", "def test_unmarked(): pass")
    result = run_pytest(tmp_path, "--graph-breaks-baseline=breaks.json")
    assert result.returncode == 1
    assert "no test marked graph_breaks ran" in result.stdout


def test_a_suite_gate_refuses_what_is_new_and_keeps_its_file(tmp_path):
    item = GraphBreak(filename="model.py", lineno=5, function="f", source="g()", reason="why")
    report = GraphBreakReport(2, [item])
    folder = str(tmp_path)
    gate = SuiteGate(root=folder, baseline="b", folder=folder, update_flag="-u", is_updating=False)
    assert "does not exist" in gate.refusal((), {})
    write(tmp_path / "b", dumps([]))
    with pytest.raises(AssertionError, match="1 new finding, not in b"):
        gate.judge(report, (), {})

    gate = dataclasses.replace(gate, is_updating=True)
    results = {"test": gate.judge(report, (), {})}
    assert gate.conclude(results, has_failed=True, is_whole=True)[1] is False
    assert gate.conclude({}, has_failed=False, is_whole=True)[1] is False
    assert (tmp_path / "b").read_text() == dumps([])
