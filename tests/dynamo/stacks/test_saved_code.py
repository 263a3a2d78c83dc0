"""Compile caches, saved functions, guard filters and export."""

import inspect
import json
import logging

import pytest
import torch
from compile_support import journal, log, needs_torch, operations, python

PROGRAM = """
import json, logging, os, sys
import torch
import compile_safe_log
from torch._dynamo.utils import counters

messages = []
handler = logging.Handler()
handler.emit = lambda record: messages.append(f"{record.funcName}: {record.getMessage()}")
log = logging.getLogger("job")
log.addHandler(handler)
log.setLevel(sys.argv[1])

def step(x):
    y = x.sin()
    log.info(f"total {x.sum().item()}")
    log.debug("rows %s", x * 2)
    return y + 1

SETUP
for number in (1.0, 2.0):
    compiled(torch.full((2,), number))
hits = [counters["inductor"]["fxgraph_cache_hit"], counters["aot_autograd"]["autograd_cache_hit"]]
print(json.dumps({"log": messages, "hits": hits, "traced": counters["stats"]["unique_graphs"]}))
"""
AT_INFO = ["step: total 2.0", "step: total 4.0"]
AT_DEBUG = [AT_INFO[0], "step: rows tensor([2., 2.])", AT_INFO[1], "step: rows tensor([4., 4.])"]


def in_two_processes(folder, setup, levels, **variables):
    runs = [python(folder, PROGRAM.replace("SETUP", setup), level, **variables) for level in levels]
    return [json.loads(run.stdout.splitlines()[-1]) for run in runs]


@pytest.mark.slow
def test_warm_inductor_caches_hit_and_the_second_process_logs(tmp_path):
    setup = "compiled = torch.compile(step, fullgraph=True)"
    runs = in_two_processes(tmp_path, setup, ["DEBUG"] * 2, TORCHINDUCTOR_AUTOGRAD_CACHE="1")
    assert [run["log"] for run in runs] == [AT_DEBUG] * 2
    assert runs[1]["hits"] == [1, 1]


@needs_torch("2.13")
@pytest.mark.slow
def test_aot_compile_on_inductor_in_a_second_process_at_another_level(tmp_path):
    setup = """
if not os.path.exists("step.pt"):
    function = torch.compile(step, fullgraph=True)
    function.aot_compile(((torch.ones(2),), {})).save_compiled_function("step.pt")
with open("step.pt", "rb") as file:
    compiled = torch.compiler.load_compiled_function(file, f_globals=globals())
"""
    first, second = in_two_processes(tmp_path, setup, ["INFO", "DEBUG"])
    assert (first["log"], second["log"], second["traced"]) == (AT_INFO, AT_DEBUG, 0)
    dropping = python(
        tmp_path, PROGRAM.replace("SETUP", setup), "INFO", COMPILE_SAFE_LOG_MODE="drop"
    )
    assert dropping.stderr.count("Saved code was compiled with COMPILE_SAFE_LOG_MODE=defer") == 1
    assert f"delete step.pt in the folder {tmp_path}" in dropping.stderr


@needs_torch("2.9")
@pytest.mark.slow
def test_precompile_caching_on_inductor_in_a_second_process_at_another_level(tmp_path):
    setup = """
torch._dynamo.config.caching_precompile = True
import atexit
from torch._dynamo.precompile_context import PrecompileContext
atexit.register(getattr(PrecompileContext, "save_to_dynamo_cache", list))
compiled = torch.compile(step, fullgraph=True)
"""
    first, second = in_two_processes(tmp_path, setup, ["INFO", "DEBUG"])
    assert (first["log"], second["log"]) == (AT_INFO, AT_DEBUG)
    (dropping,) = in_two_processes(tmp_path, setup, ["INFO"], COMPILE_SAFE_LOG_MODE="drop")
    assert dropping["log"] == []


@needs_torch("2.9")
def test_the_compiled_code_can_be_hashed_as_saving_it_may_need():
    def step(x):
        log.info("%s", x.sum())
        y = x + torch.rand(2)
        if y.isnan().any():
            log.error("NaN")
            raise ValueError
        return y

    with journal():
        torch.compile(step, backend="eager", fullgraph=True)(torch.ones(2))
    (version,) = torch._dynamo.eval_frame._debug_get_cache_entry_list(step.__code__)
    assert isinstance(hash(version.code), int)


