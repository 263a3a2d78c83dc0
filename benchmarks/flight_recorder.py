"""The cost of recording, of the watch, and of diagnosing 10,240 ranks.

Run: python benchmarks/flight_recorder.py. Costs are CPU time, measured as in log_files.py.
"""

import argparse
import contextlib
import itertools
import json
import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path
from zlib import crc32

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
from compile_safe_log._recorder.ring import layout, writer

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


def cpu_time_of(thread):
    return time.clock_gettime(time.pthread_getcpuclockid(thread))


def watch_cost(seconds):
    """Steps of 1 ms that never let go of the GIL, under a deep stack, beside eight idle threads.

    The process is rank 0 of two on gloo, so that the watch samples it.
    """
    import torch
    import torch.distributed as dist

    store = Path(tempfile.mkdtemp(), "store")
    peer = os.fork()
    dist.init_process_group("gloo", store.as_uri(), rank=int(not peer), world_size=2)
    if not peer:
        with contextlib.suppress(RuntimeError):  # rank 0 has left
            while True:
                dist.all_reduce(torch.ones(1))
        os._exit(0)

    def communicate(steps=itertools.count()):  # noqa: B008
        if next(steps) % 10 == 0:
            dist.all_reduce(torch.ones(1))

    def share_of_watch(each_step):
        watch, own = cpu_time_of(watch_thread), time.thread_time()
        for _ in range(int(seconds * 1000)):
            each_step()
            until = time.thread_time() + 0.001
            while time.thread_time() < until:
                pass
        return (cpu_time_of(watch_thread) - watch) / (time.thread_time() - own)

    done = threading.Event()
    for _ in range(8):
        threading.Thread(target=descend, args=(DEPTH // 4, done.wait)).start()
    with tempfile.TemporaryDirectory() as folder:
        communicate()
        before, threads = anonymous_megabytes(), {*sys._current_frames()}
        recorder = FlightRecorder(folder)
        time.sleep(0.5)
        [watch_thread] = {*sys._current_frames()} - threads
        steps = {"communicates": communicate, "is silent": int}
        for name, step in steps.items():
            share = descend(DEPTH, partial(share_of_watch, step))
            print(f"the watch, while the rank {name}: {share:.3%} of the steps' CPU time")
        print(f"the recorder with its watch: {anonymous_megabytes() - before:.1f} MB, and the ring")
        recorder.close()
    done.set()
    dist.destroy_process_group()
    os.kill(peer, 9)
    os.waitpid(peer, 0)


def write_rings(folder, ranks):
    """Copy a full ring for each rank, as if from hosts of eight ranks each."""
    recorder = FlightRecorder(Path(folder, "template"))
    record = logging.LogRecord("train", logging.INFO, "train.py", 12, "loss 0.2500", None, None)
    for step in range(FULL_RING // 2):
        recorder.handle(record)
        recorder.retire(recorder.record("forward", step=step))
    data = bytearray(next(Path(folder, "template").glob("*.ring")).read_bytes())
    status = recorder._status()
    recorder.close()
    paths = [Path(folder, f"rank{rank}.run0.{rank:012x}.ring") for rank in range(ranks)]
    for rank, path in enumerate(paths):
        place = {"rank": rank, "world_size": ranks, "process": f"{rank // 8}-b-n-{9 + rank % 8}-1"}
        writer._put_status(data, status | place)
        path.write_bytes(data)
    return paths


def beat_text(is_stuck):
    def thread(name, depth, innermost):
        frames = [*([f"/job/part{n}.py", n, f"call{n}"] for n in range(depth)), innermost]
        return {
            "name": name,
            "frames": frames,
            "held": [598] * len(frames),
            "stayed": [598] * len(frames),
        }

    waits = ["/site-packages/torch/distributed/distributed_c10d.py", 3000, "all_reduce"]
    threads = [thread("MainThread", DEPTH, ["/job/data.py", 8, "load"] if is_stuck else waits)]
    threads += [thread(f"Thread-{n}", DEPTH // 4, ["/job/pool.py", 5, "idle"]) for n in range(8)]
    counts = [["0@0", 412 - is_stuck, True]]
    seen = {"changes": 5, "quiet": 600, "usual": 0, "last": False, "collectives": counts}
    return json.dumps(seen | {"threads": threads}).encode()


def keep_beating(paths, has_begun, done):
    """Write each rank's beat once a second, as in a job that hangs on one rank."""
    texts = beat_text(False), beat_text(True)
    for number in itertools.count(10):
        for rank, path in enumerate(paths):
            text = texts[rank == len(paths) // 3]
            block = layout.BEAT.pack(number, time.time(), len(text)) + text
            with path.open("r+b", buffering=0) as file:
                file.seek(layout.watch_at(2000) + number % 2 * layout.WATCH_SIZE)
                file.write(layout.CHECKSUM.pack(crc32(block)) + block)
        has_begun.set()
        if done.wait(1):
            return


def diagnose_cost(ranks):
    with tempfile.TemporaryDirectory() as folder:
        has_begun, done = threading.Event(), threading.Event()
        arguments = write_rings(folder, ranks), has_begun, done
        (beats := threading.Thread(target=keep_beating, args=arguments)).start()
        has_begun.wait()
        before = os.times()
        command = [sys.executable, "-c", PEAK_MEMORY, "diagnose", folder]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        after = os.times()
        done.set()
        beats.join()
    seconds, megabytes = sum(after[2:4]) - sum(before[2:4]), int(result.stderr) / 1000
    print(
        f"diagnose, {ranks:,} full rings with stacks: {seconds:.1f} s, {megabytes:.0f} MB at most"
    )
    print(f"  {result.stdout.splitlines()[0]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--ranks", type=int, default=10240, help="1.1 MB of disk each, or 0")
    parser.add_argument("--seconds", type=float, default=70, help="of steps for the watch, or 0")
    args = parser.parse_args()
    if args.ranks:
        diagnose_cost(args.ranks)
    if args.seconds:
        watch_cost(args.seconds)
    if args.rounds:
        with_and_without_a_group(record_costs, args.rounds)


if __name__ == "__main__":
    main()
