"""A server drops Dynamo's guards or forbids compiling again. Logging depends on neither."""

import logging

import pytest
import torch
from compile_support import journal, log, needs_torch, python

import compile_safe_log

pytestmark = needs_torch("2.9")
SETTINGS = type("Settings", (), {"verbose": False, "step": 0})()


def without_guards(function):
    options = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    return torch.compile(function, backend=lambda g, _, **__: g, fullgraph=True, options=options)


def serve(function):
    with journal() as seen:
        for step, rows in enumerate((64, 1, 2, 8)):
            SETTINGS.verbose, SETTINGS.step, x = rows == 2, step, torch.ones(rows, 2)
            SETTINGS.tag = "tag" if step % 2 else None
            torch._dynamo.mark_dynamic(x, 0)
            assert function(x).shape == x.shape
    return seen.entries


@pytest.mark.parametrize(
    "test",
    [
        *("x.shape[0] > 16", "x.size(0) == 1", "len(x) % 8", "2 <= x.numel() // 2 < 9"),
        *("x.shape == (1, 2)", "x.shape[0] in (1, 2)", "max(x.shape[0], 1) == 1", "not len(x) - 1"),
        *("SETTINGS.verbose", "not SETTINGS.verbose", "SETTINGS.step % 2 == 1"),
        *("SETTINGS.tag is None", "SETTINGS.tag is not None"),
        "SETTINGS.verbose or x.shape[0] == 8 and x.sum() > 0",
    ],
)
def test_a_test_that_only_logs_is_decided_on_each_step(test):
    namespace = {"log": log, "SETTINGS": SETTINGS}
    exec(f"def forward(x):\n if {test}: log.warning('%d', x.shape[0])\n return x * 2", namespace)
    expected = serve(namespace["forward"])
    assert 0 < len(expected) < 4
    assert serve(without_guards(namespace["forward"])) == expected


def test_a_test_that_cannot_be_is_named(caplog):
    def forward(x):
        if x.shape[0] > 16:
            log.warning("%s", torch.rand(1))
        return x * 2

    serve(without_guards(forward))
    (warning,) = (r.message for r in caplog.records if r.name == "compile_safe_log")
    assert f":{forward.__code__.co_firstlineno + 1} is decided while compiling" in warning


class Layer(torch.nn.Module):
    def forward(self, x):
        log.debug("mean %s", x.mean().item())
        return x * 2


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_change_of_level_does_not_stop_a_server(caplog, fullgraph):
    compile_safe_log.uninstall(), compile_safe_log.install()
    layer, runs = Layer(), []

    def backend(graph, _):
        return lambda *inputs: runs.append(log.level) or graph(*inputs)

    compiled = torch.compile(lambda x: layer(x) + 1, backend=backend, fullgraph=fullgraph)
    compiled(torch.ones(2))
    with torch.compiler.set_stance("fail_on_recompile"), journal() as seen:
        for level in (logging.DEBUG, logging.DEBUG, logging.INFO):
            log.setLevel(level)
            assert compiled(torch.ones(2)).tolist() == [3, 3]
        log.setLevel(logging.DEBUG)
        with pytest.raises(RuntimeError, match="Detected recompile"):
            compiled(torch.ones(2, 2))
    assert (seen.messages, runs) == (["mean 1.0"] * 2, [logging.NOTSET, logging.INFO])
    assert sum("warm it up once" in message for message in caplog.messages) == 1


def test_a_warm_up_at_the_most_verbose_level_serves_every_level():
    compiled = torch.compile(Layer(), backend="eager")
    log.setLevel(logging.DEBUG)
    compiled(torch.ones(2))
    with torch.compiler.set_stance("fail_on_recompile"), compile_safe_log.count_graph_breaks():
        log.setLevel(logging.INFO)
        with journal() as seen:
            compiled(torch.ones(2))
    assert seen.messages == []


def test_the_key_in_vllms_table_follows_the_settings(tmp_path):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm" / "envs.py").write_text("environment_variables = {}")
    source = """
        import compile_safe_log, torch._dynamo
        from vllm.envs import environment_variables
        (key,) = environment_variables.values()
        for mode in ("defer", " DEFER ", "drop", "hidden=defer", "native"):
            compile_safe_log.install(mode)
            print(key())
        compile_safe_log.uninstall()
        print(key())
    """
    keys = python(tmp_path, source).stdout.splitlines()
    assert [keys.index(key) for key in keys] == [0, 0, 2, 3, 4, 4]