def without_guards(function):
    options = {"guard_filter_fn": lambda guards: [False] * len(guards)}

    def backend(graph, inputs, **_):
        return graph

    return torch.compile(function, backend=backend, fullgraph=True, options=options)


has_guard_filters = pytest.mark.skipif(
    "guard_filter_fn" not in inspect.getsource(torch.compile), reason="no guard filters"
)


@has_guard_filters
def test_a_level_change_takes_effect_without_guards():
    def step(x):
        log.debug("%s", x.sum())
        return x + 1

    compiled = without_guards(step)
    with journal() as seen:
        compiled(torch.ones(1))
        log.setLevel(logging.DEBUG)
        compiled(torch.ones(1))
    assert seen.messages == ["tensor(1.)"]


@has_guard_filters
def test_a_level_check_around_a_log_call_follows_the_level_without_guards():
    def step(x):
        if log.isEnabledFor(logging.DEBUG):
            log.warning("%s", x.sum())
        return x + 1

    compiled = without_guards(step)
    with journal() as seen:
        compiled(torch.ones(1))
        log.setLevel(logging.DEBUG)
        compiled(torch.ones(2) * 2)
    assert seen.messages == ["tensor(4.)"]


@has_guard_filters
def test_a_stale_level_check_without_guards_is_reported(caplog):
    def step(x):
        return x * 2 if log.isEnabledFor(logging.DEBUG) else x + 1

    compiled = without_guards(step)
    compiled(torch.ones(1))
    log.setLevel(logging.DEBUG)
    for _ in range(2):
        compiled(torch.ones(1))
    (report,) = (record for record in caplog.records if record.name == "compile_safe_log")
    assert "isEnabledFor(10) of the logger 'job' is now True" in report.getMessage()


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_holds_nothing_of_ours(strict):
    class Model(torch.nn.Module):
        def forward(self, x):
            log.info("input %s", x)
            return x + 1

    exported = torch.export.export(Model(), (torch.ones(2),), strict=strict)
    assert operations(exported) == ["add.Tensor"]
    assert exported.module()(torch.ones(2)).tolist() == [2, 2]


@needs_torch("2.13")
def test_aot_compile_refuses_a_call_in_a_backward_which_no_other_process_could_make():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            log.info("gradient %s", gradient)
            return gradient * 2

    compiled = torch.compile(lambda x: Double.apply(x), fullgraph=True, backend="aot_eager")
    with pytest.raises(torch._dynamo.exc.TorchDynamoException, match="in a backward pass"):
        compiled.aot_compile(((torch.ones(2, requires_grad=True),), {}))


@needs_torch("2.13")
@pytest.mark.slow
def test_saved_code_runs_ahead_of_a_guard_and_does_a_failed_step_again(tmp_path):
    source = """
        import logging, os, sys, torch, compile_safe_log
        logging.basicConfig(stream=sys.stdout, format="%(message)s")

        def step(x, ids):
            logging.warning("largest id %d", ids.max())
            if x.isnan().any():
                logging.error("replaced")
                x = x.nan_to_num()
            return x[ids]

        if not os.path.exists("step.pt"):
            function = torch.compile(step, fullgraph=True, backend="aot_eager")
            arguments = torch.ones(2), torch.tensor([0])
            function.aot_compile((arguments, {})).save_compiled_function("step.pt")
        with open("step.pt", "rb") as file:
            compiled = torch.compiler.load_compiled_function(file, f_globals=globals())
        for value, index in (1.0, 0), (torch.nan, 1), (1.0, 9):
            try:
                print(compiled(torch.full((2,), value), torch.tensor([index])).tolist())
            except IndexError:
                print("raised")
    """
    expected = [
        "largest id 0",
        "[1.0]",
        "largest id 1",
        "replaced",
        "[0.0]",
        "largest id 9",
        "raised",
    ]
    assert [python(tmp_path, source).stdout.splitlines() for _ in range(2)] == [expected] * 2
