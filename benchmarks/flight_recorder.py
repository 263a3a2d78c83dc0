"""The cost of recording, and of diagnosing 1,024 ranks. Run: python benchmarks/flight_recorder.py

Costs are CPU time, measured as in log_files.py.
"""

import argparse
import logging
import os
import subprocess
import sys
import tempfile
import time
from functools import partial

from log_files import (
    PLAIN,
    RECORDS,
    compare,
    file_handler_cost,
    microseconds_per_record,
    with_and_without_a_group,
)

from compile_safe_log import FlightRecorder

FULL_RING = 2100


def microseconds_per_span(recorder):
    started = time.process_time()
    for step in range(RECORDS):
        with recorder.span("forward", step=step):
            pass
    return (time.process_time() - started) / RECORDS * 1e6


def record_costs(folder, rounds):
    recorder = FlightRecorder(folder)
    ours = partial(microseconds_per_record, recorder)
    usual = file_handler_cost(folder, logging.Formatter(PLAIN))
    compare("a record, against the usual format", usual, ours, rounds)
    bare = file_handler_cost(folder, logging.Formatter())
    compare("a record, against the bare message", bare, ours, rounds)
    compare("a span with one field", usual, partial(microseconds_per_span, recorder), rounds)
    recorder.close()


def die_as_rank(folder, rank, ranks):
    """Fill a ring, and end inside a collective that one rank has not reached."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
    recorder = FlightRecorder(folder, run_id="benchmark")
    record = logging.LogRecord("train", logging.INFO, "train.py", 12, "loss 0.2500", None, None)
    for step in range(FULL_RING // 2):
        recorder.handle(record)
        recorder.retire(recorder.record("all_reduce", step=step))
    if rank != ranks // 3:
        recorder.record("all_reduce")
    os._exit(0)


def diagnose_cost(ranks):
    with tempfile.TemporaryDirectory() as folder:
        for rank in range(ranks):
            if (child := os.fork()) == 0:
                die_as_rank(folder, rank, ranks)
            os.waitpid(child, 0)
        before = os.times()
        command = [sys.executable, "-m", "compile_safe_log", "diagnose", folder]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        after = os.times()
    seconds = sum(after[2:4]) - sum(before[2:4])
    print(f"diagnose, {ranks:,} full rings of 2,000 entries: {seconds:.1f} s of CPU time")
    print(f"  {result.stdout.splitlines()[0]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--ranks", type=int, default=1024, help="0 measures only the recording")
    args = parser.parse_args()
    if args.ranks:
        diagnose_cost(args.ranks)
    with_and_without_a_group(record_costs, args.rounds)


if __name__ == "__main__":
    main()
