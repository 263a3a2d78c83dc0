"""A deferred `add_scalar`, against returning the value and writing it by hand.

python benchmarks/writers.py
"""

import argparse
import statistics
import tempfile
import time

import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import compile_safe_log  # noqa: F401

_STEPS = 50


def measure(width: int, rounds: int, writer: SummaryWriter) -> None:
    model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
    batch = torch.randn(32, width)

    @torch.compile(fullgraph=True)
    def deferred(step: int) -> torch.Tensor:
        out = model(batch)
        writer.add_scalar("mean", out.mean(), step)
        return out.square().mean()

    @torch.compile(fullgraph=True)
    def returning() -> tuple[torch.Tensor, torch.Tensor]:
        out = model(batch)
        return out.square().mean(), out.mean().detach()

    def by_hand(step: int) -> torch.Tensor:
        loss, mean = returning()
        writer.add_scalar("mean", mean, step)
        return loss

    seconds = {deferred: [], by_hand: []}
    for turn in range(rounds + 1):  # the first compiles
        for function in (deferred, by_hand)[:: 1 if turn % 2 else -1]:
            started = time.process_time()  # with the writer's thread
            for step in range(_STEPS):
                function(step).backward()
            writer.flush()
            seconds[function].append((time.process_time() - started) / _STEPS)
    ours, theirs = (samples[1:] for samples in seconds.values())
    low, median, high = statistics.quantiles(a / b for a, b in zip(ours, theirs, strict=True))
    print(
        f"width {width}: {statistics.median(theirs) * 1e6:.0f} us a step by hand, "
        f"deferred {median:.3f}x (quartiles {low:.3f} to {high:.3f})"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, SummaryWriter(folder) as writer:
        for width in 16, 256:
            torch.compiler.reset()
            measure(width, rounds, writer)
