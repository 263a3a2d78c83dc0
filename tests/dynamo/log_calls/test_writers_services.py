"""W&B and MLflow, offline. `nox -s writers` installs them."""

import importlib.util
import json

import pytest
from compile_support import python

OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_CONSOLE": "off",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "DO_NOT_TRACK": "true",
    "COMPILE_SAFE_LOG_MODE": "drop,log=drop",
}
SHARED = """
    import json, os, torch, compile_safe_log

    def train(step, is_compiled):
        torch._dynamo.reset()
        step = torch.compile(step, backend="aot_eager") if is_compiled else step
        with compile_safe_log.count_graph_breaks() as report:
            results = [step(torch.arange(3.0) + n, n).tolist() for n in range(5)]
        return results, report.graphs, len(report.breaks)
"""


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


def output_of(folder, source):
    homes = dict.fromkeys(("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"), str(folder))
    done = python(folder, SHARED + source, **OFFLINE, **homes)
    return json.loads(done.stdout.splitlines()[-1])


@needs("wandb")
def test_wandb(tmp_path):
    source = """
    import wandb

    def step(x, n):
        wandb.log({"sum": x.sum()}, step=2 * n)
        run.log({"peak": x.max().item(), "name": f"step {n}"}, 2 * n + 1, commit=True)
        return x + 1

    def reads_back(x, n):
        run.log({"sum": x.sum()})
        return x * run.step

    runs = []
    for function, mode in (step, "offline"), (step, "disabled"), (reads_back, "offline"):
        for is_compiled in False, True:
            with wandb.init(mode=mode) as run:
                rows, publish = [], run._partial_history_callback

                def watch(data, *rest):
                    rows.append(repr((data, *rest)))
                    publish(data, *rest)

                run._partial_history_callback = torch.compiler.disable(watch)
                results, *counts = train(function, is_compiled)
                runs.append([[results, rows, sorted(run.summary.keys())], counts])
    print(json.dumps(runs))
    """
    runs = output_of(tmp_path, source)
    for eager, compiled in zip(runs[::2], runs[1::2], strict=True):
        assert compiled[0] == eager[0]
    assert len(runs[1][0][1]) == 10
    assert runs[1][1] == runs[3][1] == [1, 0]


@needs("mlflow")
def test_mlflow(tmp_path):
    source = """
    import mlflow

    def step(x, n):
        mlflow.log_metric("sum", x.sum(), step=n)
        mlflow.log_metrics({"peak": x.max().item(), "sum": x.sum().item() / 2}, n + 10)
        return x + 1

    mlflow.set_tracking_uri("file:" + os.path.abspath("runs"))
    runs = []
    for is_compiled in False, True:
        with mlflow.start_run() as run:
            _, *counts = train(step, is_compiled)
        history = lambda key: mlflow.MlflowClient().get_metric_history(run.info.run_id, key)
        runs.append([(m.key, m.step, m.value) for key in ("sum", "peak") for m in history(key)])
    print(json.dumps([*runs, counts]))
    """
    eager, compiled, counts = output_of(tmp_path, source)
    assert (compiled, len(eager), counts) == (eager, 15, [1, 0])
