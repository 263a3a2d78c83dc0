"""The plugin, in suites of its users."""

import re
import sys

from cli.command_line import MODEL, execute, write


def run_pytest(folder):
    # Named outright, so that the plugin is tested whether or not the package is installed.
    words = [sys.executable, "-m", "pytest", "-p", "_compile_safe_log_pytest", "--strict-markers"]
    return execute([*words, "-v"], folder, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", COLUMNS="200")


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
    }
    for phrase in (
        "Over budget: 1 graph break, at most 0 allowed.",
        "if x.sum() > 0:",
        "nothing was compiled",
        "graph_breaks(max_brakes=1) is not a budget",
        "max_breaks='1' is not a count",
        "KeyError: 'its own'",
    ):
        assert phrase in output
