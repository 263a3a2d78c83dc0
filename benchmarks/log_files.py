"""What a record and a captured line cost, and how `logs` scales: python benchmarks/log_files.py

Costs are CPU time for a whole `logger.info` call. The handlers take turns in short rounds, and each
ratio is the median over the rounds, so that a busy machine slows both sides alike.
"""

import argparse
import contextlib
import logging
import os
import resource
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
LOGS = [sys.executable, "-m", "compile_safe_log", "logs"]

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


def compare(label, measure_baseline, measure_ours, rounds, against="FileHandler", file=None):
    pairs = [(measure_baseline(), measure_ours()) for _ in range(rounds)]
    baseline, ours = (statistics.median(side) for side in zip(*pairs, strict=True))
    ratio = statistics.median(b / a for a, b in pairs)
    print(f"  {label:<42} {ours:5.1f} us, {against} {baseline:5.1f} us: {ratio:.2f}x", file=file)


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


def cpu_of_relay():
    """Seconds so far. It is nobody's child, and is known by the token on its command line."""
    token = os.environ["_COMPILE_SAFE_LOG_RELAY"].split()[0].encode()
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if token in path.read_bytes():
                threads = path.parent.glob("task/*/schedstat")
                return sum(int(each.read_text().split()[0]) for each in threads) / 1e9
    raise AssertionError("no relay")


def microseconds_per_line(folder, console_ranks, say, capture_output):
    """With the relay's share."""
    compile_safe_log.setup_logging(
        folder, console_ranks=console_ranks, capture_output=capture_output
    )
    relay = cpu_of_relay if capture_output else float
    before, started = relay(), time.process_time()
    for step in range(RECORDS):
        say(step)
    time.sleep(0.1)  # for the relay to finish
    spent = time.process_time() - started + relay() - before
    return spent / RECORDS * 1e6


def captured_line_costs(folder, rounds):
    """Run with the console sent nowhere, so the figures go to a file."""
    logger = logging.getLogger("train")
    ways = {
        "print": lambda step: print(f"step {step} loss {0.25:.4f}"),
        "os.write": lambda step: os.write(2, b"step %d loss %.4f\n" % (step, 0.25)),
    }
    with Path(folder, "figures").open("w") as figures:
        for console_ranks in ("none", "0"):
            cost = partial(microseconds_per_line, folder, console_ranks)
            baseline = partial(
                cost, lambda step: logger.info("step %d loss %.4f", step, 0.25), False
            )
            for name, say in ways.items():
                label = f"{name}, console_ranks={console_ranks!r}"
                compare(label, baseline, partial(cost, say, True), rounds, "a record", figures)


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


def cpu_seconds(*words):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([*LOGS, *words], stdout=subprocess.DEVNULL, check=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])


def tail_cost():
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        for folder, lines in ((small, 130_000), (large, 1_300_000)):
            write_run(folder, 8, lines)
        times = [[cpu_seconds(folder, "--tail=100") for folder in (small, large)] for _ in range(9)]
        for folder, seconds in zip((small, large), zip(*times, strict=True), strict=True):
            size = sum(path.stat().st_size for path in Path(folder).iterdir())
            print(f"  --tail 100 of {size / 1e6:3.0f} MB: {statistics.median(seconds):.3f} s")


def follow_cost(ranks):
    with tempfile.TemporaryDirectory() as folder:
        write_run(folder, ranks, ranks)
        line = RankFormatter().format(logging.LogRecord("train", 20, "", 0, "new", None, None))
        command, delays = [*LOGS, folder, "--follow", "--tail=1"], []
        with subprocess.Popen(command, stdout=subprocess.PIPE) as follower:
            follower.stdout.readline()
            for turn in range(20):
                time.sleep(turn / 100)
                with next(Path(folder).glob("rank0.*")).open("a") as file:
                    file.write(f"{line}\n")
                written = time.monotonic()
                follower.stdout.readline()
                delays.append(time.monotonic() - written)
            cpu = Path(f"/proc/{follower.pid}/schedstat")
            before = int(cpu.read_text().split()[0])
            time.sleep(5)
            idle = (int(cpu.read_text().split()[0]) - before) / 5e9
            follower.terminate()
    print(
        f"  --follow of {ranks:>4} files: at most {max(delays):.2f} s late, idle at {idle:.2%} CPU"
    )


def main():
    parts = ["records", "capture", "merge", "tail", "follow"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--capture-into", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.capture_into:
        return captured_line_costs(args.capture_into, args.rounds)
    if "records" in args.only:
        with_and_without_a_group(record_costs, args.rounds)
    if "capture" in args.only:
        with tempfile.TemporaryDirectory() as folder:
            command = [
                sys.executable,
                __file__,
                f"--rounds={args.rounds}",
                "--capture-into",
                folder,
            ]
            subprocess.run(
                command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True
            )
            print("A captured line:", Path(folder, "figures").read_text(), sep="\n", end="")
    print("compile-safe-log logs, CPU time with start-up:")
    if "merge" in args.only:
        for ranks, lines in ((8, 100_000), (8, 300_000), (8, 1_000_000), (4096, 300_000)):
            merge_cost(ranks, lines)
    if "tail" in args.only:
        tail_cost()
    if "follow" in args.only:
        for ranks in (8, 1024):
            follow_cost(ranks)


if __name__ == "__main__":
    main()
