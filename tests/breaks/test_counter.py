"""What a report holds besides its lines, and when the counter refuses to count."""

import logging
import threading

import pytest
import torch
from breaks.planted_programs import count, found, load, planted
from torch._dynamo import convert_frame, exc, output_graph

import compile_safe_log
from compile_safe_log import GraphBreakReport, count_graph_breaks

LOGS_AND_BRANCHES = """
    def f(x):
        x = x + 1
        log.info("text")  # logging break
        x = x * 2
        if x.sum() > 0:  # break
            x = x + 1
        return x
    """
BREAKS = """
    def f(x):
        x = x + 1
        graph_break()  # break
        return x * 2
    """


def test_a_break_carries_its_details(without_deferral, tmp_path):
    report = count(load(tmp_path, LOGS_AND_BRANCHES).f)

    logging_break, branch = report.breaks
    assert report.logging_breaks == [logging_break]
    assert (logging_break.function, branch.function) == ("f", "f")
    assert logging_break.source == 'log.info("text")  # logging break'
    assert "Logger" in logging_break.reason
    assert logging_break.why and logging_break.advice
    assert branch.reason.startswith("Data-dependent branching")
    assert not branch.why and "torch.where" in branch.advice
    assert (report.graphs, logging_break.count, branch.count) == (3, 1, 1)
    assert (report.recompilations, report.fallbacks) == ([], [])


def test_a_native_call_says_that_its_mode_is_the_cause(native_mode, tmp_path):
    (logging_break,) = count(load(tmp_path, LOGS_AND_BRANCHES).f).logging_breaks
    assert "native" in logging_break.why


@pytest.mark.parametrize(("mode", "listed"), [("defer", "deferred"), ("drop", "dropped")])
def test_handled_calls_are_listed_and_do_not_break(mode, listed, tmp_path):
    compile_safe_log.install(mode)
    program = load(tmp_path, LOGS_AND_BRANCHES)
    report = count(program.f)

    assert found(report) == {line for line in planted(program) if not line[2]}
    (site,) = getattr(report, listed)
    assert report.deferred + report.dropped == [site]
    assert (site.filename, site.lineno, True) in planted(program)
    assert (site.function, report.graphs) == ("f", 2)


def test_a_value_that_turns_out_to_be_used_breaks_once(tmp_path):
    source = """
        def f(x):
            x = x + 1
            total = x.sum().item()  # break
            log.info("sum %s", total)
            return x * 2 if total > 0 else x
        """
    program = load(tmp_path, source)
    report = count(program.f)
    assert planted(program) <= found(report)
    assert (report.breaks[0].count, report.logging_breaks) == (1, [])


def test_a_restart_is_not_a_break(monkeypatch):
    original = output_graph.OutputGraph.compile_subgraph
    restarts = [exc.UnspecializeRestartAnalysis(), exc.RestartAnalysis()]

    def restart_twice(self, tx, *args, **kwargs):
        result = original(self, tx, *args, **kwargs)
        if restarts:
            tx.speculation_log.clear()
            raise restarts.pop()
        return result

    monkeypatch.setattr(output_graph.OutputGraph, "compile_subgraph", restart_twice)
    report = count(lambda x: x + 1)
    assert (restarts, report) == ([], GraphBreakReport(graphs=1))


@pytest.mark.parametrize("backend", ["eager", "aot_eager", lambda graph, inputs: graph.forward])
def test_any_backend(backend, tmp_path):
    program = load(tmp_path, BREAKS)
    report = count(program.f, backend=backend)
    assert (found(report), report.graphs) == (planted(program), 2)


def test_counting_changes_neither_graphs_nor_guards(tmp_path):
    program = load(tmp_path, LOGS_AND_BRANCHES)

    def compile_once():
        torch.compiler.reset()
        graphs, guards = [], []

        def backend(graph, inputs):
            graphs.append(graph.code)
            return graph.forward

        def note_guards(found):
            guards.append(sorted(guard.name for guard in found if "import" not in guard.name))

        torch._dynamo.optimize(backend, guard_export_fn=note_guards)(program.f)(torch.ones(3))
        return graphs, guards

    plain = compile_once()
    with count_graph_breaks() as report:
        assert compile_once() == plain
    assert report.graphs == len(plain[0]) == 2


def test_recompilations_and_the_limit():
    def f(x, tag):
        return x + len(tag)

    compiled = torch.compile(f, backend="eager")
    with torch._dynamo.config.patch(cache_size_limit=2), count_graph_breaks() as report:
        for tag in "abcd":
            compiled(torch.ones(3), tag)

    (recompilation,) = report.recompilations
    assert (recompilation.function, recompilation.count) == ("f", 1)
    assert "tag" in recompilation.cause and "'a'" in recompilation.cause
    (fallback,) = report.fallbacks
    assert fallback.cause.startswith("the recompile limit")
    assert (report.graphs, report.breaks) == (2, [])


