"""Compare `late` with `defer` on the 12-block MLP, with the CPU standing in for a GPU.

It counts a step's waits with copies that never end by themselves, and times the host with copies
that end at once. What a GPU gains by not being waited for is not measured.

python benchmarks/late.py
"""

import argparse
import functools
import logging
import os
import statistics
import tempfile
import types
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
from compiled import mlp, tables, targets, worker
from compiled.contenders import UNCHANGED
from paired import take_turns

import compile_safe_log
from compile_safe_log._dynamo.devices import hardware, stand_in

_COLUMNS = ["line", "waits: defer", "late", "defer (µs)", "late / defer"]
_ENDED = types.SimpleNamespace(query=lambda: True)


def compile_both(kind: str, folder: Path) -> dict[str, Callable]:
    steps, weights, x = {}, None, torch.randn(8, 64)
    for mode in ("defer", "late"):
        source = mlp.with_a_line_per_block(mlp.LINES[kind], UNCHANGED)
        module = mlp.load(source, folder, f"mlp_{kind}_{mode}")
        model = module.MLP(64).requires_grad_(False)
        model.load_state_dict(weights := weights or model.state_dict(), assign=True)
        steps[mode] = functools.partial(module.step, torch.compile(model), x)
        with mock.patch.dict(os.environ, COMPILE_SAFE_LOG_MODE=mode):
            for _ in range(3):
                steps[mode]()
    return steps


def row(kind: str, folder: Path, rounds: int) -> list[str]:
    counts = []
    with stand_in.counting_reads("cpu") as waits:
        steps = compile_both(kind, folder)
        for step in steps.values():
            compile_safe_log.flush()
            waits.clear()
            step()
            counts.append(str(len(waits)))
        compile_safe_log.flush()
    with (
        mock.patch.object(hardware, "is_gpu", lambda device: True),
        mock.patch.object(hardware, "start_copy", lambda tensor: (tensor.cpu(), _ENDED)),
    ):
        seconds = take_turns(steps, rounds)
        compile_safe_log.flush()
    for step in steps.values():  # its thread must not outlive its folder
        getattr(step.func.__globals__.get("writer"), "close", bool)()
    found = targets.ratio(seconds["late"], seconds["defer"])
    ratio = "{median:.3f} ({low:.2f}-{high:.2f})".format(**found)
    return [kind, *counts, f"{1e6 * statistics.median(seconds['defer']):.0f}", ratio]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=worker.positive, default=400, metavar="N")
    args = parser.parse_args()
    torch.set_num_threads(1)
    log = logging.getLogger("mlp")
    log.handlers, log.propagate = [worker.Sink()], False
    log.setLevel(logging.INFO)
    with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
        rows = [
            row(kind, Path(folder), args.rounds) for kind in ("tensor", "item", "guard", "writer")
        ]
    print(tables.table(_COLUMNS, rows))


if __name__ == "__main__":
    main()
