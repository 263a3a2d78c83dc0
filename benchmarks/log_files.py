"""The cost of a record in a rank's file, and how `logs` scales. Run: python benchmarks/log_files.py

Costs are CPU time for a whole `logger.info` call. The handlers take turns in short rounds, and each
ratio is the median over the rounds, so that a busy machine slows both sides alike.
"""

import argparse
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import compile_safe_log
from compile_safe_log.handlers import RankFileHandler, RankFormatter

# The text format, as closely as the standard formatter can give it.
PLAIN = "%(asctime)s %(levelname)s [rank 0] %(name)s %(filename)s:%(lineno)d: %(message)s"
RECORDS = 2000

# ru_maxrss would include the memory of the process that forked this one.
PEAK_MEMORY = """
import sys
from compile_safe_log._cli import main
main(sys.argv[1:])
status = open("/proc/self/status").read()
print(status.split("VmHWM:")[1].split()[0], file=sys.stderr)
"""


def microseconds_per_record(handler):
    """Through `handler` alone, or through `setup_logging` if it is None."""
    logger = logging.getLogger("train")
    logger.setLevel(logging.INFO)
    logger.handlers = [handler] if handler else []
    started = time.process_time()
    for step in range(RECORDS):
        logger.info("step %d loss %.4f", step, 0.25)
    return (time.process_time() - started) / RECORDS * 1e6


def compare(label, measure_baseline, measure_ours, rounds):
    pairs = [(measure_baseline(), measure_ours()) for _ in range(rounds)]
    baseline, ours = (statistics.median(side) for side in zip(*pairs, strict=True))
    ratio = statistics.median(b / a for a, b in pairs)
    print(f"  {label:<42} {ours:5.1f} us, FileHandler {baseline:5.1f} us: {ratio:.2f}x")


def file_handler_cost(folder, formatter):
    handler = logging.FileHandler(Path(folder, "plain.log"), encoding="utf-8")
    handler.setFormatter(formatter)
    return lambda: microseconds_per_record(handler)


def through_setup_logging(folder):
    compile_safe_log.setup_logging(folder, console_ranks="none")
    try:
        return microseconds_per_record(None)
    finally:
        compile_safe_log.teardown_logging()


def record_costs(folder, rounds):
    formatters = {
        "logging.Formatter": logging.Formatter(PLAIN),
        "text RankFormatter": RankFormatter("text"),
        "JSON RankFormatter": RankFormatter("json"),
    }
    for name, formatter in formatters.items():
        handler = RankFileHandler(folder)
        handler.setFormatter(formatter)
        baseline = file_handler_cost(folder, formatter)
        compare(f"both with {name}", baseline, partial(microseconds_per_record, handler), rounds)
        if "JSON" not in name:
            whole = partial(through_setup_logging, folder)
            compare(f"setup_logging against {name}", baseline, whole, rounds)


def with_and_without_a_group(measure, rounds):
    import torch.distributed as dist  # its presence is part of the cost of looking the rank up

    with tempfile.TemporaryDirectory() as folder:
        print("With no process group:")
        measure(folder, rounds)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        print("In a process group:")
        measure(folder, rounds)
        dist.destroy_process_group()


def write_run(folder, ranks, lines):
    """Half of each rank's lines are shared with the others. Each rank logs 100 a second."""
    formatter = RankFormatter()
    record = logging.LogRecord("train", logging.INFO, "train.py", 12, "", None, None)
    for rank in range(ranks):
        with Path(folder, f"rank{rank}.run0.{rank:012x}.log").open("w") as file:
            for step in range(lines // ranks):
                record.created = 1.8e9 + step / 100 + rank / 1e6
                record.msg = f"step {step} done" if step % 2 else f"loss {rank}.{step}"
                file.write(formatter.format(record) + "\n")


def merge_cost(ranks, lines):
    with tempfile.TemporaryDirectory() as folder:
        write_run(folder, ranks, lines)
        before = os.times()
        command = [sys.executable, "-c", PEAK_MEMORY, "logs", folder]
        result = subprocess.run(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True
        )
        after = os.times()
    seconds = sum(after[2:4]) - sum(before[2:4])
    lines -= lines % ranks
    print(
        f"  {lines:>9,} lines in {ranks:>4} files: {seconds:5.1f} s, "
        f"{seconds / lines * 1e6:4.1f} us a line, peak {int(result.stderr) / 1024:.0f} MiB"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--no-merge", action="store_true", help="measure only the writing")
    args = parser.parse_args()
    with_and_without_a_group(record_costs, args.rounds)
    if not args.no_merge:
        print("compile-safe-log logs, CPU time with start-up:")
        for ranks, lines in ((8, 100_000), (8, 300_000), (8, 1_000_000), (4096, 1_000_000)):
            merge_cost(ranks, lines)


if __name__ == "__main__":
    main()
