"""Time the package against its limit on the 12-block MLP, finely enough to tell 1%.

The contenders share one process, their weights and their input, and take many short turns in random
order. The clock is the thread's CPU time, so that other work on the machine counts for little.

python benchmarks/paired.py
python benchmarks/paired.py guard interval
"""

import argparse
import functools
import gc
import logging
import math
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
from compiled import mlp, tables, targets, worker
from compiled.contenders import BY_HAND, DELETED, UNCHANGED

import compile_safe_log
from compile_safe_log._dynamo.devices import stand_in

_TURN_SECONDS = 0.002
_COLUMNS = ["line", "limit", "limit (µs)", "defer / limit", "drop / deleted", "deleted / itself"]
_COLUMNS += ["reads: eager", "defer"]
# The second `deleted` is the control: its ratio to the first is the noise.
_FORMS = {
    "deleted": DELETED,
    "control": DELETED,
    "by-hand": BY_HAND,
    "defer": UNCHANGED,
    "drop": UNCHANGED,
}


def compile_all(kind: str, size: str, folder: Path, **options) -> dict[str, Callable]:
    width, batch = next(rest for name, *rest in mlp.SIZES if name == size)
    line, x, weights, steps = mlp.LINES[kind], torch.randn(batch, width), None, {}
    for name, form in _FORMS.items():
        if form == BY_HAND and not line.is_enabled:
            continue
        source = mlp.with_a_line_per_block(line, form)
        module = mlp.load(source, folder, f"mlp_{kind}_{name.replace('-', '_')}")
        model = module.MLP(width).requires_grad_(False)
        weights = weights or model.state_dict()
        model.load_state_dict(weights, assign=True)
        steps[name] = functools.partial(module.step, torch.compile(model, **options), x)
        # The variable is read when compiling, and unlike `install()` it discards no compiled code.
        rules = "drop,tensorboard=drop" if name == "drop" else "defer"
        mode = {"COMPILE_SAFE_LOG_MODE": f"{rules},{line.rule}"}
        with mock.patch.dict(os.environ, mode), compile_safe_log.count_graph_breaks() as report:
            for _ in range(3):
                steps[name]()
        if report.breaks or report.fallbacks:
            raise SystemExit(f"{kind}, {name}: the graph is not whole.\n{report}")
    return steps


def take_turns(steps: dict[str, Callable], rounds: int) -> dict[str, list[float]]:
    def turn(step: Callable, count: int) -> float:
        step()  # another contender has just had the CPU's caches
        started = time.thread_time()
        for _ in range(count):
            step()
        return (time.thread_time() - started) / count

    gc.collect()
    gc.freeze()
    count = math.ceil(_TURN_SECONDS / turn(next(iter(steps.values())), 5))
    seconds, order = {name: [] for name in steps}, random.Random(0)
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(rounds):
            for name in order.sample(list(steps), len(steps)):
                seconds[name].append(turn(steps[name], count))
    return seconds


def count_reads(kind: str, folder: Path) -> list[str]:
    """How often a step would read a GPU, in eager code and deferred. The CPU stands in for it."""
    module = mlp.load(
        mlp.with_a_line_per_block(mlp.LINES[kind], UNCHANGED), folder, f"reads_{kind}"
    )
    model, x = module.MLP(8).requires_grad_(False), torch.ones(1, 8)
    with stand_in.ReadCounter() as eager:
        module.step(model, x)
    rule = mock.patch.dict(os.environ, COMPILE_SAFE_LOG_MODE=mlp.LINES[kind].rule)
    with rule, stand_in.counting_reads("cpu") as deferred:
        module.step(torch.compile(model, backend="eager", fullgraph=True), x)
    return [str(len(reads)) for reads in (eager.sizes, deferred)]


def row(kind: str, seconds: dict[str, list[float]]) -> list[str]:
    limit = "by-hand" if "by-hand" in seconds else "deleted"
    pairs = ("defer", limit), ("drop", "deleted"), ("control", "deleted")
    ratios = (targets.ratio(seconds[name], seconds[baseline]) for name, baseline in pairs)
    cells = (f"{r['median']:.3f} ({r['low']:.2f}-{r['high']:.2f})" for r in ratios)
    return [kind, limit, f"{1e6 * statistics.median(seconds[limit]):.0f}", *cells]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("lines", nargs="*", help=f"default: {', '.join(mlp.LINES)}")
    parser.add_argument("--size", choices=[name for name, *_ in mlp.SIZES], default="small")
    parser.add_argument("--rounds", type=worker.positive, default=400, metavar="N")
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--fullgraph", action="store_true", help="compile with fullgraph=True")
    args = parser.parse_args()
    if unknown := [name for name in args.lines if name not in mlp.LINES]:
        parser.error(f"{unknown[0]!r} is none of: {', '.join(mlp.LINES)}")

    torch.set_num_threads(1)
    log = logging.getLogger("mlp")
    log.handlers, log.propagate = [worker.Sink()], False
    log.setLevel(logging.INFO)
    rows, options = [], {"backend": args.backend, "fullgraph": args.fullgraph}
    with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
        for kind in args.lines or mlp.LINES:
            steps = compile_all(kind, args.size, Path(folder), **options)
            rows.append(row(kind, take_turns(steps, args.rounds)) + count_reads(kind, Path(folder)))
    print(tables.table(_COLUMNS, rows))


if __name__ == "__main__":
    main()
