"""Time `log_layers` on a training step of GPT-2 124M, against no statistics and hooks by hand.

The contenders share one process, one thread and their weights, and take turns in random order. The
clock is the thread's CPU time.

python benchmarks/layers.py
"""

import argparse
import copy
import functools
import logging
import os
import random
import statistics
import time
from collections.abc import Callable
from unittest import mock

import torch
from compiled import models, tables, targets, worker

import compile_safe_log

log = logging.getLogger("compile_safe_log.layers")
_COLUMNS = ["contender", "new graphs", "step (s)", "step / none", "peak memory / none", "records"]


def hooks_by_hand(model: torch.nn.Module) -> None:
    """Log the same four numbers as people do without the package."""

    def report(name: str, tensor: torch.Tensor) -> None:
        x = tensor.detach().float()
        numbers = x.mean(), x.square().mean().sqrt(), x.abs().max(), (~x.isfinite()).sum()
        log.info("%s: %s", name, torch.stack(numbers).tolist())

    def on_output(name: str, module, inputs, output) -> None:
        tensor = output[0] if isinstance(output, tuple) else output
        report(name, tensor)
        tensor.register_hook(functools.partial(report, name))

    for number, block in enumerate(model.transformer.h):
        block.register_forward_hook(functools.partial(on_output, f"transformer.h.{number}"))


_CONTENDERS = {
    "none": lambda model: None,
    "watching for NaN": functools.partial(compile_safe_log.log_layers, every=10**9),
    "sampled": functools.partial(compile_safe_log.log_layers, every=1),
    "hooks, PyTorch alone": hooks_by_hand,
}


def compile_all(batch: int, backend: str) -> tuple[dict[str, Callable], dict[str, int]]:
    model, step = models.gpt2_124m(batch)
    model.loss_type = "ForCausalLM"  # without it the model logs, and PyTorch alone breaks there
    twins = {n: copy.deepcopy(model, {id(p): p for p in model.parameters()}) for n in _CONTENDERS}
    # Attaching resets the compiler, so all of that comes first.
    for name, attach in _CONTENDERS.items():
        attach(twins[name])
    steps, graphs = {}, {}
    for name, twin in twins.items():
        steps[name] = functools.partial(step, torch.compile(twin, backend=backend))
        mode = {"COMPILE_SAFE_LOG_MODE": "native" if "alone" in name else "defer"}
        with mock.patch.dict(os.environ, mode), compile_safe_log.count_graph_breaks() as report:
            steps[name]()
            steps[name]()
        graphs[name] = report.graphs
    return steps, graphs


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--batch", type=worker.positive, default=4, help="rows of 128 tokens")
    parser.add_argument("--rounds", type=worker.positive, default=12, metavar="N")
    parser.add_argument("--backend", default="inductor")
    args = parser.parse_args()

    torch.set_num_threads(1)
    messages = []
    log.handlers, log.propagate = [logging.Handler()], False
    log.handlers[0].emit = lambda record: messages.append(record.getMessage())
    log.setLevel(logging.INFO)
    steps, graphs = compile_all(args.batch, args.backend)
    seconds, records, order = {name: [] for name in steps}, {}, random.Random(0)
    for _ in range(args.rounds):
        for name in order.sample(list(steps), len(steps)):
            messages.clear()
            started = time.thread_time()
            steps[name]()
            seconds[name].append(time.thread_time() - started)
            records[name] = len(messages)
    peaks = {}
    for name, step in steps.items():
        step.args[0].zero_grad()  # so that the gradients count, and their release does not
        peaks[name] = worker.peak_cpu_bytes(step)
    rows = []
    for name, times in seconds.items():
        ratio = "{median:.3f} ({low:.2f}-{high:.2f})".format(
            **targets.ratio(times, seconds["none"])
        )
        cells = f"{statistics.median(times):.2f}", ratio, f"{peaks[name] / peaks['none']:.3f}"
        rows.append([name, str(graphs[name]), *cells, str(records[name])])
    print(tables.table(_COLUMNS, rows))


if __name__ == "__main__":
    main()
