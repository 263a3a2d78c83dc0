"""What the graph-break counter and the start-up hook cost: `python benchmarks/counting.py`.

Two compilations differ by more than the counter costs, so its share is timed directly: the CPU time
inside its callbacks, over the rest. Start-up is the median difference of interleaved runs.
"""

import collections
import logging
import os
import resource
import runpy
import shutil
import statistics
import subprocess
import tempfile
import time
import venv
from pathlib import Path

import torch
import transformers

from compile_safe_log._breaks.counter import Counter
from compile_safe_log._cli.report_files import write_report
from compile_safe_log._dynamo.counting import watch

SOURCE = Path(__file__).resolve().parents[1] / "src"


def longformer(folder):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LongformerConfig(num_hidden_layers=2, attention_window=4, **sizes)
    return transformers.LongformerModel(config).eval(), torch.randint(3, 50, (1, 10))


def many_breaks(folder):
    """The counter's worst case: frames of one op, which are quick to compile."""
    body = "    x = x + 1\n    if x.sum() > 0: x = x * 1\n" * 40
    (folder / "model.py").write_text(f"def step(x):\n{body}    return x\n")
    return runpy.run_path(str(folder / "model.py"))["step"], torch.ones(2)


spent = collections.Counter()


def time_calls(owner, name):
    function = getattr(owner, name)

    def timed(*arguments):
        start = time.process_time()
        function(*arguments)
        spent.update(seconds=time.process_time() - start, calls=1)

    setattr(owner, name, timed)


def share_of_compiling(model, example, report_path):
    torch.compiler.reset()
    spent.clear()
    compiled = torch.compile(model, backend="eager")
    counter = Counter(lambda: report_path and write_report(report_path, counter.report))
    counter.start()
    start = time.process_time()
    compiled(example)
    share = spent["seconds"] / (time.process_time() - start - spent["seconds"])
    spent.clear()
    compiled(example)
    counter.stop()
    assert not spent, "the counter ran during a step"
    return share


def counter_costs(folder, make):
    model, example = make(folder)
    torch.compile(model, backend="eager")(example)
    for label, path in ("in memory", None), ("with --json", folder / "report.json"):
        share = statistics.median(share_of_compiling(model, example, path) for _ in range(3))
        print(f"{make.__name__}, {label}: {share:.1%} of compile time")


def start_up_cost(folder, pairs=300):
    def milliseconds(name):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([folder / name / "bin/python", "-c", "pass"], check=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return 1000 * (sum(after[:2]) - sum(before[:2]))

    for name in "with", "without":
        venv.create(folder / name, symlinks=True)
    shutil.copy(SOURCE / "compile_safe_log.pth", *folder.glob("with/lib/*/site-packages"))
    extra = [milliseconds("with") - milliseconds("without") for _ in range(pairs)]
    print(f"python -c pass: {statistics.median(extra):+.2f} ms")


if __name__ == "__main__":
    os.environ.pop("COMPILE_SAFE_LOG_ACTIVATE", None)
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    for callback in (watch, "_tell"), (Counter, "_on_frame"), (Counter, "_on_decision"):
        time_calls(*callback)
    with tempfile.TemporaryDirectory() as name:
        start_up_cost(Path(name))
        for make in longformer, many_breaks:
            counter_costs(Path(name), make)