def test_a_break_in_a_loop_is_a_fallback(tmp_path):
    source = """
        def f(x):
            for _ in range(2):
                x = x + 1
                graph_break()
            return x
        """
    (fallback,) = count(load(tmp_path, source).f).fallbacks
    assert (fallback.function, fallback.cause) == ("f", "a graph break in a loop")


def test_a_suppressed_error_is_a_fallback():
    def broken_backend(graph, inputs):
        raise OSError("no compiler")

    with torch._dynamo.config.patch(suppress_errors=True):
        report = count(lambda x: x + 1, backend=broken_backend)
    assert report.fallbacks[0].cause.startswith("BackendCompilerFailed")
    assert report.nothing_compiled


def test_the_break_that_fails_fullgraph_is_reported(tmp_path):
    program = load(tmp_path, BREAKS)
    with pytest.raises(exc.Unsupported), count_graph_breaks() as report:
        torch.compile(program.f, backend="eager", fullgraph=True)(torch.ones(3))
    assert (found(report), report.graphs, report.fallbacks) == (planted(program), 0, [])


def test_nested_blocks_each_see_their_own_span(tmp_path):
    first, second, third = (load(tmp_path, BREAKS) for _ in range(3))
    with count_graph_breaks() as outer:
        inner = count(first.f)
        torch.compile(second.f, backend="eager")(torch.ones(3))
    count(third.f)
    assert found(inner) == planted(first)
    assert found(outer) == planted(first) | planted(second)


def test_other_threads_are_counted(tmp_path):
    programs = [load(tmp_path, BREAKS) for _ in range(3)]
    compiled = [torch.compile(program.f, backend="eager") for program in programs]
    with count_graph_breaks() as report:
        for function in compiled:
            thread = threading.Thread(target=function, args=(torch.ones(3),))
            thread.start()
            thread.join()
    assert found(report) == set().union(*map(planted, programs))
    assert report.graphs == 6


def test_installing_and_uninstalling_inside_the_block(tmp_path):
    compile_safe_log.uninstall()
    stock = vars(output_graph.OutputGraph)["compile_subgraph"], convert_frame._compile
    first, second = load(tmp_path, LOGS_AND_BRANCHES), load(tmp_path, LOGS_AND_BRANCHES)
    with count_graph_breaks() as before:
        compile_safe_log.install()
        torch.compile(first.f, backend="eager")(torch.ones(3))
    with count_graph_breaks() as after:
        compile_safe_log.uninstall()
        torch.compile(second.f, backend="eager")(torch.ones(3))

    assert (len(before.breaks), len(before.deferred)) == (1, 1)
    assert found(after) == planted(second)
    assert vars(output_graph.OutputGraph)["compile_subgraph"] is stock[0]
    assert convert_frame._compile is stock[1]


def test_a_warm_cache_does_not_pass_for_no_breaks(tmp_path):
    program = load(tmp_path, BREAKS)
    count(program.f)
    report = count(program.f)

    assert report.nothing_compiled
    assert "Nothing was compiled" in str(report)
    with pytest.raises(AssertionError, match="nothing was compiled"):
        report.assert_within(max_breaks=100)


@pytest.mark.parametrize(
    ("owner", "name"), [(convert_frame, "_compile"), (convert_frame, "transform_code_object")]
)
def test_a_missing_seam_raises(owner, name, monkeypatch):
    monkeypatch.delattr(owner, name)
    with pytest.raises(RuntimeError, match=f"cannot be counted.*{name}"), count_graph_breaks():
        pass


def test_a_bypassed_seam_raises_and_the_program_still_runs():
    stock = convert_frame.transform_code_object
    with pytest.raises(RuntimeError, match="could not be counted"), count_graph_breaks():
        convert_frame.transform_code_object = stock
        result = torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert result.item() == 2


def test_budgets(native_mode, tmp_path):
    report = count(load(tmp_path, LOGS_AND_BRANCHES).f)

    report.assert_within(max_breaks=2, max_logging_breaks=1)
    with pytest.raises(AssertionError, match=r"(?s)2 graph breaks, at most 1 allowed.*log\.info"):
        report.assert_within(max_breaks=1)
    with pytest.raises(AssertionError, match="1 logging break, at most 0 allowed"):
        report.assert_within(max_logging_breaks=0)
    with pytest.raises(ValueError, match="max_breaks=-1 is not a count"):
        report.assert_within(max_breaks=-1)
    with pytest.raises(TypeError, match="needs max_breaks"):
        report.assert_within()


def test_code_without_source_is_counted(without_deferral):
    namespace = {"log": logging.getLogger("planted")}
    exec("def f(x):\n    log.info('text')\n    return x + 1", namespace)
    (item,) = count(namespace["f"]).breaks
    assert (item.lineno, item.source, item.is_logging) == (2, "", True)
