"""The cost of recording, of the watch, and of diagnosing 1,024 ranks.

Run: python benchmarks/flight_recorder.py. Costs are CPU time, measured as in log_files.py.
"""

import argparse
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

from log_files import (
    PEAK_MEMORY,
    PLAIN,
    RECORDS,
    compare,
    file_handler_cost,
    microseconds_per_record,
    with_and_without_a_group,
)

from compile_safe_log import FlightRecorder

FULL_RING = 2100
DEPTH = 60  # frames, as under a trainer and a model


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


def descend(depth, work):
    return descend(depth - 1, work) if depth else work()


def anonymous_megabytes():
    status = Path("/proc/self/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) / 1000


def watch_cost(seconds):
    """Steps of 1 ms that never let go of the GIL, under a deep stack, beside eight idle threads."""

    def share_of_other_threads(each_step):
        process, own = time.process_time(), time.thread_time()
        for _ in range(int(seconds * 1000)):
            each_step()
            until = time.thread_time() + 0.001
            while time.thread_time() < until:
                pass
        own = time.thread_time() - own
        return (time.process_time() - process - own) / own

    done = threading.Event()
    for _ in range(8):
        threading.Thread(target=descend, args=(DEPTH // 4, done.wait)).start()
    with tempfile.TemporaryDirectory() as folder:
        before = anonymous_megabytes()
        recorder = FlightRecorder(folder)
        steps = {"records": lambda: recorder.retire(recorder.record("step")), "is silent": int}
        for name, step in steps.items():
            share = descend(DEPTH, partial(share_of_other_threads, step))
            print(f"the watch, while each step {name}: {share:.3%} of the steps' CPU time")
        print(f"the recorder with its watch: {anonymous_megabytes() - before:.1f} MB, and the ring")
        recorder.close()
    done.set()


def all_reduce():
    time.sleep(4)  # long enough for the watch to note the stack
    signal.raise_signal(signal.SIGTERM)


def load_batch():
    time.sleep(4)
    signal.raise_signal(signal.SIGTERM)


def die_as_rank(folder, rank, ranks, filled):
    """Fill a ring, and hang inside a collective that one rank has not reached."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
    recorder = FlightRecorder(folder, run_id="benchmark")
    record = logging.LogRecord("train", logging.INFO, "train.py", 12, "loss 0.2500", None, None)
    for step in range(FULL_RING // 2):
        recorder.handle(record)
        recorder.retire(recorder.record("all_reduce", step=step))
    if rank != ranks // 3:
        recorder.record("all_reduce")
    os.write(filled, b".")
    descend(DEPTH, load_batch if rank == ranks // 3 else all_reduce)


def write_rings(folder, ranks):
    wait, filled = os.pipe()
    for rank in range(ranks):
        if os.fork() == 0:
            die_as_rank(folder, rank, ranks, filled)
        os.read(wait, 1)
    for _ in range(ranks):
        os.wait()


def diagnose_cost(ranks):
    with tempfile.TemporaryDirectory() as folder:
        write_rings(folder, ranks)
        before = os.times()
        command = [sys.executable, "-c", PEAK_MEMORY, "diagnose", folder]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        after = os.times()
    seconds, megabytes = sum(after[2:4]) - sum(before[2:4]), int(result.stderr) / 1000
    print(
        f"diagnose, {ranks:,} full rings with stacks: {seconds:.1f} s, {megabytes:.0f} MB at most"
    )
    print(f"  {result.stdout.splitlines()[0]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--ranks", type=int, default=1024, help="0 measures only the recording")
    parser.add_argument("--seconds", type=float, default=15, help="of steps, for the watch")
    args = parser.parse_args()
    if args.ranks:
        diagnose_cost(args.ranks)
    watch_cost(args.seconds)
    with_and_without_a_group(record_costs, args.rounds)


if __name__ == "__main__":
    main()
